//! The files that accompany a model's weights: its tokenizer, chat template and end tokens.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

use super::{CONFIG_FILE, CheckpointError, invalid, io_error, json, open::Checkpoint, write_whole};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// What `Tokenizer::save` says of the tokenizer.
pub(crate) const TOKENIZER_META: &str = "tokenizer.meta.json";
/// The `config.json` of the model that a run started from, since the run's own holds no `CARRIED_SETTINGS`.
pub(crate) const BASE_CONFIG: &str = "base_config.json";
const SMALL_FILES: [&str; 7] = [
    TOKENIZER_CONFIG,
    TOKENIZER_META,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];
const VOCABULARY_FILES: [&str; 8] = [
    TOKENIZER,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "rwkv_vocab.txt",
    "rwkv_vocab_v20230424.txt",
    // transformers has no tokenizer for RWKV's vocabulary, so its `tokenizer_config.json` names one of these.
    "hf_rwkv_tokenizer.py",
    "tokenization_rwkv7.py",
];
/// The settings of transformers' `config.json` that are no part of a `LanguageModelConfig`.
const CARRIED_SETTINGS: [&str; 4] =
    ["bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings"];

pub(super) fn locate(checkpoint: &Checkpoint) -> Result<PathBuf, CheckpointError> {
    let has_config = checkpoint.get(CONFIG_FILE)?.is_some();
    if !has_config && !checkpoint.source.is_local() && !crate::source::is_weights(checkpoint.name) {
        return Err(invalid(checkpoint.name)(checkpoint.source.lacks(CONFIG_FILE)));
    }
    SMALL_FILES.into_iter().chain([BASE_CONFIG]).try_for_each(|file| checkpoint.get(file).map(drop))?;
    Ok(checkpoint.source.folder())
}

/// Copies them to `folder`, and returns the settings that an exported `config.json` should keep.
pub(super) fn carry(checkpoint: &Checkpoint, folder: &Path) -> Result<Map<String, Value>, CheckpointError> {
    for file in SMALL_FILES.into_iter().chain(VOCABULARY_FILES) {
        if let Some(path) = checkpoint.get(file)? {
            write_whole(&folder.join(file), File::open(&path).map_err(io_error(&path))?)?;
        }
    }
    let read = |file| checkpoint.get(file)?.map_or(Ok(Value::Null), |path| json::read(&path));
    let mut settings = Map::new();
    for config in [read(BASE_CONFIG)?, read(CONFIG_FILE)?] {
        let config = config.get("text_config").unwrap_or(&config);
        let kept = |key: &str| Some((key.to_owned(), config.get(key)?.clone()));
        settings.extend(CARRIED_SETTINGS.into_iter().filter_map(kept));
    }
    let end = read(TOKENIZER_META)?["end_token"].clone();
    if end.is_null() {
        return Ok(settings);
    }

    // transformers does not read our file, so it learns the end token from its own.
    for key in ["bos_token_id", "eos_token_id"] {
        if settings.get(key).is_none_or(Value::is_null) {
            settings.insert(key.into(), end.clone());
        }
    }
    if let Some(name) = token_name(&read(TOKENIZER)?, &end) {
        let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "eos_token": name });
        if let Value::Object(stated) = read(TOKENIZER_CONFIG)? {
            stated.into_iter().for_each(|(key, value)| config[key] = value);
        }
        write_whole(&folder.join(TOKENIZER_CONFIG), json::pretty(&config).as_bytes())?;
    }
    Ok(settings)
}

fn token_name<'a>(tokenizer: &'a Value, id: &Value) -> Option<&'a str> {
    let mut added = tokenizer["added_tokens"].as_array().into_iter().flatten();
    match (added.find(|token| token["id"] == *id), &tokenizer["model"]["vocab"]) {
        (Some(token), _) => token["content"].as_str(),
        (None, Value::Object(ids)) => ids.iter().find(|(_, found)| *found == id).map(|(name, _)| &**name),
        (None, scored_names) => scored_names[id.as_u64()? as usize][0].as_str(),
    }
}
