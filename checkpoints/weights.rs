//! A model's parameters, from and to tensors in files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
};

use burn::{
    module::{Module, Param},
    tensor::{DType, Device, Tensor, TensorData},
};
use safetensors::SafeTensors;

use super::{
    CheckpointError,
    files::{self, Contents, Float, Shapes, Tensors},
    formats::Names,
    invalid,
    layout::{Layout, Part},
};
use crate::{
    blocks::{
        init::Init,
        names::{NamedMapper, map_named},
    },
    models::{LanguageModel, LanguageModelConfig},
};

pub(super) const EMBEDDING: &str = "embedding.weight";
pub(super) const HEAD: &str = "head.weight";
/// The values after which loading waits for the device, whose queue holds them on the host.
const QUEUED_VALUES: usize = 1 << 24;

/// A model's parameters by name, with any adapters merged. Each stays on its device until asked for.
pub(super) struct Parameters {
    pub shapes: Shapes,
    readers: BTreeMap<String, Box<dyn Fn() -> TensorData>>,
}

impl Parameters {
    pub fn of(model: &LanguageModel) -> Self {
        let mut parameters = Self { shapes: Shapes::new(), readers: BTreeMap::new() };
        map_named(model.valid().materialize().with_tuned_states([]), &mut parameters);
        parameters
    }

    pub fn values(&self, name: &str) -> Vec<f32> {
        self.readers[name]().convert::<f32>().try_into_vec().expect("the values have been made f32")
    }
}

impl NamedMapper for Parameters {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let tensor = param.val();
        self.shapes.insert(name.into(), tensor.dims().into());
        self.readers.insert(name.into(), Box::new(move || tensor.to_data()));
        param
    }
}

pub(super) fn write_own(model: &LanguageModel, file: &mut File) -> io::Result<()> {
    let parameters = Parameters::of(model);
    let values = &|name: &str| parameters.values(name);
    files::safetensors::write_summed(
        &Contents { shapes: parameters.shapes.clone(), dtype: Float::F32, values },
        file,
    )
}

pub(crate) fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>, String> {
    SafeTensors::deserialize(bytes).map_err(files::safetensors::damaged)
}

/// The model of a valid `config`, from tensors under a format's `names`, or else under our own.
/// Nothing is allocated for a weight before every name, shape and dtype has been checked.
pub(super) fn read(
    tensors: Tensors,
    config: &LanguageModelConfig,
    names: Option<Names>,
    device: &Device,
) -> Result<LanguageModel, CheckpointError> {
    let stored_shapes = tensors.shapes();
    let layout = |name: &str, dims: &[usize]| match &names {
        Some(names) => (names.adapt)(names.layout(config, name, dims), &stored_shapes),
        None => Layout::whole(name, dims),
    };
    let mut shapes = ShapeList(Vec::new());
    let model = map_named(config.build(&mut Init::placeholders(device)), &mut shapes);
    // A tied model's file may repeat the embedding as its head.
    let repeated_head = Some(layout(HEAD, &[config.width, config.vocabulary]))
        .filter(|head| config.tied_head && tensors.entries.contains_key(&head.parts[0].name));
    let layouts = Vec::from_iter(shapes.0.iter().map(|(name, dims)| layout(name, dims)));
    let parts = layouts.iter().chain(&repeated_head).flat_map(|layout| &layout.parts);
    check(&tensors, parts, names.as_ref().map_or(&[], |names| names.unused))?;

    let values = |name: &str, dims: &[usize]| {
        let values = assemble(&tensors, &layout(name, dims), dims)?;
        if let Some(head) = repeated_head.as_ref().filter(|_| name == EMBEDDING) {
            check_tie(&tensors, head, &values, config)?;
        }
        Ok(values)
    };
    let mut filler = Filler { values, tensors: &tensors, device, queued: 0, error: None };
    let model = map_named(model, &mut filler);
    filler.error.map_or(Ok(model), Err)
}

/// The tensors must be exactly the parts, but for those whose names match one of `unused`.
fn check<'a>(
    tensors: &Tensors,
    parts: impl Iterator<Item = &'a Part>,
    unused: &[&str],
) -> Result<(), CheckpointError> {
    let mut extra = BTreeSet::from_iter(tensors.entries.keys());
    for Part { name, shape, .. } in parts {
        let lack = || invalid(&tensors.path)(format!("lacks the tensor `{name}`"));
        let stored = tensors.entries.get(name).ok_or_else(lack)?;
        if stored.shape != *shape {
            let reason = format!("`{name}` has shape {:?}, but the model calls for {shape:?}", stored.shape);
            return Err(invalid(&stored.path)(reason));
        }
        stored.dtype()?;
        extra.remove(name);
    }
    for pattern in unused {
        let matches = |name: &str| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name == *pattern,
        };
        if extra.extract_if(.., |name| matches(name)).count() > 0 {
            log::info!("{}: `{pattern}` is left out, as no text passes through it", tensors.path.display());
        }
    }
    extra.first().map_or(Ok(()), |&name| {
        let reason = format!("has the tensor `{name}`, which the model does not call for");
        Err(invalid(&tensors.entries[name].path)(reason))
    })
}

fn assemble(tensors: &Tensors, layout: &Layout, dims: &[usize]) -> Result<Vec<f32>, CheckpointError> {
    let mut assembly = layout.assemble(dims);
    for part in &layout.parts {
        tensors.entries[&part.name].read(|start, run| {
            for stretch in part.stretches(start..start + run.len()) {
                assembly.add(&run[stretch.start - start..stretch.end - start]);
            }
        })?;
    }
    Ok(assembly.finish())
}

fn check_tie(
    tensors: &Tensors,
    head: &Layout,
    embedding: &[f32],
    &LanguageModelConfig { vocabulary, width, .. }: &LanguageModelConfig,
) -> Result<(), CheckpointError> {
    let (name, mut is_copy) = (&head.parts[0].name, true);
    let original =
        |at: usize| if head.is_transposed { at } else { at % vocabulary * width + at / vocabulary };
    let stored = &tensors.entries[name];
    stored.read(|start, run| {
        is_copy &= (start..).zip(run).all(|(at, &value)| value == embedding[original(at)])
    })?;
    let unlike = || format!("has a `{name}` unlike its embedding, but the configuration ties them");
    if is_copy { Ok(()) } else { Err(invalid(&stored.path)(unlike())) }
}

/// In the order of the model's fields. It makes no lazy parameter.
struct ShapeList(Vec<(String, Vec<usize>)>);

impl NamedMapper for ShapeList {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0.push((name.into(), param.lazy_shape().to_vec()));
        param
    }
}

/// Replaces each parameter with the `values` for its name and shape, until one fails.
struct Filler<'a, F> {
    values: F,
    tensors: &'a Tensors,
    device: &'a Device,
    queued: usize,
    error: Option<CheckpointError>,
}

impl<F: FnMut(&str, &[usize]) -> Result<Vec<f32>, CheckpointError>> Filler<'_, F> {
    fn tensor<const D: usize>(&mut self, name: &str, dims: [usize; D]) -> Result<Tensor<D>, CheckpointError> {
        let values = (self.values)(name, &dims)?;
        self.queued += values.len();
        let tensor = Tensor::from_data(TensorData::new(values, dims), (self.device, DType::F32));
        if self.queued >= QUEUED_VALUES {
            self.queued = 0;
            let refuse =
                |error| invalid(&self.tensors.path)(format!("the device cannot take `{name}`: {error}"));
            self.device.sync().map_err(refuse)?;
        }
        Ok(tensor)
    }
}

impl<F: FnMut(&str, &[usize]) -> Result<Vec<f32>, CheckpointError>> NamedMapper for Filler<'_, F> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.error.is_none() {
            match self.tensor(name, param.lazy_shape().dims::<D>()) {
                Ok(tensor) => {
                    // Tied parameters are those with one id.
                    let mut loaded = Param::from_tensor(tensor);
                    loaded.id = param.id;
                    return loaded;
                }
                Err(error) => self.error = Some(error),
            }
        }
        param
    }
}
