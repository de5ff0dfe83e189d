use burn::{backend::DispatchTensor, tensor::Device};

use crate::{
    Error,
    blocks::{State, state::Values},
};

/// What a model remembers of the tokens so far: a [`State`] for each of its blocks.
#[derive(Clone, Debug)]
pub struct ModelState {
    pub(super) blocks: Vec<State>,
}

impl ModelState {
    /// From one state for each block, in order. A block without a state takes the default.
    pub fn new(blocks: Vec<State>) -> Self {
        Self { blocks }
    }

    /// Each block's state, in order.
    pub fn blocks(&self) -> &[State] {
        &self.blocks
    }

    /// See [`State::sequences`].
    pub fn sequences(&self) -> Option<usize> {
        self.blocks.iter().find_map(State::sequences)
    }

    /// See [`State::detach`].
    pub fn detach(self) -> Self {
        self.map(State::detach)
    }

    /// See [`State::to_device`].
    pub fn to_device(self, device: &Device) -> Self {
        self.map(|state| state.to_device(device))
    }

    /// See [`State::select`].
    pub fn select(self, rows: &[usize]) -> Result<Self, Error> {
        self.blocks.into_iter().map(|state| state.select(rows)).collect::<Result<_, _>>().map(Self::new)
    }

    /// See [`State::reset`].
    pub fn reset(self, flags: &[bool]) -> Result<Self, Error> {
        self.blocks.into_iter().map(|state| state.reset(flags)).collect::<Result<_, _>>().map(Self::new)
    }

    pub(crate) fn has_cache(&self) -> bool {
        self.blocks
            .iter()
            .flat_map(|block| block.named.values())
            .any(|part| matches!(part.values, Values::Cache(_)))
    }

    /// Changes each of attention's caches.
    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn map_caches(
        mut self,
        mut change: impl FnMut(crate::ops::KeyValueCache) -> crate::ops::KeyValueCache,
    ) -> Self {
        for part in self.blocks.iter_mut().flat_map(|block| block.named.values_mut()) {
            if let Values::Cache(cache) = &mut part.values {
                *cache = change(cache.clone());
            }
        }
        self
    }

    /// The same state without those.
    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn without_caches(mut self) -> Self {
        for block in &mut self.blocks {
            block.named.retain(|_, part| !matches!(part.values, Values::Cache(_)));
        }
        self
    }

    /// Each tensor, in a fixed order.
    #[cfg(feature = "gpu")]
    pub(crate) fn parts(&self) -> Vec<DispatchTensor> {
        let mut parts = Vec::new();
        self.clone().map_parts(|part| {
            parts.push(part.clone());
            part
        });
        parts
    }

    /// Changes each tensor, whatever its rank.
    pub(crate) fn map_parts(self, mut change: impl FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        self.map(|block| block.map_parts(|_, part| change(part)))
    }

    pub(crate) fn map(self, change: impl FnMut(State) -> State) -> Self {
        Self::new(self.blocks.into_iter().map(change).collect())
    }
}
