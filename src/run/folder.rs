//! Who may write to a run's folder.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::Path,
};

use super::{
    BASE_FOLDER, RunConfig, RunError,
    curve::CURVE_FILE,
    events::EVENTS_FOLDER,
    identity::{Identity, RUN_FILE},
    metrics::METRICS_FILE,
    saves::{self, SAVES_FOLDER},
};
use crate::{
    checkpoints::{
        CONFIG_FILE, CheckpointError, PARTIAL, START_STATES_FILE, WEIGHTS_FILE, invalid, io_error,
        write_whole,
    },
    data::Tokenizer,
};

const LOCK_FILE: &str = "run.lock";
/// What a run has to show for its steps.
const RESULTS: [&str; 6] =
    [METRICS_FILE, SAVES_FOLDER, CONFIG_FILE, WEIGHTS_FILE, START_STATES_FILE, CURVE_FILE];
/// What it writes before its first step, besides the caller's files.
const PREPARATIONS: [&str; 6] =
    [RUN_FILE, BASE_FOLDER, EVENTS_FOLDER, "tokenizer.meta.json", "tokenizer.json", "rwkv_vocab.txt"];

pub(super) fn is_reserved(name: &str) -> bool {
    name == LOCK_FILE || RESULTS.contains(&name) || PREPARATIONS.contains(&name) || saves::has_file(name)
}

/// The right to write. The system takes it back when the process ends, however it ends.
pub(super) struct Claim {
    lock: File,
    /// Some cluster file systems have no locks.
    pub is_locked: bool,
}

impl Claim {
    /// Refuses to replace any file, but for those of a run that never finished a step.
    pub fn fresh<'a>(
        folder: &Path,
        own_files: impl Iterator<Item = &'a String>,
    ) -> Result<Self, CheckpointError> {
        let refuse = |found: Option<&str>, advice: &str| match found {
            Some(name) => Err(invalid(folder)(format!("holds an earlier run's {name}: {advice}"))),
            None => Ok(()),
        };
        let has = |name: &&str| folder.join(name).symlink_metadata().is_ok();
        if !has(&LOCK_FILE) {
            let mut names = own_files.map(String::as_str).chain(RESULTS).chain(PREPARATIONS);
            refuse(names.find(has), "name another folder")?;
        }
        fs::create_dir_all(folder).map_err(io_error(folder))?;
        let claim = Self::lock(folder)?;
        let is_empty =
            |name: &&str| fs::metadata(folder.join(name)).is_ok_and(|file| file.is_file() && file.len() == 0);
        refuse(
            RESULTS.into_iter().find(|name| has(name) && !is_empty(name)),
            "resume it, or name another folder",
        )?;
        Ok(claim)
    }

    pub fn existing(folder: &Path) -> Result<Self, CheckpointError> {
        if !folder.join(RUN_FILE).exists() && !folder.join(SAVES_FOLDER).exists() {
            return Err(invalid(folder)(format!("holds no run to resume: it has no {RUN_FILE}")));
        }
        Self::lock(folder)
    }

    /// Clears away what a kill left half written, and describes the run. `run.json` comes last, so a
    /// folder that has it can be resumed.
    pub fn prepare(&self, folder: &Path, config: &RunConfig) -> Result<(), RunError> {
        for folder in [folder, &folder.join(SAVES_FOLDER)].into_iter().filter(|folder| folder.exists()) {
            remove_partial(folder).map_err(io_error(folder))?;
        }
        if let Some((_, corpus)) = config.corpora.first() {
            let tokenizer = corpus.tokenizer();
            if !Tokenizer::load(folder).is_ok_and(|saved| saved.fingerprint() == tokenizer.fingerprint()) {
                tokenizer.save(folder)?;
            }
        }
        for (name, contents) in config.files.iter().chain(&config.model_files) {
            write_whole(&folder.join(name), &contents[..])?;
        }
        Ok(Identity::of(config).write(folder)?)
    }

    fn lock(folder: &Path) -> Result<Self, CheckpointError> {
        let path = folder.join(LOCK_FILE);
        let file = File::options().create(true).append(true).open(&path).map_err(io_error(&path))?;
        let is_locked = match file.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => {
                return Err(invalid(folder)("is in use by a run that is still going".into()));
            }
            Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => false,
            Err(TryLockError::Error(error)) => return Err(io_error(&path)(error)),
        };
        Ok(Self { lock: file, is_locked })
    }
}

impl Drop for Claim {
    /// A child process that is being started holds a copy of the file for a moment, and so of the lock.
    fn drop(&mut self) {
        self.lock.unlock().ok();
    }
}

fn remove_partial(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(PARTIAL) {
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())
            } else {
                fs::remove_file(entry.path())
            }?;
        }
    }
    Ok(())
}
