//! What a run and its ancestors learn from each source, so that none of it is held out.

use std::{collections::HashSet, path::PathBuf};

use burn_recurrent::data::{CorpusConfig, Summary};
use serde::{Deserialize, Serialize};

use super::sources::Source;

/// A source's files, and which of their tokens are trained on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Learnt {
    data: Vec<PathBuf>,
    exclude: Vec<String>,
    fingerprint: String,
}

impl Learnt {
    pub fn new(source: &Source, training: &Summary) -> Self {
        Self {
            data: source.data.clone().unwrap_or_default(),
            exclude: source.exclude.clone().unwrap_or_default(),
            fingerprint: training.fingerprint.clone(),
        }
    }

    /// As the folders are now. An ancestor's may be gone.
    fn files(&self) -> HashSet<PathBuf> {
        let files_of = |path| CorpusConfig::new([path]).with_excluded_patterns(&self.exclude).files();
        self.data.iter().flat_map(files_of).flatten().collect()
    }
}

/// For each of `sources`, a file that an ancestor or another source learns from too, with other tokens held out or none.
pub fn files_learnt_elsewhere(sources: &[Learnt], ancestors: &[Learnt]) -> Vec<Option<PathBuf>> {
    let all = Vec::from_iter(sources.iter().chain(ancestors));
    // Listing a large folder takes time.
    if all.iter().all(|learnt| learnt.fingerprint == all[0].fingerprint) {
        return vec![None; sources.len()];
    }
    let all = Vec::from_iter(all.into_iter().map(|learnt| (&learnt.fingerprint, learnt.files())));
    let shared_file = |(fingerprint, files): &(&String, HashSet<PathBuf>)| {
        let others = all.iter().filter(|(other, _)| other != fingerprint);
        others.flat_map(|(_, others)| files.intersection(others)).min().cloned()
    };
    all[..sources.len()].iter().map(shared_file).collect()
}
