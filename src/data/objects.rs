//! Reads records as JSON objects, for files that are no corpus.

use std::{iter, path::Path, sync::atomic::AtomicU64};

use serde_json::{Map, Value};

use super::{
    error::{DataError, Result},
    formats::{self, Field, TEXT},
    read_text,
    sources::{self, Exclusions, Format},
};

/// Shows `visit` each record of a file, with those of the `fields` that it has. A text file's lines are records with
/// a `text`. An error of `visit` is the reason alone.
pub(crate) fn read_objects(
    path: &Path,
    fields: &[&'static str],
    mut visit: impl FnMut(Value) -> Result<(), String>,
) -> Result<()> {
    if path.is_dir() {
        return Err(DataError::invalid(path, "is a folder: name the file of one split"));
    }
    for source in sources::find(&[path.into()], &Exclusions::new(iter::empty(), &[]))? {
        if matches!(source.format, Format::Text) {
            for (number, line) in
                (1..).zip(read_text(path)?.lines()).filter(|(_, line)| !line.trim().is_empty())
            {
                let record = Map::from_iter([(TEXT.into(), line.into())]);
                visit(record.into())
                    .map_err(|reason| DataError::invalid_at(path, format!("line {number}"), reason))?;
            }
            continue;
        }
        if !source.format.has_records() {
            return Err(DataError::invalid(path, "holds tokens, but needs to hold records"));
        }
        let optional = Vec::from_iter(fields.iter().map(|name| Field::optional(name)));
        formats::read_records(&source, &optional, &AtomicU64::new(0), &mut |origin, values| {
            let values = values?;
            let present = fields.iter().filter(|name| values.has(name));
            let field = |name: &&str| Ok((name.to_string(), serde_json::from_str(values.get(name))?));
            let record = present
                .map(field)
                .collect::<serde_json::Result<Map<_, _>>>()
                .map_err(|error| error.to_string());
            record
                .and_then(|record| visit(record.into()))
                .map_err(|reason| DataError::invalid_at(path, origin, reason))
        })?;
    }
    Ok(())
}
