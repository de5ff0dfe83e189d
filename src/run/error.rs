use std::path::PathBuf;

use crate::{Error, checkpoints::CheckpointError, data::DataError, durable::FileError};

const OTHER_TOKENS: &str = ". The files have changed, or this release reads them otherwise, or a loop of your own \
                            splits them without `Corpus::split_as`. The checkpoints are whole, so a new run can \
                            start from their weights";

/// Why a run could not start or go on. Its last checkpoint is whole in every case.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// A setting was refused, or the device failed.
    #[error(transparent)]
    Training(#[from] Error),
    /// The run's folder, or a file in it, cannot be used.
    #[error(transparent)]
    Folder(#[from] CheckpointError),
    /// The tokenizer could not be saved.
    #[error(transparent)]
    Tokenizer(#[from] DataError),
    /// The run in the folder has another model, other data or other settings.
    #[error(
        "{}: holds a run that differs from this one: {}{}",
        folder.display(),
        listed(differences),
        if *has_other_tokens { OTHER_TOKENS } else { "" }
    )]
    #[non_exhaustive]
    Differs {
        /// The run's folder.
        folder: PathBuf,
        /// A phrase for each difference.
        differences: Vec<String>,
        /// Whether the tokens are among them, in a run that has a checkpoint.
        has_other_tokens: bool,
    },
    /// A checkpoint could not be saved.
    #[error("step {step} was not saved, and {}: {cause}", resumes(*last_saved))]
    #[non_exhaustive]
    NotSaved {
        /// The step that was to be saved.
        step: usize,
        /// The step of the last checkpoint, or 0.
        last_saved: usize,
        /// What went wrong.
        cause: Box<RunError>,
    },
    /// Too many steps in a row had a loss or a gradient that was not finite.
    #[error(
        "the loss or the gradient was not finite in {count} steps in a row, up to step {step}: try a lower \
         learning rate; {}",
        resumes(*last_saved)
    )]
    #[non_exhaustive]
    Diverged {
        /// The last of those steps.
        step: usize,
        /// Their number.
        count: usize,
        /// The step of the last checkpoint, or 0.
        last_saved: usize,
    },
    /// See [`with_memory_advice`](super::with_memory_advice).
    #[error("the GPU ran out of memory ({cause}): {advice}")]
    #[non_exhaustive]
    OutOfMemory {
        /// What to lower.
        advice: String,
        /// What showed it.
        cause: String,
    },
    /// See [`lost_task`](super::lost_task()).
    #[error("the GPU skipped some of its work, so any later result would be wrong: {cause}")]
    #[non_exhaustive]
    LostTask {
        /// CubeCL's report.
        cause: String,
    },
}

impl From<FileError> for RunError {
    fn from(error: FileError) -> Self {
        Self::Folder(error.into())
    }
}

/// One change to a model can show in each of its blocks.
fn listed(differences: &[String]) -> String {
    const MOST: usize = 8;
    match differences.split_at_checked(MOST) {
        Some((first, rest @ [_, ..])) => format!("{}; and {} more", first.join("; "), rest.len()),
        _ => differences.join("; "),
    }
}

fn resumes(last_saved: usize) -> String {
    match last_saved {
        0 => "there is no checkpoint yet".into(),
        step => format!("the run can resume from step {step}"),
    }
}
