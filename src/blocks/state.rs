use std::cell::RefCell;

use burn::{
    backend::DispatchTensor,
    tensor::{Bool, Device, Int, Tensor, TensorData},
};

use crate::{Error, ops::KeyValueCache};

const NAME: &str = "State";
/// In the order in which [`State::map`] visits them.
const PART_NAMES: [&str; 5] = ["recurrent", "history", "hidden", "keys", "values"];

/// What a block remembers of the tokens so far, with one row for each sequence.
///
/// A part that is absent stands for zeros, so the default is the start of a sequence. Each block
/// documents its parts' shapes. They are f32, or f64 after an f64 input, and differentiable.
/// Attention's cache alone has the dtype of the block's products.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub(crate) recurrent: Option<Tensor<4>>,
    pub(crate) history: Option<Tensor<3>>,
    pub(crate) hidden: Option<Tensor<3>>,
    pub(crate) cache: Option<KeyValueCache>,
}

impl State {
    /// The recurrence's matrix for each head: `[sequences, heads, rows, columns]`.
    pub fn recurrent(&self) -> Option<&Tensor<4>> {
        self.recurrent.as_ref()
    }

    /// The last inputs of the convolution or the token shift, oldest first:
    /// `[sequences, tokens, channels]`.
    pub fn history(&self) -> Option<&Tensor<3>> {
        self.history.as_ref()
    }

    /// The last output of a GRU or an Elman cell: `[sequences, directions, hidden_size]`.
    pub fn hidden(&self) -> Option<&Tensor<3>> {
        self.hidden.as_ref()
    }

    /// The keys and values of attention's tokens so far.
    pub fn cache(&self) -> Option<&KeyValueCache> {
        self.cache.as_ref()
    }

    /// Sets the [`recurrent`](Self::recurrent) part.
    pub fn with_recurrent(self, recurrent: impl Into<Option<Tensor<4>>>) -> Self {
        Self { recurrent: recurrent.into(), ..self }
    }

    /// Sets the [`history`](Self::history) part.
    pub fn with_history(self, history: impl Into<Option<Tensor<3>>>) -> Self {
        Self { history: history.into(), ..self }
    }

    /// Sets the [`hidden`](Self::hidden) part.
    pub fn with_hidden(self, hidden: impl Into<Option<Tensor<3>>>) -> Self {
        Self { hidden: hidden.into(), ..self }
    }

    /// Sets the [`cache`](Self::cache) part.
    pub fn with_cache(self, cache: impl Into<Option<KeyValueCache>>) -> Self {
        Self { cache: cache.into(), ..self }
    }

    /// The number of rows. A state without parts fits any number.
    pub fn sequences(&self) -> Option<usize> {
        self.rows_of_parts().next()
    }

    /// The same values, cut from the graph that made them. A state that is carried past a
    /// `backward` needs this.
    pub fn detach(self) -> Self {
        self.map(Tensor::detach, Tensor::detach)
    }

    /// The same values on another device.
    pub fn to_device(self, device: &Device) -> Self {
        self.map(|part| part.to_device(device), |part| part.to_device(device))
    }

    /// The sequences in these rows, in this order. A row may repeat, as a beam search needs.
    pub fn select(mut self, rows: &[usize]) -> Result<Self, Error> {
        if rows.is_empty() {
            return Err(Error::invalid(NAME, "rows", "is empty", "at least one"));
        }
        let count = self.rows_of_parts().min().unwrap_or(usize::MAX);
        if let Some(row) = rows.iter().find(|&&row| row >= count) {
            let needed = format!("rows below the state's {count}");
            return Err(Error::invalid(NAME, "rows", format!("has {row}"), needed));
        }
        let cache = self.cache.take().map(|cache| cache.select(rows.iter().copied().map(Some)));
        Ok(Self { cache, ..self.map(|part| select(part, rows), |part| select(part, rows)) })
    }

    /// Starts afresh each sequence whose flag is set, as at the end of an episode. Whatever its row
    /// held is gone, a NaN included.
    pub fn reset(mut self, flags: &[bool]) -> Result<Self, Error> {
        if let Some(count) = self.rows_of_parts().find(|&count| count != flags.len()) {
            let needed = format!("{count}, one for each sequence");
            return Err(Error::invalid(NAME, "flags", format!("has {}", flags.len()), needed));
        }
        if !flags.contains(&true) {
            return Ok(self);
        }
        let cache = self.cache.take().map(|cache| cache.reset(flags));
        Ok(Self { cache, ..self.map(|part| zeroed(part, flags), |part| zeroed(part, flags)) })
    }

    /// Changes every tensor. A closure has one rank, so there is one for each.
    pub(crate) fn map(
        self,
        rank_3: impl Fn(Tensor<3>) -> Tensor<3>,
        rank_4: impl Fn(Tensor<4>) -> Tensor<4>,
    ) -> Self {
        Self {
            recurrent: self.recurrent.map(&rank_4),
            history: self.history.map(&rank_3),
            hidden: self.hidden.map(&rank_3),
            cache: self.cache.map(|cache| cache.map(&rank_4)),
        }
    }

    /// Changes each tensor in turn, whatever its rank, and tells its name.
    pub(crate) fn map_parts(
        self,
        change: impl FnMut(&'static str, DispatchTensor) -> DispatchTensor,
    ) -> Self {
        let has_parts = [self.recurrent.is_some(), self.history.is_some(), self.hidden.is_some(), true, true];
        let names = PART_NAMES.into_iter().zip(has_parts).filter_map(|(name, has)| has.then_some(name));
        let walk = RefCell::new((change, names));
        let change = |part| {
            let (change, names) = &mut *walk.borrow_mut();
            change(names.next().expect("each part has a name"), part)
        };
        self.map(
            |part| Tensor::from_dispatch(change(part.into_dispatch())),
            |part| Tensor::from_dispatch(change(part.into_dispatch())),
        )
    }

    /// The tensors with their names, in the order of [`map_parts`](Self::map_parts).
    pub(crate) fn parts(&self) -> Vec<(&'static str, DispatchTensor)> {
        let mut parts = Vec::new();
        self.clone().map_parts(|name, part| {
            parts.push((name, part.clone()));
            part
        });
        parts
    }

    fn rows_of_parts(&self) -> impl Iterator<Item = usize> + use<> {
        let rows = [
            self.recurrent.as_ref().map(|part| part.dims()[0]),
            self.history.as_ref().map(|part| part.dims()[0]),
            self.hidden.as_ref().map(|part| part.dims()[0]),
            self.cache.as_ref().map(KeyValueCache::count),
        ];
        rows.into_iter().flatten()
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
pub(super) fn flagged_rows<const D: usize>(part: &Tensor<D>, flags: &[bool]) -> Tensor<D, Bool> {
    let shape: [usize; D] = std::array::from_fn(|axis| if axis == 0 { flags.len() } else { 1 });
    let flags = Tensor::<D, Bool>::from_data(TensorData::new(flags.to_vec(), shape), &part.device());
    flags.expand(part.dims())
}
