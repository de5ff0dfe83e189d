use std::{collections::HashSet, fmt};

use burn::{
    module::{Module, Param, ParamId, Reparameterizer},
    tensor::{DType, Tensor},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::pattern::matches;
use crate::{
    Error,
    blocks::{init::Init, limits::Limits, lora::Adapter},
    models::{
        LanguageModel,
        names::{self, Weight},
    },
};

const NAME: &str = "Tuning";
const LISTED_NAMES: usize = 4;

/// Says what of a model learns. All else is frozen: it gets no gradient, no optimizer state and no decay.
///
/// A pattern matches a weight's name, such as `blocks.3.block.key.weight`, if its parts are consecutive parts
/// of that name. In a part, `*` stands for any characters, and `2-5` for a number in that range.
///
/// ```
/// use burn::{module::Module, tensor::Device};
/// use burn_recurrent::{
///     models::{Architecture, LanguageModelConfig},
///     train::{TrainerConfig, Tuning},
/// };
///
/// let model = LanguageModelConfig::preset(Architecture::Rwkv7, 256, 64, 2).init(&Device::flex().autodiff());
/// let model = Tuning::lora(4, 8.0).with_only(["receptance"]).apply(model, 0)?;
/// let trainer = TrainerConfig::recipe(Architecture::Rwkv7).init(model)?;
/// assert_eq!(trainer.trainable_parameters(), 2 * (64 * 4 + 4 * 64));
/// let merged = trainer.into_model().materialize();
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tuning {
    pub(crate) method: Method,
    only: Vec<String>,
    frozen: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(tag = "method", rename_all = "snake_case")]
pub(crate) enum Method {
    #[default]
    Weights,
    Lora {
        rank: usize,
        alpha: f64,
    },
    StartStates,
}

impl Tuning {
    /// The weights themselves. This is the default.
    pub fn weights() -> Self {
        Self::default()
    }

    /// [LoRA](https://arxiv.org/abs/2106.09685): each projection of the blocks, `[inputs, outputs]`, gains
    /// `alpha / rank` times the product of an `[inputs, rank]` and a `[rank, outputs]`, which starts at zero.
    ///
    /// [`Module::materialize`] merges them into the weights, and so do saving and exporting.
    pub fn lora(rank: usize, alpha: f64) -> Self {
        Self { method: Method::Lora { rank, alpha }, ..Self::default() }
    }

    /// RWKV's state tuning: each time-mix block gains a `start_state` of `[heads, keys, values]`, unless it
    /// has one. That takes the place of zeros at the start of every sequence and document.
    pub fn start_states() -> Self {
        Self { method: Method::StartStates, ..Self::default() }
    }

    /// Narrows the weights, projections or start states to those that match one of these.
    pub fn with_only(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { only: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Leaves out those that match one of these.
    pub fn with_frozen(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { frozen: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Prepares a model for training, without changing what it computes. The seed draws LoRA's start
    /// values, and any earlier adapters are merged. A pattern that matches nothing is an error.
    pub fn apply(&self, model: LanguageModel, seed: u64) -> Result<LanguageModel, Error> {
        let (device, mut model) = (model.devices().remove(0), model.materialize());
        match self.method {
            Method::Lora { rank, alpha } => {
                let (limits, width) = (Limits(NAME), model.config().width);
                limits.require("rank", rank, (1..=width).contains(&rank), || {
                    format!("to be from 1 to the model's width, which is {width}")
                })?;
                limits.positive("alpha", alpha)?;
            }
            Method::StartStates if model.tuned_state_dims().is_empty() => {
                return Err(Error::invalid(
                    NAME,
                    "model",
                    "has no RWKV-7 block",
                    "some, to tune start states",
                ));
            }
            Method::StartStates if model.tuned_states().is_empty() => {
                let layers = model.tuned_state_dims().into_iter();
                model =
                    model.with_tuned_states(layers.map(|dims| Tensor::zeros(dims, (&device, DType::F32))));
            }
            Method::Weights | Method::StartStates => {}
        }
        let chosen = self.choose(names::list(&model))?;
        let init = Init::seeded(seed, &device);
        Ok(model.apply_reparameterization(Preparation { method: self.method, chosen, init }))
    }

    /// As a run stores it. The patterns are joined, so that a resume can show how they differ.
    pub(crate) fn settings(&self) -> Value {
        let mut settings = json!(self.method);
        settings["only"] = json!(self.only.join(" "));
        settings["frozen"] = json!(self.frozen.join(" "));
        settings
    }

    fn choose(&self, mut weights: Vec<Weight>) -> Result<HashSet<ParamId>, Error> {
        weights.retain(|Weight { name, shape, .. }| match self.method {
            Method::Weights => true,
            Method::Lora { .. } => names::is_projection(name, shape),
            Method::StartStates => name.ends_with(".start_state"),
        });
        for (argument, patterns) in [("only", &self.only), ("frozen", &self.frozen)] {
            let is_idle = |pattern: &&String| !weights.iter().any(|weight| matches(pattern, &weight.name));
            if let Some(pattern) = patterns.iter().find(is_idle) {
                let some = weights.iter().step_by(weights.len().div_ceil(LISTED_NAMES).max(1));
                let some = Vec::from_iter(some.map(|weight| &*weight.name)).join(", ");
                let needed = format!("patterns that match some of the {}, such as {some}", self.candidates());
                return Err(Error::invalid(NAME, argument, format!("has {pattern:?}"), needed));
            }
        }
        let has = |patterns: &[String], name: &str| patterns.iter().any(|pattern| matches(pattern, name));
        weights.retain(|Weight { name, .. }| {
            (self.only.is_empty() || has(&self.only, name)) && !has(&self.frozen, name)
        });
        if weights.is_empty() {
            let found = format!("leaves none of the {}", self.candidates());
            return Err(Error::invalid(NAME, "frozen", found, "to leave something to learn"));
        }
        Ok(weights.into_iter().map(|weight| weight.id).collect())
    }

    fn candidates(&self) -> &'static str {
        match self.method {
            Method::Weights => "weights",
            Method::Lora { .. } => "blocks' projections",
            Method::StartStates => "start states",
        }
    }
}

/// Such as "LoRA of rank 8 on the blocks' projections, only key".
impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Method::Lora { rank, .. } = self.method {
            write!(f, "LoRA of rank {rank} on ")?;
        }
        write!(f, "the {}", self.candidates())?;
        let lists = [("only", &self.only), ("but for", &self.frozen)];
        let mut lists = lists.into_iter().filter(|(_, patterns)| !patterns.is_empty());
        lists.try_for_each(|(words, patterns)| write!(f, ", {words} {}", patterns.join(" ")))
    }
}

struct Preparation {
    method: Method,
    chosen: HashSet<ParamId>,
    init: Init,
}

impl Reparameterizer for Preparation {
    type Reparam = Adapter;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Adapter>) {
        match self.method {
            _ if !self.chosen.contains(&param.id) => (param.set_require_grad(false), None),
            Method::Lora { rank, alpha } => {
                let adapter = Adapter::new(&mut self.init, param.shape().dims(), rank, alpha / rank as f64);
                (param.set_require_grad(false), Some(adapter))
            }
            Method::Weights | Method::StartStates => (param.set_require_grad(true), None),
        }
    }
}
