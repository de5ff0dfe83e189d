//! A file of block states, so that a stream or a conversation can go on in another process.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use burn::tensor::{DType, Device, Tensor, TensorData};

use super::{
    CheckpointError,
    files::{self, Contents, Tensors, read_tensors},
    invalid,
};
use crate::{
    blocks::{
        State,
        state::{Part, Values},
    },
    ops::KeyValueCache,
};

const VERSION: usize = 2;
const VERSION_NAME: &str = "state_format";
const COUNT_NAME: &str = "blocks";
const CACHE_TENSORS: [&str; 3] = ["keys", "values", "lengths"];
/// The only tensors beside a cache's that format 1 has.
const FORMAT_1_PARTS: [&str; 3] = ["recurrent", "history", "hidden"];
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
    let values = |name: &str| named[name].iter().collect();
    let contents = Contents::in_f32(shapes, &values);
    Ok(files::stage(path, |file| files::safetensors::write_summed(&contents, file))?.commit()?)
}

/// Loads what [`save_states`] wrote, as f32. A block checks the shapes when it is given its state.
pub fn load_states(path: impl AsRef<Path>, device: &Device) -> Result<Vec<State>, CheckpointError> {
    decode(read_tensors(&path)?, device).map_err(invalid(path.as_ref()))
}

fn encode(states: &[State]) -> Result<Named, String> {
    if states.len() > MAX_BLOCKS {
        return Err(format!("there are more than {MAX_BLOCKS} states"));
    }
    let mut named = Named::new();
    named.insert(VERSION_NAME.into(), numbers([VERSION]));
    named.insert(COUNT_NAME.into(), numbers([states.len()]));
    for (index, state) in states.iter().enumerate() {
        for (name, part) in &state.named {
            encode_part(&mut named, &format!("{index}.{name}"), part)?;
        }
    }
    Ok(named)
}

fn encode_part(named: &mut Named, name: &str, part: &Part) -> Result<(), String> {
    let (owner, last) = name.rsplit_once('.').expect("a name begins with its block's index");
    let mut tensors = Vec::from_iter(part.values.to_dispatch().map(|tensor| (name.to_owned(), tensor)));
    if let Values::Cache(cache) = &part.values {
        let Some((keys, values)) = cache.to_tensors() else { return Ok(()) };
        if cache.lengths().iter().any(|&length| length > MAX_NUMBER) {
            return Err(format!("a cache of block {owner} is longer than {MAX_NUMBER} tokens"));
        }
        let [keys_name, values_name, lengths_name] = CACHE_TENSORS.map(|tensor| format!("{owner}.{tensor}"));
        named.insert(lengths_name, numbers(cache.lengths()));
        tensors.extend([(keys_name, keys.into_dispatch()), (values_name, values.into_dispatch())]);
    } else if CACHE_TENSORS.contains(&last) {
        return Err(format!("the name of the part `{name}` is kept for attention's cache"));
    }
    for (name, tensor) in tensors {
        // Reading does not look at the rank in the type.
        let tensor = Tensor::<1>::from_dispatch(tensor);
        if tensor.dtype() == DType::F64 {
            return Err(format!("`{name}` is f64, and the file holds f32"));
        }
        named.insert(name, tensor.into_data());
    }
    if let Some(kind) = &part.kind {
        named.insert(format!("kind.{name}"), numbers(kind.chars().map(|character| character as usize)));
    }
    if let Some(resets) = &part.resets {
        named.insert(format!("reset.{name}"), numbers(resets.iter().map(|&flag| usize::from(flag))));
    }
    Ok(())
}

fn numbers(numbers: impl IntoIterator<Item = usize>) -> TensorData {
    let numbers = Vec::from_iter(numbers.into_iter().map(|number| number as f32));
    let count = numbers.len();
    TensorData::new(numbers, [count])
}

fn decode(mut named: Named, device: &Device) -> Result<Vec<State>, String> {
    let version = match take_numbers(&mut named, VERSION_NAME)?.as_deref() {
        Some(&[version @ 1..=VERSION]) => version,
        Some(&[version]) => {
            return Err(format!("has format {version}, but this release reads up to {VERSION}"));
        }
        _ => return Err("is not a file of states".into()),
    };
    let Some(&[count @ ..=MAX_BLOCKS]) = take_numbers(&mut named, COUNT_NAME)?.as_deref() else {
        return Err(format!("needs `{COUNT_NAME}` to be one number, up to {MAX_BLOCKS}"));
    };
    let parts = BTreeSet::from_iter(named.keys().filter_map(|name| part_of(name, version, count)));
    let mut states = vec![State::default(); count];
    for (index, name) in parts {
        let part = take_part(&mut named, &format!("{index}.{name}"), device)?;
        states[index].named.insert(name, part);
    }
    match named.keys().next() {
        Some(name) => Err(format!("has the unknown tensor `{}`", name.escape_debug())),
        None => Ok(states),
    }
}

/// The block and the part whose values a tensor of this name holds, if it is one of those.
fn part_of(tensor: &str, version: usize, count: usize) -> Option<(usize, String)> {
    let (digits, name) = tensor.split_once('.')?;
    let index = digits.parse().ok().filter(|&index: &usize| index < count && index.to_string() == digits)?;
    let (owner, last) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
    let is_known = version > 1 || FORMAT_1_PARTS.contains(&name) || CACHE_TENSORS.contains(&name);
    let name = if CACHE_TENSORS.contains(&last) { format!("{owner}cache") } else { name.to_owned() };
    is_known.then_some((index, name))
}

fn take_part(named: &mut Named, name: &str, device: &Device) -> Result<Part, String> {
    let shown = name.escape_debug();
    let values = match named.remove(name) {
        Some(data) => match data.shape().len() {
            2 => Values::Rank2(upload(name, data, device)?),
            3 => Values::Rank3(upload(name, data, device)?),
            _ => Values::Rank4(upload(name, data, device)?),
        },
        None => Values::Cache(take_cache(named, name.strip_suffix(".cache").unwrap_or(name), device)?),
    };
    let text = |codes: Vec<usize>| {
        let characters = codes.into_iter().map(|code| char::from_u32(code.try_into().ok()?));
        characters.collect::<Option<String>>().ok_or_else(|| format!("`kind.{shown}` is not text"))
    };
    let kind = take_numbers(named, &format!("kind.{name}"))?.map(text).transpose()?.map(Into::into);
    let resets = take_numbers(named, &format!("reset.{name}"))?;
    if resets.as_ref().is_some_and(|resets| resets.len() != values.rows()) {
        return Err(format!("needs `reset.{shown}` to have a flag for each of {} rows", values.rows()));
    }
    Ok(Part { values, kind, resets: resets.map(|resets| resets.into_iter().map(|flag| flag > 0).collect()) })
}

fn take_cache(named: &mut Named, owner: &str, device: &Device) -> Result<KeyValueCache, String> {
    let ([keys, values, lengths], block) =
        (CACHE_TENSORS.map(|tensor| format!("{owner}.{tensor}")), owner.escape_debug());
    let mut take = |name: &str| named.remove(name).map(|data| upload(name, data, device)).transpose();
    match (take(&keys)?, take(&values)?, take_numbers(named, &lengths)?) {
        (Some(keys), Some(values), Some(lengths)) => {
            KeyValueCache::new(keys, values, &lengths).map_err(|error| format!("in block {block}, {error}"))
        }
        _ => Err(format!("has only some of the keys, values and lengths of block {block}")),
    }
}

fn upload<const D: usize>(name: &str, data: TensorData, device: &Device) -> Result<Tensor<D>, String> {
    if data.shape().len() != D || data.shape().contains(&0) {
        let (name, shape) = (name.escape_debug(), data.shape().to_vec());
        return Err(format!("`{name}` has shape {shape:?}, but needs {D} axes, none empty"));
    }
    Ok(Tensor::from_data(data, (device, DType::F32)))
}

fn take_numbers(named: &mut Named, name: &str) -> Result<Option<Vec<usize>>, String> {
    let number = |value: f32| match value >= 0.0 && value.fract() == 0.0 {
        true => Ok(value as usize),
        false => Err(format!("`{}` holds {value}, but needs whole numbers", name.escape_debug())),
    };
    named.remove(name).map(|data| data.iter().map(number).collect()).transpose()
}
