//! Picking, resetting and joining the sequences of states.

use std::iter::zip;

use burn::tensor::{Bool, Int, Tensor, TensorData};

use super::{NAME, Part, State, Values};
use crate::{Error, ops::KeyValueCache};

impl State {
    /// The number of rows. A state without parts fits any number.
    pub fn sequences(&self) -> Option<usize> {
        self.rows_of_parts().next()
    }

    /// The sequences in these rows, in this order. A row may repeat, as a beam search needs.
    pub fn select(self, rows: &[usize]) -> Result<Self, Error> {
        if rows.is_empty() {
            return Err(Error::invalid(NAME, "rows", "is empty", "at least one"));
        }
        let count = self.rows_of_parts().min().unwrap_or(usize::MAX);
        if let Some(row) = rows.iter().find(|&&row| row >= count) {
            let needed = format!("rows below the state's {count}");
            return Err(Error::invalid(NAME, "rows", format!("has {row}"), needed));
        }
        Ok(self.map_named(|_, part| {
            let values = match part.values {
                Values::Cache(cache) => Values::Cache(cache.select(rows.iter().copied().map(Some))),
                tensor => tensor.map(|part| select(part, rows), |part| select(part, rows)),
            };
            let resets = part.resets.map(|resets| rows.iter().map(|&row| resets[row]).collect());
            Part { values, resets, kind: part.kind }
        }))
    }

    /// Starts afresh each sequence whose flag is set, as at the end of an episode. Whatever its row
    /// held is gone, a NaN included. It holds zeros, in whose place a
    /// [`LearnedStart`](crate::blocks::LearnedStart) puts its own start.
    pub fn reset(self, flags: &[bool]) -> Result<Self, Error> {
        if let Some(count) = self.rows_of_parts().find(|&count| count != flags.len()) {
            let needed = format!("{count}, one for each sequence");
            return Err(Error::invalid(NAME, "flags", format!("has {}", flags.len()), needed));
        }
        if !flags.contains(&true) {
            return Ok(self);
        }
        Ok(self.map_named(|_, part| match part.values {
            Values::Cache(cache) => Part { values: Values::Cache(cache.reset(flags)), ..part },
            tensor => {
                let earlier = part.resets.unwrap_or_else(|| vec![false; flags.len()]);
                Part {
                    values: tensor.map(|part| zeroed(part, flags), |part| zeroed(part, flags)),
                    resets: Some(zip(earlier, flags).map(|(earlier, &now)| earlier || now).collect()),
                    kind: part.kind,
                }
            }
        }))
    }

    /// The rows of each of these final states of one block, in order. There is at least one.
    pub(crate) fn join(states: &[&Self]) -> Self {
        fn each<T: Clone + 'static>(states: &[&State], name: &str) -> Vec<T> {
            let part = |state: &&State| state.named.get(name)?.values.get::<T>().cloned();
            states
                .iter()
                .map(part)
                .collect::<Option<_>>()
                .expect("a block's final states have the same parts")
        }

        states[0].clone().map_named(|name, part| {
            let values = match part.values {
                Values::Rank2(_) => Values::Rank2(Tensor::cat(each(states, name), 0)),
                Values::Rank3(_) => Values::Rank3(Tensor::cat(each(states, name), 0)),
                Values::Rank4(_) => Values::Rank4(Tensor::cat(each(states, name), 0)),
                Values::Cache(_) => Values::Cache(KeyValueCache::join(each(states, name))),
            };
            Part { values, kind: part.kind, resets: None }
        })
    }

    fn rows_of_parts(&self) -> impl Iterator<Item = usize> {
        self.named.values().map(|part| part.values.rows())
    }
}

impl Part {
    /// Takes the rows that have been reset from `start`. `None` if that has another shape.
    pub(in crate::blocks) fn restarted(&self, start: &Values) -> Option<Values> {
        fn blend<const D: usize>(part: &Tensor<D>, start: &Values, flags: &[bool]) -> Option<Tensor<D>> {
            let start = start.get::<Tensor<D>>().filter(|start| start.dims() == part.dims())?;
            Some(part.clone().mask_where(flagged_rows(part, flags), start.clone().cast(part.dtype())))
        }

        match (&self.values, &self.resets) {
            (Values::Rank2(part), Some(flags)) => blend(part, start, flags).map(Values::Rank2),
            (Values::Rank3(part), Some(flags)) => blend(part, start, flags).map(Values::Rank3),
            (Values::Rank4(part), Some(flags)) => blend(part, start, flags).map(Values::Rank4),
            (values, _) => Some(values.clone()),
        }
    }
}

fn select<const D: usize>(part: Tensor<D>, rows: &[usize]) -> Tensor<D> {
    let rows = TensorData::new(rows.iter().map(|&row| row as i32).collect::<Vec<_>>(), [rows.len()]);
    let rows = Tensor::<1, Int>::from_data(rows, &part.device());
    part.select(0, rows)
}

fn zeroed<const D: usize>(part: Tensor<D>, flags: &[bool]) -> Tensor<D> {
    let flags = flagged_rows(&part, flags);
    part.mask_fill(flags, 0.0)
}

/// A mask in the shape of `part`, with one flag for each row.
fn flagged_rows<const D: usize>(part: &Tensor<D>, flags: &[bool]) -> Tensor<D, Bool> {
    let shape: [usize; D] = std::array::from_fn(|axis| if axis == 0 { flags.len() } else { 1 });
    let flags = Tensor::<D, Bool>::from_data(TensorData::new(flags.to_vec(), shape), &part.device());
    flags.expand(part.dims())
}

#[cfg(all(feature = "gpu", feature = "training"))]
impl State {
    /// The final state of a replayed graph, without the rows behind those of the `sequences` that it has run on.
    pub(crate) fn replayed_on(self, sequences: &crate::ops::Sequences) -> Self {
        let rows = sequences.count();
        self.map_named(|_, part| {
            let values = match part.values {
                Values::Cache(cache) => Values::Cache(cache.replayed_on(sequences)),
                values => values.map(|part| part.narrow(0, 0, rows), |part| part.narrow(0, 0, rows)),
            };
            Part { values, resets: part.resets.map(|flags| flags[..rows].to_vec()), ..part }
        })
    }
}
