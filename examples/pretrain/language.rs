//! How text becomes tokens. With --init-from, that is the model's own way.

#[path = "../shared/template.rs"]
mod template;

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use burn_recurrent::{
    checkpoints,
    data::{ChatTemplate, Tokenizer},
};

use self::template::named_template;
use super::flags::Flags;

/// Files that name the model's end tokens and longest context, for whatever generates from the result or
/// exports it. Each is a copy of the first of its sources that the model has.
const KEPT_FILES: [(&str, &[&str]); 2] = [
    ("generation_config.json", &["generation_config.json"]),
    ("base_config.json", &["base_config.json", "config.json"]),
];

pub struct Language {
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub kept_files: Vec<(&'static str, Vec<u8>)>,
}

impl Language {
    pub fn open(flags: &Flags) -> Result<Self> {
        let model = flags
            .init_from
            .as_ref()
            .map(checkpoints::locate)
            .transpose()
            .context("cannot open --init-from")?;
        let tokenizer = tokenizer(flags)?;
        let folder = model.as_deref().or(flags.tokenizer.as_deref().filter(|path| path.is_dir()));
        let template = match (&flags.chat_template, folder) {
            (Some(path), _) => Some(named_template(path, folder).context("cannot open --chat-template")?),
            // Only conversations need it, and they are refused without it.
            (None, Some(folder)) => ChatTemplate::open(folder).unwrap_or_else(|error| {
                eprintln!("warning  the chat template is left out: {error}");
                None
            }),
            (None, None) => None,
        };
        let kept_files = model.as_deref().map(kept_files).transpose()?.unwrap_or_default();
        Ok(Self { tokenizer, template, kept_files })
    }
}

fn kept_files(model: &Path) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut files = Vec::new();
    for (name, sources) in KEPT_FILES {
        if let Some(path) = sources.iter().map(|source| model.join(source)).find(|path| path.exists()) {
            files.push((name, fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?));
        }
    }
    Ok(files)
}

fn tokenizer(flags: &Flags) -> Result<Tokenizer> {
    let named =
        flags.tokenizer.as_ref().map(Tokenizer::open).transpose().context("cannot open --tokenizer")?;
    match (named, flags.init_from.as_ref().map(Tokenizer::open)) {
        // A lone file of weights may lie beside any tokenizer.
        (Some(named), Some(Ok(own))) if !flags.init_from.as_deref().is_some_and(Path::is_file) => {
            let is_same = named.fingerprint() == own.fingerprint();
            ensure!(
                is_same,
                "--tokenizer is {named}, but the model of --init-from has its own, which differs"
            );
            Ok(named)
        }
        (Some(named), _) => Ok(named),
        (None, Some(own)) => own.context("cannot open the tokenizer of --init-from: give --tokenizer"),
        (None, None) => Ok(Tokenizer::bytes()),
    }
}
