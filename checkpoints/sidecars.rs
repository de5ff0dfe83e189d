//! The sidecar files beside a model's weights: its tokenizer, its chat template, and its start and end tokens.

use std::{
    collections::BTreeSet,
    ops::Range,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{CONFIG_FILE, CheckpointError, config::FORMAT, invalid, json, open::Checkpoint};
use crate::{
    data::{DataError, Tokenizer},
    hub::{PTH_EXTENSIONS, has_extension, is_weights},
};

pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// What `Tokenizer::save` says of the tokenizer.
pub(crate) const TOKENIZER_META: &str = "tokenizer.meta.json";
pub(super) const RWKV_VOCABULARY: &str = "rwkv_vocab_v20230424.txt";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
/// The `config.json` of the model that a run started from, since the run's own names no tokens.
pub(crate) const BASE_CONFIG: &str = "base_config.json";
/// Says that a run which keeps a chat template learnt from texts behind the start token all the same.
pub(super) const TEXT_START: &str = "text_start.json";
/// The small files that say how to use a vocabulary.
pub(super) const TOKENIZER_SETTINGS: [&str; 6] = [
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];
pub(super) const VOCABULARY_FILES: [&str; 9] = [
    TOKENIZER_META,
    TOKENIZER,
    "rwkv_vocab.txt",
    RWKV_VOCABULARY,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    // transformers has no tokenizer for RWKV's vocabulary, so its `tokenizer_config.json` names one of these.
    "hf_rwkv_tokenizer.py",
    "tokenization_rwkv7.py",
];
/// Those among them that hold a vocabulary which `Tokenizer::open` reads.
const READABLE_VOCABULARIES: Range<usize> = 1..4;
/// Where a configuration names its end tokens. A multimodal model's text model has its own.
const END_SETTINGS: [&str; 2] = ["/eos_token_id", "/text_config/eos_token_id"];

/// Every file that may be read beside a model's weights.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let others = [CONFIG_FILE, GENERATION_CONFIG, BASE_CONFIG, TEXT_START];
    others.into_iter().chain(TOKENIZER_SETTINGS).chain(VOCABULARY_FILES)
}

pub(super) fn locate(checkpoint: &Checkpoint) -> Result<PathBuf, CheckpointError> {
    checkpoint.refuse_adapter()?;
    let has_config = checkpoint.get(CONFIG_FILE)?.is_some();
    if !has_config && !checkpoint.source.is_local() && !is_weights(checkpoint.name) {
        return Err(invalid(checkpoint.name)(checkpoint.source.lacks(CONFIG_FILE)));
    }
    for file in TOKENIZER_SETTINGS.into_iter().chain([TOKENIZER_META, GENERATION_CONFIG, BASE_CONFIG]) {
        checkpoint.get(file)?;
    }
    Ok(checkpoint.source.folder())
}

/// The tokenizer to use with a model, and whether it is the model's own.
pub(super) fn tokenizer(
    checkpoint: &Checkpoint,
    named: Option<Tokenizer>,
) -> Result<(Tokenizer, bool), CheckpointError> {
    let folder = locate(checkpoint)?;
    // A download that fails must not pass for a model without a tokenizer.
    let is_saved = folder.join(TOKENIZER_META).exists();
    for file in &VOCABULARY_FILES[READABLE_VOCABULARIES] {
        // The description of a saved tokenizer may name any of them.
        if checkpoint.get(file)?.is_some() && !is_saved {
            break;
        }
    }
    let own = if is_saved { Tokenizer::load(&folder) } else { Tokenizer::open(checkpoint.name) };
    let (tokenizer, is_own) = match (own, named) {
        (own, None) => (own.map_err(from_data)?, true),
        (Ok(own), Some(named)) if own.has_tokens_of(&named) => (own, true),
        // A lone file of weights may lie beside any tokenizer.
        (Ok(_), Some(named)) if !is_weights(checkpoint.name) => {
            return Err(invalid(checkpoint.name)(format!(
                "has its own tokenizer, which differs from {named}"
            )));
        }
        (_, Some(named)) => (named, false),
    };
    // Only RWKV-LM's checkpoints have no configuration.
    let config = read(&folder, CONFIG_FILE)?;
    let is_published_rwkv = !(is_saved && is_own)
        && (has_extension(checkpoint.name, &PTH_EXTENSIONS)
            || config.is_null()
            || config["model_type"] == "rwkv7");
    Ok((if is_published_rwkv { tokenizer.for_published_rwkv() } else { tokenizer }, is_own))
}

/// The token behind which this crate trained the model in `folder`, unless another library trained it.
pub(crate) fn trained_start(folder: &Path, tokenizer: &Tokenizer) -> Result<Option<u32>, CheckpointError> {
    // An export has another format, but may keep our description of its tokenizer.
    let meta = read(folder, TOKENIZER_META)?;
    let describes_it = meta["fingerprint"]
        .as_str()
        .is_some_and(|saved| Tokenizer::agree_but_for_start([saved, tokenizer.fingerprint()]));
    if describes_it {
        return Ok(Some(token(&meta["start_token"]).unwrap_or(tokenizer.end_token())));
    }
    let is_ours = !meta.is_null() || read(folder, CONFIG_FILE)?["format"] == FORMAT;
    Ok(is_ours.then(|| tokenizer.start_token()))
}

/// Every `eos_token_id` that the folder's configurations name.
pub(crate) fn end_tokens(folder: &Path) -> Result<BTreeSet<u32>, CheckpointError> {
    let mut ends = BTreeSet::new();
    for file in [GENERATION_CONFIG, CONFIG_FILE, BASE_CONFIG] {
        let settings = read(folder, file)?;
        for setting in END_SETTINGS.iter().filter_map(|name| settings.pointer(name)) {
            ends.extend(tokens(setting).map_err(invalid(&folder.join(file)))?);
        }
    }
    Ok(ends)
}

/// The tokens of an `eos_token_id`.
pub(super) fn tokens(setting: &Value) -> Result<Vec<u32>, String> {
    let items = match setting {
        Value::Null => &[][..],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    };
    items.iter().map(token).collect::<Option<_>>().ok_or_else(|| {
        format!("`eos_token_id` is {setting}, but needs to be a token's number or a list of them")
    })
}

/// A JSON file of the folder. One that is absent counts as `null`.
pub(crate) fn read(folder: &Path, file: &str) -> Result<Value, CheckpointError> {
    let path = folder.join(file);
    if path.exists() { json::read(&path) } else { Ok(Value::Null) }
}

/// The same message, as a checkpoint's error.
pub(super) fn from_data(error: DataError) -> CheckpointError {
    match error {
        DataError::Io { path, error } => CheckpointError::Io { path, error },
        DataError::Invalid { path, place, reason } => {
            invalid(&path)(place.map_or(reason.clone(), |place| format!("{place}: {reason}")))
        }
        DataError::Unusable { name, reason } => invalid(name.as_ref())(reason),
    }
}

fn token(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
