//! A `tokenizer.json`, run by Hugging Face's own crate.

use std::path::Path;

use serde_json::Value;

use super::{
    MAX_VOCABULARY, Model, amendments,
    saved::Kind,
    settings::{ADDED_TOKENS, CONFIG_FILE, OLDER_FILES, Settings, content, read_object},
};
use crate::{
    data::error::{DataError, Result},
    durable::folder_of,
};

const VERSION: &str = "1.0";
/// The end token is the first of these that a tokenizer has, unless its configuration names one.
const END_TOKENS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<|eos|>", "[EOS]", "[SEP]"];
/// These would cut documents short, fill them up, or give other tokens each time.
const CLEARED_SETTINGS: [&str; 3] = ["/truncation", "/padding", "/model/dropout"];

pub struct HuggingFace {
    text: String,
    /// The text before the files beside it had their say, if they changed it.
    unamended: Option<String>,
    inner: tokenizers::Tokenizer,
    vocabulary: usize,
    end: u32,
    /// Whether each character of a token's name stands for one byte.
    is_byte_level: bool,
}

impl HuggingFace {
    /// Also takes what the files beside `path` say.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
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
        let (settings, mut text, mut unamended) = (Settings::read(folder_of(path))?, json.to_string(), None);
        let is_respaced = json.is_object() && amendments::set_prefix_space(&mut json, &settings);
        let mut inner = build(path, &if is_respaced { json.to_string() } else { text.clone() })?;
        refuse_unknown_end(path, &inner, &settings)?;
        let missing = amendments::missing_tokens(&inner, &settings, folder_of(path))?;
        if is_respaced || !missing.is_empty() {
            inner.add_tokens(missing).map_err(|error| not_a_tokenizer(path, &error.to_string()))?;
            json["added_tokens"] = amendments::added_tokens(&inner);
            json.sort_all_objects();
            unamended = Some(std::mem::replace(&mut text, json.to_string()));
        }
        let mut names = content(settings.get("eos_token")).into_iter().chain(END_TOKENS);
        let end = names.find_map(|name| inner.token_to_id(name)).ok_or_else(|| {
            let reason =
                "has no usual end token: name one as `eos_token` in a tokenizer_config.json beside it";
            DataError::invalid(path, reason)
        })?;
        let splits_special_tokens = settings.get("split_special_tokens") == true;
        Ok(Self { unamended, ..Self::new(path, text, inner, end, splits_special_tokens)? })
    }

    /// Takes the text as it is, since parsing and writing it again could round its numbers.
    pub fn saved(path: &Path, text: String, end: u32, splits_special_tokens: bool) -> Result<Self> {
        let inner = build(path, &text)?;
        Self::new(path, text, inner, end, splits_special_tokens)
    }

    fn new(
        path: &Path,
        text: String,
        mut inner: tokenizers::Tokenizer,
        end: u32,
        splits_special_tokens: bool,
    ) -> Result<Self> {
        inner.set_encode_special_tokens(splits_special_tokens);
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        if vocabulary > MAX_VOCABULARY {
            let reason = format!("has token {}, past the limit of {MAX_VOCABULARY} tokens", vocabulary - 1);
            return Err(DataError::invalid(path, reason));
        }
        let is_byte_level = serde_json::to_string(&inner.get_pre_tokenizer())
            .is_ok_and(|steps| steps.contains(r#""type":"ByteLevel""#));
        Ok(Self { text, unamended: None, end, inner, vocabulary, is_byte_level })
    }
}

impl Model for HuggingFace {
    fn kind(&self) -> Kind {
        Kind::HuggingFace
    }

    fn text(&self) -> &str {
        &self.text
    }

    fn unamended_text(&self) -> &str {
        self.unamended.as_deref().unwrap_or(&self.text)
    }

    fn splits_special_tokens(&self) -> bool {
        self.inner.get_encode_special_tokens()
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

fn build(path: &Path, text: &str) -> Result<tokenizers::Tokenizer> {
    serde_json::from_str(text).map_err(|error| {
        // The place is one in the rewritten text.
        not_a_tokenizer(path, error.to_string().split(" at line ").next().unwrap_or_default())
    })
}

/// transformers would give such an end token a new number, which no model has learnt.
fn refuse_unknown_end(path: &Path, inner: &tokenizers::Tokenizer, settings: &Settings) -> Result<()> {
    let Some(name) = content(settings.get("eos_token")) else { return Ok(()) };
    let mut numbered = settings.get(ADDED_TOKENS).as_object().into_iter().flatten();
    let older =
        || read_object(&path.with_file_name(OLDER_FILES[1])).is_ok_and(|tokens| tokens.contains_key(name));
    if inner.token_to_id(name).is_some() || numbered.any(|(_, token)| content(token) == Some(name)) || older()
    {
        return Ok(());
    }
    let reason = format!("its `eos_token`, {name}, is not a token of {}", path.display());
    Err(DataError::invalid(&path.with_file_name(CONFIG_FILE), reason))
}

fn not_a_tokenizer(path: &Path, cause: &str) -> DataError {
    DataError::invalid(path, format!("is not a tokenizer.json: {cause:.300}"))
}
