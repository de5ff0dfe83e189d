//! What a checkpoint's files say about where texts start and end.

use std::path::Path;

use super::Reply;
use crate::{
    checkpoints::{CheckpointError, sidecars},
    data::{ChatTemplate, DataError, Framing, Tokenizer},
    models::{Architecture, LanguageModel},
};

/// The tokens that a checkpoint's model has seen before and after each text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecialTokens {
    start: Vec<u32>,
    ends: Vec<u32>,
    chat: Framing,
}

impl SpecialTokens {
    /// Reads them from the folder that [`checkpoints::locate`](crate::checkpoints::locate) gives for the model.
    pub fn open(
        folder: impl AsRef<Path>,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
    ) -> Result<Self, CheckpointError> {
        let folder = folder.as_ref();
        let mut ends = sidecars::end_tokens(folder)?;
        ends.insert(tokenizer.end_token());
        let start = match (sidecars::trained_start(folder, tokenizer)?, model.config().architecture) {
            (Some(start), _) => vec![start],
            (None, Architecture::Rwkv7) => vec![tokenizer.for_published_rwkv().start_token()],
            (None, _) => tokenizer.start_tokens(),
        };
        Ok(Self { start, ends: ends.into_iter().collect(), chat: Framing::default() })
    }

    /// For a conversation. The template writes its own start, and what it closes an answer with becomes an
    /// end: the first special token there, or else a [stop string](Self::stop_string).
    pub fn for_chat(mut self, template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<Self, DataError> {
        let chat = template.framing(tokenizer)?;
        self.ends.extend(chat.end_token.filter(|end| !self.ends.contains(end)));
        Ok(Self { start: Vec::new(), chat, ..self })
    }

    /// What goes before a text: the [start token](Tokenizer::start_token) of a model that this crate trained,
    /// and otherwise whatever the tokenizer adds. Where that is nothing, a published RWKV-7 gets token 0.
    pub fn start(&self) -> &[u32] {
        &self.start
    }

    /// The tokenizer's end token, and each `eos_token_id` of `generation_config.json`, `config.json` and a
    /// fine-tuned run's `base_config.json`.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    /// The text that ends an answer in a chat whose template closes it with no special token.
    pub fn stop_string(&self) -> Option<&str> {
        self.chat.stop_string.as_deref()
    }

    /// What cuts one sequence's text down to its answer. Outside a chat it leaves the text as it is.
    pub fn reply(&self) -> Reply {
        Reply::new(&self.chat.lead, self.stop_string())
    }
}
