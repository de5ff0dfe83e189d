//! How text becomes tokens. With --init-from, that is the model's own way.

#[path = "../shared/template.rs"]
mod template;

use std::{fs, path::Path};

use anyhow::{Context, Result};
use burn_recurrent::{
    checkpoints::{self, AdaptedSidecars},
    data::{ChatTemplate, Corpus, Tokenizer},
};

use self::template::{named_template, with_variables};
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
    /// Whether the run learns conversations.
    pub is_chat: bool,
    pub kept_files: Vec<(&'static str, Vec<u8>)>,
}

impl Language {
    /// `resumed` is the folder of a run that goes on, or of the checkpoint that this one branches from.
    pub fn open(flags: &Flags, resumed: Option<&Path>) -> Result<Self> {
        let adapted = flags
            .init_from
            .as_ref()
            .zip(flags.adapter.as_ref())
            .map(|(model, adapter)| AdaptedSidecars::gather(model, adapter));
        let adapted = adapted.transpose().context("cannot open --init-from with --adapter")?;
        let source = adapted.as_ref().map(AsRef::as_ref).or(flags.init_from.as_deref());
        let model = source.map(checkpoints::locate).transpose().context("cannot open --init-from")?;
        let tokenizer = tokenizer(flags, source)?;
        // A run keeps the start token that it began with.
        let saved = resumed.and_then(|run| Tokenizer::load(run).ok());
        let tokenizer = saved.filter(|saved| saved.has_tokens_of(&tokenizer)).unwrap_or(tokenizer);
        let folder = model.as_deref().or(flags.tokenizer.as_deref().filter(|path| path.is_dir()));
        let template = match (&flags.chat_template, folder) {
            (Some(path), _) => Some(named_template(path, folder).context("cannot open --chat-template")?),
            // Only conversations need it, and they are refused without it.
            (None, Some(folder)) => ChatTemplate::open(folder).unwrap_or_else(|error| {
                super::console::warn(format!("the chat template is left out: {error}"));
                None
            }),
            (None, None) => None,
        };
        let template = with_variables(template, flags.chat_template_kwargs.as_deref())?;
        let kept_files = model.as_deref().map(kept_files).transpose()?.unwrap_or_default();
        Ok(Self { tokenizer, template, is_chat: false, kept_files })
    }

    /// Takes over the variables on which all conversations agree, so that the model is prompted as it
    /// was trained.
    pub fn adopt_variables(&mut self, corpora: &[Corpus]) {
        let all = Vec::from_iter(corpora.iter().filter_map(Corpus::chat_variables));
        let Some(first) = all.first() else { return };
        self.is_chat = true;
        for (name, value) in
            first.iter().filter(|&(name, value)| all.iter().all(|other| other.get(name) == Some(value)))
        {
            self.template = self.template.take().map(|template| template.with_variable(name, value.clone()));
        }
    }

    /// A template writes its own start, so an export must be told if the data did not go through it.
    pub fn learning_from<'a>(mut self, mut corpora: impl Iterator<Item = &'a Corpus>) -> Self {
        let start = self.tokenizer.start_token();
        let has_start = |corpus: &Corpus| corpus.longest_record().is_none() || corpus.read(0..1) == [start];
        if self.template.is_some() && corpora.all(has_start) {
            self.kept_files.push(("text_start.json", format!("{{\"start_token\": {start}}}\n").into()));
        }
        self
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

fn tokenizer(flags: &Flags, model: Option<&Path>) -> Result<Tokenizer> {
    let named =
        flags.tokenizer.as_ref().map(Tokenizer::open).transpose().context("cannot open --tokenizer")?;
    let Some(model) = model else { return Ok(named.unwrap_or_else(Tokenizer::bytes)) };
    checkpoints::open_tokenizer(model, named).context(match flags.tokenizer {
        Some(_) => "cannot use --tokenizer with --init-from",
        None => "cannot open the tokenizer of --init-from: give --tokenizer",
    })
}
