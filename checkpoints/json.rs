//! JSON as Python writes it.

use std::{fs::File, io::Read, path::Path};

use serde_json::Value;

use super::{CheckpointError, invalid, io_error};
use crate::hub::refuse_lfs_pointer;

/// Several times the largest index of shards in use.
const MAX_BYTES: u64 = 64 << 20;
/// transformers writes a number that JSON lacks as an object with this key. Python writes it bare.
const FLOAT_KEY: &str = "__float__";
const BARE_FLOATS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

pub(crate) fn read(path: &Path) -> Result<Value, CheckpointError> {
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut text))
        .map_err(io_error(path))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(invalid(path)(format!("is past the limit of {} MiB", MAX_BYTES >> 20)));
    }
    parse(&text).map_err(invalid(path))
}

pub(super) fn parse(text: &[u8]) -> Result<Value, String> {
    refuse_lfs_pointer(text)?;
    // Some editors add a byte-order mark.
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(&with_floats_wrapped(text)).map_err(|error| format!("is not JSON: {error}"))
}

pub(super) fn pretty(value: &Value) -> String {
    format!("{value:#}\n")
}

/// A number, which may be infinite.
pub(super) fn float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value[FLOAT_KEY].as_str()?.parse().ok())
}

fn with_floats_wrapped(mut rest: &[u8]) -> Vec<u8> {
    let (mut wrapped, mut is_quoted) = (Vec::with_capacity(rest.len()), false);
    while let Some(&byte) = rest.first() {
        if !is_quoted && let Some(word) = BARE_FLOATS.iter().find(|word| rest.starts_with(word.as_bytes())) {
            wrapped.extend(format!(r#"{{"{FLOAT_KEY}":"{word}"}}"#).bytes());
            rest = &rest[word.len()..];
            continue;
        }
        is_quoted ^= byte == b'"';
        let (taken, left) = rest.split_at(if byte == b'\\' { rest.len().min(2) } else { 1 });
        wrapped.extend(taken);
        rest = left;
    }
    wrapped
}
