//! One column of strings in a Parquet file, a page at a time.

use std::{
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

use parquet::{
    basic::{Compression, ConvertedType, Type},
    column::reader::get_typed_column_reader,
    data_type::ByteArrayType,
    errors::ParquetError,
    file::reader::{FileReader, SerializedFileReader},
    schema::types::SchemaDescriptor,
};

use super::{Emit, Field, MAX_RECORD_BYTES, Origin, Values, find_column, lacks, too_large};
use crate::data::error::{DataError, Result};

pub fn read(path: &Path, field: &Field, read: &AtomicU64, emit: Emit) -> Result<()> {
    let (file, name) = (open(path)?, field.name);
    let column = find_strings(file.metadata().file_metadata().schema_descr(), field)
        .map_err(|reason| DataError::invalid(path, reason))?;
    let is_json =
        file.metadata().file_metadata().schema_descr().column(column).converted_type() == ConvertedType::JSON;

    let (mut row, mut levels, mut values) = (1u64, Vec::new(), Vec::new());
    for (index, group) in file.metadata().row_groups().iter().enumerate() {
        let invalid = |row, reason: String| DataError::invalid_at(path, format!("row {row}"), reason);
        let damaged = |row, error| invalid(row, format!("the file is damaged ({error})"));
        check_codec(group.column(column).compression()).map_err(|reason| invalid(row, reason))?;
        let reader = guarded(|| file.get_row_group(index)?.get_column_reader(column));
        let mut reader =
            get_typed_column_reader::<ByteArrayType>(reader.map_err(|error| damaged(row, error))?);
        for _ in 0..group.num_rows() {
            levels.clear();
            values.clear();
            let (rows, ..) = guarded(|| reader.read_records(1, Some(&mut levels), None, &mut values))
                .map_err(|error| damaged(row, error))?;
            let text = match values.first() {
                Some(value) if value.len() > MAX_RECORD_BYTES => Err(too_large()),
                Some(value) if is_json => serde_json::from_slice(value.data())
                    .map_err(|_| format!("the column `{name}` does not hold a string")),
                Some(value) => String::from_utf8(value.data().into())
                    .map_err(|error| format!("is not valid UTF-8 ({error})")),
                None if rows == 0 => return Err(damaged(row, "its column ends early".into())),
                None => Err(format!("has null in `{name}`, which needs a string")),
            };
            let found = text.map(|text| Values(vec![(field.role, text)]));
            emit(Origin::row(row), found.map_err(|reason| invalid(row, reason)))?;
            row += 1;
        }
        read.fetch_add(group.compressed_size().try_into().unwrap_or(0), Ordering::Relaxed);
    }
    Ok(())
}

pub(super) fn open(path: &Path) -> Result<SerializedFileReader<File>> {
    let file = File::open(path).map_err(DataError::io(path))?;
    guarded(|| SerializedFileReader::new(file)).map_err(|error| {
        DataError::invalid_at(path, "footer", format!("the file is truncated, or is not Parquet ({error})"))
    })
}

pub(super) fn column_names(schema: &SchemaDescriptor) -> Vec<String> {
    schema.root_schema().get_fields().iter().map(|field| field.name().to_owned()).collect()
}

fn find_strings(schema: &SchemaDescriptor, wanted: &Field) -> Result<usize, String> {
    let names = column_names(schema);
    let field = &*names[find_column(&names, wanted.name)?.ok_or_else(|| lacks("column", wanted, &names))?];
    let position = schema.columns().iter().position(|column| {
        column.path().parts() == [field]
            && column.physical_type() == Type::BYTE_ARRAY
            && column.max_rep_level() == 0
    });
    position.ok_or_else(|| format!("the column `{field}` does not hold a string in each row"))
}

pub(super) fn check_codec(codec: Compression) -> Result<(), String> {
    let name = match codec {
        Compression::BROTLI(_) => "Brotli",
        Compression::LZ4 | Compression::LZ4_RAW => "LZ4",
        Compression::LZO => "LZO",
        _ => return Ok(()),
    };
    Err(format!("is compressed with {name}: save it with snappy, zstd or gzip"))
}

/// The `parquet` crate panics on some damaged files.
pub(super) fn guarded<T>(call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| format!("{:.200}", error.to_string())),
        Err(_) => Err("the Parquet reader panicked".into()),
    }
}
