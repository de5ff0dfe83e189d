use std::{error::Error, fs, path::Path};

use burn_recurrent::Documents;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use super::{Array, Arrays};

/// One case of expected values, in the form that `tests/fixtures/README.md` describes.
pub struct Fixture {
    /// The file's name, without its extension.
    pub name: String,
    /// The op or the layer.
    pub kind: String,
    pub attrs: Value,
    /// `in.*` without that prefix, and without `cu_seqlens`.
    pub inputs: Arrays,
    /// `param.*` without that prefix.
    pub params: Arrays,
    /// `cot.*` without that prefix.
    pub cotangents: Arrays,
    /// `out.*` and `grad.*`, with their prefixes.
    pub expected: Arrays,
    pub documents: Option<Documents>,
}

impl Fixture {
    pub fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        let bytes = fs::read(path)?;
        let metadata = SafeTensors::read_metadata(&bytes)?.1.metadata().clone().unwrap_or_default();
        let entry = |key| metadata.get(key).ok_or(format!("the metadata has no `{key}`"));
        let mut fixture = Self {
            name: path.file_stem().unwrap_or_default().to_string_lossy().into(),
            kind: entry("op")?.clone(),
            attrs: serde_json::from_str(entry("attrs")?)?,
            inputs: Arrays::new(),
            params: Arrays::new(),
            cotangents: Arrays::new(),
            expected: Arrays::new(),
            documents: None,
        };
        for (name, view) in SafeTensors::deserialize(&bytes)?.tensors() {
            let data = view.data();
            let values = match view.dtype() {
                Dtype::F32 => data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x).into()).collect(),
                Dtype::I64 => data.as_chunks().0.iter().map(|&x| i64::from_le_bytes(x) as f64).collect(),
                dtype => return Err(format!("`{name}` is {dtype}, not F32 or I64").into()),
            };
            let array = Array::new(view.shape(), values);
            let (arrays, key) = match name.split_once('.') {
                Some(("in", "cu_seqlens")) => {
                    let offsets: Vec<_> = array.values.iter().map(|&offset| offset as usize).collect();
                    fixture.documents = Some(Documents::from_offsets(&offsets)?);
                    continue;
                }
                Some(("in", key)) => (&mut fixture.inputs, key),
                Some(("param", key)) => (&mut fixture.params, key),
                Some(("cot", key)) => (&mut fixture.cotangents, key),
                Some(("out" | "grad", _)) => (&mut fixture.expected, name.as_str()),
                _ => return Err(format!("`{name}` has an unknown prefix").into()),
            };
            arrays.insert(key.to_owned(), array);
        }
        Ok(fixture)
    }
}
