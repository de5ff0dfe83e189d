//! Our own `config.json`. Errors are the reason alone, and the caller adds the path.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{differences::differences, json};
use crate::models::LanguageModelConfig;

pub(crate) const FORMAT: &str = "burn-recurrent";
const FORMAT_VERSION: u64 = 1;
/// These are left out when unset, so that a model which uses none has the same file in every release.
const OPTIONAL_SETTINGS: [&str; 7] = [
    "post_norm_blocks",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_multiplier",
    "heads",
    "gated_norm",
    "multipliers",
];
const ONLY_STRING_KEYS: &str = "a configuration has only strings as keys";

#[derive(Serialize, Deserialize)]
struct Contents {
    format: String,
    format_version: u64,
    model: LanguageModelConfig,
}

pub(super) fn encode(model: &LanguageModelConfig) -> String {
    let contents = Contents { format: FORMAT.into(), format_version: FORMAT_VERSION, model: model.clone() };
    let text = serde_json::to_string_pretty(&contents).expect(ONLY_STRING_KEYS) + "\n";
    // Burn's configurations cannot skip a field, and a `Value` would lose their order. The two indents are those of
    // the model's settings and of a block's.
    let unset =
        ["    ", "        "].map(|indent| OPTIONAL_SETTINGS.map(|key| format!("{indent}\"{key}\": null,\n")));
    text.split_inclusive('\n')
        .filter(|line| !unset.as_flattened().iter().any(|unset| unset == line))
        .collect()
}

pub(super) fn decode(found: &Value) -> Result<LanguageModelConfig, String> {
    if found["format"] != FORMAT {
        return Err(format!("`format` is {}, but needs to be \"{FORMAT}\"", found["format"]));
    }
    if found["format_version"] != FORMAT_VERSION {
        let version = &found["format_version"];
        return Err(format!("`format_version` is {version}, but this release reads only {FORMAT_VERSION}"));
    }
    // Burn's `#[config(default)]` does not apply on reading, so a new setting is an `Option` in `OPTIONAL_SETTINGS`.
    let contents = Contents::deserialize(found).map_err(|error| error.to_string())?;
    let understood = serde_json::to_value(&contents).map_err(|error| error.to_string())?;
    if let Some(key) = unknown_key(found, &understood) {
        return Err(format!("has the unknown setting `{key}`"));
    }
    contents.model.validate().map_err(|error| error.to_string())?;
    Ok(contents.model)
}

/// Whether the file is that of a model with this configuration.
pub(super) fn describes(text: &[u8], model: &LanguageModelConfig) -> bool {
    let plain = |model: &LanguageModelConfig| serde_json::to_value(model.resolved()).expect(ONLY_STRING_KEYS);
    json::parse(text)
        .and_then(|found| decode(&found))
        .is_ok_and(|saved| differences(&plain(&saved), &plain(model)).is_empty())
}

/// Burn's configurations ignore keys that they do not know, which would hide a misspelt setting.
fn unknown_key(found: &Value, understood: &Value) -> Option<String> {
    match found {
        Value::Object(entries) => entries.iter().find_map(|(key, value)| match understood.get(key) {
            Some(understood) => unknown_key(value, understood).map(|rest| format!("{key}.{rest}")),
            None => Some(key.clone()),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            unknown_key(item, &understood[index]).map(|rest| format!("{index}.{rest}"))
        }),
        _ => None,
    }
}
