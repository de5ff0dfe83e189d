//! A `tokenizer.json`, run by Hugging Face's own crate.

use std::path::Path;

use serde_json::Value;

use super::{MAX_VOCABULARY, Model, saved::Kind};
use crate::data::error::{DataError, Result};

const VERSION: &str = "1.0";
/// The end token is the first of these that a tokenizer has, unless its configuration names one.
const END_TOKENS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<|eos|>", "[EOS]", "[SEP]"];
/// These would cut documents short, fill them up, or give other tokens each time.
const CLEARED_SETTINGS: [&str; 3] = ["/truncation", "/padding", "/model/dropout"];

pub struct HuggingFace {
    text: String,
    inner: tokenizers::Tokenizer,
    vocabulary: usize,
    end: u32,
    /// Whether each character of a token's name stands for one byte.
    is_byte_level: bool,
}

impl HuggingFace {
    /// `config` is the path and the text of a `tokenizer_config.json`.
    pub fn parse(path: &Path, text: &str, config: Option<(&Path, &str)>) -> Result<Self> {
        let mut json: Value =
            serde_json::from_str(text).map_err(|error| not_a_tokenizer(path, &error.to_string()))?;
        if let Some(version) = json["version"].as_str().filter(|&version| version != VERSION) {
            let reason = format!(
                "is in format {version:.20}, but only {VERSION} can be read: use the file that the model was \
                 published with, or one saved by Python's `tokenizers` before 1.0"
            );
            return Err(DataError::invalid(path, reason));
        }
        for setting in CLEARED_SETTINGS {
            json.pointer_mut(setting).map(Value::take);
        }
        json.sort_all_objects();
        Self::with_end(path, json.to_string(), |inner| {
            if let Some((config_path, config)) = config
                && let Some(name) = configured_end(config_path, config)?
            {
                let reason = format!("its `eos_token`, {name}, is not a token of {}", path.display());
                return inner.token_to_id(&name).ok_or_else(|| DataError::invalid(config_path, reason));
            }
            END_TOKENS.iter().find_map(|name| inner.token_to_id(name)).ok_or_else(|| {
                let reason =
                    "has no usual end token: name one as `eos_token` in a tokenizer_config.json beside it";
                DataError::invalid(path, reason)
            })
        })
    }

    /// Takes the text as it is, since parsing and writing it again could round its numbers.
    pub fn with_end(
        path: &Path,
        text: String,
        find_end: impl FnOnce(&tokenizers::Tokenizer) -> Result<u32>,
    ) -> Result<Self> {
        let inner: tokenizers::Tokenizer = serde_json::from_str(&text).map_err(|error| {
            // The place is one in the rewritten text.
            not_a_tokenizer(path, error.to_string().split(" at line ").next().unwrap_or_default())
        })?;
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        if vocabulary > MAX_VOCABULARY {
            let reason = format!("has token {}, past the limit of {MAX_VOCABULARY} tokens", vocabulary - 1);
            return Err(DataError::invalid(path, reason));
        }
        let is_byte_level = serde_json::to_string(&inner.get_pre_tokenizer())
            .is_ok_and(|steps| steps.contains(r#""type":"ByteLevel""#));
        Ok(Self { text, end: find_end(&inner)?, inner, vocabulary, is_byte_level })
    }
}

impl Model for HuggingFace {
    fn kind(&self) -> Kind {
        Kind::HuggingFace
    }

    fn text(&self) -> &str {
        &self.text
    }

    fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    fn end_token(&self) -> u32 {
        self.end
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(self.inner.encode_fast(text, false).map_err(|error| error.to_string())?.get_ids().into())
    }

    fn decode(&self, tokens: &[u32]) -> String {
        self.inner.decode(tokens, false).unwrap_or_else(|_| char::REPLACEMENT_CHARACTER.into())
    }

    fn length(&self, token: u32) -> usize {
        let name = self.inner.id_to_token(token).unwrap_or_default();
        match () {
            _ if self.is_fallback_byte(token) => 1,
            _ if self.is_added(token) => name.len(),
            _ if self.is_byte_level => name.chars().count(),
            // Decoders treat a text's first token apart, as by dropping its space.
            _ => self.decode(&[token, token]).len().saturating_sub(self.decode(&[token]).len()),
        }
    }

    fn is_fallback_byte(&self, token: u32) -> bool {
        let name = self.inner.id_to_token(token).unwrap_or_default();
        name.len() == 6 && name.starts_with("<0x") && name.ends_with('>')
    }

    fn is_added(&self, token: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token)
    }

    fn start_tokens(&self) -> Vec<u32> {
        let Ok(framed) = self.inner.encode_fast("a", true) else { return Vec::new() };
        let added = framed.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
        framed.get_ids()[..added].into()
    }
}

fn configured_end(path: &Path, config: &str) -> Result<Option<String>> {
    let config: Value = serde_json::from_str(config).map_err(|error| DataError::invalid(path, error))?;
    let end = &config["eos_token"];
    Ok(end.as_str().or(end["content"].as_str()).map(Into::into))
}

fn not_a_tokenizer(path: &Path, cause: &str) -> DataError {
    DataError::invalid(path, format!("is not a tokenizer.json: {cause:.300}"))
}
