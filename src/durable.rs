//! Files and folders that appear whole or not at all, and survive a loss of power.
//!
//! Each is written under a temporary name, which its writer keeps locked. The system releases the lock
//! of a killed process, so [`remove_leftovers`] can tell what nobody will finish.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use tempfile::{NamedTempFile, TempDir};

/// A temporary name is this, and `RANDOM_CHARACTERS` letters and digits.
pub(crate) const PARTIAL: &str = ".partial-";
const RANDOM_CHARACTERS: usize = 6;
/// What a temporary folder holds: the file that its writer locks, and the folder that is being filled.
const LOCK_FILE: &str = "lock";
const CONTENTS: &str = "contents";

/// What the system said of a file or a folder. Each public error with such a case converts from it.
#[derive(Debug, thiserror::Error)]
#[error("{}: {error}", path.display())]
pub(crate) struct FileError {
    pub path: PathBuf,
    pub error: io::Error,
}

impl FileError {
    pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self { path: path.into(), error }
    }
}

/// Makes or replaces a file in one step, and creates its folder if need be.
pub(crate) fn write_whole(path: &Path, mut contents: impl Read) -> Result<(), FileError> {
    let mut staged = Staged::new(path)?;
    io::copy(&mut contents, staged.file()).map_err(FileError::at(path))?;
    staged.commit()
}

/// A file under a temporary name, which is removed unless it is committed.
pub(crate) struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    /// Begins the file that will be `path`, and creates its folder if need be.
    pub fn new(path: &Path) -> Result<Self, FileError> {
        let folder = folder_of(path);
        fs::create_dir_all(folder).map_err(FileError::at(folder))?;
        let file = temporary_name().make_in(folder, create_locked).map_err(FileError::at(path))?;
        Ok(Self { file, path: path.into() })
    }

    pub fn file(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), FileError> {
        self.file().write_all(bytes).map_err(FileError::at(&self.path))
    }

    /// Makes or replaces the file.
    pub fn commit(self) -> Result<(), FileError> {
        self.commit_with(|file, path| file.persist(path))
    }

    /// Makes the file, unless one has its name.
    pub fn commit_new(self) -> Result<(), FileError> {
        self.commit_with(|file, path| file.persist_noclobber(path))
    }

    fn commit_with(
        self,
        rename: impl FnOnce(NamedTempFile, &Path) -> Result<File, tempfile::PersistError>,
    ) -> Result<(), FileError> {
        let Self { file, path } = self;
        let commit = || {
            file.as_file().sync_all()?;
            rename(file, &path)?;
            sync_folder(folder_of(&path))
        };
        commit().map_err(FileError::at(&path))
    }
}

/// A folder under a temporary name. Whatever has not been moved out of it is removed with it.
pub(crate) struct StagedFolder {
    lock: File,
    outer: TempDir,
}

impl StagedFolder {
    /// An empty folder inside `parent`, which must exist.
    pub fn new(parent: &Path) -> io::Result<Self> {
        loop {
            let outer = temporary_name().tempdir_in(parent)?;
            match create_locked(&outer.path().join(LOCK_FILE)) {
                Ok(lock) => {
                    fs::create_dir(outer.path().join(CONTENTS))?;
                    return Ok(Self { lock, outer });
                }
                // Another process took it for a leftover before it was locked.
                Err(error)
                    if [io::ErrorKind::NotFound, io::ErrorKind::AlreadyExists].contains(&error.kind()) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The folder to fill.
    pub fn path(&self) -> PathBuf {
        self.outer.path().join(CONTENTS)
    }

    /// What shows of it in its parent.
    pub fn outer(&self) -> &Path {
        self.outer.path()
    }

    /// Gives it the name `path`, which may replace an empty folder but no other.
    pub fn commit(self, path: &Path) -> io::Result<()> {
        sync_folder(&self.path())?;
        fs::rename(self.path(), path)?;
        sync_folder(folder_of(path))
    }

    /// Moves its files into its parent, which may be a mount point or a working directory and so cannot be
    /// replaced. The file named `last` makes the others count, and moves last.
    ///
    /// After an error the parent is as it was. After a kill, [`roll_back`] makes it so.
    pub fn commit_into_parent(mut self, last: &str) -> io::Result<()> {
        let (contents, parent) = (self.path(), folder_of(self.outer.path()).to_owned());
        let names = fs::read_dir(&contents)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        let mut names = names.collect::<io::Result<Vec<String>>>()?;
        names.sort_by_key(|name| name == last);
        self.lock.write_all(names.join("\n").as_bytes())?;
        self.lock.sync_all()?;
        let moved = names.iter().try_for_each(|name| fs::rename(contents.join(name), parent.join(name)));
        if moved.is_err() {
            undo_moves(self.outer.path(), &names.join("\n"));
        }
        moved.and_then(|()| sync_folder(&parent))
    }
}

/// Removes what killed processes staged in `folder`. Without file locks it removes nothing.
pub(crate) fn remove_leftovers(folder: &Path) {
    temporary_entries(folder).for_each(|path| remove_if_abandoned(&path));
}

/// Takes back the files that a killed [`StagedFolder::commit_into_parent`] had moved into `folder`.
pub(crate) fn roll_back(folder: &Path) {
    for outer in temporary_entries(folder).filter(|path| path.is_dir()) {
        if let Some(Ok(names)) = lock_abandoned(&outer).map(io::read_to_string) {
            undo_moves(&outer, &names);
        }
    }
}

/// Removes a temporary file or folder, unless its writer lives. One that stays only takes up space.
pub(crate) fn remove_if_abandoned(path: &Path) {
    if let Some(_lock) = lock_abandoned(path) {
        let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    }
}

/// Whether a live process is writing this temporary file or folder.
pub(crate) fn is_in_use(path: &Path) -> bool {
    let lock =
        File::options().append(true).open(if path.is_dir() { path.join(LOCK_FILE) } else { path.into() });
    lock.is_ok_and(|lock| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)))
}

/// Makes the folder's names survive a loss of power, on systems that need to be told.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder.join("."))?.sync_all() } else { Ok(()) }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn temporary_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(PARTIAL).rand_bytes(RANDOM_CHARACTERS);
    builder
}

fn temporary_entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let is_temporary = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(PARTIAL)).unwrap_or_default();
        random.len() == RANDOM_CHARACTERS
            && random.chars().all(|c| c.is_ascii_alphanumeric())
            && entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir())
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter(is_temporary).map(|entry| entry.path())
}

/// Unlike tempfile's own, this file has the usual permissions.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // Where the file system has no locks, nothing counts as abandoned either.
    let _ = file.lock();
    // Another process may have removed it before it was locked. This error makes tempfile try another name.
    if path.exists() { Ok(file) } else { Err(io::ErrorKind::AlreadyExists.into()) }
}

/// Takes the lock of a temporary file or folder, if no writer holds it.
fn lock_abandoned(path: &Path) -> Option<File> {
    let is_folder = path.is_dir();
    let lock = if is_folder { path.join(LOCK_FILE) } else { path.into() };
    if lock.is_symlink() {
        return None;
    }
    let file = File::options().read(true).append(true).create(is_folder).open(lock).ok()?;
    file.try_lock().ok().map(|()| file)
}

/// Takes back the files that have moved out of `outer`, unless all have. `names` has a line for each.
fn undo_moves(outer: &Path, names: &str) {
    let names = names.lines().filter(|name| Path::new(name).file_name() == Some(name.as_ref()));
    let (waiting, moved): (Vec<_>, Vec<_>) = names.partition(|name| outer.join(CONTENTS).join(name).exists());
    for name in moved.into_iter().filter(|_| !waiting.is_empty()) {
        let _ = fs::rename(folder_of(outer).join(name), outer.join(CONTENTS).join(name));
    }
}
