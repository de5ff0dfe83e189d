//! What the files beside a `tokenizer.json` say, with the precedence that transformers gives them.

use std::path::Path;

use serde_json::{Map, Value};

use crate::data::{
    error::{DataError, Result},
    text::read_text,
};

pub const CONFIG_FILE: &str = "tokenizer_config.json";
pub const ADDED_TOKENS: &str = "added_tokens_decoder";
/// These count only where the configuration has no [`ADDED_TOKENS`].
pub const OLDER_FILES: [&str; 2] = ["special_tokens_map.json", "added_tokens.json"];
/// The newer name, and the older one.
pub const EXTRA_TOKENS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
/// In the order in which new ones are numbered.
const USUAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A `tokenizer_config.json`.
#[derive(Clone, Default)]
pub struct Settings(pub Map<String, Value>);

impl Settings {
    /// Those of `folder`, with its `special_tokens_map.json` merged in.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut settings = read_object(&folder.join(CONFIG_FILE))?;
        if !settings.contains_key(ADDED_TOKENS) {
            let mut older = read_object(&folder.join(OLDER_FILES[0]))?;
            if settings.contains_key(EXTRA_TOKENS[1]) {
                older.remove(EXTRA_TOKENS[1]);
            }
            settings.extend(older);
        }
        Ok(Self(settings))
    }

    pub fn get(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    /// Each special token that has a name, such as `eos_token`. It is a string, or an object with a `content`.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &Value)> {
        let usual = USUAL_TOKENS.into_iter().map(|name| (name, self.get(name)));
        let own = self
            .0
            .iter()
            .filter(|(name, _)| name.ends_with("_token") && !USUAL_TOKENS.contains(&name.as_str()));
        let extra = self.get(EXTRA_TOKENS[0]).as_object().into_iter().flatten();
        let others = own.chain(extra).map(|(name, token)| (name.as_str(), token));
        usual.chain(others).filter(|(_, token)| content(token).is_some())
    }
}

/// The text of a special token.
pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// A file that is absent counts as empty.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    match path.exists() {
        true => serde_json::from_str(&read_text(path)?).map_err(|error| DataError::invalid(path, error)),
        false => Ok(Map::new()),
    }
}
