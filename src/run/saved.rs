//! What a run's folder says of the choices that the run began with.

use std::path::Path;

use serde_json::Value;

use super::{Lineage, RunError, identity::Identity};
use crate::{checkpoints::steps, data::Summary, train::Schedule};

/// The settings and the corpora of the run in a folder.
///
/// What a program works out by itself, such as the held-out part, may come out otherwise in a later release.
/// To resume, take it from here:
///
/// ```no_run
/// # use burn_recurrent::{data::Corpus, run::SavedRun};
/// # fn resume(corpus: Corpus) -> Result<(), Box<dyn std::error::Error>> {
/// let saved = SavedRun::open("runs/books")?;
/// let (training, held_out) = corpus.split_as(saved.corpus("data").ok_or("the run has no data")?)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct SavedRun {
    identity: Identity,
    schedule: Schedule,
    dims: [usize; 2],
}

impl SavedRun {
    /// Reads the folder's `run.json`, or else that of a checkpoint. Earlier formats are migrated.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, RunError> {
        let folder = folder.as_ref();
        let of_checkpoint = |step| Self::read(&steps::path(folder, step)).ok();
        Self::read(folder)
            .or_else(|error| steps::list(folder).into_iter().flatten().find_map(of_checkpoint).ok_or(error))
    }

    /// The corpus that the run [named](super::RunConfig::with_corpus) so.
    pub fn corpus(&self, role: &str) -> Option<&Summary> {
        self.identity.corpora.get(role)
    }

    /// What the run [named](super::RunConfig::with_fact) so.
    pub fn fact(&self, name: &str) -> Option<&Value> {
        self.identity.settings["facts"].get(name)
    }

    /// What the run [branched from](super::RunConfig::with_parent).
    pub fn parent(&self) -> Option<&Lineage> {
        self.identity.parent.as_ref()
    }

    /// The tokens that the model has been trained on after this step, with its parents'. Padding counts.
    pub fn tokens_after(&self, step: usize) -> u64 {
        let own = [step, self.dims[0], self.dims[1]]
            .into_iter()
            .fold(1, |tokens: u64, size| tokens.saturating_mul(size as u64));
        own.saturating_add(self.parent().map_or(0, |parent| parent.tokens))
    }

    /// The `[rows, context]` of a step.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The last schedule that the run was given.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Whether Muon trains the blocks' projections.
    pub fn has_muon(&self) -> bool {
        !self.identity.settings["muon"].is_null()
    }

    fn read(folder: &Path) -> Result<Self, RunError> {
        let identity = Identity::read(folder)?;
        let dims = [identity.setting(folder, "rows_per_step")?, identity.setting(folder, "context")?];
        Ok(Self { schedule: identity.setting(folder, "schedule")?, dims, identity })
    }
}
