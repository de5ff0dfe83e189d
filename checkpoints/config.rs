//! `config.json`. Errors are the reason alone, and the caller adds the path.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::models::LanguageModelConfig;

const FORMAT: &str = "burn-recurrent";
const FORMAT_VERSION: u64 = 1;
/// serde_json may read a float back a few units in the last place from what it wrote.
const FLOAT_TOLERANCE: f64 = 1e-12;
const ONLY_STRING_KEYS: &str = "a configuration has only strings as keys";

#[derive(Serialize, Deserialize)]
struct Contents {
    format: String,
    format_version: u64,
    model: LanguageModelConfig,
}

pub(super) fn encode(model: &LanguageModelConfig) -> String {
    let contents = Contents { format: FORMAT.into(), format_version: FORMAT_VERSION, model: model.clone() };
    serde_json::to_string_pretty(&contents).expect(ONLY_STRING_KEYS) + "\n"
}

pub(super) fn decode(text: &[u8]) -> Result<LanguageModelConfig, String> {
    // Some editors add a byte-order mark.
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let found: Value = serde_json::from_slice(text).map_err(|error| format!("is not JSON: {error}"))?;
    if found["format"] != FORMAT {
        return Err(format!("`format` is {}, but needs to be \"{FORMAT}\"", found["format"]));
    }
    if found["format_version"] != FORMAT_VERSION {
        let version = &found["format_version"];
        return Err(format!("`format_version` is {version}, but this release reads only {FORMAT_VERSION}"));
    }
    // Burn's `#[config(default)]` does not apply on reading. A setting that a later release adds gets
    // its default here: insert the value that keeps the old behaviour into `found`, and read from that.
    let contents: Contents = serde_json::from_slice(text).map_err(|error| error.to_string())?;
    let understood = serde_json::to_value(&contents).map_err(|error| error.to_string())?;
    if let Some(key) = unknown_key(&found, &understood) {
        return Err(format!("has the unknown setting `{key}`"));
    }
    contents.model.validate().map_err(|error| error.to_string())?;
    Ok(contents.model)
}

/// Whether the file is that of a model with this configuration.
pub(super) fn describes(text: &[u8], model: &LanguageModelConfig) -> bool {
    let json = |model: &LanguageModelConfig| serde_json::to_value(model.resolved()).expect(ONLY_STRING_KEYS);
    decode(text).is_ok_and(|saved| is_same(&json(&saved), &json(model)))
}

fn is_same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Object(left), Value::Object(right)) => {
            left.keys().eq(right.keys())
                && left.values().zip(right.values()).all(|(left, right)| is_same(left, right))
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(|(left, right)| is_same(left, right))
        }
        _ => match left.as_f64().zip(right.as_f64()) {
            Some((left, right)) => (left - right).abs() <= FLOAT_TOLERANCE * right.abs(),
            None => left == right,
        },
    }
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
