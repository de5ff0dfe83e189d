use std::{collections::VecDeque, fmt};

use burn::{
    config::Config,
    module::{Module, Param, ParamId},
    optim::{AdamW, AdamWConfig, AdamWState, Optimizer as _},
    tensor::{Gradients, Tensor},
};

use super::total::total;
use crate::{
    Error,
    blocks::limits::Limits,
    models::{
        Architecture,
        names::{NamedMapper, map_named},
    },
};

const NAME: &str = "ClippedAdamW";
/// The most values in a bucket of several gradients: a quarter of the buffer that WebGPU guarantees.
const BUCKET_VALUES: usize = 1 << 23;

/// Configures a [`ClippedAdamW`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClippedAdamWConfig {
    /// The decay of the gradient's running mean.
    #[config(default = 0.9)]
    pub beta_1: f32,
    /// The decay of the squared gradient's running mean.
    #[config(default = 0.95)]
    pub beta_2: f32,
    /// What is added to that mean's root.
    #[config(default = 1e-8)]
    pub epsilon: f32,
    /// The weight decay of every matrix but RWKV-7's low-rank ones. Vectors have none.
    #[config(default = 0.1)]
    pub weight_decay: f64,
    /// The length to which all gradients together are cut down. `None` turns clipping off.
    #[config(default = "Some(1.0)")]
    pub max_gradient_norm: Option<f64>,
}

impl ClippedAdamWConfig {
    /// The settings that the architecture's authors train with.
    pub fn recipe(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Rwkv7 => Self::new().with_beta_2(0.99).with_epsilon(1e-18),
            Architecture::GatedDelta | Architecture::Mamba2 => Self::new(),
        }
    }

    /// Checks every setting and creates the optimizer.
    pub fn init(&self) -> Result<ClippedAdamW, Error> {
        let limits = Limits("ClippedAdamWConfig");
        for (name, beta) in [("beta_1", self.beta_1), ("beta_2", self.beta_2)] {
            limits
                .require(name, beta, (0.0..1.0).contains(&beta), || "to be at least 0 and below 1".into())?;
        }
        limits.positive("epsilon", self.epsilon.into())?;
        limits.not_negative("weight_decay", self.weight_decay)?;
        self.max_gradient_norm.map_or(Ok(()), |norm| limits.positive("max_gradient_norm", norm))?;
        let adam = AdamWConfig::new().with_beta_1(self.beta_1).with_beta_2(self.beta_2);
        let adam = adam.with_epsilon(self.epsilon).with_weight_decay(0.0).build();
        Ok(ClippedAdamW { config: self.clone(), adam, moments: Vec::new(), trained: Vec::new() })
    }
}

/// AdamW with clipping by the global norm, for any module. The bias of RWKV-7's decay learns at
/// twice the rate, and frozen parameters stay as they are.
///
/// Gradients are joined into buckets of up to 32 MiB, so the norm and the moments take a few
/// launches for each bucket, however many parameters it holds.
#[derive(Clone)]
pub struct ClippedAdamW {
    config: ClippedAdamWConfig,
    adam: AdamW,
    /// For each bucket.
    moments: Vec<Option<AdamWState<1>>>,
    /// The parameters that the moments belong to, in order.
    trained: Vec<ParamId>,
}

impl ClippedAdamW {
    /// Updates the module once. Every step must train the same parameters.
    ///
    /// After an error, the module and the optimizer are as they were.
    pub fn step<M: Module>(
        &mut self,
        learning_rate: f64,
        module: &mut M,
        gradients: Gradients,
    ) -> Result<(), Error> {
        Limits(NAME).not_negative("learning_rate", learning_rate)?;
        let mut gather = Gather { gradients, ids: Vec::new(), pieces: Vec::new(), reached: false };
        let gathered = map_named(module.clone(), &mut gather);
        if !gather.reached {
            let needed = "to come from a loss of this module, after its last update";
            return Err(Error::invalid(NAME, "gradients", "reach no trainable parameter", needed));
        }
        if !self.trained.is_empty() && gather.ids != self.trained {
            let found = "has other trainable parameters than at the first step";
            return Err(Error::invalid(NAME, "module", found, "the same, or a new optimizer"));
        }

        let (buckets, lengths): (Vec<_>, Vec<_>) = bucketed(gather.pieces).into_iter().map(join).unzip();
        let buckets = self.clipped(buckets);
        self.moments.resize(buckets.len(), None);
        self.trained = gather.ids;
        let mut changes = VecDeque::new();
        for ((gradient, lengths), moments) in buckets.into_iter().zip(lengths).zip(&mut self.moments) {
            let change;
            (change, *moments) =
                self.adam.step(learning_rate, gradient.zeros_like(), gradient, moments.take());
            changes.extend(change.split_with_sizes(lengths, 0));
        }
        let decay = learning_rate * self.config.weight_decay;
        *module = map_named(gathered, &mut Apply { changes, decay });
        Ok(())
    }

    fn clipped(&self, buckets: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        let Some(most) = self.config.max_gradient_norm else { return buckets };
        let squares = buckets.iter().map(|bucket| total(bucket.clone().square())).reduce(Tensor::add);
        let excess = (squares.expect("some parameter has a gradient").sqrt() / most).clamp_min(1.0);
        buckets.into_iter().map(|bucket| bucket / excess.clone()).collect()
    }
}

/// Groups neighbours. A piece that is larger than a bucket stays alone.
fn bucketed(pieces: Vec<Tensor<1>>) -> Vec<Vec<Tensor<1>>> {
    let (mut buckets, mut filled) = (Vec::<Vec<_>>::new(), 0);
    for piece in pieces {
        let [length] = piece.dims();
        filled += length;
        match buckets.last_mut() {
            Some(bucket) if filled <= BUCKET_VALUES => bucket.push(piece),
            _ => {
                buckets.push(vec![piece]);
                filled = length;
            }
        }
    }
    buckets
}

/// Returns the pieces end to end, and their lengths.
fn join(pieces: Vec<Tensor<1>>) -> (Tensor<1>, Vec<usize>) {
    let lengths = pieces.iter().map(|piece| piece.dims()[0]).collect();
    (Tensor::cat(pieces, 0), lengths)
}

impl fmt::Debug for ClippedAdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClippedAdamW").field("config", &self.config).finish_non_exhaustive()
    }
}

struct Gather {
    gradients: Gradients,
    ids: Vec<ParamId>,
    pieces: Vec<Tensor<1>>,
    reached: bool,
}

impl NamedMapper for Gather {
    fn map<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if param.is_require_grad() {
            let gradient = param.grad_remove(&mut self.gradients);
            self.reached |= gradient.is_some();
            let gradient = gradient.unwrap_or_else(|| param.val().inner().zeros_like());
            self.pieces.push(gradient.reshape([param.shape().num_elements()]));
            self.ids.push(param.id);
        }
        param
    }
}

struct Apply {
    /// For the trainable parameters that are still to come.
    changes: VecDeque<Tensor<1>>,
    decay: f64,
}

impl NamedMapper for Apply {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !param.is_require_grad() {
            return param;
        }
        param.map(|weight| {
            let (shape, checkpointing) = (weight.shape(), weight.gradient_checkpointing_strategy());
            let mut change = self.changes.pop_front().expect("each trainable parameter has a change");
            if name.ends_with("decay_low_rank.up.bias") {
                change = change * 2.0;
            }
            let mut weight = weight.inner();
            if D > 1 && !name.contains("_low_rank.") {
                weight = weight * (1.0 - self.decay);
            }
            let weight = (weight + change.reshape(shape)).autodiff();
            checkpointing
                .into_iter()
                .fold(weight, Tensor::with_gradient_checkpointing_strategy)
                .require_grad()
        })
    }
}
