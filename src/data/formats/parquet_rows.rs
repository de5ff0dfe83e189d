//! Several columns of a Parquet file, which may be nested, a row at a time.

use std::{
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

use parquet::{
    file::reader::FileReader,
    record::{Field as Value, Row, reader::TreeBuilder},
    schema::types::{SchemaDescriptor, Type},
};
use serde::{Serialize, Serializer};

use super::{
    Field, Kind, MAX_RECORD_BYTES,
    parquet::{check_codec, column_names, guarded, open},
    too_large,
};
use crate::data::error::{DataError, Result};

/// Few, since each may be large.
const BATCH_VALUES: usize = 16;

pub fn read(
    path: &Path,
    fields: &[Field],
    read: &AtomicU64,
    mut emit: impl FnMut(Vec<String>) -> Result<()>,
) -> Result<()> {
    let file = open(path)?;
    let schema = file.metadata().file_metadata().schema_descr();
    let (root, names) = (schema.root_schema(), column_names(schema));
    for field in fields.iter().filter(|field| !names.iter().any(|name| name == field.name)) {
        field.absent("column", &names).map_err(|reason| DataError::invalid(path, reason))?;
    }
    let is_wanted = |name: &str| fields.iter().any(|field| field.name == name);
    let wanted = root.get_fields().iter().filter(|column| is_wanted(column.name())).cloned().collect();
    let wanted = Type::GroupType { basic_info: root.get_basic_info().clone(), fields: wanted };

    let mut number = 1u64;
    for (index, group) in file.metadata().row_groups().iter().enumerate() {
        let invalid = |number, reason: String| DataError::invalid_at(path, format!("row {number}"), reason);
        let damaged = |number, error| invalid(number, format!("the file is damaged ({error})"));
        for column in group.columns().iter().filter(|column| is_wanted(&column.column_path().parts()[0])) {
            check_codec(column.compression()).map_err(|reason| invalid(number, reason))?;
        }
        let reader = guarded(|| file.get_row_group(index)).map_err(|error| damaged(number, error))?;
        let descriptor = SchemaDescriptor::new(wanted.clone().into());
        let builder = TreeBuilder::new().with_batch_size(BATCH_VALUES);
        let rows = guarded(|| builder.as_iter(descriptor.into(), &*reader));
        let mut rows = rows.map_err(|error| damaged(number, error))?;
        while let Some(row) = guarded(|| rows.next().transpose()).map_err(|error| damaged(number, error))? {
            emit(values(&row, fields).map_err(|reason| invalid(number, reason))?)?;
            number += 1;
        }
        read.fetch_add(group.compressed_size().try_into().unwrap_or(0), Ordering::Relaxed);
    }
    Ok(())
}

fn values(row: &Row, fields: &[Field]) -> Result<Vec<String>, String> {
    let value = |&Field { name, kind, .. }: &Field| {
        let found = row.get_column_iter().find(|(column, _)| *column == name);
        let text = match (kind, found.map_or(&Value::Null, |(_, value)| value)) {
            (Kind::Text, Value::Str(text)) => text.clone(),
            (Kind::Text, Value::Bytes(bytes)) if bytes.as_utf8().is_ok() => {
                String::from_utf8_lossy(bytes.data()).into()
            }
            (Kind::Text, Value::Null) => return Err(format!("has null in `{name}`, which needs a string")),
            (Kind::Text, _) => return Err(format!("the column `{name}` does not hold a string of UTF-8")),
            (_, value) => {
                serde_json::to_string(&Json(value)).map_err(|error| format!("`{name}`: {error}"))?
            }
        };
        if text.len() > MAX_RECORD_BYTES { Err(too_large()) } else { Ok(text) }
    };
    fields.iter().map(value).collect()
}

/// A value as the JSON that it was made from.
struct Json<'a>(&'a Value);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Null => json.serialize_unit(),
            Value::Bool(flag) => json.serialize_bool(*flag),
            Value::Int(number) => json.serialize_i32(*number),
            Value::Long(number) => json.serialize_i64(*number),
            Value::Float(number) => json.serialize_f32(*number),
            Value::Double(number) => json.serialize_f64(*number),
            Value::Str(text) => json.serialize_str(text),
            Value::ListInternal(list) => json.collect_seq(list.elements().iter().map(Json)),
            Value::MapInternal(map) => {
                json.collect_map(map.entries().iter().map(|(key, value)| (Json(key), Json(value))))
            }
            // A column gives every object each field that any of them has.
            Value::Group(group) => json.collect_map(
                (group.get_column_iter().filter(|(_, value)| **value != Value::Null))
                    .map(|(name, value)| (name, Json(value))),
            ),
            other => json.collect_str(other),
        }
    }
}
