//! A reader for each format. Text comes out as documents, and tokens as a place in their file.

pub mod binidx;
pub mod json;
pub mod llmc;
#[cfg(feature = "parquet")]
pub mod parquet;
#[cfg(feature = "parquet")]
pub mod parquet_rows;
mod record;

use std::{fs::File, io::Read, path::Path};

use super::{
    error::{DataError, Result},
    sources::{Format, Source},
    stream::Run,
    summary::count,
};

/// The most that one JSON record, or one Parquet value, may take up.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// The most arrays and objects that may lie inside one another, the record included.
const MAX_DEPTH: usize = 100;
/// How many names an error lists.
const LISTED_NAMES: usize = 12;

/// A field of a JSON record, or a column of a Parquet file, that is read.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    /// What errors call it.
    pub role: &'static str,
    pub name: &'a str,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Text,
    /// Any value, which is handed on as JSON.
    Json,
    /// The same, and `null` if it is absent.
    Optional,
}

impl Field<'_> {
    /// Its value in a record that has only these `names`, each of them a `kind`.
    fn absent(&self, kind: &str, names: &[String]) -> Result<String, String> {
        if self.kind == Kind::Optional { Ok("null".into()) } else { Err(lacks(kind, self, names)) }
    }
}

/// Which of these fields the source's first record has, if it has one that can be read.
pub fn present<'a>(source: &Source, names: &[&'a str]) -> Option<Vec<&'a str>> {
    match source.format {
        Format::Json => {
            let fields = names.iter().map(|name| Field { role: "", name, kind: Kind::Optional });
            let values = json::first(&source.path, &Vec::from_iter(fields))?;
            Some(
                names
                    .iter()
                    .zip(values)
                    .filter(|(_, value)| value != "null")
                    .map(|(name, _)| *name)
                    .collect(),
            )
        }
        #[cfg(feature = "parquet")]
        Format::Parquet => {
            let columns = parquet::columns(&source.path).ok()?;
            Some(names.iter().copied().filter(|name| columns.iter().any(|column| column == name)).collect())
        }
        _ => None,
    }
}

fn too_large() -> String {
    format!(
        "the record is past the limit of {} MiB: split it, or save it as a text file",
        MAX_RECORD_BYTES >> 20
    )
}

fn lacks(kind: &str, Field { role, name: wanted, .. }: &Field, names: &[String]) -> String {
    let mut listed: Vec<_> = names.iter().take(LISTED_NAMES).map(|name| format!("`{name:.60}`")).collect();
    listed.extend((names.len() > LISTED_NAMES).then(|| "and more".into()));
    match names {
        [] => format!("has no {kind} `{wanted}`, nor any other"),
        _ => format!("has no {kind} `{wanted}`, only {}: set the {role} field", listed.join(", ")),
    }
}

/// Up to `length` bytes from the start of a file, and the file's own length.
fn read_header(path: &Path, length: u64) -> Result<(Vec<u8>, u64)> {
    let read = || {
        let (file, mut header) = (File::open(path)?, Vec::new());
        (&file).take(length).read_to_end(&mut header)?;
        Ok((header, file.metadata()?.len()))
    };
    read().map_err(DataError::io(path))
}

/// Checks that a file of `bytes` ends with the last token that its `authority` counts.
fn check_length(path: &Path, bytes: u64, run: &Run, authority: &str) -> Result<()> {
    let promise =
        format!("{authority} counts {}, which end at byte {}", count(run.tokens, "token"), run.end());
    match bytes {
        _ if bytes < run.end() => Err(truncated(path, bytes, promise)),
        _ if bytes > run.end() => Err(DataError::invalid(path, format!("has {bytes} bytes, but {promise}"))),
        _ => Ok(()),
    }
}

fn truncated(path: &Path, bytes: u64, evidence: String) -> DataError {
    DataError::invalid_at(path, format!("byte {bytes}"), format!("the file is truncated: {evidence}"))
}
