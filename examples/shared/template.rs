//! `--chat-template`.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use burn_recurrent::data::ChatTemplate;

/// A folder's template, or a file's with the special tokens of the model's `folder`.
pub fn named_template(path: &Path, folder: Option<&Path>) -> Result<ChatTemplate> {
    if path.is_dir() {
        return ChatTemplate::open(path)?.with_context(|| format!("{} has no chat template", path.display()));
    }
    let template = ChatTemplate::new(&fs::read_to_string(path).with_context(|| path.display().to_string())?)?;
    Ok(folder.into_iter().try_fold(template, ChatTemplate::with_tokens_of)?)
}
