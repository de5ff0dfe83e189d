//! The carried state in a checkpoint. Each array has a row for each sequence, so that ranks can share them.

use std::iter::zip;

use burn::tensor::{Device, Tensor};

use super::Carried;
use crate::{
    Error,
    blocks::{State, state::Values},
    models::ModelState,
    ops::KeyValueCache,
    train::{
        Ranks,
        stored::{Array, Stored, refuse_extra, take},
        weights::AnyRank,
    },
};

/// Lengths are stored as f32, which counts this far.
const LONGEST_CACHE: usize = 1 << f32::MANTISSA_DIGITS;

impl Carried {
    /// Each array has the rows of all batches, in order. Every rank must call this.
    pub fn store(&self, ranks: Ranks) -> Result<Stored, Error> {
        let ends = self.ends.iter().map(|end| self.cleaned(end.clone())).collect::<Result<Vec<_>, _>>()?;
        let mut stored = Stored::new();
        for index in 0..ends.first().map_or(0, |end| end.blocks().len()) {
            let states = Vec::from_iter(ends.iter().map(|end| &end.blocks()[index]));
            for (name, part) in &states[0].named {
                let parts = states.iter().filter_map(|state| state.named.get(name)).map(|part| &part.values);
                let name = format!("blocks.{index}.{name}");
                if let Values::Cache(_) = part.values {
                    let cache = KeyValueCache::join(
                        parts.filter_map(Values::get::<KeyValueCache>).cloned().collect(),
                    );
                    stored.extend(zip(cache_names(name.trim_end_matches("cache")), padded(&cache, ranks)?));
                } else {
                    let tensors = parts.filter_map(Values::to_dispatch).map(AnyRank::from_dispatch);
                    stored.extend(joined(tensors)?.map(|array| (name, array)));
                }
            }
        }
        Ok(stored)
    }

    /// The model checks the shapes when it gets the state.
    pub fn restore(mut stored: Stored, blocks: usize, device: &Device) -> Result<Self, String> {
        if stored.is_empty() {
            return Ok(Self::default());
        }
        let block = |index| take_state(&mut stored, &format!("blocks.{index}."), device);
        let ends = vec![ModelState::new((0..blocks).map(block).collect::<Result<_, String>>()?)];
        refuse_extra(&stored).map(|()| Self { ends, gradient_norm: None })
    }
}

/// The state whose arrays' names start with `prefix`.
fn take_state(stored: &mut Stored, prefix: &str, device: &Device) -> Result<State, String> {
    let names = |stored: &Stored| {
        Vec::from_iter(stored.keys().filter_map(|name| name.strip_prefix(prefix)).map(String::from))
    };
    let mut state = State::default();
    for name in names(stored) {
        // Only a cache's lengths have one axis.
        let is_vector = stored.get(&format!("{prefix}{name}")).is_some_and(|array| array.shape.len() == 1);
        if let Some(inner) = name.strip_suffix("lengths").filter(|_| is_vector) {
            let cache = take_cache(stored, &format!("{prefix}{inner}"), device)?;
            state = state.with_values(&format!("{inner}cache"), cache.map(Values::Cache));
        }
    }
    for name in names(stored) {
        let array = stored.remove(&format!("{prefix}{name}")).expect("the name was just listed");
        let values = match array.shape.len() {
            2 => Values::Rank2(array.upload(device)),
            3 => Values::Rank3(array.upload(device)),
            4 => Values::Rank4(array.upload(device)),
            _ => {
                return Err(format!(
                    "`{prefix}{name}` has shape {:?}, but needs two to four axes",
                    array.shape
                ));
            }
        };
        state = state.with_values(&name, Some(values));
    }
    Ok(state)
}

fn cache_names(prefix: &str) -> [String; 3] {
    ["keys", "values", "lengths"].map(|part| format!("{prefix}{part}"))
}

fn joined(parts: impl Iterator<Item = AnyRank>) -> Result<Option<Array>, Error> {
    let arrays = parts.map(Array::download).collect::<Result<Vec<_>, _>>()?;
    Ok(arrays.into_iter().reduce(|mut whole, part| {
        whole.shape[0] += part.shape[0];
        whole.values.extend(part.values);
        whole
    }))
}

/// `[sequences, longest, heads, size]` keys and values that end in zeros, and the sequences' lengths.
fn padded(cache: &KeyValueCache, ranks: Ranks) -> Result<[Array; 3], Error> {
    let (lengths, [heads, size]) = (cache.lengths(), cache.heads());
    let longest = ranks.max(lengths.iter().copied().fold(1, usize::max));
    if longest > LONGEST_CACHE {
        let reason = format!("a checkpoint holds caches of up to {LONGEST_CACHE} tokens, not {longest}");
        return Err(Error::unsupported("Trainer", reason));
    }
    let (keys, values) = cache.to_tensors().unzip();
    let pad = |tokens: Option<Tensor<3>>| {
        let tokens = tokens.map(Array::download).transpose()?.map(|array| array.values).unwrap_or_default();
        let (mut tokens, mut values) = (tokens.into_iter(), Vec::new());
        for (row, length) in lengths.iter().enumerate() {
            values.extend(tokens.by_ref().take(length * heads * size));
            values.resize((row + 1) * longest * heads * size, 0.0);
        }
        Ok::<_, Error>(Array { shape: vec![lengths.len(), longest, heads, size], values })
    };
    let counts =
        Array { shape: vec![lengths.len()], values: lengths.iter().map(|&length| length as f32).collect() };
    Ok([pad(keys)?, pad(values)?, counts])
}

/// The inverse of [`padded`].
fn take_cache(stored: &mut Stored, prefix: &str, device: &Device) -> Result<Option<KeyValueCache>, String> {
    let [keys, values, lengths] = cache_names(prefix);
    let Some(&[rows, longest, heads, size]) = stored.get(&keys).map(|array| &array.shape[..]) else {
        return Ok(None);
    };
    let counts = take(stored, &lengths, &[rows])?.values;
    if let Some(count) =
        counts.iter().find(|count| count.fract() != 0.0 || !(0.0..=longest as f32).contains(count))
    {
        return Err(format!("`{lengths}` has {count}, but needs whole numbers up to {longest}"));
    }
    if [longest, heads, size].contains(&0) {
        return Err(format!("`{keys}` is empty"));
    }
    let mut upload =
        |name: &str| take(stored, name, &[rows, longest, heads, size]).map(|array| array.upload(device));
    let counts = counts.into_iter().map(|count| count as usize);
    Ok(Some(KeyValueCache::from_rows(upload(&keys)?, upload(&values)?, counts)))
}
