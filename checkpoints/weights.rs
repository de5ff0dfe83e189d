//! `model.safetensors`. Errors are the reason alone, and the caller adds the path.

use std::collections::BTreeMap;

use burn::{
    module::{Module, Param},
    tensor::{DType, Device, Tensor, TensorData},
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use super::CONFIG_FILE;
use crate::models::{
    LanguageModel,
    names::{NamedMapper, map_named},
};

/// The metadata's only key. Several would be written in a random order.
const CHECKSUM_KEY: &str = "crc32";

type Views<'a> = BTreeMap<&'a str, TensorView<'a>>;

pub(super) fn encode(model: &LanguageModel) -> Result<Vec<u8>, String> {
    let mut reader = Reader(Vec::new());
    map_named(model.valid().materialize(), &mut reader);
    let mut views = Views::new();
    for (name, data) in &reader.0 {
        if !data.iter::<f32>().all(f32::is_finite) {
            return Err(format!("was not written, since `{name}` holds a NaN or an infinity"));
        }
        let view = TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes());
        views.insert(name, view.map_err(|error| error.to_string())?);
    }
    let metadata = [(CHECKSUM_KEY.to_owned(), checksum(&views))].into();
    safetensors::serialize(views, Some(metadata)).map_err(|error| error.to_string())
}

/// Replaces every parameter of `model`, and allocates nothing that the file does not hold.
pub(super) fn decode(bytes: &[u8], model: LanguageModel, device: &Device) -> Result<LanguageModel, String> {
    let damaged = |error| format!("is damaged, cut short or not a safetensors file: {error}");
    let file = SafeTensors::deserialize(bytes).map_err(damaged)?;
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let mut views: Views = file.iter().collect();
    // Another tool that rewrites the file drops the checksum.
    let recorded = header.metadata().as_ref().and_then(|metadata| metadata.get(CHECKSUM_KEY));
    if let Some(recorded) = recorded.filter(|&recorded| *recorded != checksum(&views)) {
        return Err(format!("is damaged: its weights no longer have the checksum {recorded}"));
    }
    if model.config().tied_head {
        drop_tied_head(&mut views)?;
    }

    let mut writer = Writer { views, device, error: None };
    let model = map_named(model, &mut writer);
    let extra = |name| format!("has the tensor `{name}`, which {CONFIG_FILE} does not call for");
    writer.error.or(writer.views.keys().next().map(extra)).map_or(Ok(model), Err)
}

/// Of the tensors' bytes, in the order of their names.
fn checksum(views: &Views) -> String {
    let mut hasher = crc32fast::Hasher::new();
    views.values().for_each(|view| hasher.update(view.data()));
    format!("{:08x}", hasher.finalize())
}

/// A tied model's file may repeat the embedding as its head.
fn drop_tied_head(views: &mut Views) -> Result<(), String> {
    let Some((head, embedding)) = views.remove("head.weight").zip(views.get("embedding.weight")) else {
        return Ok(());
    };
    let is_copy = match (head.shape(), embedding.shape()) {
        (&[rows, columns], other) if other == [columns, rows] && head.dtype() == Dtype::F32 => {
            let original =
                |index: usize| embedding.data().chunks(4).nth(index % columns * rows + index / columns);
            head.data().chunks(4).enumerate().all(|(index, value)| Some(value) == original(index))
        }
        _ => false,
    };
    is_copy
        .then_some(())
        .ok_or(format!("has a `head.weight` unlike its embedding, but {CONFIG_FILE} ties them"))
}

struct Reader(Vec<(String, TensorData)>);

impl NamedMapper for Reader {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0.push((name.into(), param.val().into_data().convert::<f32>()));
        param
    }
}

struct Writer<'a> {
    /// Those not used yet.
    views: Views<'a>,
    device: &'a Device,
    error: Option<String>,
}

impl Writer<'_> {
    fn take(&mut self, name: &str, dims: &[usize]) -> Result<TensorData, String> {
        let view = self.views.remove(name).ok_or_else(|| format!("lacks the tensor `{name}`"))?;
        if view.shape() != dims {
            return Err(format!(
                "`{name}` has shape {:?}, but {CONFIG_FILE} calls for {dims:?}",
                view.shape()
            ));
        }
        if view.dtype() != Dtype::F32 {
            return Err(format!("`{name}` is {}, but needs to be F32", view.dtype()));
        }
        let values = view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        Ok(TensorData::new(values.collect(), dims.to_vec()))
    }
}

impl NamedMapper for Writer<'_> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.take(name, &param.lazy_shape().dims::<D>()) {
            Ok(data) => Param::from_tensor(Tensor::from_data(data, (self.device, DType::F32))),
            Err(error) => {
                self.error.get_or_insert(error);
                param
            }
        }
    }
}
