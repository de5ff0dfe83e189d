//! A reader for each format. Records come out as their fields, and tokens as a place in their file.

pub mod binidx;
mod json;
pub mod llmc;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "parquet")]
mod parquet_rows;
mod record;
mod table;
mod table_header;

use std::{fmt, fs::File, io::Read, path::Path, sync::atomic::AtomicU64};

use serde::{Deserialize, Serialize};

use super::{
    error::{DataError, Result},
    sources::{Format, Source},
    stream::Run,
    summary::count,
};

/// The most that one JSON record, one row of a table or one Parquet value may take up.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// The most arrays and objects that may lie inside one another, the record included.
const MAX_DEPTH: usize = 100;
/// How many of a file's records [`find`] looks at.
const SEARCHED_RECORDS: u64 = 1000;
/// How many names an error lists.
const LISTED_NAMES: usize = 12;

/// The roles of the fields that users can name.
pub const TEXT: &str = "text";
pub const PROMPT: &str = "prompt";
pub const ANSWER: &str = "answer";
pub const MESSAGES: &str = "messages";

/// A field of a JSON record, or a column, that is read.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    /// What it holds. [`Values`] and errors call it this.
    pub role: &'static str,
    pub name: &'a str,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Text,
    /// Any value, which is handed on as JSON.
    Json,
    /// The same, but it may be absent.
    Optional,
}

impl Field<'_> {
    pub fn optional(name: &'static str) -> Self {
        Self { role: name, name, kind: Kind::Optional }
    }

    /// Refuses a record that has only these `names`, each of them a `kind`, unless it can do without this.
    fn check_absent(&self, kind: &str, names: &[String]) -> Result<(), String> {
        if self.kind == Kind::Optional { Ok(()) } else { Err(lacks(kind, self, names)) }
    }
}

/// The fields that a record has, each after its role.
#[derive(Default)]
pub struct Values(Vec<(&'static str, String)>);

impl Values {
    /// Even if it is null.
    pub fn has(&self, role: &str) -> bool {
        self.0.iter().any(|(own, _)| *own == role)
    }

    /// The JSON of a field, unless it is absent, null or empty. Tables cannot tell those apart.
    pub fn filled(&self, role: &str) -> Option<&str> {
        Some(self.get(role)).filter(|json| !matches!(*json, "" | "null" | "\"\"" | "[]"))
    }

    /// The value of a field, which is empty if that is absent.
    pub fn get(&self, role: &str) -> &str {
        self.0.iter().find(|(own, _)| *own == role).map_or("", |(_, value)| value)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, value)| value.len()).sum()
    }
}

/// Where a record is in its file. Both numbers count from 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub number: u64,
    /// Parquet has rows, and no lines.
    line: Option<u64>,
}

impl Origin {
    #[cfg(feature = "parquet")]
    fn row(number: u64) -> Self {
        Self { number, line: None }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "record {} (line {line})", self.number),
            None => write!(f, "row {}", self.number),
        }
    }
}

/// Takes a record, or the fault of one behind which reading can go on. Its error stops the reading.
pub type Emit<'a> = &'a mut dyn FnMut(Origin, Result<Values>) -> Result<()>;

/// Reads each record of a source, and adds the bytes that it takes from the file to `read`.
pub fn read_records(source: &Source, fields: &[Field], read: &AtomicU64, emit: Emit) -> Result<()> {
    let path = &*source.path;
    match source.format {
        Format::Json => json::read(path, fields, read, emit),
        Format::Table => table::read(path, fields, read, emit),
        #[cfg(feature = "parquet")]
        Format::Parquet => match fields {
            [text @ Field { kind: Kind::Text, .. }] => parquet::read(path, text, read, emit),
            _ => parquet_rows::read(path, fields, read, emit),
        },
        #[cfg(not(feature = "parquet"))]
        Format::Parquet => Err(DataError::needs_feature(path, "a Parquet file", "parquet")),
        _ => Err(DataError::invalid(path, "has no records, so it cannot be read with prompts and answers")),
    }
}

/// What `pick` makes of the first record that it takes, among a file's first. Faults are left for the reading
/// of the file to report. The search goes past one only if that will, since a bad record may have no end.
pub fn find<T>(
    source: &Source,
    fields: &[Field],
    skips_bad_records: bool,
    pick: impl Fn(&Values) -> Option<T>,
) -> Option<T> {
    let mut found = None;
    let _ = read_records(source, fields, &AtomicU64::new(0), &mut |origin, values| {
        found = values.as_ref().ok().and_then(&pick);
        match found.is_some() || origin.number >= SEARCHED_RECORDS || values.is_err() && !skips_bad_records {
            true => Err(DataError::invalid(&source.path, "has been read far enough")),
            false => Ok(()),
        }
    });
    found
}

/// Whether two names differ at most in their case and in how they join words, as `System Prompt`,
/// `systemPrompt` and `system_prompt` do.
pub fn is_same_name(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        let kept = name.char_indices().filter(|&(at, letter)| at == 0 || !matches!(letter, '_' | '-' | ' '));
        kept.flat_map(|(_, letter)| letter.to_lowercase())
    }
    letters(one).eq(letters(other))
}

/// The column with this name, or else the one that spells it in another way.
fn find_column(names: &[String], name: &str) -> Result<Option<usize>, String> {
    let has_exact = names.iter().any(|own| own == name);
    let fits = |own: &str| if has_exact { own == name } else { is_same_name(own, name) };
    let mut columns = (0..names.len()).filter(|&column| fits(&names[column]));
    match (columns.next(), columns.next()) {
        (first, None) => Ok(first),
        _ => Err(format!("has the column `{name}` twice")),
    }
}

/// The fields that a table with these columns has, each with its column.
fn find_columns<'a>(names: &[String], fields: &[Field<'a>]) -> Result<Vec<(Field<'a>, usize)>, String> {
    let mut columns = Vec::new();
    for field in fields {
        match find_column(names, field.name)? {
            Some(column) => columns.push((*field, column)),
            None => field.check_absent("column", names)?,
        }
    }
    Ok(columns)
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
    let others =
        if *role == TEXT { ", or the fields of a conversation or of a prompt and its answer" } else { "" };
    match names {
        [] => format!("has no {kind} `{wanted}`, nor any other"),
        _ => format!("has no {kind} `{wanted}`, only {}: set the {role} field{others}", listed.join(", ")),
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
