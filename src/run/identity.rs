//! `run.json`: all that a run's results depend on, so that a resume can say what differs.

use std::{collections::BTreeMap, fs, path::Path};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Lineage, RunConfig, config::Described};
use crate::{
    blocks::Precision,
    checkpoints::{CheckpointError, differences::differences, invalid, io_error, steps::RUN_FILE},
    data::Summary,
    durable::write_whole,
    train::Tuning,
};

const FORMAT: &str = "burn-recurrent-run";
/// Of the run's folder and of every file in its checkpoints.
const FORMAT_VERSION: u64 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    format: String,
    format_version: u64,
    pub corpora: BTreeMap<String, Summary>,
    pub settings: Value,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Lineage>,
}

impl Identity {
    pub fn of(config: &Described) -> Self {
        let RunConfig { model, trainer, schedule, dims: [rows, context], seed, facts, .. } = config;
        let mut settings = json!({
            "model": model,
            "optimizer": trainer.optimizer,
            "muon": trainer.muon,
            "logit_penalty": trainer.logit_penalty,
            "schedule": schedule,
            "rows_per_step": rows,
            "context": context,
            "seed": seed,
            "facts": facts,
        });
        if let Some(base) = &config.base {
            settings["start_weights"] = json!(base);
        }
        if config.tuning != Tuning::default() {
            settings["tuning"] = config.tuning.settings();
        }
        let corpora = config.corpora.iter().map(|(role, corpus)| (role.clone(), corpus.summary().clone()));
        let parent = config.parent.clone().map(|(lineage, _)| lineage);
        Self {
            format: FORMAT.into(),
            format_version: FORMAT_VERSION,
            corpora: corpora.collect(),
            settings,
            parent,
        }
    }

    pub fn read(folder: &Path) -> Result<Self, CheckpointError> {
        let path = folder.join(RUN_FILE);
        let found: Value = read_json(&path)?;
        let refuse = |key: &str, known: String| {
            Err(invalid(&path)(format!("`{key}` is {}, but this release reads only {known}", found[key])))
        };
        if found["format"] != FORMAT {
            return refuse("format", format!("{FORMAT:?}"));
        }
        if !matches!(found["format_version"].as_u64(), Some(1..=FORMAT_VERSION)) {
            return refuse("format_version", format!("1 to {FORMAT_VERSION}"));
        }
        let mut identity = Self::deserialize(&found).map_err(|error| invalid(&path)(error.to_string()))?;
        if !identity.settings.is_object() {
            return Err(invalid(&path)("is damaged: `settings` is no object".into()));
        }
        if identity.format_version == 1 {
            identity.migrate_from_1();
        }
        Ok(identity)
    }

    /// Format 1 did not store the places of a part. A training part was always the start of its corpus.
    fn migrate_from_1(&mut self) {
        for corpus in self.corpora.values_mut().filter(|corpus| corpus.name.ends_with(" (training part)")) {
            corpus.places = Some(vec![[0, corpus.tokens]]);
        }
    }

    /// An error names the file in `folder`.
    pub fn setting<T: DeserializeOwned>(&self, folder: &Path, key: &str) -> Result<T, CheckpointError> {
        T::deserialize(&self.settings[key])
            .map_err(|error| invalid(&folder.join(RUN_FILE))(format!("is damaged at `{key}`: {error}")))
    }

    pub fn write(&self, folder: &Path) -> Result<(), CheckpointError> {
        write_json(&folder.join(RUN_FILE), self)
    }

    /// Of all but where the corpora lie.
    pub fn checksum(&self) -> u32 {
        let fingerprints = Vec::from_iter(self.corpora.values().map(|corpus| &corpus.fingerprint));
        crc32fast::hash(json!([self.settings, fingerprints]).to_string().as_bytes())
    }

    pub fn has_schedule_of(&self, other: &Self) -> bool {
        differences(&self.settings["schedule"], &other.settings["schedule"]).is_empty()
    }

    pub fn has_precision_of(&self, other: &Self) -> bool {
        self.settings["model"]["precision"] == other.settings["model"]["precision"]
    }

    /// Whether a corpus that both name has other tokens.
    pub fn has_other_tokens_than(&self, other: &Self) -> bool {
        let differs = |(role, own): (&String, &Summary)| other.corpora.get(role)?.difference(own);
        self.corpora.iter().find_map(differs).is_some()
    }

    /// A change of precision does not count, since all that is saved is f32.
    pub fn differences(mut self, mut saved: Self, but_schedule: bool) -> Vec<String> {
        [&mut self, &mut saved]
            .into_iter()
            .for_each(|identity| drop_precision(&mut identity.settings["model"]));
        if but_schedule {
            self.settings["schedule"] = saved.settings["schedule"].clone();
        }
        let changed = self.corpora.iter().filter_map(|(role, now)| match saved.corpora.get(role) {
            Some(before) => Some(format!("`{role}`: {}", now.difference(before)?)),
            // Format 1 did not name the sample that validations read.
            None if saved.format_version == 1 && now.name.ends_with(" (sampled part)") => None,
            None => Some(format!("`{role}` was unset and is now {now}")),
        });
        let dropped = saved.corpora.iter().filter(|(role, _)| !self.corpora.contains_key(*role));
        let dropped = dropped.map(|(role, before)| format!("`{role}` was {before} and is now unset"));
        changed.chain(dropped).chain(differences(&saved.settings, &self.settings)).collect()
    }

    /// Those of the settings that the weights and the optimizer's state are tied to.
    pub fn differences_from_parent(self, parent: Self) -> Vec<String> {
        let is_lora = self.settings["tuning"]["method"] == "lora";
        let [own, parents] = [self, parent].map(|Self { mut settings, corpora, .. }| {
            drop_precision(&mut settings["model"]);
            json!({
                "model": settings["model"],
                "tuning": settings["tuning"],
                "start_weights": is_lora.then(|| &settings["start_weights"]),
                "optimizer": if settings["muon"].is_null() { "adamw" } else { "muon" },
                "tokenizer": corpora.values().next().map(|corpus| &corpus.tokenizer_fingerprint),
            })
        });
        differences(&parents, &own)
    }
}

fn drop_precision(config: &mut Value) {
    let is_ours = |value: &&mut Value| Precision::deserialize(&**value).is_ok();
    config.get_mut("precision").filter(is_ours).map(Value::take);
    match config {
        Value::Array(items) => items.iter_mut().for_each(drop_precision),
        Value::Object(settings) => settings.values_mut().for_each(drop_precision),
        _ => {}
    }
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, CheckpointError> {
    let text = fs::read(path).map_err(io_error(path))?;
    serde_json::from_slice(&text).map_err(|error| invalid(path)(format!("is damaged: {error}")))
}

pub(super) fn write_json(path: &Path, value: &impl Serialize) -> Result<(), CheckpointError> {
    let text = serde_json::to_string_pretty(value).expect("every key is a string") + "\n";
    Ok(write_whole(path, text.as_bytes())?)
}
