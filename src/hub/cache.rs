//! A model's folder in the cache that the hub's other clients share.
//!
//! | Path | Holds |
//! |---|---|
//! | `blobs/HASH` | a whole file. Until it has been checked, its name ends in `.incomplete`. |
//! | `snapshots/COMMIT/FILE` | a link to a blob |
//! | `.no_exist/COMMIT/FILE` | a mark that the commit has no such file |
//! | `refs/REVISION` | the commit that a branch or a tag had when it was last fetched whole |
//! | `../.locks/MODEL/HASH.lock` | the lock on a blob that is being downloaded |

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use hf_hub::{Cache, CacheRepo, Repo};
use walkdir::WalkDir;

use super::{is_weights, server::is_hex};
use crate::durable::{self, FileError, Staged, folder_of, write_whole};

const INCOMPLETE: &str = "incomplete";
/// What our marks hold. Others' are empty, and may stand for any 404.
const ABSENT: &str = "EntryNotFound";

pub(super) struct ModelCache {
    pub folder: PathBuf,
    layout: CacheRepo,
    reference: PathBuf,
    locks: PathBuf,
}

/// What the cache says of a file.
pub(super) struct Cached {
    /// Nothing if the file is marked as absent.
    pub path: Option<PathBuf>,
    /// Earlier releases left files and marks that may stand for a server's error.
    pub is_checked: bool,
}

impl ModelCache {
    pub fn new(cache: &Cache, repo: &Repo) -> Self {
        let folder = cache.path().join(repo.folder_name());
        Self {
            layout: cache.repo(repo.clone()),
            reference: folder.join("refs").join(repo.revision()),
            locks: cache.path().join(".locks").join(repo.folder_name()),
            folder,
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.layout.pointer_path(commit)
    }

    pub fn last_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(&self.reference).ok()?;
        is_hex(commit.trim()).then(|| commit.trim().into())
    }

    pub fn set_last_commit(&self, commit: &str) -> Result<(), FileError> {
        match self.last_commit() {
            Some(last) if last == commit => Ok(()),
            _ => write_whole(&self.reference, commit.as_bytes()),
        }
    }

    pub fn has_weights(&self, commit: &str) -> bool {
        WalkDir::new(self.snapshot(commit)).into_iter().flatten().any(|entry| is_weights(entry.path()))
    }

    pub fn find(&self, commit: &str, file: &str) -> Option<Cached> {
        let path = self.snapshot(commit).join(file);
        if path.is_file() {
            return Some(Cached { is_checked: path.is_symlink() || !cfg!(unix), path: Some(path) });
        }
        let mark = fs::read(self.mark(commit, file)).ok()?;
        Some(Cached { path: None, is_checked: mark == ABSENT.as_bytes() })
    }

    pub fn set_absent(&self, commit: &str, file: &str) -> Result<(), FileError> {
        let snapshot = self.snapshot(commit);
        fs::create_dir_all(&snapshot).map_err(FileError::at(&snapshot))?;
        remove(&snapshot.join(file))?;
        write_whole(&self.mark(commit, file), ABSENT.as_bytes())
    }

    /// Puts a file in a commit's snapshot. Unless the cache has its blob, `complete` is given what has been
    /// downloaded of that, and must finish and check it. Other processes that want the blob wait meanwhile.
    pub fn add(
        &self,
        [commit, file, hash]: [&str; 3],
        is_intact: impl FnOnce(&mut File) -> bool,
        complete: impl FnOnce(&mut File) -> Result<(), String>,
    ) -> Result<PathBuf, String> {
        let (path, blob) = (self.snapshot(commit).join(file), self.folder.join("blobs").join(hash));
        let lock = self.open_lock(hash).map_err(|error| error.to_string())?;
        let is_locked = wait_for(&lock, file);
        let is_kept = [&path, &blob].into_iter().find(|path| path.is_file()).is_some_and(|found| {
            // A link leads to a blob, and a blob gets its name only when it is whole.
            found.is_symlink()
                || *found == blob
                || File::open(found).is_ok_and(|mut file| is_intact(&mut file))
        });
        let written = |result: Result<(), FileError>| result.map_err(|error| error.to_string());
        written(remove(&self.mark(commit, file)))?;
        if !is_kept {
            written(remove(&path))?;
            if is_locked {
                resume(&blob, complete)?;
            } else {
                // Without a lock, each process needs a file of its own.
                let mut staged = Staged::new(&blob).map_err(|error| error.to_string())?;
                complete(staged.file())?;
                written(staged.commit())?;
            }
        }
        written(link(&blob, &path, file).map_err(FileError::at(&path)))?;
        Ok(path)
    }

    /// Removes the unfinished downloads that no process is working on.
    pub fn remove_leftovers(&self) {
        for entry in WalkDir::new(&self.folder).into_iter().flatten() {
            let path = entry.path();
            if entry.file_type().is_dir() {
                durable::remove_leftovers(path);
            } else if path.extension().is_some_and(|extension| extension == INCOMPLETE) {
                let name = entry.file_name().to_string_lossy();
                let lock = self.open_lock(name.split('.').next().unwrap_or_default());
                if lock.as_ref().is_ok_and(|lock| lock.try_lock().is_ok()) {
                    durable::remove_if_abandoned(path);
                }
            }
        }
    }

    fn mark(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    fn open_lock(&self, hash: &str) -> Result<File, FileError> {
        let path = self.locks.join(format!("{hash}.lock"));
        fs::create_dir_all(&self.locks).map_err(FileError::at(&self.locks))?;
        File::options().append(true).create(true).open(&path).map_err(FileError::at(&path))
    }
}

/// Takes the lock. Returns false on a file system that has none.
fn wait_for(lock: &File, file: &str) -> bool {
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            log::warn!("waiting for another process to download {file}");
            lock.lock().is_ok()
        }
        result => result.is_ok(),
    }
}

/// The caller holds the blob's lock. What arrives before an error stays for the next try.
fn resume(blob: &Path, complete: impl FnOnce(&mut File) -> Result<(), String>) -> Result<(), String> {
    let path = blob.with_extension(INCOMPLETE);
    let failed = |error| FileError::at(&path)(error).to_string();
    fs::create_dir_all(folder_of(blob)).map_err(failed)?;
    let mut file =
        File::options().read(true).write(true).create(true).truncate(false).open(&path).map_err(failed)?;
    if let Err(reason) = complete(&mut file) {
        if file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&path);
        }
        return Err(reason);
    }
    file.sync_all().and_then(|()| fs::rename(&path, blob)).map_err(failed)
}

/// Makes `path`, the snapshot's `file`, stand for the blob, unless it is there already.
fn link(blob: &Path, path: &Path, file: &str) -> io::Result<()> {
    if path.is_symlink() && path.is_file() {
        return Ok(());
    }
    fs::create_dir_all(folder_of(path))?;
    if path.is_file() {
        // It is an earlier release's, and has just been checked.
        fs::create_dir_all(folder_of(blob))?;
        fs::rename(path, blob)?;
    } else if path.is_symlink() {
        fs::remove_file(path)?;
    }
    // The link is relative, so that the cache can move.
    let up = "../".repeat(file.matches('/').count() + 2);
    match symlink(&Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default()), path) {
        Err(_) if !path.is_file() => fs::rename(blob, path),
        _ => Ok(()),
    }
}

#[cfg(unix)]
fn symlink(original: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(original, link)
}

/// Most accounts on Windows may not make one.
#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn remove(path: &Path) -> Result<(), FileError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(FileError::at(path)(error)),
        _ => Ok(()),
    }
}
