mod kind;
mod part;
mod rows;

use std::collections::BTreeMap;

use burn::{
    backend::DispatchTensor,
    tensor::{Device, Tensor},
};

pub(super) use self::kind::TWO_DIRECTIONS;
pub(crate) use self::part::{Part, Values};
use crate::ops::KeyValueCache;

const NAME: &str = "State";

/// What a block remembers of the tokens so far: named parts, each with one row for each sequence.
///
/// A part that is absent stands for zeros, so the default is the start of a sequence. Each block
/// documents its parts' shapes. They are f32, or f64 after an f64 input, and differentiable.
/// Attention's cache alone has the dtype of the block's products.
///
/// A block of your own can name its parts, and keep the states of the blocks inside it:
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_recurrent::blocks::{Mamba2Config, State};
///
/// let device = Device::flex();
/// let (_, inner) = Mamba2Config::new(32).init(&device).forward(Tensor::ones([2, 5, 32], &device), None);
/// let state = State::default().with_part("cell", Tensor::<2>::ones([2, 8], &device)).with_nested("mixer", inner);
/// assert!(state.part_names().eq(["cell", "mixer.history", "mixer.recurrent"]));
///
/// let mut state = state.select(&[1])?;
/// assert_eq!(state.take_nested("mixer").sequences(), Some(1));
/// assert_eq!(state.part::<2>("cell").unwrap().dims(), [1, 8]);
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct State {
    pub(crate) named: BTreeMap<String, Part>,
}

impl State {
    /// The recurrence's matrix for each head: `[sequences, heads, rows, columns]`.
    pub fn recurrent(&self) -> Option<&Tensor<4>> {
        self.part("recurrent")
    }

    /// The last inputs of the convolution or the token shift, oldest first:
    /// `[sequences, tokens, channels]`.
    pub fn history(&self) -> Option<&Tensor<3>> {
        self.part("history")
    }

    /// The last output of a GRU or an Elman cell: `[sequences, directions, hidden_size]`.
    pub fn hidden(&self) -> Option<&Tensor<3>> {
        self.part("hidden")
    }

    /// The keys and values of attention's tokens so far.
    pub fn cache(&self) -> Option<&KeyValueCache> {
        self.named.get("cache")?.values.get()
    }

    /// The part of this name, if there is one with `D` axes.
    pub fn part<const D: usize>(&self, name: &str) -> Option<&Tensor<D>> {
        self.named.get(name)?.values.get()
    }

    /// The names of all parts, in alphabetical order. Those of a nested state look like `mixer.history`.
    pub fn part_names(&self) -> impl Iterator<Item = &str> {
        self.named.keys().map(String::as_str)
    }

    /// Sets the [`recurrent`](Self::recurrent) part.
    pub fn with_recurrent(self, recurrent: impl Into<Option<Tensor<4>>>) -> Self {
        self.with_values("recurrent", recurrent.into().map(Values::Rank4))
    }

    /// Sets the [`history`](Self::history) part.
    pub fn with_history(self, history: impl Into<Option<Tensor<3>>>) -> Self {
        self.with_values("history", history.into().map(Values::Rank3))
    }

    /// Sets the [`hidden`](Self::hidden) part.
    pub fn with_hidden(self, hidden: impl Into<Option<Tensor<3>>>) -> Self {
        self.with_values("hidden", hidden.into().map(Values::Rank3))
    }

    /// Sets the [`cache`](Self::cache) part.
    pub fn with_cache(self, cache: impl Into<Option<KeyValueCache>>) -> Self {
        self.with_values("cache", cache.into().map(Values::Cache))
    }

    /// Sets the part of this name. It has two to four axes, and the first is that of the sequences.
    pub fn with_part<const D: usize>(self, name: &str, part: Tensor<D>) -> Self {
        const { assert!(2 <= D && D <= 4, "a part of a state has two to four axes") };
        self.with_values(name, Values::from_dispatch(part.into_dispatch()))
    }

    /// Removes the part of this name, and returns it, if there is one with `D` axes.
    pub fn take_part<const D: usize>(&mut self, name: &str) -> Option<Tensor<D>> {
        let part = self.part(name)?.clone();
        self.named.remove(name);
        Some(part)
    }

    /// Keeps the state of an inner block under this name, in place of any that was there.
    pub fn with_nested(mut self, name: &str, nested: Self) -> Self {
        self.take_nested(name);
        self.named.extend(nested.named.into_iter().map(|(inner, part)| (format!("{name}.{inner}"), part)));
        self
    }

    /// Removes the state that [`with_nested`](Self::with_nested) kept under this name, and returns it.
    /// If there is none, that is the default.
    pub fn take_nested(&mut self, name: &str) -> Self {
        // `/` is the character after `.`, so this range is all names that start with `name.`.
        let nested = self.named.extract_if(format!("{name}.")..format!("{name}/"), |_, _| true);
        Self { named: nested.map(|(full, part)| (full[name.len() + 1..].to_owned(), part)).collect() }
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

    pub(crate) fn with_values(mut self, name: &str, values: Option<Values>) -> Self {
        match values {
            Some(values) => self.named.insert(name.into(), Part::new(values)),
            None => self.named.remove(name),
        };
        self
    }

    /// Changes every tensor. A closure has one rank, so there is one for each.
    pub(crate) fn map(
        self,
        rank_3: impl Fn(Tensor<3>) -> Tensor<3>,
        rank_4: impl Fn(Tensor<4>) -> Tensor<4>,
    ) -> Self {
        self.map_named(|_, part| Part { values: part.values.map(&rank_3, &rank_4), ..part })
    }

    /// Changes each tensor in turn, whatever its rank, and tells its name. A cache has two tensors,
    /// `keys` and `values`.
    pub(crate) fn map_parts(self, mut change: impl FnMut(&str, DispatchTensor) -> DispatchTensor) -> Self {
        self.map_named(|name, part| Part { values: part.values.map_tensors(name, &mut change), ..part })
    }

    /// The tensors with their names, in the order of [`map_parts`](Self::map_parts).
    pub(crate) fn parts(&self) -> Vec<(String, DispatchTensor)> {
        let mut parts = Vec::new();
        self.clone().map_parts(|name, part| {
            parts.push((name.to_owned(), part.clone()));
            part
        });
        parts
    }

    pub(super) fn map_named(self, mut change: impl FnMut(&str, Part) -> Part) -> Self {
        let entry = |(name, part): (String, Part)| {
            let part = change(&name, part);
            (name, part)
        };
        Self { named: self.named.into_iter().map(entry).collect() }
    }
}
