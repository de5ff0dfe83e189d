//! The checkpoints in a run's folder, `checkpoints/step-N`, and which of them the folder stands for.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use super::{CONFIG_FILE, CheckpointError, START_STATES_FILE, WEIGHTS_FILE, invalid, io_error, manifest};

pub(crate) const STEPS_FOLDER: &str = "checkpoints";
/// What marks a folder as a run's.
pub(crate) const RUN_FILE: &str = "run.json";
/// LoRA's matrices, and any weights that learn beside them.
pub(crate) const ADAPTERS_FILE: &str = "adapters.safetensors";
/// The folder, inside a run's own, with a copy of the model that it [started from](crate::run::RunConfig::start_from).
pub const BASE_FOLDER: &str = "base-model";
/// Takes the place of a checkpoint's weights, and says which base its adapters belong to.
pub(crate) const BASE_FILE: &str = "base.json";
pub(crate) const LOCK_FILE: &str = "run.lock";
/// What a run copies from a checkpoint to its own folder, in this order. Not every model has the first.
pub(crate) const MODEL_FILES: [&str; 3] = [START_STATES_FILE, CONFIG_FILE, WEIGHTS_FILE];

pub(crate) fn path(run: &Path, step: usize) -> PathBuf {
    run.join(STEPS_FOLDER).join(format!("step-{step:08}"))
}

/// The steps that have a checkpoint, newest first.
pub(crate) fn list(run: &Path) -> Result<Vec<usize>, CheckpointError> {
    let folder = run.join(STEPS_FOLDER);
    let entries = match fs::read_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(io_error(&folder))?,
    };
    let step = |entry: &fs::DirEntry| {
        let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
        (step > 0 && entry.path() == path(run, step)).then_some(step)
    };
    let mut steps: Vec<_> = entries.iter().filter_map(step).collect();
    steps.sort_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// The newest whole checkpoint, where step 0 stands for none, and the damaged ones after it.
#[derive(Default)]
pub(crate) struct Newest {
    pub step: usize,
    pub damaged: Vec<(usize, CheckpointError)>,
}

impl Newest {
    /// A whole checkpoint has its weights and the `needed` files, and all its files are as they were saved.
    pub fn find(run: &Path, needed: &[&str]) -> Result<Self, CheckpointError> {
        let mut damaged = Vec::new();
        for step in list(run)? {
            let weights = if path(run, step).join(BASE_FILE).exists() { ADAPTERS_FILE } else { WEIGHTS_FILE };
            match manifest::verify(&path(run, step), &[needed, &[weights]].concat()) {
                Ok(()) => return Ok(Self { step, damaged }),
                // A file that cannot be read just now may still be whole.
                Err(CheckpointError::Io { path, error }) if error.kind() != ErrorKind::NotFound => {
                    return Err(io_error(&path)(error));
                }
                Err(error) => damaged.push((step, error)),
            }
        }
        Ok(Self { step: 0, damaged })
    }

    /// An error if there are checkpoints, and all are damaged.
    pub fn refuse_ruin(&self, run: &Path) -> Result<(), CheckpointError> {
        if self.step > 0 || self.damaged.is_empty() {
            return Ok(());
        }
        let reasons = Vec::from_iter(self.damaged.iter().map(|(_, error)| error.to_string()));
        Err(invalid(&run.join(STEPS_FOLDER))(format!("holds no whole checkpoint: {}", reasons.join("; "))))
    }
}

/// Where the newest weights of `source` are. That is `source` itself, unless it is a run's folder.
pub(crate) fn newest_weights(source: &Path) -> Result<PathBuf, CheckpointError> {
    if ![RUN_FILE, LOCK_FILE].iter().any(|name| source.join(name).is_file()) {
        return Ok(source.into());
    }
    let announce = |step: usize| log::info!("weights  {}, after step {step}", source.display());
    let newest = Newest::find(source, &[CONFIG_FILE])?;
    for (step, error) in &newest.damaged {
        // A user may have deleted the optimizer's state to save space.
        if manifest::has_copies(&path(source, *step), source, &MODEL_FILES) {
            announce(*step);
            return Ok(source.into());
        }
        if manifest::verify_only(&path(source, *step), &[BASE_FILE, ADAPTERS_FILE, CONFIG_FILE, RUN_FILE])
            .is_ok()
        {
            announce(*step);
            return Ok(path(source, *step));
        }
        log::warn!("{error}. That checkpoint is passed over");
    }
    if newest.step > 0 {
        announce(newest.step);
        return Ok(path(source, newest.step));
    }
    if !source.join(WEIGHTS_FILE).exists() {
        newest.refuse_ruin(source)?;
        if source.join(LOCK_FILE).exists() {
            return Err(invalid(source)("holds a run that has not saved a checkpoint yet".into()));
        }
    }
    Ok(source.into())
}
