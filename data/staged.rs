//! Files that appear whole or not at all, under temporary names that say whose they are.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use super::error::{DataError, Result};
use crate::durable::{self, folder_of};

const SUFFIX: &str = ".partial";

/// A file under a temporary name, which is removed unless it is committed.
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    /// Creates the folder of `path` if need be.
    pub fn new(path: &Path) -> Result<Self> {
        let folder = folder_of(path);
        fs::create_dir_all(folder).map_err(DataError::io(folder))?;
        let file = durable::stage(folder, &prefix(path), SUFFIX).map_err(DataError::io(path))?;
        Ok(Self { file, path: path.into() })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_file_mut().write_all(bytes).map_err(DataError::io(&self.path))
    }

    pub fn commit(self) -> Result<()> {
        durable::commit(self.file, &self.path).map_err(DataError::io(&self.path))
    }
}

pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = Staged::new(path)?;
    file.write(bytes)?;
    file.commit()
}

/// Removes what killed processes staged for `path`. The caller must know that none is still writing.
pub fn remove_leftovers(path: &Path) {
    for entry in fs::read_dir(folder_of(path)).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(&prefix(path)) && name.ends_with(SUFFIX) {
            // One that stays only takes up space.
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn prefix(path: &Path) -> String {
    format!(".{}.", path.file_name().unwrap_or_default().to_string_lossy())
}
