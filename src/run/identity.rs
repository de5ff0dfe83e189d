//! `run.json`: all that a run's results depend on, so that a resume can say what differs.

use std::{collections::BTreeMap, fs, path::Path};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::RunConfig;
use crate::{
    checkpoints::{CheckpointError, differences::differences, invalid, io_error, write_whole},
    data::Summary,
    train::Tuning,
};

pub(super) const RUN_FILE: &str = "run.json";
const FORMAT: &str = "burn-recurrent-run";
/// Of the run's folder and of every file in its checkpoints.
const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    format: String,
    format_version: u64,
    corpora: BTreeMap<String, Summary>,
    settings: Value,
}

impl Identity {
    pub fn of(config: &RunConfig) -> Self {
        let RunConfig { model, trainer, schedule, dims: [rows, context], seed, facts, .. } = config;
        let mut settings = json!({
            "model": model.resolved(),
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
        Self { format: FORMAT.into(), format_version: FORMAT_VERSION, corpora: corpora.collect(), settings }
    }

    pub fn read(folder: &Path) -> Result<Self, CheckpointError> {
        let path = folder.join(RUN_FILE);
        let found: Value = read_json(&path)?;
        for (key, known) in [("format", json!(FORMAT)), ("format_version", json!(FORMAT_VERSION))] {
            if found[key] != known {
                return Err(invalid(&path)(format!(
                    "`{key}` is {}, but this release reads only {known}",
                    found[key]
                )));
            }
        }
        serde_json::from_value(found).map_err(|error| invalid(&path)(error.to_string()))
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
        self.settings["schedule"] == other.settings["schedule"]
    }

    pub fn has_precision_of(&self, other: &Self) -> bool {
        self.settings["model"]["precision"] == other.settings["model"]["precision"]
    }

    /// The precision is none, since all that is saved is f32.
    pub fn differences(mut self, mut saved: Self, but_schedule: bool) -> Vec<String> {
        [&mut self, &mut saved]
            .into_iter()
            .for_each(|identity| drop_precision(&mut identity.settings["model"]));
        if but_schedule {
            self.settings["schedule"] = saved.settings["schedule"].clone();
        }
        let changed = self.corpora.iter().filter_map(|(role, now)| match saved.corpora.get(role) {
            Some(before) => Some(format!("`{role}`: {}", now.difference(before)?)),
            None => Some(format!("`{role}` was unset and is now {now}")),
        });
        let dropped = saved.corpora.iter().filter(|(role, _)| !self.corpora.contains_key(*role));
        let dropped = dropped.map(|(role, before)| format!("`{role}` was {before} and is now unset"));
        changed.chain(dropped).chain(differences(&saved.settings, &self.settings)).collect()
    }
}

fn drop_precision(config: &mut Value) {
    if let Some(Value::Array(blocks)) = config.get_mut("blocks") {
        blocks.iter_mut().for_each(drop_precision);
    }
    config.get_mut("precision").map(Value::take);
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, CheckpointError> {
    let text = fs::read(path).map_err(io_error(path))?;
    serde_json::from_slice(&text).map_err(|error| invalid(path)(format!("is damaged: {error}")))
}

pub(super) fn write_json(path: &Path, value: &impl Serialize) -> Result<(), CheckpointError> {
    let text = serde_json::to_string_pretty(value).expect("every key is a string") + "\n";
    write_whole(path, text.as_bytes())
}
