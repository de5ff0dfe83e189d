use std::iter::zip;

use burn::{
    config::Config,
    module::{Module, ParamId},
    tensor::{DType, Device, Tensor},
};
#[cfg(feature = "gpu")]
use kernels::common::gpu::copy;

use super::{
    ClippedAdamW,
    stored::{Array, Stored, take},
    total::squares,
    weights::{self, AnyRank, Trainable, with_rank},
};
#[cfg(feature = "gpu")]
use crate::ops::backend::untracked::{is_f32_on_gpu, like_first_on_gpu};
use crate::{
    Error,
    blocks::{Precision, limits::Limits, role::Treatment},
    ops::{check_linear, linear_unchecked},
};

const NAME: &str = "MuonConfig";
/// The odd quintic of Keller Jordan's Muon, which drives singular values to about 1 in few rounds.
const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];
/// The root mean square of a typical AdamW update.
const UPDATE_SIZE: f64 = 0.2;
/// Keeps a gradient of zeros from giving NaN.
const EPSILON: f64 = 1e-12;

/// Trains the blocks' [projections](crate::blocks::Role) with [Muon](https://kellerjordan.github.io/posts/muon/), which
/// makes each matrix's update nearly orthogonal. AdamW keeps the other weights.
///
/// Updates are scaled to the size of AdamW's, so both share one learning rate, weight decay and clipping.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct MuonConfig {
    /// The decay of the gradient's running mean, which is used in Nesterov's way.
    #[config(default = 0.95)]
    pub momentum: f64,
    /// The rounds of the Newton-Schulz iteration.
    #[config(default = 5)]
    pub rounds: usize,
}

pub(super) struct Muon {
    config: MuonConfig,
    /// Of the products' operands.
    dtype: DType,
    momenta: Vec<(String, Tensor<2>)>,
    /// One more weight for AdamW, whose gradient is the norm of all of Muon's. So AdamW's norm, which
    /// decides on clipping and skipping, is that of the whole model.
    delegate: Trainable,
}

impl MuonConfig {
    pub(super) fn init(&self, precision: Precision, trainable: &[Trainable]) -> Result<Muon, Error> {
        let (limits, momentum) = (Limits(NAME), self.momentum);
        limits.require("momentum", momentum, (0.0..1.0).contains(&momentum), || {
            "to be at least 0 and below 1".into()
        })?;
        limits.size("rounds", self.rounds)?;
        ClippedAdamW::check_rate_factors(trainable)?;
        let (like, device) = (&trainable[0].leaf, trainable[0].leaf.device().without_autodiff());
        let is_narrow = precision == Precision::Bf16 && device != Device::flex();
        let dtype = if is_narrow { DType::BF16 } else { like.dtype() };
        let mut momenta = Vec::new();
        for weight in trainable.iter().filter(|weight| is_projection(weight)) {
            let dims @ [rows, columns] = weight.leaf.shape().dims();
            check_linear(&device, rows.min(columns), dims, dtype)
                .map_err(|reason| Error::unsupported(NAME, reason))?;
            momenta.push((format!("muon.momentum.{}", weight.name), with_rank(weight.zeros())));
        }
        if momenta.is_empty() {
            return Err(Error::invalid(
                NAME,
                "model",
                "has no projection that learns",
                "one, or AdamW alone",
            ));
        }
        let leaf = Tensor::zeros([1], (&like.device(), like.dtype()));
        let delegate = Trainable {
            name: "muon".into(),
            id: ParamId::new(),
            leaf,
            treatment: Treatment::PLAIN,
            ties: Vec::new(),
        };
        Ok(Muon { config: self.clone(), dtype, momenta, delegate })
    }
}

impl Muon {
    /// The weights that AdamW updates, with the delegate last.
    pub fn others(&self, trainable: &[Trainable]) -> Vec<Trainable> {
        trainable.iter().filter(|weight| !is_projection(weight)).chain([&self.delegate]).cloned().collect()
    }

    /// As [`ClippedAdamW::apply`], for both optimizers.
    pub fn apply(
        &mut self,
        adam: &mut ClippedAdamW,
        learning_rate: f64,
        model: &mut impl Module,
        (trainable, gradients): (Vec<Trainable>, Vec<Option<AnyRank>>),
        owns_weights: bool,
    ) -> Result<Tensor<1>, Error> {
        adam.prepare(&self.others(&trainable))?;
        let is_own: Vec<_> = trainable.iter().map(is_projection).collect();
        let own = trainable.iter().filter(|weight| is_projection(weight));
        let treatments = Vec::from_iter(own.map(|weight| weight.treatment));
        let split = |tensors: Vec<AnyRank>| {
            let (own, others) = zip(&is_own, tensors).partition::<Vec<_>, _>(|(is_own, _)| **is_own);
            [own, others].map(|pairs| Vec::from_iter(pairs.into_iter().map(|(_, tensor)| tensor)))
        };
        let [gradients, mut other_gradients] = split(weights::or_zeros(gradients, &trainable));
        let gradients: Vec<Tensor<2>> = gradients.into_iter().map(with_rank).collect();
        other_gradients.push(gradients.iter().map(squares).fold(self.delegate.zeros(), Tensor::add).sqrt());

        Ok(weights::update(model, trainable, |weights| {
            let [weights, mut others] = split(weights);
            others.push(self.delegate.zeros());
            let (others, norm) = adam.run(learning_rate, others, other_gradients, owns_weights);

            let (config, norm_2) = (adam.config(), norm.clone().reshape([1, 1]));
            let excess = config
                .max_gradient_norm
                .map_or(norm_2.ones_like(), |most| (norm_2.clone() / most).clamp_min(1.0));
            let (is_sound, beta) = (norm_2.is_finite(), self.config.momentum);
            let or_old =
                |new: Tensor<2>, old: Tensor<2>| old.mask_where(is_sound.clone().expand(new.dims()), new);
            let members = zip(zip(weights, gradients), zip(&mut self.momenta, treatments));
            let mut own = members.map(|((weight, gradient), ((_, momentum), treatment))| {
                let learning_rate = learning_rate * treatment.rate_factor;
                let decay = if treatment.decays { config.weight_decay } else { 0.0 };
                let (weight, gradient) =
                    (with_rank::<1, 2>(weight), gradient / excess.clone() * (1.0 - beta));
                *momentum = or_old(momentum.clone() * beta + gradient.clone(), momentum.clone());
                let direction =
                    orthogonalised(momentum.clone() * beta + gradient, self.config.rounds, self.dtype);
                let rate =
                    learning_rate * UPDATE_SIZE * (weight.dims()[0].max(weight.dims()[1]) as f64).sqrt();
                let new = weight.clone() * (1.0 - learning_rate * decay) - direction * rate;
                assign(with_rank(weight.clone()), with_rank(or_old(new, weight)), owns_weights)
            });
            let mut others = others.into_iter();
            let merged = is_own.iter().filter_map(|&is_own| if is_own { own.next() } else { others.next() });
            (merged.collect(), norm)
        }))
    }

    pub fn store(&self, stored: &mut Stored) -> Result<(), Error> {
        for (name, momentum) in &self.momenta {
            stored.insert(name.clone(), Array::download(momentum.clone())?);
        }
        Ok(())
    }

    pub fn restore(&mut self, stored: &mut Stored) -> Result<(), String> {
        for (name, momentum) in &mut self.momenta {
            *momentum = take(stored, name, &momentum.dims())?.upload(&momentum.device());
        }
        Ok(())
    }
}

fn is_projection(weight: &Trainable) -> bool {
    weight.treatment.takes_muon
}

/// The matrix with its singular values near 1.
fn orthogonalised(matrix: Tensor<2>, rounds: usize, dtype: DType) -> Tensor<2> {
    let ([rows, columns], wide) = (matrix.dims(), matrix.dtype());
    let product = |left: Tensor<2>, right: Tensor<2>| -> Tensor<2> {
        linear_unchecked(left.cast(dtype).unsqueeze(), right).squeeze_dim::<2>(0).cast(wide)
    };
    let [a, b, c] = QUINTIC;
    let length = squares(&matrix).sqrt().reshape([1, 1]) + EPSILON;
    // The products are smaller along the shorter side.
    let lying = |matrix: Tensor<2>| if rows > columns { matrix.transpose() } else { matrix };
    lying((0..rounds).fold(lying(matrix / length), |x, _| {
        let gram = product(x.clone(), x.clone().transpose());
        let factor = gram.clone() * b + product(gram.clone(), gram) * c;
        x.clone() * a + product(factor, x)
    }))
}

/// The `new` values. On a GPU they are contiguous, and at the weight's address if the caller `owns` it.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU's addresses matter"))]
fn assign(weight: AnyRank, new: AnyRank, owns: bool) -> AnyRank {
    #[cfg(feature = "gpu")]
    if is_f32_on_gpu(&new) {
        let tensors = vec![new.into_dispatch(), weight.into_dispatch()];
        return Tensor::from_dispatch(like_first_on_gpu("assign", tensors, move |tensors| {
            let (new, weight) = (tensors[0].clone(), tensors[1].clone());
            if !owns {
                return copy::duplicate(new);
            }
            copy::overwrite(&weight, Some(new));
            weight
        }));
    }
    new
}
