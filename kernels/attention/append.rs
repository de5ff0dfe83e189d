//! Adds new tokens' keys or values to a cache.

use std::{fmt::Debug, iter::zip};

use burn::backend::TensorMetadata;

use super::Spans;
use crate::common::{Kernel, Sequences, Spec};

/// Takes the new tokens and the cache, each `[batch, time, heads, size]`, and returns the longer cache.
#[derive(Debug)]
pub struct Append {
    /// From the new tokens to their places in the result, and likewise from the cache's.
    moves: [Spans; 2],
    /// Whether the cache's tokens keep their places.
    has_room: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    ToKeys,
    ToQueries,
}

/// A backend's tensor.
pub trait Appendable: TensorMetadata + Sized {
    /// Contiguous zeros on this tensor's device.
    fn zeros_beside(&self, spec: &Spec) -> Self;

    /// Whether this is contiguous, and nothing else can see its memory.
    fn is_writable(&self) -> bool;

    /// Copies each sequence's queries to its newest keys, or back. The target must be writable.
    fn copy_tokens(self, target: &mut Self, spans: &Spans, direction: Direction);
}

impl Append {
    /// The cache's sequences lie at `before`, and the result's at the keys of `spans`.
    pub fn new(before: &Sequences, spans: &Spans) -> Self {
        let after = &spans.keys;
        let places = zip(before.spans(), after.spans()).map(|(old, new)| new.start..new.start + old.len());
        let places = Sequences::packed(after.batch, after.time, places.collect());
        Self {
            has_room: places == *before,
            moves: [spans.clone(), Spans { queries: before.clone(), keys: places }],
        }
    }
}

/// A tensor with the heads and the dtype of `beside`, for these tokens.
fn zeros<T: Appendable>(beside: &T, tokens: &Sequences) -> T {
    let shape = beside.shape();
    beside.zeros_beside(&Spec::new([tokens.batch, tokens.time, shape[2], shape[3]], beside.dtype()))
}

impl<T: Appendable> Kernel<T> for Append {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, inputs: Vec<Option<T>>, _: bool) -> Vec<T> {
        let Ok([Some(new), Some(old)]) = <[_; 2]>::try_from(inputs) else {
            panic!("appending takes the new tokens and the cache");
        };
        let [new_move, old_move] = &self.moves;
        // A graph's cache is its own, though the graph's maker holds it too.
        let mut cache = if self.has_room && (old.is_writable() || new_move.keys.is_growing()) {
            old
        } else {
            log::debug!(
                "attention's cache is copied, as it {}",
                if self.has_room { "is shared" } else { "is full" }
            );
            let mut cache = zeros(&old, &old_move.keys);
            old.copy_tokens(&mut cache, old_move, Direction::ToKeys);
            cache
        };
        new.copy_tokens(&mut cache, new_move, Direction::ToKeys);
        vec![cache]
    }

    fn backward(
        &self,
        _: Vec<Option<T>>,
        _: Vec<T>,
        grads: Vec<Option<T>>,
        wanted: &[bool],
    ) -> Vec<Option<T>> {
        let grad = grads[0].as_ref().expect("the only output has a gradient");
        let part = |spans: &Spans| {
            let mut part = zeros(grad, &spans.queries);
            grad.clone().copy_tokens(&mut part, spans, Direction::ToQueries);
            part
        };
        zip(&self.moves, wanted).map(|(spans, wanted)| wanted.then(|| part(spans))).collect()
    }
}
