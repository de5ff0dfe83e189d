//! The sources of a run's data, as the flags and the config file name them.

use std::{iter::zip, path::PathBuf};

use anyhow::{Result, bail, ensure};
use burn_recurrent::data::CorpusConfig;
use serde::{Deserialize, Serialize};

use super::flags::{Flags, paths, patterns};

/// Each has a corpus, a validation and a line in the log.
const MAX_SOURCES: usize = 256;

/// A `[[source]]` table. Its other keys are the flags of the same names.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Source {
    /// What the log calls it.
    pub name: Option<String>,
    pub weight: Option<f64>,
    #[serde(default, deserialize_with = "paths")]
    pub data: Option<Vec<PathBuf>>,
    #[serde(default, deserialize_with = "paths")]
    pub val_data: Option<Vec<PathBuf>>,
    #[serde(default, deserialize_with = "patterns")]
    pub exclude: Option<Vec<String>>,
    text_field: Option<String>,
    prompt_field: Option<String>,
    answer_field: Option<String>,
    messages_field: Option<String>,
}

impl Source {
    /// The flags' own data, as one source.
    pub fn of_flags(flags: &Flags) -> Self {
        let Flags { data, val_data, exclude, text_field, prompt_field, answer_field, messages_field, .. } =
            flags.clone();
        Self {
            name: None,
            weight: None,
            data,
            val_data,
            exclude,
            text_field,
            prompt_field,
            answer_field,
            messages_field,
        }
    }

    /// Several have a name each, and either all have a weight or none.
    pub fn all(flags: &Flags) -> Result<Vec<Self>> {
        let common = Self::of_flags(flags);
        let alone = |path: &PathBuf| Self { data: Some(vec![path.clone()]), ..Self::default() };
        let mut sources = match (&flags.source, &flags.data, &flags.mix) {
            (Some(_), Some(_), _) => bail!("a config file takes `data` or [[source]] tables, but not both"),
            (Some(sources), None, _) => sources.clone(),
            (None, Some(data), Some(_)) => data.iter().map(alone).collect(),
            (None, None, Some(_)) => bail!("--mix needs --data"),
            (None, _, None) => return Ok(vec![common]),
        };
        let count = sources.len();
        ensure!(
            (1..=MAX_SOURCES).contains(&count),
            "a mixture has from 1 to {MAX_SOURCES} sources, but this one has {count}"
        );
        if let Some(weights) = &flags.mix {
            ensure!(
                weights.len() == count,
                "--mix needs {count} weights, one for each --data, which may be a folder, but has {}",
                weights.len()
            );
            zip(&mut sources, weights).for_each(|(source, &weight)| source.weight = Some(weight));
        }
        let weighted = sources.iter().filter(|source| source.weight.is_some()).count();
        ensure!(
            weighted == 0 || weighted == count,
            "{weighted} of {count} sources have a `weight`: give one to all, or to none"
        );
        let mut names = Vec::new();
        for (number, source) in (1..).zip(&mut sources) {
            let Some([first, ..]) = source.data.as_deref() else { bail!("source {number} has no `data`") };
            let name = match (&source.name, first.file_prefix().unwrap_or_default().to_string_lossy()) {
                (Some(name), _) => name.clone(),
                (None, stem) if names.iter().any(|name| *name == stem) => format!("{stem}-{number}"),
                (None, stem) => stem.into(),
            };
            ensure!(!names.contains(&name), "two sources have the `name` {name:?}");
            let weight = source.weight.unwrap_or(1.0);
            let place = if flags.mix.is_some() { "--mix" } else { "its [[source]] table" };
            ensure!(
                weight > 0.0 && weight.is_finite(),
                "the weight of {name:?} in {place} is {weight}, but needs to be positive and finite"
            );
            names.push(name.clone());
            *source = Self { name: Some(name), ..source.clone().within(&common, count == 1) };
        }
        Ok(sources)
    }

    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.data.iter_mut().chain(&mut self.val_data).flatten()
    }

    /// `is_shared` says that a text field may be meant for another corpus.
    pub fn with_fields(&self, config: CorpusConfig, is_shared: bool) -> Result<CorpusConfig> {
        Ok(match (&self.text_field, &self.messages_field, [&self.prompt_field, &self.answer_field]) {
            (None, None, [None, None]) => config,
            (Some(text), None, [None, None]) if is_shared => config.with_shared_text_field(text),
            (Some(text), None, [None, None]) => config.with_text_field(text),
            (None, Some(messages), [None, None]) => config.with_messages_field(messages),
            (None, None, [Some(prompt), Some(answer)]) => config.with_answer_fields(prompt, answer),
            _ => bail!(
                "name a record's fields with --text-field, with --messages-field, or with both --prompt-field and --answer-field"
            ),
        })
    }

    /// Takes what it leaves open from the flags. Only a source that is alone takes their held-out data.
    fn within(self, flags: &Self, is_alone: bool) -> Self {
        let fields = [&self.text_field, &self.prompt_field, &self.answer_field, &self.messages_field];
        let fields = if fields.iter().any(|field| field.is_some()) { self.clone() } else { flags.clone() };
        let exclude = Vec::from_iter(self.exclude.iter().chain(&flags.exclude).flatten().cloned());
        let val_data = self.val_data.or(flags.val_data.clone().filter(|_| is_alone));
        Self {
            name: self.name,
            weight: self.weight,
            data: self.data,
            val_data,
            exclude: Some(exclude),
            ..fields
        }
    }
}
