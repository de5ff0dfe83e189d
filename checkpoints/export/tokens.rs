//! Tells other tools where an exported model's texts start and end, in the files that they read.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Map, Value, json};

use crate::{
    checkpoints::{
        CheckpointError, invalid, io_error, json,
        sidecars::{self, GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, TOKENIZER_META, read},
    },
    data::{ChatTemplate, Tokenizer},
    durable::write_whole,
};

const START: &str = "bos_token_id";
const END: &str = "eos_token_id";
const STOP_STRINGS: &str = "stop_strings";

/// Completes the files in `folder`, and the `settings` for its `config.json`. `ends` are the end tokens that
/// the source's files name. `learnt_texts` says that the model needs its start token even if it has a template.
pub(super) fn describe(
    folder: &Path,
    mut ends: BTreeSet<u32>,
    learnt_texts: bool,
    settings: &mut Map<String, Value>,
) -> Result<(), CheckpointError> {
    let is_trained_here = folder.join(TOKENIZER_META).exists();
    let tokenizer = match Tokenizer::open(folder) {
        Ok(tokenizer) => tokenizer,
        Err(error) if is_trained_here && cfg!(feature = "tokenizers") => {
            return Err(sidecars::from_data(error));
        }
        // Other tools may still read the files that have been copied.
        Err(_) => return Ok(()),
    };
    let template = ChatTemplate::open(folder).ok().flatten();
    let framing = template.as_ref().map(|template| template.framing(&tokenizer)).transpose();
    let unknown = |error: &_| log::warn!("the export cannot say where an answer ends: {error}");
    let framing = framing.inspect_err(unknown).ok().flatten().unwrap_or_default();

    let mut generation = Map::new();
    if is_trained_here {
        // A template writes its own start.
        let frames_texts = template.is_none() || learnt_texts;
        if frames_texts || settings.get(START).is_none_or(Value::is_null) {
            settings.insert(START.into(), tokenizer.start_token().into());
        }
        if settings.get(END).is_none_or(Value::is_null) {
            settings.insert(END.into(), tokenizer.end_token().into());
        }
        generation.extend(frames_texts.then(|| (START.into(), settings[START].clone())));
        describe_tokenizer(folder, &tokenizer, frames_texts)?;
    }
    // transformers' `generate` demands the tokenizer along with stop strings, so they are given only where an
    // answer could pass every end token.
    let needs_string = if is_trained_here { !framing.is_end_added } else { framing.end_token.is_none() };
    generation.extend(
        framing.stop_string.filter(|_| needs_string).map(|stop| (STOP_STRINGS.into(), json!([stop]))),
    );
    ends.extend([tokenizer.end_token()].into_iter().chain(framing.end_token));
    complete_generation_config(folder, settings, ends, generation)
}

/// transformers takes these from `generation_config.json` alone, or without that file from `config.json`. The
/// file is written only if it would otherwise miss something.
fn complete_generation_config(
    folder: &Path,
    settings: &Map<String, Value>,
    ends: BTreeSet<u32>,
    mut additions: Map<String, Value>,
) -> Result<(), CheckpointError> {
    let path = folder.join(GENERATION_CONFIG);
    let stated = match read(folder, GENERATION_CONFIG)? {
        Value::Object(stated) => stated,
        _ => settings.clone().into_iter().filter(|(key, _)| key.ends_with("_token_id")).collect(),
    };
    let mut listed = sidecars::tokens(stated.get(END).unwrap_or(&Value::Null)).map_err(invalid(&path))?;
    let missing = Vec::from_iter(ends.into_iter().filter(|end| !listed.contains(end)));
    if !missing.is_empty() {
        listed.extend(missing);
        additions.insert(END.into(), listed.into());
    }
    if let (Some(Value::Array(added)), Some(own)) =
        (additions.get_mut(STOP_STRINGS), stated.get(STOP_STRINGS))
    {
        let own = own.as_array().cloned().unwrap_or_else(|| vec![own.clone()]);
        *added = own
            .iter()
            .filter(|stop| stop.is_string() && !added.contains(stop))
            .chain(&*added)
            .cloned()
            .collect();
    }
    let mut config = stated.clone();
    config.extend(additions);
    if config == stated {
        return Ok(());
    }
    // With this mark, transformers may prefer the tokens in `config.json`.
    config.remove("_from_model_config");
    write_json(&path, &config.into())
}

/// transformers does not read our description of the tokenizer, so its own files must say the same.
fn describe_tokenizer(
    folder: &Path,
    tokenizer: &Tokenizer,
    frames_texts: bool,
) -> Result<(), CheckpointError> {
    let mut vocabulary = read(folder, TOKENIZER)?;
    let [start, end] = [tokenizer.start_token(), tokenizer.end_token()];
    let (Some(start_name), Some(end_name)) = (token_name(&vocabulary, start), token_name(&vocabulary, end))
    else {
        return Ok(());
    };
    let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_name });
    // A template would begin to write a start token that it is told of.
    if start != end && !folder.join(TEMPLATE).exists() {
        config["bos_token"] = start_name.clone().into();
    }
    if let Value::Object(stated) = read(folder, TOKENIZER_CONFIG)? {
        stated.into_iter().for_each(|(key, value)| config[key] = value);
    }
    if frames_texts && tokenizer.start_tokens() != [start] {
        vocabulary["post_processor"] = starting_with(&start_name, start);
        rewrite_vocabulary(folder, &vocabulary)?;
        // A class of its own, or these settings, would have transformers frame texts anew.
        config["tokenizer_class"] = "PreTrainedTokenizerFast".into();
        config["eos_token"] = end_name.into();
        if let Value::Object(config) = &mut config {
            config.retain(|key, _| !["add_bos_token", "add_eos_token"].contains(&&**key));
        }
    }
    write_json(&folder.join(TOKENIZER_CONFIG), &config)
}

/// llama.cpp's converter knows a tokenizer by the tokens that it gives a sample text, and so fails on one that has
/// gained a start token. It takes that token from a setting, which transformers ignores.
pub(super) fn adapt_to_llama_cpp(folder: &Path) -> Result<(), CheckpointError> {
    let (mut vocabulary, mut config) = (read(folder, TOKENIZER)?, read(folder, TOKENIZER_CONFIG)?);
    let end = config["eos_token"].as_str().unwrap_or_default();
    let token = vocabulary["post_processor"]["special_tokens"][end]["ids"][0].as_u64();
    if token.is_none_or(|token| vocabulary["post_processor"] != starting_with(end, token as u32)) {
        return Ok(());
    }
    (vocabulary["post_processor"], config["add_bos_token"]) = (Value::Null, true.into());
    rewrite_vocabulary(folder, &vocabulary)?;
    write_json(&folder.join(TOKENIZER_CONFIG), &config)?;
    // So that our own `generate` still begins with that token.
    Tokenizer::open(folder).map_or(Ok(()), |tokenizer| tokenizer.save(folder)).map_err(sidecars::from_data)
}

/// Our description of the tokenizer goes: the other files say all that it did, and its fingerprint no longer holds.
fn rewrite_vocabulary(folder: &Path, vocabulary: &Value) -> Result<(), CheckpointError> {
    let meta = folder.join(TOKENIZER_META);
    write_whole(&folder.join(TOKENIZER), vocabulary.to_string().as_bytes())?;
    if meta.exists() { fs::remove_file(&meta).map_err(io_error(&meta)) } else { Ok(()) }
}

/// The post-processor that puts a token before each text.
fn starting_with(name: &str, token: u32) -> Value {
    let text = |id: &str, type_id: u8| {
        [
            json!({"SpecialToken": {"id": name, "type_id": type_id}}),
            json!({"Sequence": {"id": id, "type_id": type_id}}),
        ]
    };
    json!({
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": ([text("A", 0), text("B", 1)].concat()),
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
    })
}

fn token_name(vocabulary: &Value, token: u32) -> Option<String> {
    let mut added = vocabulary["added_tokens"].as_array().into_iter().flatten();
    let name = match (added.find(|added| added["id"] == token), &vocabulary["model"]["vocab"]) {
        (Some(added), _) => added["content"].as_str(),
        (None, Value::Object(ids)) => ids.iter().find(|(_, id)| **id == token).map(|(name, _)| &**name),
        (None, scored_names) => scored_names[token as usize][0].as_str(),
    };
    name.map(Into::into)
}

fn write_json(path: &Path, value: &Value) -> Result<(), CheckpointError> {
    Ok(write_whole(path, json::pretty(value).as_bytes())?)
}
