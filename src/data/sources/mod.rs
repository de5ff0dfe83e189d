//! Finds the files of a corpus, tells their formats, and notices when one changes.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use walkdir::{DirEntry, WalkDir};

use super::{
    error::{DataError, Result},
    stream::hash,
};

const COMPRESSED: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
/// What file managers and archivers leave in folders, besides hidden files.
const LITTER: [&str; 3] = ["__macosx", "desktop.ini", "thumbs.db"];

#[derive(Debug, PartialEq)]
pub enum Format {
    Text,
    Json,
    Parquet,
    Binidx { index: PathBuf },
    Llmc,
}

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
        let (path, format) = classify(path)?;
        let metadata = fs::metadata(&path).map_err(DataError::io(&path))?;
        if !metadata.is_file() {
            return Err(DataError::invalid(&path, "is a pipe or a device: save the data to a file"));
        }
        if metadata.len() == 0 && COMPRESSED.contains(&&*extension(&path)) {
            return Err(DataError::invalid_at(&path, "byte 0", "is truncated: it is empty"));
        }
        let stamp = stamp(&path, &format)?;
        Ok(Self { bytes: metadata.len(), modified: metadata.modified().ok(), stamp, path, format })
    }

    pub fn has_changed(&self) -> Result<bool> {
        Ok(stamp(&self.path, &self.format)? != self.stamp)
    }
}

/// The files in order, each once. A folder's are sorted by name.
pub fn find(paths: &[PathBuf], excluded: &[PathBuf]) -> Result<Vec<Source>> {
    let excluded: HashSet<_> = excluded.iter().filter_map(|path| locate(path)).collect();
    let mut sources = Vec::new();
    let (left_out, wanted): (Vec<_>, Vec<_>) =
        paths.iter().partition(|path| locate(path).is_some_and(|path| excluded.contains(&path)));
    const REASON: &str = "is left out, since it is also named as held-out data, as an output or as the cache";
    if let ([first, ..], []) = (&left_out[..], &wanted[..]) {
        return Err(DataError::invalid(first, REASON));
    }
    left_out.iter().for_each(|path| log::warn!("{} {REASON}", path.display()));
    for path in wanted {
        match path.is_dir() {
            true => sources.extend(in_folder(path, &excluded)?),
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

fn in_folder(folder: &Path, excluded: &HashSet<PathBuf>) -> Result<Vec<Source>> {
    let is_wanted = |entry: &DirEntry| {
        let name = lower_name(entry.path());
        let is_litter = name.starts_with('.') || LITTER.contains(&&*name);
        entry.depth() == 0 || !is_litter && locate(entry.path()).is_none_or(|path| !excluded.contains(&path))
    };
    let mut sources = Vec::new();
    for entry in
        WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted)
    {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => sources.push(Source::new(entry.path())?),
            Err(error) => {
                let path = error.path().unwrap_or(folder).to_owned();
                // Such as an editor's lock, which is a link to nowhere.
                if error.depth() > 0 && lower_name(&path).starts_with('.') {
                    continue;
                }
                let error =
                    error.into_io_error().unwrap_or(io::Error::other("is a link to a folder above it"));
                return Err(DataError::Io { path, error });
            }
        }
    }
    if sources.iter().any(|source| source.format != Format::Text) {
        sources.retain(|source| !describes_data(source));
    }
    if sources.is_empty() {
        return Err(DataError::invalid(folder, "holds no files to read"));
    }
    Ok(sources)
}

fn describes_data(source: &Source) -> bool {
    let name = lower_name(&source.path);
    source.format == Format::Text && matches!(name.split('.').next(), Some("readme" | "license" | "licence"))
}

fn classify(path: &Path) -> Result<(PathBuf, Format)> {
    let is_compressed = COMPRESSED.contains(&&*extension(path));
    let inner = if is_compressed { extension(&path.with_extension("")) } else { extension(path) };
    let format = match &*inner {
        "json" | "jsonl" | "ndjson" => Format::Json,
        "parquet" | "bin" | "idx" if is_compressed => {
            return Err(DataError::invalid(
                path,
                format!("a .{inner} file cannot be read compressed: unpack it"),
            ));
        }
        "parquet" => Format::Parquet,
        "bin" => sibling(path, "idx").map_or(Format::Llmc, |index| Format::Binidx { index }),
        "idx" if path.exists() => {
            let tokens =
                sibling(path, "bin").ok_or_else(|| DataError::invalid(path, "has no .bin file beside it"))?;
            return Ok((tokens, Format::Binidx { index: path.into() }));
        }
        _ => Format::Text,
    };
    Ok((path.into(), format))
}

/// RWKV-LM and Megatron name a binidx pair by what its two files have in common.
fn with_binidx_extension(path: &Path) -> PathBuf {
    let index = || sibling(&path.with_added_extension("idx"), "idx");
    (!path.exists()).then(index).flatten().unwrap_or_else(|| path.into())
}

fn sibling(path: &Path, extension: &str) -> Option<PathBuf> {
    let names = [path.with_extension(extension), path.with_extension(extension.to_uppercase())];
    names.into_iter().find(|name| name.is_file())
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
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
