//! What a checkpoint's files say about where texts start and end.

use std::path::Path;

use serde_json::Value;

use crate::{
    checkpoints::{BASE_CONFIG, CONFIG_FILE, CheckpointError, FORMAT, TOKENIZER_META, invalid, read_json},
    data::Tokenizer,
    models::{Architecture, LanguageModel},
};

const GENERATION_FILE: &str = "generation_config.json";
/// Where a configuration names its end tokens. A multimodal model's text model has its own.
const END_SETTINGS: [&str; 2] = ["/eos_token_id", "/text_config/eos_token_id"];
const RWKV_START: u32 = 0;

/// The tokens that a checkpoint's model has seen before and after each text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecialTokens {
    start: Vec<u32>,
    ends: Vec<u32>,
}

impl SpecialTokens {
    /// Reads them from the folder that [`checkpoints::locate`](crate::checkpoints::locate) gives for the model.
    pub fn open(
        folder: impl AsRef<Path>,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
    ) -> Result<Self, CheckpointError> {
        let folder = folder.as_ref();
        // An export has another format, but keeps our description of its tokenizer.
        let (mut ends, mut is_ours) = (vec![tokenizer.end_token()], folder.join(TOKENIZER_META).exists());
        for file in [GENERATION_FILE, CONFIG_FILE, BASE_CONFIG] {
            let path = folder.join(file);
            let settings = if path.exists() { read_json(&path)? } else { Value::Null };
            is_ours |= settings["format"] == FORMAT;
            for setting in END_SETTINGS.iter().filter_map(|name| settings.pointer(name)) {
                ends.extend(tokens(setting).map_err(invalid(&path))?);
            }
        }
        ends.sort_unstable();
        ends.dedup();
        let start = match (is_ours, model.config().architecture) {
            (true, _) => vec![tokenizer.end_token()],
            (false, Architecture::Rwkv7) => vec![RWKV_START],
            (false, _) => tokenizer.start_tokens(),
        };
        Ok(Self { start, ends })
    }

    /// For a conversation. The template writes its own start, and the token with which it closes an answer
    /// becomes an end: the first special token after the answer, or else the only token there.
    pub fn for_chat(
        mut self,
        template: &crate::data::ChatTemplate,
        tokenizer: &Tokenizer,
    ) -> Result<Self, crate::data::DataError> {
        use crate::data::Message;

        let answered = |answer| {
            template.encode(
                tokenizer,
                &[Message::new("user", "Ready?"), Message::new("assistant", answer)],
                false,
            )
        };
        let (yes, no) = (answered("Yes")?, answered("No")?);
        let shared = yes.iter().rev().zip(no.iter().rev()).take_while(|(yes, no)| yes == no).count();
        let end = match &yes[yes.len() - shared..] {
            [only] => Some(only),
            closing => closing.iter().find(|&&token| tokenizer.is_special(token)),
        };
        self.ends.extend(end.filter(|end| !self.ends.contains(end)));
        Ok(Self { start: Vec::new(), ..self })
    }

    /// What goes before a text: the end token for a model that this crate trained, token 0 for a published
    /// RWKV-7, and otherwise whatever the tokenizer adds, which is often nothing.
    pub fn start(&self) -> &[u32] {
        &self.start
    }

    /// The tokenizer's end token, and each `eos_token_id` of `generation_config.json`, `config.json` and a
    /// fine-tuned run's `base_config.json`.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }
}

fn tokens(setting: &Value) -> Result<Vec<u32>, String> {
    let items = match setting {
        Value::Null => &[][..],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    };
    let tokens: Option<_> = items.iter().map(|item| item.as_u64()?.try_into().ok()).collect();
    tokens.ok_or_else(|| {
        format!("`eos_token_id` is {setting}, but needs to be a token's number or a list of them")
    })
}
