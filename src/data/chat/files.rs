//! A chat template in a model's folder, under the names that transformers uses.

use std::{fs, path::Path, sync::Arc};

use serde_json::{Value, json};

use super::ChatTemplate;
use crate::{
    data::{
        error::{DataError, Result},
        text::read_text,
        tokenizer::settings::{CONFIG_FILE, Settings, content, read_object},
    },
    durable::write_whole,
};

const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Beside that file, the template for conversations that have tools.
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
/// Where multimodal checkpoints used to keep the template.
const PROCESSOR_FILE: &str = "chat_template.json";
const KEY: &str = "chat_template";

impl ChatTemplate {
    /// The template of the model in `folder`, if it has one, with its special tokens. It is the first of
    /// `chat_template.jinja`, and the `chat_template` in `tokenizer_config.json` or `chat_template.json`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let folder = folder.as_ref();
        fs::read_dir(folder).map_err(DataError::io(folder))?;
        for name in [TEMPLATE_FILE, CONFIG_FILE, PROCESSOR_FILE] {
            let path = folder.join(name);
            let source = match name {
                TEMPLATE_FILE => {
                    let for_tools = read(&folder.join(TOOL_TEMPLATE_FILE))?;
                    read(&path)?.map(|usual| joined(usual, for_tools.as_deref()))
                }
                _ => configured(&path)?,
            };
            if let Some(source) = source {
                let template = Self::compile(&source).map_err(|reason| DataError::invalid(&path, reason))?;
                return template.with_tokens_of(folder).map(Some);
            }
        }
        Ok(None)
    }

    /// Takes `bos_token`, `eos_token` and the other special tokens from the `tokenizer_config.json` and the
    /// `special_tokens_map.json` in `folder`, if it has them.
    pub fn with_tokens_of(mut self, folder: impl AsRef<Path>) -> Result<Self> {
        let mut settings = Settings::read(folder.as_ref())?;
        settings.0.remove(KEY);
        self.variables
            .extend(settings.named_tokens().map(|(name, token)| (name.into(), content(token).into())));
        Ok(Self { config: Arc::new(settings.0), ..self })
    }

    /// Saves `chat_template.jinja` and `tokenizer_config.json` in `folder`, which is created if need be.
    /// Each file appears whole or not at all.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let write = |(name, text): (_, String)| write_whole(&folder.as_ref().join(name), text.as_bytes());
        Ok(self.files().into_iter().try_for_each(write)?)
    }

    /// The name and the text of each file that [`save`](Self::save) writes.
    pub(crate) fn files(&self) -> [(&'static str, String); 2] {
        [(CONFIG_FILE, format!("{:#}\n", json!(*self.config))), (TEMPLATE_FILE, self.with_defaults())]
    }

    /// The source, with its variables as defaults, so that every tool prompts a model as it was trained.
    fn with_defaults(&self) -> String {
        let is_name = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        // The special tokens are in the other file. Jinja drops the line end after a tag.
        let own = self.variables.iter().filter(|(name, _)| is_name(name) && !name.ends_with("_token"));
        let defaults = String::from_iter(own.map(|(name, value)| {
            let value = literal(value);
            format!(
                "{{% if {name} is undefined or {name} is none %}}{{% set {name} = {value} %}}{{% endif %}}\n"
            )
        }));
        defaults.clone() + self.source.strip_prefix(&defaults).unwrap_or(&self.source)
    }
}

/// Jinja writes values as JSON does, but for `none`.
fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", ")),
        Value::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{}: {}", json!(key), literal(value)));
            format!("{{ {} }}", Vec::from_iter(entries).join(", "))
        }
        scalar => scalar.to_string(),
    }
}

fn read(path: &Path) -> Result<Option<String>> {
    path.exists().then(|| read_text(path)).transpose()
}

fn configured(path: &Path) -> Result<Option<String>> {
    let source = match read_object(path)?.remove(KEY) {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::Array(all)) => {
            let named = |name: &str| all.iter().find(|entry| entry["name"] == name)?["template"].as_str();
            named("default").map(|usual| joined(usual.into(), named("tool_use")))
        }
        Some(template) => template.as_str().map(Into::into),
    };
    let reason = format!("its `{KEY}` needs to be a string, or a list with one named `default`");
    source.map(Some).ok_or_else(|| DataError::invalid(path, reason))
}

/// One template that chooses between the two as transformers does, so that it can be saved as one.
fn joined(usual: String, for_tools: Option<&str>) -> String {
    let Some(for_tools) = for_tools else { return usual };
    // Jinja drops a template's last line end, and here the one after a tag. `+` keeps the spaces before one.
    let [usual, for_tools] = [&*usual, for_tools].map(|source| source.strip_suffix('\n').unwrap_or(source));
    format!("{{% if tools is none %}}\n{usual}{{%+ else %}}\n{for_tools}{{%+ endif %}}")
}
