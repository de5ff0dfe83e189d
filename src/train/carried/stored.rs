//! The carried state in a checkpoint. Each array has a row for each sequence, so that ranks can share them.

use std::iter::zip;

use burn::tensor::{Device, Tensor};

use super::Carried;
use crate::{
    Error,
    blocks::State,
    models::ModelState,
    ops::KeyValueCache,
    train::{
        Ranks,
        stored::{Array, Stored, refuse_extra, take},
    },
};

const MATRIX_PARTS: [&str; 2] = ["recurrent", "history"];
const CACHE_PARTS: [&str; 3] = ["keys", "values", "lengths"];
/// Lengths are stored as f32, which counts this far.
const LONGEST_CACHE: usize = 1 << f32::MANTISSA_DIGITS;

impl Carried {
    /// Each array has the rows of all batches, in order. Every rank must call this.
    pub fn store(&self, ranks: Ranks) -> Result<Stored, Error> {
        let ends = self.ends.iter().map(|end| self.cleaned(end.clone())).collect::<Result<Vec<_>, _>>()?;
        let mut stored = Stored::new();
        for index in 0..ends.first().map_or(0, |end| end.blocks().len()) {
            let states = || ends.iter().map(|end| &end.blocks()[index]);
            let parts = [
                joined(states().filter_map(State::recurrent))?,
                joined(states().filter_map(State::history))?,
            ];
            stored.extend(
                zip(names(index, MATRIX_PARTS), parts).filter_map(|(name, part)| Some((name, part?))),
            );
            let caches = Vec::from_iter(states().filter_map(State::cache).cloned());
            if !caches.is_empty() {
                stored.extend(zip(names(index, CACHE_PARTS), padded(&KeyValueCache::join(caches), ranks)?));
            }
        }
        Ok(stored)
    }

    /// The model checks the shapes when it gets the state.
    pub fn restore(mut stored: Stored, blocks: usize, device: &Device) -> Result<Self, String> {
        fn part<const D: usize>(stored: &mut Stored, name: &str, device: &Device) -> Option<Tensor<D>> {
            stored.get(name).filter(|array| array.shape.len() == D)?;
            stored.remove(name).map(|array| array.upload(device))
        }

        if stored.is_empty() {
            return Ok(Self::default());
        }
        let block = |index| {
            let [recurrent, history] = names(index, MATRIX_PARTS);
            Ok(State::default()
                .with_recurrent(part(&mut stored, &recurrent, device))
                .with_history(part(&mut stored, &history, device))
                .with_cache(take_cache(&mut stored, index, device)?))
        };
        let ends = vec![ModelState::new((0..blocks).map(block).collect::<Result<_, String>>()?)];
        refuse_extra(&stored).map(|()| Self { ends, gradient_norm: None })
    }
}

fn names<const N: usize>(block: usize, parts: [&str; N]) -> [String; N] {
    parts.map(|part| format!("blocks.{block}.{part}"))
}

fn joined<'a, const D: usize>(parts: impl Iterator<Item = &'a Tensor<D>>) -> Result<Option<Array>, Error> {
    let arrays = parts.cloned().map(Array::download).collect::<Result<Vec<_>, _>>()?;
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
fn take_cache(stored: &mut Stored, block: usize, device: &Device) -> Result<Option<KeyValueCache>, String> {
    let [keys, values, lengths] = names(block, CACHE_PARTS);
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
