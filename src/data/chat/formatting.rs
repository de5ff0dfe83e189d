//! Refuses a formatted text that the fuel cannot pay for, before it is made. The engine charges only afterwards.

use minijinja::{
    Error, ErrorKind, State, Value, filters,
    value::{Rest, ValueOrKwargs},
};
use minijinja_contrib::pycompat;

use super::bounds::bounded;

/// What the engine charges for a text.
const BYTES_PER_FUEL: u64 = 64;

/// Python's methods, among them `str.format`.
pub fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if let Some(pattern) = value.as_str().filter(|_| method == "format") {
        let padding = pattern.split('}').rev().skip(1).map(padding).fold(0, u64::saturating_add);
        ensure_fuel(state, pattern.matches('{').count(), arguments.iter(), padding)?;
    }
    pycompat::unknown_method_callback(state, value, method, arguments)
}

/// The `format` filter. The engine checks its widths, but not how often it repeats an argument.
pub fn format(state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let fields = pattern.as_str().unwrap_or_default().matches('%').count();
    ensure_fuel(state, fields, arguments.iter().map(|argument| &**argument), 0)?;
    filters::format(state, pattern, arguments)
}

/// The bytes that the width and the precision at the end of a field, as in `{:>8,.2f`, may ask for.
fn padding(field: &str) -> u64 {
    let field = field.strip_suffix(|c: char| !c.is_ascii_digit()).unwrap_or(field);
    let before = field.trim_end_matches(|c: char| c.is_ascii_digit() || ".,_".contains(c));
    let numbers = field[before.len()..].split(['.', ',', '_']).filter(|digits| !digits.is_empty());
    let characters = numbers.map(|digits| digits.parse().unwrap_or(u64::MAX)).fold(0, u64::saturating_add);
    characters.saturating_mul(char::MAX.len_utf8() as u64)
}

/// Each of the `fields` may take the longest argument.
fn ensure_fuel<'a>(
    state: &State,
    fields: usize,
    arguments: impl Iterator<Item = &'a Value>,
    padding: u64,
) -> Result<(), Error> {
    let mut longest = 0;
    for argument in arguments {
        let argument = bounded(state, argument.clone())?;
        longest = longest.max(argument.as_str().map_or_else(|| argument.to_string().len(), str::len));
    }
    let bytes = (fields.saturating_mul(longest) as u64).saturating_add(padding);
    match state.fuel_levels() {
        Some((_, left)) if bytes / BYTES_PER_FUEL > left => Err(ErrorKind::OutOfFuel.into()),
        _ => Ok(()),
    }
}
