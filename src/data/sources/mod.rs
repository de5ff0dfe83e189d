//! Finds the files of a corpus, tells their formats, and notices when one changes.

mod exclusions;
mod folder;
mod kinds;

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    path::{Path, PathBuf},
    time::SystemTime,
};

use self::kinds::{COMPRESSED, extension, sibling};
pub use self::{
    exclusions::Exclusions,
    kinds::{Format, inner_extension},
};
use super::{
    error::{DataError, Result},
    stream::hash,
};
use crate::hub::refuse_lfs_pointer;

/// The specification of Git LFS keeps its pointers below this.
const MAX_POINTER_BYTES: u64 = 1024;

#[derive(Debug)]
pub struct Source {
    /// For binidx, the `.bin` file.
    pub path: PathBuf,
    pub format: Format,
    pub bytes: u64,
    pub modified: Option<SystemTime>,
    /// Changes whenever the contents may have.
    pub stamp: u128,
}

impl Source {
    fn new(path: &Path) -> Result<Self> {
        let (path, mut format) = kinds::by_extension(path)?;
        let metadata = fs::metadata(&path).map_err(DataError::io(&path))?;
        if !metadata.is_file() {
            return Err(DataError::invalid(&path, "is a pipe or a device: save the data to a file"));
        }
        if metadata.len() == 0 && COMPRESSED.contains(&&*extension(&path)) {
            return Err(DataError::invalid_at(&path, "byte 0", "is truncated: it is empty"));
        }
        if metadata.len() < MAX_POINTER_BYTES {
            let bytes = fs::read(&path).map_err(DataError::io(&path))?;
            refuse_lfs_pointer(&bytes).map_err(|reason| DataError::invalid(&path, reason))?;
        }
        let stamp = stamp(&path, &format)?;
        if format == Format::Text {
            format = kinds::by_contents(&path)?;
        }
        Ok(Self { bytes: metadata.len(), modified: metadata.modified().ok(), stamp, path, format })
    }

    pub fn has_changed(&self) -> Result<bool> {
        Ok(stamp(&self.path, &self.format)? != self.stamp)
    }
}

/// The files in order, each once. A folder's are sorted by name.
pub fn find(paths: &[PathBuf], exclusions: &Exclusions) -> Result<Vec<Source>> {
    let (left_out, wanted): (Vec<_>, Vec<_>) = paths.iter().partition(|path| exclusions.has(path));
    let reason = |path| match exclusions.matches(path) {
        true => "is left out, since it is excluded",
        false => "is left out, since it is also named as held-out data, as an output or as the cache",
    };
    if let ([first, ..], []) = (&left_out[..], &wanted[..]) {
        return Err(DataError::invalid(first, reason(first)));
    }
    left_out.iter().for_each(|path| log::warn!("{} {}", path.display(), reason(path)));
    let sources = list(paths, exclusions)?;
    for pattern in exclusions.unmatched() {
        let others = if paths.len() > 1 { " or the other paths" } else { "" };
        log::warn!("`{pattern}` excludes nothing from {}{others}", paths[0].display());
    }
    Ok(sources)
}

/// Does as [`find`], without remarks on the exclusions.
pub fn list(paths: &[PathBuf], exclusions: &Exclusions) -> Result<Vec<Source>> {
    let wanted = Vec::from_iter(paths.iter().filter(|path| !exclusions.has(path)));
    let (named, mut sources) = (wanted.iter().filter_map(|path| locate(path)).collect(), Vec::new());
    for path in wanted {
        match path.is_dir() {
            true => sources.extend(folder::sources(path, exclusions, &named)?),
            false => sources.push(Source::new(&with_binidx_extension(path))?),
        }
    }
    let mut seen = HashSet::new();
    sources.retain(|source| locate(&source.path).is_none_or(|path| seen.insert(path)));
    Ok(sources)
}

/// As [`locate`], for a path that need not exist yet.
pub fn locate_ahead(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    locate(&path).or_else(|| Some(locate_ahead(path.parent()?)?.join(path.file_name()?)))
}

/// The same path for every way to name a file, a folder or a binidx pair.
pub fn locate(path: &Path) -> Option<PathBuf> {
    let path = with_binidx_extension(path);
    let tokens = sibling(&path, "bin").filter(|_| extension(&path) == "idx");
    tokens.unwrap_or(path).canonicalize().ok()
}

/// RWKV-LM and Megatron name a binidx pair by what its two files have in common.
fn with_binidx_extension(path: &Path) -> PathBuf {
    let index = || sibling(&path.with_added_extension("idx"), "idx");
    (!path.exists()).then(index).flatten().unwrap_or_else(|| path.into())
}

fn stamp(path: &Path, format: &Format) -> Result<u128> {
    let index = if let Format::Binidx { index } = format { Some(&**index) } else { None };
    let mut parts = Vec::new();
    for path in [path].into_iter().chain(index) {
        let metadata = fs::metadata(path).map_err(DataError::io(path))?;
        parts.push(format!("{:?} {} {:?}", path.file_name(), metadata.len(), times(&metadata)));
    }
    Ok(hash(parts))
}

/// `cp -p` and `rsync` can keep the time of the last modification, but not that of the last change.
#[cfg(unix)]
fn times(metadata: &Metadata) -> [i64; 4] {
    use std::os::unix::fs::MetadataExt;
    [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()]
}

#[cfg(not(unix))]
fn times(metadata: &Metadata) -> [Option<SystemTime>; 2] {
    [metadata.modified().ok(), metadata.created().ok()]
}
