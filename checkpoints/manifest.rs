//! `checksums.json`: the size and checksum of every other file of a checkpoint.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::identity::{read_json, write_json};
use crate::checkpoints::{CheckpointError, invalid, io_error};

pub(super) const MANIFEST_FILE: &str = "checksums.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    bytes: u64,
    crc32: u32,
}

/// Syncs the folder's files, and lists them.
pub(super) fn seal(folder: &Path) -> Result<(), CheckpointError> {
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
    write_json(&folder.join(MANIFEST_FILE), &entries)
}

/// Refuses a folder whose files are not as they were sealed, or that lacks one of the `needed`.
pub(super) fn verify(folder: &Path, needed: &[&str]) -> Result<(), CheckpointError> {
    let path = folder.join(MANIFEST_FILE);
    let entries: BTreeMap<String, Entry> = read_json(&path)?;
    if let Some(name) = needed.iter().find(|name| !entries.contains_key(**name)) {
        return Err(invalid(&path)(format!("is damaged: it does not list {name}")));
    }
    for (name, sealed) in entries {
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
