//! A file of block states, so that a stream or a conversation can go on in another process.

use std::{collections::BTreeMap, path::Path};

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::{
    CheckpointError,
    files::{self, Contents, Float, Tensors, read_tensors},
    invalid, io_error,
};
use crate::{blocks::State, durable, ops::KeyValueCache};

const VERSION: usize = 1;
const VERSION_NAME: &str = "state_format";
const COUNT_NAME: &str = "blocks";
/// Every tensor is f32, which holds each whole number up to this one.
const MAX_NUMBER: usize = 1 << f32::MANTISSA_DIGITS;
/// Far more than any model has. A state without parts takes no room in the file, but does in memory.
const MAX_BLOCKS: usize = 1 << 16;

type Named = BTreeMap<String, TensorData>;

/// Saves states in a safetensors file, which appears whole or not at all. A model's are
/// [`ModelState::blocks`](crate::models::ModelState::blocks).
///
/// A state that is f64 or not finite is refused. So is replacing any file but one of states.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::{blocks::Mamba2Config, checkpoints};
///
/// # let folder = tempfile::tempdir()?;
/// let (device, path) = (Device::flex(), folder.path().join("stream.safetensors"));
/// let block = Mamba2Config::new(32).init(&device);
/// let (_, state) = block.forward(Tensor::ones([1, 5, 32], &device), None);
///
/// checkpoints::save_states(&[state], &path)?;
/// let state = checkpoints::load_states(&path, &device)?.pop();
/// let (y, _) = block.forward(Tensor::ones([1, 1, 32], &device), state);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn save_states(states: &[State], path: impl AsRef<Path>) -> Result<(), CheckpointError> {
    let path = path.as_ref();
    if path.exists() && !Tensors::open(path).is_ok_and(|old| old.entries.contains_key(VERSION_NAME)) {
        return Err(invalid(path)("exists, and is not a file of states: choose another name".into()));
    }
    let named = encode(states).map_err(|reason| invalid(path)(format!("was not written, since {reason}")))?;
    let shapes = named.iter().map(|(name, data)| (name.clone(), data.shape().to_vec())).collect();
    let contents = Contents { shapes, dtype: Float::F32, values: &|name| named[name].iter().collect() };
    let staged = files::stage(path, |file| files::safetensors::write_summed(&contents, file))?;
    durable::commit(staged, path).map_err(io_error(path))
}

/// Loads what [`save_states`] wrote, as f32. A block checks the shapes when it is given its state.
pub fn load_states(path: impl AsRef<Path>, device: &Device) -> Result<Vec<State>, CheckpointError> {
    decode(read_tensors(&path)?, device).map_err(invalid(path.as_ref()))
}

fn encode(states: &[State]) -> Result<Named, String> {
    let numbers = |numbers: &[usize]| {
        TensorData::new(Vec::from_iter(numbers.iter().map(|&number| number as f32)), [numbers.len()])
    };
    if states.len() > MAX_BLOCKS {
        return Err(format!("there are more than {MAX_BLOCKS} states"));
    }
    let mut named = Named::new();
    named.insert(VERSION_NAME.into(), numbers(&[VERSION]));
    named.insert(COUNT_NAME.into(), numbers(&[states.len()]));
    for (index, state) in states.iter().enumerate() {
        let mut parts = state.clone().with_cache(None).parts();
        if let Some((cache, (keys, values))) =
            state.cache().and_then(|cache| Some((cache, cache.to_tensors()?)))
        {
            if cache.lengths().iter().any(|&length| length > MAX_NUMBER) {
                return Err(format!("a cache of block {index} is longer than {MAX_NUMBER} tokens"));
            }
            named.insert(format!("{index}.lengths"), numbers(&cache.lengths()));
            parts.extend([("keys", keys.into_dispatch()), ("values", values.into_dispatch())]);
        }
        for (name, part) in parts {
            // Reading does not look at the rank in the type.
            let part = Tensor::<1>::from_dispatch(part);
            if part.dtype() == DType::F64 {
                return Err(format!("`{index}.{name}` is f64, and the file holds f32"));
            }
            named.insert(format!("{index}.{name}"), part.into_data());
        }
    }
    Ok(named)
}

fn decode(mut named: Named, device: &Device) -> Result<Vec<State>, String> {
    match take_numbers(&mut named, VERSION_NAME)?.as_deref() {
        Some([VERSION]) => {}
        Some(&[version]) => {
            return Err(format!("has format {version}, but this release reads up to {VERSION}"));
        }
        _ => return Err("is not a file of states".into()),
    }
    let Some(&[count @ ..=MAX_BLOCKS]) = take_numbers(&mut named, COUNT_NAME)?.as_deref() else {
        return Err(format!("needs `{COUNT_NAME}` to be one number, up to {MAX_BLOCKS}"));
    };
    let states = (0..count).map(|index| take_state(&mut named, index, device)).collect::<Result<_, _>>()?;
    named.keys().next().map_or(Ok(states), |name| Err(format!("has the unknown tensor `{name}`")))
}

fn take_state(named: &mut Named, index: usize, device: &Device) -> Result<State, String> {
    let name = |part| format!("{index}.{part}");
    let (keys, values) = (take(named, &name("keys"), device)?, take(named, &name("values"), device)?);
    let cache = match (keys, values, take_numbers(named, &name("lengths"))?) {
        (None, None, None) => None,
        (Some(keys), Some(values), Some(lengths)) => Some(
            KeyValueCache::new(keys, values, &lengths)
                .map_err(|error| format!("in block {index}, {error}"))?,
        ),
        _ => return Err(format!("has only some of the keys, values and lengths of block {index}")),
    };
    Ok(State::default()
        .with_recurrent(take(named, &name("recurrent"), device)?)
        .with_history(take(named, &name("history"), device)?)
        .with_hidden(take(named, &name("hidden"), device)?)
        .with_cache(cache))
}

fn take<const D: usize>(named: &mut Named, name: &str, device: &Device) -> Result<Option<Tensor<D>>, String> {
    match named.remove(name) {
        Some(data) if data.shape().len() != D || data.shape().contains(&0) => {
            Err(format!("`{name}` has shape {:?}, but needs {D} axes, none empty", data.shape().to_vec()))
        }
        data => Ok(data.map(|data| Tensor::from_data(data, (device, DType::F32)))),
    }
}

fn take_numbers(named: &mut Named, name: &str) -> Result<Option<Vec<usize>>, String> {
    let number = |value: f32| match value >= 0.0 && value.fract() == 0.0 {
        true => Ok(value as usize),
        false => Err(format!("`{name}` holds {value}, but needs whole numbers")),
    };
    named.remove(name).map(|data| data.iter().map(number).collect()).transpose()
}
