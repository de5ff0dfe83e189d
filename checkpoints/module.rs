//! The weights of any module, under their paths of fields.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
};

use burn::{
    module::{Module, Param, ParamId},
    tensor::{DType, Tensor, TensorData},
};

use super::{CheckpointError, WEIGHTS_FILE, invalid, io_error, read_tensors, steps, write_safetensors};
use crate::blocks::names::{NamedMapper, map_named};

/// Saves a module's float parameters in f32, as [`WEIGHTS_FILE`] in `folder`, which is created if need be. The file
/// appears whole or not at all, and replaces any earlier one. Weights in f64 are refused.
pub fn save_module(module: &impl Module, folder: impl AsRef<Path>) -> Result<(), CheckpointError> {
    let (folder, mut reader) = (folder.as_ref(), Reader(BTreeMap::new()));
    let path = folder.join(WEIGHTS_FILE);
    map_named(module.valid(), &mut reader);
    if let Some((name, _)) = reader.0.iter().find(|(_, data)| data.dtype() == DType::F64) {
        return Err(invalid(&path)(format!("was not written: `{name}` is f64, and the file holds f32")));
    }
    fs::create_dir_all(folder).map_err(io_error(folder))?;
    write_safetensors(&path, &reader.0)
}

/// Gives a module the weights that [`save_module`] wrote, which must match its own in names and shapes. Their devices,
/// dtypes and ties stay, and so does what is frozen. A [run](crate::run)'s folder stands for its newest whole checkpoint.
///
/// A tensor that is no parameter keeps its values. For a run, [`RunConfig::load`](crate::run::RunConfig::load) restores those too.
pub fn load_module<M: Module>(module: M, folder: impl AsRef<Path>) -> Result<M, CheckpointError> {
    let path = steps::newest_weights(folder.as_ref())?.join(WEIGHTS_FILE);
    let mut filler = Filler { stored: read_tensors(&path)?, loaded: HashMap::new(), fault: None };
    let module = map_named(module, &mut filler);
    let extra =
        filler.stored.keys().next().map(|name| format!("has the tensor `{name}`, which the module lacks"));
    filler.fault.or(extra).map_or(Ok(module), |reason| Err(invalid(&path)(reason)))
}

struct Reader(BTreeMap<String, TensorData>);

impl NamedMapper for Reader {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0.insert(name.into(), param.base().into_data());
        param
    }
}

struct Filler {
    stored: BTreeMap<String, TensorData>,
    /// Of any rank. Tied parameters share one tensor.
    loaded: HashMap<ParamId, Tensor<1>>,
    fault: Option<String>,
}

impl NamedMapper for Filler {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, shape) = (param.id, param.lazy_shape().to_vec());
        let fault = match self.stored.remove(name) {
            Some(data) if data.shape().to_vec() == shape => {
                return param.map(|old| {
                    let loaded = self.loaded.entry(id).or_insert_with(|| {
                        let new = Tensor::<D>::from_data(data, (&old.device(), old.dtype()));
                        let new = if old.is_require_grad() { new.require_grad() } else { new };
                        Tensor::from_dispatch(new.into_dispatch())
                    });
                    Tensor::from_dispatch(loaded.clone().into_dispatch())
                });
            }
            Some(data) => {
                format!("`{name}` has shape {:?}, but the module's is {shape:?}", data.shape().to_vec())
            }
            None => format!("lacks the tensor `{name}`"),
        };
        self.fault.get_or_insert(fault);
        param
    }
}
