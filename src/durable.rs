//! Files that appear whole or not at all, and survive a loss of power.

use std::{fs::File, io, path::Path};

use tempfile::NamedTempFile;

/// A file under a temporary name, which is removed unless it is committed.
pub(crate) fn stage(folder: &Path, prefix: &str, suffix: &str) -> io::Result<NamedTempFile> {
    // Unlike tempfile's own, a file made this way has the usual permissions.
    tempfile::Builder::new().prefix(prefix).suffix(suffix).make_in(folder, |path| File::create_new(path))
}

/// Makes or replaces `path` in one step. The file must have been staged in its folder.
pub(crate) fn commit(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_folder(folder_of(path))
}

/// Makes the folder's names survive a loss of power, on systems that need to be told.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder.join("."))?.sync_all() } else { Ok(()) }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
