//! Takes the wanted fields from one JSON record. The others need only be well formed.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Field, Kind, LISTED_NAMES, MAX_DEPTH, Values, is_same_name};

/// Parses an object into the values of these fields, or the reason why one has none.
pub struct Record<'a>(pub &'a [Field<'a>]);

impl<'de> DeserializeSeed<'de> for Record<'_> {
    type Value = Result<Values, String>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Record<'_> {
    type Value = Result<Values, String>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an object with the field `{}`", self.0[0].name)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let (mut values, mut names, mut fault) = (vec![None; self.0.len()], Vec::new(), None);
        let mut has_exact = vec![false; self.0.len()];
        // Raw, since half a surrogate pair or a number past f64 is JSON, but no Rust value.
        while let Some(key) = entries.next_key::<&RawValue>()? {
            let name = serde_json::from_str::<String>(key.get()).unwrap_or_else(|_| key.get().into());
            let exact = self.0.iter().position(|field| field.name == name);
            // The exact name wins over any other spelling, wherever it comes.
            if let Some(index) = exact.filter(|&index| !has_exact[index]) {
                (values[index], has_exact[index]) = (None, true);
            }
            let is_meant = |&index: &usize| !has_exact[index] && is_same_name(self.0[index].name, &name);
            let wanted = exact.or_else(|| (0..self.0.len()).find(is_meant));
            match wanted.map(|index| (self.0[index].kind, &mut values[index])) {
                None => fault = fault.or(shallow(entries.next_value()?).err()),
                Some((_, value @ Some(_))) => {
                    entries.next_value::<IgnoredAny>()?;
                    *value = Some(Err(format!("has the field `{name}` twice")));
                }
                Some((Kind::Text, value)) => {
                    let text = entries.next_value_seed(Text)?;
                    *value =
                        Some(text.map_err(|kind| format!("has {kind} in `{name}`, which needs a string")));
                }
                Some((_, value)) => *value = Some(shallow(entries.next_value()?).map(Into::into)),
            }
            names.extend((names.len() <= LISTED_NAMES).then_some(name));
        }
        let mut found = Values::default();
        let added = values.into_iter().zip(self.0).try_for_each(|(value, field)| match value {
            Some(value) => value.map(|value| found.0.push((field.role, value))),
            None => field.check_absent("field", &names),
        });
        Ok(fault.map_or(added, Err).map(|()| found))
    }
}

/// The text of a field's value, unless it nests too deeply.
fn shallow(value: &RawValue) -> Result<&str, String> {
    let (mut bytes, mut depth) = (value.get().bytes(), 1);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' if depth == 1 => break,
            b'"' => {
                while let Some(byte) = bytes.next().filter(|&byte| byte != b'"') {
                    if byte == b'\\' {
                        bytes.next();
                    }
                }
            }
            b'[' | b'{' if depth == MAX_DEPTH => {
                return Err(format!("nests deeper than the limit of {MAX_DEPTH} levels"));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
    }
    Ok(value.get())
}

/// Parses any value into its string, or the name of what it is instead.
struct Text;

impl<'de> DeserializeSeed<'de> for Text {
    type Value = Result<String, &'static str>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Text {
    type Value = Result<String, &'static str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Ok(text.into()))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Err("null"))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self::Value, E> {
        Ok(Err("a boolean"))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self::Value, E> {
        Ok(Err("a number"))
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self::Value, E> {
        Ok(Err("a number"))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self::Value, E> {
        Ok(Err("a number"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Err("an array"))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_map(entries).map(|_| Err("an object"))
    }
}
