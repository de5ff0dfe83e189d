use std::fmt;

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

/// Configures an [`Optimizer`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerConfig {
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

impl OptimizerConfig {
    /// The settings that the architecture's authors train with.
    pub fn recipe(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Rwkv7 => Self::new().with_beta_2(0.99).with_epsilon(1e-18),
            Architecture::GatedDelta | Architecture::Mamba2 => Self::new(),
        }
    }

    /// Checks every setting and creates the optimizer.
    pub fn init(&self) -> Result<Optimizer, Error> {
        let limits = Limits("OptimizerConfig");
        for (name, beta) in [("beta_1", self.beta_1), ("beta_2", self.beta_2)] {
            limits
                .require(name, beta, (0.0..1.0).contains(&beta), || "to be at least 0 and below 1".into())?;
        }
        limits.positive("epsilon", self.epsilon.into())?;
        limits.not_negative("weight_decay", self.weight_decay)?;
        self.max_gradient_norm.map_or(Ok(()), |norm| limits.positive("max_gradient_norm", norm))?;
        let adam = AdamWConfig::new().with_beta_1(self.beta_1).with_beta_2(self.beta_2);
        let adam = adam.with_epsilon(self.epsilon).with_weight_decay(0.0).build();
        Ok(Optimizer { config: self.clone(), adam, moments: None, trained: Vec::new() })
    }
}

/// AdamW with clipping by the global norm, for any module. The bias of RWKV-7's decay learns at
/// twice the rate, and frozen parameters stay as they are.
///
/// All gradients are joined into one vector, so the norm and the moments take a few launches
/// however many parameters there are.
#[derive(Clone)]
pub struct Optimizer {
    config: OptimizerConfig,
    adam: AdamW,
    moments: Option<AdamWState<1>>,
    /// The parameters that the moments belong to, in order.
    trained: Vec<ParamId>,
}

impl Optimizer {
    /// Returns the module after one update. Every step must train the same parameters.
    pub fn step<M: Module>(
        &mut self,
        learning_rate: f64,
        module: M,
        gradients: Gradients,
    ) -> Result<M, Error> {
        Limits("Optimizer").not_negative("learning_rate", learning_rate)?;
        let mut gather = Gather { gradients, ids: Vec::new(), pieces: Vec::new(), reached: false };
        let module = map_named(module, &mut gather);
        if !gather.reached {
            let needed = "to come from a loss of this module, after its last update";
            return Err(Error::invalid("Optimizer", "gradients", "reach no trainable parameter", needed));
        }
        if self.moments.is_some() && gather.ids != self.trained {
            let found = "has other trainable parameters than at the first step";
            return Err(Error::invalid("Optimizer", "module", found, "the same, or a new optimizer"));
        }

        let mut gradient = Tensor::cat(gather.pieces, 0);
        if let Some(most) = self.config.max_gradient_norm {
            gradient = gradient.clone() / (total(gradient.square()).sqrt() / most).clamp_min(1.0);
        }
        let (change, moments) =
            self.adam.step(learning_rate, gradient.zeros_like(), gradient, self.moments.take());
        (self.moments, self.trained) = (moments, gather.ids);
        let decay = learning_rate * self.config.weight_decay;
        Ok(map_named(module, &mut Apply { change, offset: 0, decay }))
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer").field("config", &self.config).finish_non_exhaustive()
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
    change: Tensor<1>,
    offset: usize,
    decay: f64,
}

impl NamedMapper for Apply {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !param.is_require_grad() {
            return param;
        }
        param.map(|weight| {
            let (shape, checkpointing) = (weight.shape(), weight.gradient_checkpointing_strategy());
            let mut change = self.change.clone().narrow(0, self.offset, shape.num_elements());
            self.offset += shape.num_elements();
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
