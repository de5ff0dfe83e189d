use burn::tensor::Tensor;

use super::State;
use crate::ops::KeyValueCache;

impl State {
    /// The rows of each of these final states of one block, in order.
    pub(crate) fn join(states: &[&Self]) -> Self {
        fn rows<const D: usize>(
            states: &[&State],
            part: fn(&State) -> Option<&Tensor<D>>,
        ) -> Option<Tensor<D>> {
            let parts: Option<Vec<_>> = states.iter().map(|state| part(state).cloned()).collect();
            parts.map(|parts| Tensor::cat(parts, 0))
        }

        let caches: Option<Vec<_>> = states.iter().map(|state| state.cache.clone()).collect();
        Self {
            recurrent: rows(states, Self::recurrent),
            history: rows(states, Self::history),
            hidden: rows(states, Self::hidden),
            cache: caches.map(KeyValueCache::join),
        }
    }
}
