//! `checksums.json`: the size and checksum of every other file of a checkpoint.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{CheckpointError, invalid, io_error, json};
use crate::durable::write_whole;

pub(crate) const MANIFEST_FILE: &str = "checksums.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    bytes: u64,
    crc32: u32,
}

/// Syncs the folder's files, and lists them.
pub(crate) fn seal(folder: &Path) -> Result<(), CheckpointError> {
    let mut entries = BTreeMap::new();
    for file in fs::read_dir(folder).map_err(io_error(folder))? {
        let file = file.map_err(io_error(folder))?;
        let path = file.path();
        File::options().append(true).open(&path).and_then(|file| file.sync_all()).map_err(io_error(&path))?;
        entries.insert(
            file.file_name().to_string_lossy().into_owned(),
            measure(&path).map_err(io_error(&path))?,
        );
    }
    Ok(write_whole(&folder.join(MANIFEST_FILE), json::pretty(&serde_json::json!(entries)).as_bytes())?)
}

/// Refuses a folder whose files are not as they were sealed, or that lacks one of the `needed`.
pub(crate) fn verify(folder: &Path, needed: &[&str]) -> Result<(), CheckpointError> {
    verify_some(folder, needed, |_| true)
}

/// Like [`verify`], whatever has become of the other files.
pub(super) fn verify_only(folder: &Path, needed: &[&str]) -> Result<(), CheckpointError> {
    verify_some(folder, needed, |name| needed.contains(&name))
}

fn verify_some(
    folder: &Path,
    needed: &[&str],
    is_read: impl Fn(&str) -> bool,
) -> Result<(), CheckpointError> {
    let (path, entries) = (folder.join(MANIFEST_FILE), read(folder)?);
    if let Some(name) = needed.iter().find(|name| !entries.contains_key(**name)) {
        return Err(invalid(&path)(format!("is damaged: it does not list {name}")));
    }
    for (name, sealed) in entries.into_iter().filter(|(name, _)| is_read(name)) {
        let path = folder.join(name);
        let reason = match measure(&path).map_err(io_error(&path))? {
            found if found == sealed => continue,
            found if found.bytes == sealed.bytes => "its checksum has changed".into(),
            found => format!("it has {} bytes, but was saved with {}", found.bytes, sealed.bytes),
        };
        return Err(invalid(&path)(format!("is damaged: {reason}")));
    }
    Ok(())
}

/// The files that the folder itself was sealed with.
pub(crate) fn names(folder: &Path) -> Result<impl Iterator<Item = String>, CheckpointError> {
    Ok(read(folder)?.into_keys().filter(|name| Path::new(name).file_name() == Some(name.as_ref())))
}

/// Whether `other` has each of these files as `folder` was sealed with it, and none that it was sealed without.
pub(super) fn has_copies(folder: &Path, other: &Path, names: &[&str]) -> bool {
    read(folder).is_ok_and(|entries| {
        names.iter().all(|&name| entries.get(name) == measure(&other.join(name)).ok().as_ref())
    })
}

fn read(folder: &Path) -> Result<BTreeMap<String, Entry>, CheckpointError> {
    let path = folder.join(MANIFEST_FILE);
    serde_json::from_value(json::read(&path)?).map_err(|error| invalid(&path)(format!("is damaged: {error}")))
}

fn measure(path: &Path) -> io::Result<Entry> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let (mut hasher, mut bytes) = (crc32fast::Hasher::new(), 0);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        let length = chunk.len();
        hasher.update(chunk);
        reader.consume(length);
        bytes += length as u64;
    }
    Ok(Entry { bytes, crc32: hasher.finalize() })
}
