//! A model's parameters, from and to tensors in files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
};

use burn::{
    module::{Module, Param},
    tensor::{DType, Device, Tensor, TensorData, bf16, f16},
};
use safetensors::SafeTensors;

use super::{
    CheckpointError,
    files::{self, Contents, Float, Shapes, Tensors, Value},
    formats::Names,
    invalid,
    layout::{Layout, Part},
    lora_step::Changes,
};
use crate::{
    blocks::{
        init::Init,
        names::{self, NamedMapper, Weight, map_named},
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
    dtypes: BTreeMap<String, Float>,
}

impl Parameters {
    pub fn of(model: &LanguageModel) -> Self {
        let mut parameters =
            Self { shapes: Shapes::new(), readers: BTreeMap::new(), dtypes: BTreeMap::new() };
        map_named(model.valid().materialize().with_tuned_states([]), &mut parameters);
        parameters
    }

    pub fn values(&self, name: &str) -> Vec<f32> {
        let data = self.readers[name]();
        if data.dtype() == DType::F32 {
            return data.try_into_vec().expect("the values are f32");
        }
        let mut values = Vec::with_capacity(data.num_elements());
        files::visit_in_f32(data, |run| values.extend(run));
        values
    }
}

impl NamedMapper for Parameters {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let tensor = param.val();
        self.shapes.insert(name.into(), tensor.dims().into());
        self.dtypes.insert(name.into(), Float::holding(tensor.dtype()));
        self.readers.insert(name.into(), Box::new(move || tensor.to_data()));
        param
    }
}

pub(super) fn write_own(model: &LanguageModel, file: &mut File) -> io::Result<()> {
    let parameters = Parameters::of(model);
    let (values, dtype) = (&|name: &str| parameters.values(name), &|name: &str| parameters.dtypes[name]);
    files::safetensors::write_summed(&Contents { shapes: parameters.shapes.clone(), dtype, values }, file)
}

pub(crate) fn parse(bytes: &[u8]) -> Result<SafeTensors<'_>, String> {
    SafeTensors::deserialize(bytes).map_err(files::safetensors::damaged)
}

/// How stored tensors become weights.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    pub device: &'a Device,
    /// Whether the large matrices stay in the half precision that they are stored in, and so frozen.
    pub keeps_half: bool,
    pub changes: Option<&'a Changes>,
}

/// The model of a valid `config`, from tensors under a format's `names`, or else under our own.
/// Nothing is allocated for a weight before every name, shape and dtype has been checked.
pub(super) fn read(
    tensors: Tensors,
    config: &LanguageModelConfig,
    names: Option<Names>,
    Reading { device, keeps_half, changes }: Reading,
) -> Result<LanguageModel, CheckpointError> {
    let stored_shapes = tensors.shapes();
    let layout = |name: &str, dims: &[usize]| match &names {
        Some(names) => (names.adapt)(names.layout(config, name, dims), &stored_shapes),
        None => Layout::whole(name, dims),
    };
    let model = config.build(&mut Init::placeholders(device));
    let weights = names::list(&model);
    // A tied model's file may repeat the embedding as its head.
    let repeated_head = Some(layout(HEAD, &[config.width, config.vocabulary]))
        .filter(|head| config.tied_head && tensors.entries.contains_key(&head.parts[0].name));
    let layouts = Vec::from_iter(weights.iter().map(|Weight { name, shape, .. }| layout(name, shape)));
    let parts = layouts.iter().chain(&repeated_head).flat_map(|layout| &layout.parts);
    check(&tensors, parts, names.as_ref().map_or(&[], |names| names.unused))?;

    changes.iter().try_for_each(|changes| changes.check(&stored_shapes))?;

    // Only products and the lookup of tokens read half precision.
    let is_large =
        |weight: &&Weight| weight.treatment.takes_lora || [EMBEDDING, HEAD].contains(&&*weight.name);
    let large = BTreeSet::from_iter(weights.iter().filter(is_large).map(|weight| &*weight.name));
    let values = |name: &str, dims: &[usize]| {
        let (layout, head) = (layout(name, dims), repeated_head.as_ref().filter(|_| name == EMBEDDING));
        if let Some(changes) = changes.filter(|changes| changes.touches(name)) {
            let values = changes.apply(name, dims, assemble(&tensors, &layout, dims)?);
            return Ok(TensorData::new(values, dims.to_vec()));
        }
        let can_keep =
            |float: &Float| keeps_half && large.contains(name) && device.supports_dtype(float.dtype());
        match stored_dtype(&tensors, &layout).filter(can_keep).unwrap_or(Float::F32) {
            Float::F32 => data::<f32>(&tensors, &layout, dims, head),
            Float::Bf16 => data::<bf16>(&tensors, &layout, dims, head),
            Float::F16 => data::<f16>(&tensors, &layout, dims, head),
        }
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

/// The one dtype that holds a weight exactly, if its parts have one.
fn stored_dtype(tensors: &Tensors, layout: &Layout) -> Option<Float> {
    let mut dtypes = layout.parts.iter().map(|part| tensors.entries[&part.name].dtype().ok());
    let first = dtypes.next()?;
    first.filter(|_| !layout.is_offset && dtypes.all(|dtype| dtype == first))
}

/// A weight, of which `tied_head` must be a copy.
fn data<T: Value>(
    tensors: &Tensors,
    layout: &Layout,
    dims: &[usize],
    tied_head: Option<&Layout>,
) -> Result<TensorData, CheckpointError> {
    let values = assemble::<T>(tensors, layout, dims)?;
    tied_head.into_iter().try_for_each(|head| check_tie(tensors, head, &values, [dims[0], dims[1]]))?;
    Ok(TensorData::new(values, dims.to_vec()))
}

pub(super) fn assemble<T: Value>(
    tensors: &Tensors,
    layout: &Layout,
    dims: &[usize],
) -> Result<Vec<T>, CheckpointError> {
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
    embedding: &[impl Value],
    [vocabulary, width]: [usize; 2],
) -> Result<(), CheckpointError> {
    let (name, mut is_copy) = (&head.parts[0].name, true);
    let original =
        |at: usize| if head.is_transposed { at } else { at % vocabulary * width + at / vocabulary };
    let stored = &tensors.entries[name];
    stored.read(|start, run| {
        is_copy &= (start..).zip(run).all(|(at, &value)| value == embedding[original(at)].widened())
    })?;
    let unlike = || format!("has a `{name}` unlike its embedding, but the configuration ties them");
    if is_copy { Ok(()) } else { Err(invalid(&stored.path)(unlike())) }
}

/// Replaces each parameter with the `values` for its name and shape, until one fails.
struct Filler<'a, F> {
    values: F,
    tensors: &'a Tensors,
    device: &'a Device,
    queued: usize,
    error: Option<CheckpointError>,
}

impl<F: FnMut(&str, &[usize]) -> Result<TensorData, CheckpointError>> Filler<'_, F> {
    fn tensor<const D: usize>(&mut self, name: &str, dims: [usize; D]) -> Result<Tensor<D>, CheckpointError> {
        let data = (self.values)(name, &dims)?;
        let dtype = data.dtype();
        self.queued += data.num_elements();
        let upload = |data| Tensor::from_data(data, (self.device, dtype));
        // A frozen weight stays for good. In the shared pool, an embedding would make every page its own size.
        let tensor = match Float::holding(dtype) {
            Float::F32 => upload(data),
            _ => self.device.memory_persistent_allocations(data, upload),
        };
        if self.queued >= QUEUED_VALUES {
            self.queued = 0;
            let refuse =
                |error| invalid(&self.tensors.path)(format!("the device cannot take `{name}`: {error}"));
            self.device.sync().map_err(refuse)?;
        }
        Ok(tensor)
    }
}

impl<F: FnMut(&str, &[usize]) -> Result<TensorData, CheckpointError>> NamedMapper for Filler<'_, F> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.error.is_none() {
            match self.tensor(name, param.lazy_shape().dims::<D>()) {
                Ok(tensor) => {
                    // Tied parameters are those with one id.
                    let learns = Float::holding(tensor.dtype()) == Float::F32;
                    let mut loaded = Param::from_tensor(tensor).set_require_grad(learns);
                    loaded.id = param.id;
                    return loaded;
                }
                Err(error) => self.error = Some(error),
            }
        }
        param
    }
}
