//! Keeps the tokens of some files in one file, which is built once and then mapped.

mod build;
mod file;
mod token_files;

use std::{
    fs::{self, File, TryLockError},
    path::Path,
    thread,
    time::Duration,
};

pub use file::Cached;

use super::{
    Tokenizer,
    error::{DataError, Result},
    layout::Layout,
    sources::Source,
    stream::hash,
};
use crate::durable::{folder_of, remove_leftovers};

/// Longer than a tick of the clock that stamps files.
const CLOCK_TICK: Duration = Duration::from_millis(20);

pub struct Job<'a> {
    /// The cache file.
    pub path: &'a Path,
    pub sources: &'a [Source],
    pub layout: &'a Layout,
    pub tokenizer: &'a Tokenizer,
}

impl Job<'_> {
    fn stamp(&self) -> u128 {
        hash(self.sources.iter().map(|source| source.stamp.to_le_bytes()))
    }
}

pub fn open(job: &Job, progress: &mut dyn FnMut(u64, u64)) -> Result<Cached> {
    if let Some(found) = file::load(job)? {
        return Ok(found);
    }
    let _lock = lock(job.path)?;
    if let Some(built_meanwhile) = file::load(job)? {
        return Ok(built_meanwhile);
    }
    remove_leftovers(folder_of(job.path));
    // A second write within the tick of the first would leave the stamp as it is.
    if job.sources.iter().filter_map(|source| source.modified?.elapsed().ok()).any(|age| age < CLOCK_TICK) {
        thread::sleep(CLOCK_TICK);
    }
    let writer = build::build(job, progress)?;
    for source in job.sources {
        if source.has_changed()? {
            return Err(DataError::invalid(&source.path, "changed while it was being read: try again"));
        }
    }
    writer.commit()?;
    file::load(job)?
        .ok_or_else(|| DataError::invalid(job.path, "was changed or removed as soon as it was written"))
}

/// Waits for any other builder. The system releases the lock of one that is killed.
///
/// Some cluster file systems have no locks. Each process then builds the same file for itself.
fn lock(path: &Path) -> Result<Option<File>> {
    let (folder, lock_path) = (path.parent().unwrap_or(path), path.with_extension("lock"));
    fs::create_dir_all(folder).map_err(DataError::io(folder))?;
    let file =
        File::options().append(true).create(true).open(&lock_path).map_err(DataError::io(&lock_path))?;
    let locked = file.try_lock().or_else(|error| match error {
        TryLockError::WouldBlock => {
            log::info!("waiting for another process to build {}", path.display());
            file.lock()
        }
        TryLockError::Error(error) => Err(error),
    });
    Ok(locked.inspect_err(|error| log::warn!("{}: {error}", lock_path.display())).ok().map(|()| file))
}
