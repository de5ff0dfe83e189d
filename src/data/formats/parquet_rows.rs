//! Several columns of a Parquet file, which may be nested, a row at a time.

use std::{
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

use parquet::{
    basic::ConvertedType,
    file::reader::FileReader,
    record::{Field as Value, Row, reader::TreeBuilder},
    schema::types::{SchemaDescriptor, Type},
};
use serde::{Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;

use super::{
    Emit, Field, MAX_RECORD_BYTES, Origin, Values, find_columns,
    parquet::{check_codec, column_names, guarded, open},
    too_large,
};
use crate::data::error::{DataError, Result};

/// Few, since each may be large.
const BATCH_VALUES: usize = 16;

/// Hands on each value as JSON.
pub fn read(path: &Path, fields: &[Field], read: &AtomicU64, emit: Emit) -> Result<()> {
    let file = open(path)?;
    if file.metadata().file_metadata().num_rows() == 0 {
        return Ok(());
    }
    let schema = file.metadata().file_metadata().schema_descr();
    let (root, names) = (schema.root_schema(), column_names(schema));
    let columns = find_columns(&names, fields).map_err(|reason| DataError::invalid(path, reason))?;
    let fields = &Vec::from_iter(columns.iter().map(|&(field, at)| Field { name: &names[at], ..field }));
    let is_wanted = |name: &str| fields.iter().any(|field| field.name == name);
    let wanted = Vec::from_iter(root.get_fields().iter().filter(|column| is_wanted(column.name())).cloned());
    if wanted.is_empty() {
        return Ok(());
    }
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
            emit(
                Origin::row(number),
                values(&row, &wanted, fields).map_err(|reason| invalid(number, reason)),
            )?;
            number += 1;
        }
        read.fetch_add(group.compressed_size().try_into().unwrap_or(0), Ordering::Relaxed);
    }
    Ok(())
}

fn values(row: &Row, schema: &Type, fields: &[Field]) -> Result<Values, String> {
    let mut values = Values::default();
    for ((name, value), column) in row.get_column_iter().zip(schema.get_fields()) {
        let json =
            serde_json::to_string(&Json(value, column)).map_err(|error| format!("`{name}`: {error}"))?;
        if json.len() > MAX_RECORD_BYTES {
            return Err(too_large());
        }
        values.0.extend(fields.iter().find(|field| field.name == name).map(|field| (field.role, json)));
    }
    Ok(values)
}

/// A value and its type, as the JSON that it was made from.
struct Json<'a>(&'a Value, &'a Type);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let Self(value, kind) = *self;
        match value {
            Value::Null => json.serialize_unit(),
            Value::Bool(flag) => json.serialize_bool(*flag),
            Value::Byte(number) => json.serialize_i8(*number),
            Value::Short(number) => json.serialize_i16(*number),
            Value::Int(number) => json.serialize_i32(*number),
            Value::Long(number) => json.serialize_i64(*number),
            Value::UByte(number) => json.serialize_u8(*number),
            Value::UShort(number) => json.serialize_u16(*number),
            Value::UInt(number) => json.serialize_u32(*number),
            Value::ULong(number) => json.serialize_u64(*number),
            Value::Float(number) => json.serialize_f32(*number),
            Value::Double(number) => json.serialize_f64(*number),
            Value::Str(text) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
                serde_json::from_str::<&RawValue>(text).map_err(S::Error::custom)?.serialize(json)
            }
            Value::Str(text) => json.serialize_str(text),
            Value::Bytes(bytes) => json.serialize_str(bytes.as_utf8().map_err(S::Error::custom)?),
            Value::ListInternal(list) => {
                json.collect_seq(list.elements().iter().map(|item| Json(item, element(kind))))
            }
            Value::MapInternal(map) => {
                let [keys, values] = [0, 1].map(|index| child(child(kind, 0), index));
                json.collect_map(
                    map.entries().iter().map(|(key, value)| (Json(key, keys), Json(value, values))),
                )
            }
            // A column gives every object each field that any of them has.
            Value::Group(group) => json.collect_map(
                (group.get_column_iter().enumerate().filter(|(_, (_, value))| **value != Value::Null))
                    .map(|(index, (name, value))| (name, Json(value, child(kind, index)))),
            ),
            other => json.collect_str(other),
        }
    }
}

/// The type of a list's items. Older writers leave out one or both of the groups around them.
fn element(list: &Type) -> &Type {
    if list.get_basic_info().converted_type() != ConvertedType::LIST {
        return list;
    }
    let repeated = child(list, 0);
    let is_item = repeated.name() == "array" || repeated.name().ends_with("_tuple");
    if repeated.is_group() && repeated.get_fields().len() == 1 && !is_item {
        child(repeated, 0)
    } else {
        repeated
    }
}

/// A group's field, or the type itself if it has no such one.
fn child(group: &Type, index: usize) -> &Type {
    group.is_group().then(|| group.get_fields().get(index)).flatten().map_or(group, |field| field)
}
