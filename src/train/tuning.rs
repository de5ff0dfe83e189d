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
    blocks::{
        init::Init,
        limits::Limits,
        lora::Adapter,
        names::{self, Weight},
    },
    checkpoints::{self, adapter::peft_refuses},
    models::LanguageModel,
    ops::is_frozen_half,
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
    in_full: Vec<String>,
    has_peft_targets: bool,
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

    /// [LoRA](https://arxiv.org/abs/2106.09685): each [projection](crate::blocks::Role), `[inputs, outputs]`, gains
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

    /// Under LoRA, also trains the weights that match one of these in full, such as `embedding`, `head` or `*norm`.
    /// New special tokens need the first two.
    pub fn with_trained_in_full(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { in_full: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Whether LoRA leaves out what PEFT refuses, so that the [`Adapter`](crate::checkpoints::Adapter) can be exported.
    /// That is Mamba2's output projection, in Mamba2, Nemotron-H and Falcon-H1 models. The default is `false`.
    pub fn with_peft_targets(self, has_peft_targets: bool) -> Self {
        Self { has_peft_targets, ..self }
    }

    /// Prepares a model for training, without changing what it computes. The seed draws LoRA's start
    /// values, and any earlier adapters are merged. Weights that are to learn become f32. A pattern that matches nothing is an error.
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
        let in_full = self.choose_in_full(&model)?;
        let chosen = self.choose(&model, &in_full)?;
        let init = Init::seeded(seed, &device);
        Ok(model.apply_reparameterization(Preparation { method: self.method, chosen, in_full, init }))
    }

    /// What LoRA has learnt in a model that this has [prepared](Self::apply), such as a trainer's.
    pub fn adapter_of(&self, model: &LanguageModel) -> Result<checkpoints::Adapter, Error> {
        let Method::Lora { rank, alpha } = self.method else {
            return Err(Error::unsupported(NAME, "only LoRA has an adapter"));
        };
        checkpoints::Adapter::of(model, alpha / rank as f64)
    }

    /// The number of parameters that would learn in this model, without start states. It reads no weight.
    pub(crate) fn trainable_parameters(&self, model: &LanguageModel) -> Result<usize, Error> {
        if self.method == Method::StartStates {
            return Ok(0);
        }
        let in_full = self.choose_in_full(model)?;
        let chosen = self.choose(model, &in_full)?;
        let count = |Weight { id, shape, .. }| match self.method {
            Method::Lora { rank, .. } if chosen.contains(&id) => rank.saturating_mul(shape.iter().sum()),
            _ if chosen.contains(&id) || in_full.contains(&id) => shape.iter().product(),
            _ => 0,
        };
        Ok(names::list(model).into_iter().map(count).fold(0, usize::saturating_add))
    }

    /// As a run stores it. The patterns are joined, so that a resume can show how they differ.
    pub(crate) fn settings(&self) -> Value {
        let mut settings = json!(self.method);
        settings["only"] = json!(self.only.join(" "));
        settings["frozen"] = json!(self.frozen.join(" "));
        if !self.in_full.is_empty() {
            settings["in_full"] = json!(self.in_full.join(" "));
        }
        if self.has_peft_targets {
            settings["peft_targets"] = json!(true);
        }
        settings
    }

    fn choose_in_full(&self, model: &LanguageModel) -> Result<HashSet<ParamId>, Error> {
        let (weights, mut chosen) = (names::list(model), HashSet::new());
        for pattern in &self.in_full {
            let refuse =
                |needed: &str| Err(Error::invalid(NAME, "in_full", format!("has {pattern:?}"), needed));
            let mut ids = weights
                .iter()
                .filter(|weight| matches(pattern, &weight.name) && !model.is_tuned_state(weight.id))
                .map(|weight| weight.id)
                .peekable();
            match (self.method, ids.peek()) {
                (Method::Lora { .. }, Some(_)) => chosen.extend(ids),
                (Method::Lora { .. }, None)
                    if model.config().tied_head && matches(pattern, "head.weight") =>
                {
                    return refuse("`embedding`, which is this model's head too");
                }
                (Method::Lora { .. }, None) => {
                    return refuse("patterns that match some weight, such as `embedding`, `head` or `*norm`");
                }
                _ => return refuse("to be empty without LoRA"),
            }
        }
        Ok(chosen)
    }

    fn choose(&self, model: &LanguageModel, in_full: &HashSet<ParamId>) -> Result<HashSet<ParamId>, Error> {
        let (mut weights, peft_refuses) =
            (names::list(model), self.has_peft_targets.then(|| peft_refuses(model.config())));
        weights.retain(|Weight { id, name, shape, treatment }| match self.method {
            Method::Weights => true,
            Method::Lora { .. } => {
                treatment.takes_lora
                    && !in_full.contains(id)
                    && !peft_refuses.as_ref().is_some_and(|refuses| refuses(name, shape))
            }
            Method::StartStates => model.is_tuned_state(*id),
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
        let chosen = HashSet::from_iter(weights.iter().map(|weight| weight.id));
        if let Method::Lora { .. } = self.method {
            // Each place of a tied weight would get an adapter of its own.
            let mut seen = HashSet::new();
            let is_repeat = |weight: &Weight| chosen.contains(&weight.id) && !seen.insert(weight.id);
            if let Some(Weight { name, .. }) = names::list(model).into_iter().find(is_repeat) {
                let found = format!("ties `{name}` to another weight");
                return Err(Error::invalid(
                    NAME,
                    "model",
                    found,
                    "both left out, since LoRA would untie them",
                ));
            }
        }
        Ok(chosen)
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
        let lists = [("only", &self.only), ("but for", &self.frozen), ("and all of", &self.in_full)];
        let mut lists = lists.into_iter().filter(|(_, patterns)| !patterns.is_empty());
        lists.try_for_each(|(words, patterns)| write!(f, ", {words} {}", patterns.join(" ")))
    }
}

struct Preparation {
    method: Method,
    chosen: HashSet<ParamId>,
    in_full: HashSet<ParamId>,
    init: Init,
}

impl Reparameterizer for Preparation {
    type Reparam = Adapter;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Adapter>) {
        let learning = |param: Param<Tensor<D>>| match is_frozen_half(&param.base()) {
            true => param.map(|weight| weight.cast(DType::F32)).set_require_grad(true),
            false => param.set_require_grad(true),
        };
        match self.method {
            _ if self.in_full.contains(&param.id) => (learning(param), None),
            _ if !self.chosen.contains(&param.id) => (param.set_require_grad(false), None),
            Method::Lora { rank, alpha } => {
                let adapter = Adapter::new(&mut self.init, param.shape().dims(), rank, alpha / rank as f64);
                (param.set_require_grad(false), Some(adapter))
            }
            Method::Weights | Method::StartStates => (learning(param), None),
        }
    }
}
