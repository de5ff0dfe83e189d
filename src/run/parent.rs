//! The checkpoint that a run branches from.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    RunError, SavedRun, base,
    identity::Identity,
    saves::{self, POSITION_FILE},
};
use crate::checkpoints::{CheckpointError, invalid, io_error, manifest, steps};

/// A copy of the checkpoint, which a branch keeps until it has one of its own.
pub(super) const PARENT_FOLDER: &str = "parent-checkpoint";

/// A checkpoint for a new run to [branch from](super::RunConfig::with_parent).
#[derive(Debug)]
pub struct Parent {
    checkpoint: PathBuf,
    saved: SavedRun,
    step: usize,
    learning_rate: f64,
}

/// What a branch records of its parent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lineage {
    /// Where the checkpoint was.
    pub checkpoint: String,
    /// The checkpoint's step in its own run.
    pub step: usize,
    /// The tokens that it had been trained on, with those of its own parents.
    pub tokens: u64,
}

impl Parent {
    /// Opens a checkpoint, or the newest whole one of a run's folder.
    pub fn open(source: impl AsRef<Path>) -> Result<Self, RunError> {
        let source = source.as_ref();
        let run = source.ancestors().nth(2).filter(|run| !source.exists() && SavedRun::open(run).is_ok());
        if let Some(folder) = run.and(source.parent()) {
            let reason = format!(
                "does not exist. A run keeps only its last checkpoints: take one that is in {}",
                folder.display()
            );
            return Err(invalid(source)(reason).into());
        }
        fs::metadata(source).map_err(io_error(source))?;
        let checkpoint = if source.join(POSITION_FILE).exists() {
            manifest::verify(source, &saves::FILES)?;
            source.into()
        } else {
            let newest = steps::Newest::find(source, &saves::FILES)?;
            newest.refuse_ruin(source)?;
            newest
                .damaged
                .iter()
                .for_each(|(_, error)| log::warn!("{error}. That checkpoint is passed over"));
            if newest.step == 0 {
                let reason = "is no checkpoint and holds none, so it has no optimizer's state to branch from";
                return Err(invalid(source)(reason.into()).into());
            }
            steps::path(source, newest.step)
        };
        let checkpoint = checkpoint.canonicalize().map_err(io_error(source))?;
        let (saved, position) = (SavedRun::open(&checkpoint)?, saves::position(&checkpoint)?);
        let learning_rate = position.learning_rate(saved.schedule(), position.step);
        Ok(Self { checkpoint, saved, step: position.step, learning_rate })
    }

    /// The checkpoint's folder.
    pub fn checkpoint(&self) -> &Path {
        &self.checkpoint
    }

    /// The settings and the corpora of its run.
    pub fn saved(&self) -> &SavedRun {
        &self.saved
    }

    /// The steps that its run had taken.
    pub fn step(&self) -> usize {
        self.step
    }

    /// That of its last step.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    pub(super) fn lineage(&self) -> Lineage {
        let tokens = self.saved.tokens_after(self.step);
        Lineage { checkpoint: self.checkpoint.display().to_string(), step: self.step, tokens }
    }
}

/// Refuses a branch whose weights, optimizer or tokens are of another kind than its parent's.
pub(super) fn check(checkpoint: &Path, branch: Identity) -> Result<(), RunError> {
    let differences = branch.differences_from_parent(Identity::read(checkpoint)?);
    if differences.is_empty() {
        return Ok(());
    }
    Err(RunError::Differs { folder: checkpoint.into(), differences, has_other_tokens: false })
}

/// Copies the checkpoint into a run's folder, which has no copy.
pub(super) fn keep(run: &Path, checkpoint: &Path) -> Result<(), CheckpointError> {
    base::keep_as(run, PARENT_FOLDER, |folder| {
        fs::create_dir(folder).map_err(io_error(folder))?;
        for name in manifest::names(checkpoint)? {
            fs::copy(checkpoint.join(&name), folder.join(&name))
                .map_err(io_error(&checkpoint.join(&name)))?;
        }
        Ok(())
    })
}
