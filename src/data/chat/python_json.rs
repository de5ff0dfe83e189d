//! The `tojson` of chat templates is Python's `json.dumps`. Jinja's own escapes HTML and lacks its options.

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Kwargs, ValueKind},
};

use super::python_values::{Number, float_text};

const MAX_DEPTH: usize = 100;
const MAX_INDENT: usize = 64;
const BYTES_PER_FUEL: usize = 64;

pub fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|spaces| " ".repeat(spaces.min(MAX_INDENT)));
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| refusal("`separators` needs two strings"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let is_set = |name| options.get::<Option<bool>>(name).map(|flag| flag == Some(true));
    let (is_ascii, sorts_keys) = (is_set("ensure_ascii")?, is_set("sort_keys")?);
    options.assert_all_used()?;
    let mut text = String::new();
    Style { indent, comma, colon, is_ascii, sorts_keys }.write(state, value, 0, &mut text)?;
    Ok(text)
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    is_ascii: bool,
    sorts_keys: bool,
}

impl Style {
    fn write(&self, state: &State, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        let mut push = |part: &str| put(state, part, text);
        let [open, close] = match value.kind() {
            ValueKind::None => return push("null"),
            ValueKind::Bool => return push(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => return push(&float_text(value).unwrap_or_else(|| value.to_string())),
            _ if Number::is(value) => return push(&value.to_string()),
            ValueKind::String => return push(&self.quoted(value)),
            _ if depth == MAX_DEPTH => return Err(refusal("its value nests too deeply")),
            ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
            ValueKind::Map => ["{", "}"],
            kind => return Err(refusal(&format!("its value is {kind}"))),
        };
        let (is_map, mut items) = (open == "{", Vec::new());
        for item in value.try_iter()? {
            state.consume_fuel(1)?;
            items.push(item);
        }
        if is_map && self.sorts_keys {
            items.sort();
        }
        let line =
            |depth| self.indent.as_ref().map_or(String::new(), |unit| format!("\n{}", unit.repeat(depth)));
        push(open)?;
        for (index, item) in items.iter().enumerate() {
            put(
                state,
                &(if index > 0 { self.comma.clone() } else { String::new() } + &line(depth + 1)),
                text,
            )?;
            if is_map {
                put(state, &(self.quoted(item) + &self.colon), text)?;
            }
            self.write(state, &if is_map { value.get_item(item)? } else { item.clone() }, depth + 1, text)?;
        }
        put(state, &(if items.is_empty() { String::new() } else { line(depth) } + close), text)
    }

    fn quoted(&self, value: &Value) -> String {
        let quoted = serde_json::Value::from(value.to_string()).to_string();
        if !self.is_ascii {
            return quoted;
        }
        let escaped = |unit: u16| match unit {
            ..0x7f => char::from(unit as u8).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escaped).collect()
    }
}

/// A list that holds itself many times is small, and its text is not. So each part is paid for.
fn put(state: &State, part: &str, text: &mut String) -> Result<(), Error> {
    state.consume_fuel((part.len() / BYTES_PER_FUEL) as u64).map(|()| text.push_str(part))
}

fn refusal(reason: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {reason}"))
}
