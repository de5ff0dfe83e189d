use std::path::Path;

use serde_json::Value;

use super::Generator;
use crate::{
    Error,
    blocks::limits::Limits,
    checkpoints::{
        CheckpointError, invalid,
        sidecars::{self, GENERATION_CONFIG},
    },
    data::Tokenizer,
    models::{LanguageModel, ModelState},
};

/// The tokens that one sequence goes on from.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(super) tokens: Vec<u32>,
    /// Those that `state` has read, as far as they are known. The repetition penalty counts them too.
    pub(super) earlier_tokens: Vec<u32>,
    pub(super) seed: u64,
    pub(super) state: Option<ModelState>,
}

impl Prompt {
    /// At least one token, with whatever the model expects [before a text](super::SpecialTokens::start).
    pub fn new(tokens: impl Into<Vec<u32>>) -> Self {
        Self { tokens: tokens.into(), earlier_tokens: Vec::new(), seed: 0, state: None }
    }

    /// Sets this sequence's random draws, which no other shares in. The default is 0, so equal prompts
    /// need seeds of their own to differ.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Reads the tokens from this state of one sequence, such as a tuned one or the end of an earlier text.
    pub fn with_state(self, state: impl Into<Option<ModelState>>) -> Self {
        Self { state: state.into(), ..self }
    }
}

/// Says how tokens are drawn and when a sequence ends, and starts a [`Generator`].
///
/// The repetition penalty applies first, then the temperature, then top-k, then top-p, as in transformers.
#[derive(Clone, Debug)]
pub struct GenerationConfig {
    pub(super) max_tokens: usize,
    pub(super) temperature: f64,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: f64,
    pub(super) repetition_penalty: f64,
    pub(super) end_tokens: Vec<u32>,
    pub(super) banned_tokens: Vec<u32>,
    /// The tokenizer's, past which the model's rows are padding.
    pub(super) vocabulary: usize,
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    pub(super) replay: bool,
}

impl GenerationConfig {
    /// Draws up to this many tokens for each prompt, from the model's own distribution.
    pub fn new(max_tokens: usize) -> Self {
        Self {
            max_tokens,
            temperature: 1.0,
            top_k: None,
            top_p: 1.0,
            repetition_penalty: 1.0,
            end_tokens: Vec::new(),
            banned_tokens: Vec::new(),
            vocabulary: usize::MAX,
            replay: false,
        }
    }

    /// Ends a sequence at the tokenizer's end token, and never draws the rows that pad the model's
    /// vocabulary past the tokenizer's.
    pub fn with_tokenizer(self, tokenizer: &Tokenizer) -> Self {
        Self { vocabulary: tokenizer.vocabulary(), ..self }.with_end_tokens(&[tokenizer.end_token()])
    }

    /// Divides the logits. With 0 the likeliest token is taken, and the lowest of several.
    pub fn with_temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only from this many of the likeliest tokens.
    pub fn with_top_k(self, count: impl Into<Option<usize>>) -> Self {
        Self { top_k: count.into(), ..self }
    }

    /// Draws only from the fewest likeliest tokens whose probabilities add up to this.
    pub fn with_top_p(self, share: f64) -> Self {
        Self { top_p: share, ..self }
    }

    /// Divides the positive logits of tokens that the sequence has already, its prompt included, and multiplies
    /// the negative ones. The default is 1, which changes nothing.
    pub fn with_repetition_penalty(self, repetition_penalty: f64) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Takes `do_sample`, `temperature`, `top_k`, `top_p` and `repetition_penalty` from a model's
    /// `generation_config.json`, as far as it has them. [`checkpoints::locate`](crate::checkpoints::locate) gives the folder.
    pub fn with_settings_of(mut self, folder: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let path = folder.as_ref().join(GENERATION_CONFIG);
        let settings = sidecars::read(folder.as_ref(), GENERATION_CONFIG)?;
        let number = |key: &str| match &settings[key] {
            Value::Null => Ok(None),
            value => value.as_f64().filter(|&number| number >= 0.0).map(Some).ok_or_else(|| {
                invalid(&path)(format!(
                    "`{key}` is {:.100}, but needs to be a number that is not negative",
                    value.to_string()
                ))
            }),
        };
        self.temperature = if settings["do_sample"] == false {
            0.0
        } else {
            number("temperature")?.unwrap_or(self.temperature)
        };
        // vLLM's files have -1 for no limit, and transformers' have 0.
        if settings["top_k"] != -1 {
            self.top_k =
                number("top_k")?.map_or(self.top_k, |count| Some(count as usize).filter(|&count| count > 0));
        }
        self.top_p = number("top_p")?.unwrap_or(self.top_p);
        self.repetition_penalty = number("repetition_penalty")?.unwrap_or(self.repetition_penalty);
        self.validate().map_err(|error| invalid(&path)(error.to_string()))?;
        Ok(self)
    }

    /// Adds tokens that end a sequence.
    pub fn with_end_tokens(mut self, tokens: &[u32]) -> Self {
        self.end_tokens.extend(tokens);
        self
    }

    /// Adds tokens that are never drawn, even if they are end tokens.
    pub fn with_banned_tokens(mut self, tokens: &[u32]) -> Self {
        self.banned_tokens.extend(tokens);
        self
    }

    /// On a GPU, replays each round of new tokens as one graph. That is faster, and changes no
    /// token. It is off by default, because other threads' work on the GPU waits while a graph is recorded.
    pub fn with_replay(self, replay: bool) -> Self {
        Self { replay, ..self }
    }

    /// Refuses settings that make no sense.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("GenerationConfig");
        for (name, count) in [("max_tokens", self.max_tokens), ("top_k", self.top_k.unwrap_or(1))] {
            limits.require(name, count, count > 0, || "to be at least 1".into())?;
        }
        limits.not_negative("temperature", self.temperature)?;
        limits.positive("repetition_penalty", self.repetition_penalty)?;
        let is_share = self.top_p > 0.0 && self.top_p <= 1.0;
        limits.require("top_p", self.top_p, is_share, || "to be above 0 and at most 1".into())
    }

    /// Reads the prompts, which may differ in length, and returns what draws the tokens after them.
    pub fn start(
        &self,
        model: &LanguageModel,
        prompts: impl IntoIterator<Item = Prompt>,
    ) -> Result<Generator, Error> {
        self.validate()?;
        Generator::new(self, model, &Vec::from_iter(prompts))
    }
}
