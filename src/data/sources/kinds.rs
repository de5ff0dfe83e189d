//! Tells a file's format, from its name and its first bytes.

use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;

use crate::data::{
    error::{DataError, Result},
    text,
};

pub const COMPRESSED: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
pub const PLAIN_TEXT: [&str; 2] = ["txt", "text"];

#[derive(Debug, PartialEq)]
pub enum Format {
    Text,
    Json,
    /// CSV or TSV.
    Table,
    Parquet,
    Binidx {
        index: PathBuf,
    },
    Llmc,
}

impl Format {
    pub fn has_records(&self) -> bool {
        matches!(self, Self::Json | Self::Table | Self::Parquet)
    }

    fn of_records(extension: &str) -> Option<Self> {
        match extension {
            "json" | "jsonl" | "jsonlines" | "ndjson" | "ldjson" | "jl" => Some(Self::Json),
            "csv" | "tsv" | "tab" | "psv" => Some(Self::Table),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        }
    }
}

/// The file that holds the data, and the format that its extension gives. Any unknown one gives text.
pub fn by_extension(path: &Path) -> Result<(PathBuf, Format)> {
    let inner = inner_extension(path);
    let format = match &*inner {
        "parquet" | "bin" | "idx" if inner != extension(path) => {
            let reason = format!("a .{inner} file cannot be read compressed: unpack it");
            return Err(DataError::invalid(path, reason));
        }
        "bin" => sibling(path, "idx").map_or(Format::Llmc, |index| Format::Binidx { index }),
        "idx" if path.exists() => {
            let tokens =
                sibling(path, "bin").ok_or_else(|| DataError::invalid(path, "has no .bin file beside it"))?;
            return Ok((tokens, Format::Binidx { index: path.into() }));
        }
        _ => Format::of_records(&inner).unwrap_or(Format::Text),
    };
    Ok((path.into(), format))
}

/// The format of a file whose extension gives none. It may hold records all the same, as do `a.jsonl.aa`
/// from `split`, and `a.csv.txt` from an editor that hides extensions.
pub fn by_contents(path: &Path) -> Result<Format> {
    if begins_json_records(&text::read_start(path)?) {
        return Ok(Format::Json);
    }
    let name = lower_name(path);
    let mut parts = name.rsplit('.').filter(|part| !COMPRESSED.contains(part));
    let (last, before, stem) = (parts.next().unwrap_or_default(), parts.next(), parts.next());
    let is_suffix =
        PLAIN_TEXT.contains(&last) || last.len() == 2 && last != "md" || last.parse::<u64>().is_ok();
    let named = before.filter(|_| is_suffix && stem.is_some()).and_then(Format::of_records);
    Ok(named.unwrap_or(Format::Text))
}

/// Whether a text that begins so is JSON records, whatever its file is called.
fn begins_json_records(start: &[u8]) -> bool {
    let start = start.trim_ascii_start();
    let record = start.strip_prefix(b"[").unwrap_or(start).trim_ascii_start();
    if !record.strip_prefix(b"{").is_some_and(|inside| inside.trim_ascii_start().starts_with(b"\"")) {
        return false;
    }
    let mut values = serde_json::Deserializer::from_slice(record).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Err(error)) => error.is_eof(),
        _ => {
            record[values.byte_offset()..].trim_ascii_start().first().is_none_or(|next| b"{,]".contains(next))
        }
    }
}

pub fn sibling(path: &Path, extension: &str) -> Option<PathBuf> {
    let names = [path.with_extension(extension), path.with_extension(extension.to_uppercase())];
    names.into_iter().find(|name| name.is_file())
}

pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The extension that a compressed file has once it is unpacked.
pub fn inner_extension(path: &Path) -> String {
    let outer = extension(path);
    if COMPRESSED.contains(&&*outer) { extension(&path.with_extension("")) } else { outer }
}

pub fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
