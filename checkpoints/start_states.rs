//! Tuned start states, under the names and in the layout that RWKV's runtimes read.
//!
//! Those hold a head's state as `[values, keys]`, and take RWKV-7's from the file as it is. Ours is its transpose.

use std::{collections::BTreeMap, path::Path};

use burn::{
    module::Module,
    tensor::{DType, Tensor, TensorData},
};

use super::{CONFIG_FILE, CheckpointError, invalid, open::Checkpoint, read_tensors, write_pth};
use crate::models::LanguageModel;

/// The name of the file with a model's tuned start states, if it has any.
pub(crate) const START_STATES_FILE: &str = "state.pth";

/// Makes every sequence of an RWKV-7 model start from the states in a `.pth` or safetensors file.
///
/// The file has a `blocks.N.att.time_state` of `[heads, values, keys]` for each layer, and nothing else.
/// [`load`](super::load) does this by itself for a folder's `state.pth`.
pub fn apply_start_states(
    model: LanguageModel,
    file: impl AsRef<Path>,
) -> Result<LanguageModel, CheckpointError> {
    let (path, layers, device) = (file.as_ref(), model.tuned_state_dims(), model.devices().remove(0));
    if layers.is_empty() {
        return Err(invalid(path)("cannot be used, since only RWKV-7 takes start states".into()));
    }
    let mut tensors = read_tensors(path)?;
    let take = |(layer, dims): (usize, [usize; 3])| {
        let name = name(layer);
        let data = tensors.remove(&name).ok_or(format!("lacks the tensor `{name}`"))?;
        if data.shape()[..] != dims {
            return Err(format!(
                "`{name}` has shape {:?}, but the model calls for {dims:?}",
                &data.shape()[..]
            ));
        }
        if !data.iter::<f32>().all(f32::is_finite) {
            return Err(format!("`{name}` holds a NaN or an infinity"));
        }
        Ok(Tensor::from_data(transposed(&data, dims), (&device, DType::F32)))
    };
    let states: Vec<_> =
        layers.into_iter().enumerate().map(take).collect::<Result<_, _>>().map_err(invalid(path))?;
    match tensors.keys().next() {
        Some(name) => {
            Err(invalid(path)(format!("has the tensor `{name}`, which the model does not call for")))
        }
        None => Ok(model.with_tuned_states(states)),
    }
}

/// Gives the model the states of its folder, if that has any. A file of weights is taken alone.
pub(super) fn attach(model: LanguageModel, source: &Checkpoint) -> Result<LanguageModel, CheckpointError> {
    let names_file =
        || source.source.named_file().is_ok_and(|file| file.is_some_and(|file| !file.ends_with(CONFIG_FILE)));
    if model.tuned_state_dims().is_empty() || names_file() {
        return Ok(model);
    }
    source.get(START_STATES_FILE)?.into_iter().try_fold(model, apply_start_states)
}

/// Writes the model's states, if it has any. If not, it refuses a folder that has some, which would
/// be taken for its own.
pub(super) fn save(model: &LanguageModel, folder: &Path) -> Result<(), CheckpointError> {
    let (path, states) = (folder.join(START_STATES_FILE), model.tuned_states());
    if states.is_empty() && path.exists() {
        return Err(invalid(&path)("belongs to another model: save to a new folder".into()));
    }
    let named = |(layer, state): (_, Tensor<3>)| (name(layer), transposed(&state.to_data(), state.dims()));
    let tensors = BTreeMap::from_iter(states.into_iter().enumerate().map(named));
    if tensors.is_empty() { Ok(()) } else { write_pth(&path, &tensors) }
}

fn name(layer: usize) -> String {
    format!("blocks.{layer}.att.time_state")
}

/// Each head's square matrix. On the host, since an optimizer needs its weights contiguous.
fn transposed(data: &TensorData, dims @ [_, size, _]: [usize; 3]) -> TensorData {
    let values = Vec::from_iter(data.iter::<f32>());
    let heads = values.chunks(size * size);
    let swapped = heads.flat_map(|head| (0..head.len()).map(move |at| head[at % size * size + at / size]));
    TensorData::new(Vec::from_iter(swapped), dims)
}
