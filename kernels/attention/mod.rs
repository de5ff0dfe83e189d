//! What every path knows of attention, of its cache and of rotary positions. See `docs/attention.md`.

mod append;
#[cfg(feature = "gpu")]
mod blocks;
pub mod cpu;
#[cfg(feature = "gpu")]
pub mod portable;
mod rotation;
mod spans;
#[cfg(feature = "gpu")]
pub mod tensor_core;
#[cfg(feature = "gpu")]
mod tiling;

use burn::tensor::DType;

pub use self::{
    append::{Append, Appendable, Direction},
    rotation::{Rotatable, Rotation},
    spans::Spans,
};
#[cfg(feature = "gpu")]
pub use self::{
    blocks::{BLOCK, Block, Blocks, BlocksLaunch, LEAST_SCORE, Side, Sizes, Tokens},
    tiling::{Input, Tiling},
};
use crate::common::Spec;

/// Causal attention of `q` to `k` and `v`, in which each sequence's new tokens are its last already.
/// The only output is `y`. The forward saves `y` and [`logsumexps`](Self::logsumexps).
#[derive(Clone, Debug)]
pub struct Problem {
    pub spans: Spans,
    pub query_heads: usize,
    pub key_heads: usize,
    pub size: usize,
    pub scale: f64,
    /// Of all three inputs, and of `y`.
    pub dtype: DType,
}

impl Problem {
    pub fn wide_dtype(&self) -> DType {
        if self.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// The neighbouring query heads that share a key head.
    pub fn group(&self) -> usize {
        self.query_heads / self.key_heads
    }

    /// Whether no sequence has more than one new token.
    pub fn is_step(&self) -> bool {
        self.spans.queries.time == 1
    }

    /// Of `q`, `y` and their gradients.
    pub fn queries(&self) -> Spec {
        let queries = &self.spans.queries;
        Spec::new([queries.batch, queries.time, self.query_heads, self.size], self.dtype)
    }

    /// Of `k`, `v` and their gradients.
    pub fn keys(&self) -> Spec {
        let keys = &self.spans.keys;
        Spec::new([keys.batch, keys.time, self.key_heads, self.size], self.dtype)
    }

    /// `ln Σ exp(score)` for each query, from which the backward finds any weight again.
    pub fn logsumexps(&self) -> Spec {
        Spec::new([self.spans.queries.tokens(), self.query_heads], self.wide_dtype())
    }
}
