//! How text becomes tokens. With --init-from, that is the model's own way.

#[path = "../shared/template.rs"]
mod template;

use std::{fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result, ensure};
use burn_recurrent::{
    checkpoints,
    data::{ChatTemplate, Tokenizer},
};

use self::template::named_template;
use super::flags::Flags;

/// Names the tokens that end a text or a turn, for whatever generates from the result.
pub const GENERATION_FILE: &str = "generation_config.json";

pub struct Language {
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub generation_config: Option<Vec<u8>>,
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
        let generation_config = match model.map(|folder| fs::read(folder.join(GENERATION_FILE))) {
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => None,
            read => read.transpose().with_context(|| format!("cannot read the model's {GENERATION_FILE}"))?,
        };
        Ok(Self { tokenizer, template, generation_config })
    }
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
