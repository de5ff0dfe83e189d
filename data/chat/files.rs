//! A chat template in a model's folder, under the names that transformers uses.

use std::{fs, path::Path, sync::Arc};

use serde_json::{Map, Value, json};

use super::ChatTemplate;
use crate::data::{
    error::{DataError, Result},
    staged::write_whole,
    text::read_whole,
};

const TEMPLATE_FILE: &str = "chat_template.jinja";
const CONFIG_FILE: &str = "tokenizer_config.json";
/// Where multimodal checkpoints used to keep the template, and older ones their special tokens.
const PROCESSOR_FILE: &str = "chat_template.json";
const TOKENS_FILE: &str = "special_tokens_map.json";
const KEY: &str = "chat_template";
const MAX_FILE_BYTES: usize = 64 << 20;

impl ChatTemplate {
    /// The template of the model in `folder`, if it has one, with its special tokens. It is the first of
    /// `chat_template.jinja`, and the `chat_template` in `tokenizer_config.json` or `chat_template.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let folder = folder.as_ref();
        fs::read_dir(folder).map_err(DataError::io(folder))?;
        for name in [TEMPLATE_FILE, CONFIG_FILE, PROCESSOR_FILE] {
            let path = folder.join(name);
            let source = if name == TEMPLATE_FILE { read(&path)? } else { configured(&path)? };
            if let Some(source) = source {
                let template = Self::compile(&source).map_err(|reason| DataError::invalid(&path, reason))?;
                return template.with_tokens_of(folder).map(Some);
            }
        }
        Ok(None)
    }

    /// Takes `bos_token`, `eos_token` and the other special tokens from the `tokenizer_config.json` in
    /// `folder`, if there is one.
    pub fn with_tokens_of(mut self, folder: impl AsRef<Path>) -> Result<Self> {
        let mut config = read_object(&folder.as_ref().join(CONFIG_FILE))?;
        config.remove(KEY);
        for (name, token) in read_object(&folder.as_ref().join(TOKENS_FILE))? {
            config.entry(name).or_insert(token);
        }
        for (name, token) in config.iter().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(token) = token.as_str().or(token["content"].as_str()) {
                self.variables.insert(name.clone(), token.into());
            }
        }
        Ok(Self { config: Arc::new(config), ..self })
    }

    /// Saves `chat_template.jinja` and `tokenizer_config.json` in `folder`, which is created if need be.
    /// Each file appears whole or not at all.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let write = |(name, text): (_, String)| write_whole(&folder.as_ref().join(name), text.as_bytes());
        self.files().into_iter().try_for_each(write)
    }

    /// The name and the text of each file that [`save`](Self::save) writes.
    pub(crate) fn files(&self) -> [(&'static str, String); 2] {
        [(CONFIG_FILE, format!("{:#}\n", json!(*self.config))), (TEMPLATE_FILE, self.source.to_string())]
    }
}

fn read(path: &Path) -> Result<Option<String>> {
    path.exists().then(|| read_whole(path, MAX_FILE_BYTES)).transpose()
}

/// A file that is absent counts as empty.
fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|error| DataError::invalid(path, error));
    read(path)?.map_or_else(|| Ok(Map::new()), parse)
}

fn configured(path: &Path) -> Result<Option<String>> {
    let template = match read_object(path)?.remove(KEY) {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| entry["template"].clone())
        }
        template => template,
    };
    let Some(Value::String(source)) = template else {
        let reason = format!("its `{KEY}` needs to be a string, or a list with one named `default`");
        return Err(DataError::invalid(path, reason));
    };
    Ok(Some(source))
}
