use std::iter::zip;

use burn::{
    config::Config,
    tensor::{DType, Device, Tensor},
};

use super::{
    ClippedAdamW, ClippedAdamWConfig,
    stored::{Array, Stored, take},
    total::squares,
    weights::{AnyRank, Trainable, assign, with_rank},
};
use crate::{
    Error,
    blocks::{Precision, limits::Limits, role::Treatment},
    ops::{check_linear, linear_unchecked, rounded_linears_for},
};

const NAME: &str = "MuonConfig";
/// What a weight's stored momentum has before its name.
pub(super) const MOMENTUM: &str = "muon.momentum";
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
    /// Whether the products round f32 operands to bf16 themselves.
    rounds_operands: bool,
    /// For each of its weights, from the first step on.
    momenta: Vec<Tensor<2>>,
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
        let rounds_operands = precision.rounds_operands_on(&device);
        let is_narrow = precision == Precision::Bf16 && device != Device::flex() && !rounds_operands;
        let dtype = if is_narrow { DType::BF16 } else { like.dtype() };
        for weight in trainable.iter().filter(|weight| is_projection(weight)) {
            let dims @ [rows, columns] = weight.leaf.shape().dims();
            check_linear(&device, rows.min(columns), dims, dtype)
                .map_err(|reason| Error::unsupported(NAME, reason))?;
        }
        if !trainable.iter().any(is_projection) {
            return Err(Error::invalid(
                NAME,
                "model",
                "has no projection that learns",
                "one, or AdamW alone",
            ));
        }
        Ok(Muon { config: self.clone(), dtype, rounds_operands, momenta: Vec::new() })
    }
}

impl Muon {
    /// Makes momenta for these weights, unless it has them.
    pub fn prepare(&mut self, projections: &[Trainable]) {
        if self.momenta.is_empty() {
            self.momenta = projections.iter().map(|weight| with_rank(weight.zeros())).collect();
        }
    }

    /// Returns the new weights. `norm` is that of all the model's gradients, and `shared` has the decay and the clipping.
    pub fn run(
        &mut self,
        shared: &ClippedAdamWConfig,
        learning_rate: f64,
        members: impl Iterator<Item = ((AnyRank, AnyRank), Treatment)>,
        norm: Tensor<1>,
        owns_weights: bool,
    ) -> Vec<AnyRank> {
        let norm = norm.reshape([1, 1]);
        let excess =
            shared.max_gradient_norm.map_or(norm.ones_like(), |most| (norm.clone() / most).clamp_min(1.0));
        let (is_sound, beta) = (norm.is_finite(), self.config.momentum);
        let or_old =
            |new: Tensor<2>, old: Tensor<2>| old.mask_where(is_sound.clone().expand(new.dims()), new);
        let updated = zip(members, &mut self.momenta).map(|(((weight, gradient), treatment), momentum)| {
            let learning_rate = learning_rate * treatment.rate_factor;
            let decay = if treatment.decays { shared.weight_decay } else { 0.0 };
            let [weight, gradient] = [weight, gradient].map(with_rank::<1, 2>);
            let gradient = gradient / excess.clone() * (1.0 - beta);
            *momentum = or_old(momentum.clone() * beta + gradient.clone(), momentum.clone());
            let direction = orthogonalised(
                momentum.clone() * beta + gradient,
                self.config.rounds,
                self.dtype,
                self.rounds_operands,
            );
            let rate = learning_rate * UPDATE_SIZE * (weight.dims()[0].max(weight.dims()[1]) as f64).sqrt();
            let new = weight.clone() * (1.0 - learning_rate * decay) - direction * rate;
            assign(with_rank(weight.clone()), with_rank(or_old(new, weight)), owns_weights)
        });
        updated.collect()
    }

    pub fn store(&self, projections: &[Trainable], stored: &mut Stored) -> Result<(), Error> {
        for (weight, momentum) in zip(projections, &self.momenta) {
            stored.insert(format!("{MOMENTUM}.{}", weight.name), Array::download(momentum.clone())?);
        }
        Ok(())
    }

    pub fn restore(&mut self, projections: &[Trainable], stored: &mut Stored) -> Result<(), String> {
        self.momenta.clear();
        for Trainable { name, leaf, .. } in projections {
            let momentum = take(stored, &format!("{MOMENTUM}.{name}"), &leaf.shape())?;
            self.momenta.push(momentum.upload(&leaf.device().without_autodiff()).cast(leaf.dtype()));
        }
        Ok(())
    }
}

pub(super) fn is_projection(weight: &Trainable) -> bool {
    weight.treatment.takes_muon
}

/// The matrix with its singular values near 1.
fn orthogonalised(matrix: Tensor<2>, rounds: usize, dtype: DType, rounds_operands: bool) -> Tensor<2> {
    let ([rows, columns], wide) = (matrix.dims(), matrix.dtype());
    let product = |left: Tensor<2>, right: Tensor<2>| -> Tensor<2> {
        let left = left.cast(dtype).unsqueeze();
        let [result] = match rounds_operands {
            true => rounded_linears_for(NAME, left, [right]).expect("`init` has checked the sizes"),
            false => [linear_unchecked(left, right)],
        };
        result.squeeze_dim::<2>(0).cast(wide)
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
