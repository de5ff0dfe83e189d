//! `--chat-template` and `--chat-template-kwargs`.

use std::path::Path;

use anyhow::{Context, Result};
use burn_recurrent::data::{ChatTemplate, read_text};
use serde_json::{Map, Value};

/// A folder's template, or a file's with the special tokens of the model's `folder`.
pub fn named_template(path: &Path, folder: Option<&Path>) -> Result<ChatTemplate> {
    if path.is_dir() {
        return ChatTemplate::open(path)?.with_context(|| format!("{} has no chat template", path.display()));
    }
    let template = ChatTemplate::new(&read_text(path)?)?;
    Ok(folder.into_iter().try_fold(template, ChatTemplate::with_tokens_of)?)
}

/// The template with the variables of a JSON object.
pub fn with_variables(template: Option<ChatTemplate>, json: Option<&str>) -> Result<Option<ChatTemplate>> {
    let Some(json) = json else { return Ok(template) };
    let variables: Map<String, Value> = serde_json::from_str(json)
        .context(r#"--chat-template-kwargs needs a JSON object, such as '{"enable_thinking": false}'"#)?;
    let template = template.context("--chat-template-kwargs needs a chat template: give --chat-template")?;
    Ok(Some(
        variables.into_iter().fold(template, |template, (name, value)| template.with_variable(&name, value)),
    ))
}
