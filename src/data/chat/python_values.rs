//! Reads JSON into a template's values, so that they print as Python's do.

use std::{collections::BTreeMap, fmt, sync::Arc};

use minijinja::{
    Value,
    value::{Object, ObjectRepr},
};
use serde::Deserialize;
use serde_json::value::RawValue;

const MAX_DEPTH: usize = 100;

/// A number that the engine would print in another way than Python: a float with an exponent, or an integer
/// past 128 bits. It prints right wherever it goes, but takes no part in arithmetic.
#[derive(Debug)]
pub struct Number(String);

impl Number {
    pub fn is(value: &Value) -> bool {
        value.downcast_object_ref::<Self>().is_some()
    }

    pub fn is_float(value: &Value) -> bool {
        value.downcast_object_ref::<Self>().is_some_and(|number| number.0.contains('e'))
    }
}

impl Object for Number {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Python's text for a float that it writes with an exponent, which has two digits or more.
pub fn float_text(value: &Value) -> Option<String> {
    let float = (value.is_number() && !value.is_integer()).then(|| f64::try_from(value.clone()).ok())??;
    let scientific = format!("{float:e}");
    let (digits, power) = scientific.split_once('e')?;
    let power = power.parse::<i32>().ok().filter(|power| !(-4..16).contains(power))?;
    Some(format!("{digits}e{power:+03}"))
}

pub fn parse(json: &str) -> Result<Value, String> {
    convert(from_str(json)?, 0)
}

fn convert(json: &RawValue, depth: usize) -> Result<Value, String> {
    let json = json.get();
    match json.as_bytes()[0] {
        b'[' | b'{' if depth == MAX_DEPTH => {
            Err(format!("nests deeper than the limit of {MAX_DEPTH} levels"))
        }
        b'[' => {
            let items = from_str::<Vec<&RawValue>>(json)?.into_iter().map(|item| convert(item, depth + 1));
            items.collect::<Result<Vec<_>, _>>().map(Value::from)
        }
        b'{' => {
            let mut entries = Vec::from_iter(from_str::<BTreeMap<String, &RawValue>>(json)?);
            // Back into the order of the text.
            entries.sort_by_key(|(_, value)| value.get().as_ptr());
            let entries = entries.into_iter().map(|(key, value)| Ok((key, convert(value, depth + 1)?)));
            entries.collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
        }
        b'-' | b'0'..=b'9' => Ok(number(json)),
        _ => from_str(json),
    }
}

/// serde_json may round a float's last digit, and takes a large integer for a float.
fn number(json: &str) -> Value {
    let printed = |text: String| Value::from_object(Number(text));
    if !json.contains(['.', 'e', 'E']) {
        let exact = json.parse::<i64>().map(Value::from).or_else(|_| json.parse::<i128>().map(Value::from));
        return exact.unwrap_or_else(|_| printed(json.into()));
    }
    let float = Value::from(json.parse::<f64>().expect("it is a number of JSON"));
    float_text(&float).map_or(float, printed)
}

fn from_str<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| {
        // The place is one in a part of the record.
        format!(
            "is not valid JSON ({:.200})",
            error.to_string().split(" at line ").next().unwrap_or_default()
        )
    })
}
