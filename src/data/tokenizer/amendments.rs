//! Writes into a `tokenizer.json` what transformers takes from the files beside it, so that one file says all.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::settings::{ADDED_TOKENS, EXTRA_TOKENS, OLDER_FILES, Settings, content, read_object};
use crate::data::error::Result;

/// transformers builds these with byte-level splitting, and its own default for a leading space.
const BYTE_LEVEL_CLASSES: [&str; 4] =
    ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"];

/// Sets the space before a text as the tokenizer's class does. Returns whether that changed anything.
pub fn set_prefix_space(json: &mut Value, settings: &Settings) -> bool {
    let class = settings.get("tokenizer_class").as_str().unwrap_or_default().trim_end_matches("Fast");
    let adds_space = settings.get("add_prefix_space").as_bool();
    let before = ["normalizer", "pre_tokenizer"].map(|step| json[step].clone());
    if BYTE_LEVEL_CLASSES.contains(&class) {
        let steps = match json.get_mut("pre_tokenizer") {
            Some(step) if step["type"] == "ByteLevel" => std::slice::from_mut(step),
            step => {
                step.and_then(|it| it.get_mut("pretokenizers")?.as_array_mut()).map_or(&mut [][..], |it| it)
            }
        };
        for step in steps.iter_mut().filter(|step| step["type"] == "ByteLevel") {
            step["add_prefix_space"] = adds_space.unwrap_or(false).into();
        }
    } else if class == "LlamaTokenizer" && json["model"]["byte_fallback"] == true {
        let scheme = match (adds_space, settings.get("legacy").as_bool()) {
            (Some(false), _) => "never",
            (_, Some(true)) => "always",
            _ => "first",
        };
        json["normalizer"] = Value::Null;
        json["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    }
    before != ["normalizer", "pre_tokenizer"].map(|step| json[step].clone())
}

/// The added tokens that `tokenizer` lacks, or matches in another way, in the order in which they are numbered.
pub fn missing_tokens(
    tokenizer: &tokenizers::Tokenizer,
    settings: &Settings,
    folder: &Path,
) -> Result<Vec<AddedToken>> {
    let own = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
    let own = BTreeMap::from_iter(own.map(|token| (&*token.content, token)));
    let extra =
        EXTRA_TOKENS.iter().find_map(|name| settings.get(name).as_array().filter(|list| !list.is_empty()));
    let special = settings.named_tokens().map(|(_, token)| token).chain(extra.into_iter().flatten());
    let special = Vec::from_iter(special.filter_map(|token| parse(token, true)));

    let mut numbered = BTreeMap::new();
    if let Some(tokens) = settings.get(ADDED_TOKENS).as_object() {
        numbered
            .extend(tokens.iter().filter_map(|(id, token)| Some((id.parse().ok()?, parse(token, false)?))));
    } else {
        for (text, id) in read_object(&folder.join(OLDER_FILES[1]))? {
            let is_special = special.iter().any(|token| token.content == text);
            let id = id.as_u64().filter(|_| !own.contains_key(&*text));
            numbered.extend(id.map(|id| (id, AddedToken::from(text, is_special))));
        }
    }
    let matching = |token: &AddedToken| [token.single_word, token.lstrip, token.rstrip, token.normalized];
    let differs =
        |token: &AddedToken| own.get(&*token.content).is_none_or(|own| matching(own) != matching(token));
    let mut missing = Vec::from_iter(numbered.into_values().filter(differs));
    let mut known: HashSet<_> = missing.iter().map(|token| token.content.clone()).collect();
    let is_new =
        |token: &AddedToken| !own.contains_key(&*token.content) && known.insert(token.content.clone());
    missing.extend(special.into_iter().filter(is_new));
    Ok(missing)
}

/// The `added_tokens` of a `tokenizer.json`.
pub fn added_tokens(tokenizer: &tokenizers::Tokenizer) -> Value {
    let tokens = BTreeMap::from_iter(tokenizer.get_added_vocabulary().get_added_tokens_decoder());
    let entry = |(id, token): (&u32, &AddedToken)| {
        let mut entry = json!(token);
        entry["id"] = (*id).into();
        entry
    };
    tokens.into_iter().map(entry).collect()
}

fn parse(token: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| token[name].as_bool();
    let special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: content(token).filter(|text| !text.is_empty())?.into(),
        single_word: flag("single_word") == Some(true),
        lstrip: flag("lstrip") == Some(true),
        rstrip: flag("rstrip") == Some(true),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}
