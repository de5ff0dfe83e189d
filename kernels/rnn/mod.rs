//! The GRU and the Elman cell, which multiply their whole state by a dense matrix at every token. See
//! `docs/gru.md`.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod gpu;

use std::ops::Range;

use burn::tensor::DType;

use crate::common::{Sequences, Spec, wide_dtype};

/// A validated description of a call: all that a plan may depend on.
///
/// The inputs are `x`, the weight, and optionally a bias and a state. All but `x` are f32, or f64 if `x` is.
#[derive(Clone, Debug)]
pub struct Problem {
    pub cell: Cell,
    pub sequences: Sequences,
    pub directions: usize,
    pub hidden_size: usize,
    /// The dtype of `x` and of the output.
    pub dtype: DType,
}

impl Problem {
    pub fn output(&self) -> Spec {
        Spec::new([self.sequences.batch, self.sequences.time, self.directions * self.hidden_size], self.dtype)
    }

    pub fn state(&self) -> Spec {
        Spec::new([self.sequences.count(), self.directions, self.hidden_size], wide_dtype(self.dtype))
    }
}

/// The step of an `rnn` op, from a token's inputs `x` and the state `h`.
///
/// `q = h weight + bias`. A GRU's `x` and `q` have three parts, in the order `r`, `z`, `n`:
///
/// ```text
/// r = σ(x_r + q_r)
/// z = σ(x_z + q_z)
/// h = (1 − z) n + z h
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cell {
    /// A GRU with `n = tanh(x_n + r q_n)`, as in PyTorch and cuDNN.
    Gru,
    /// A GRU with `n = tanh(x_n + (r h) weight_n + bias_n)`.
    GruResetBefore,
    /// An Elman cell: `h = tanh(x + q)`.
    Tanh,
    /// An Elman cell: `h = max(x + q, 0)`.
    Relu,
}

/// A GRU's gates, in their order.
pub const RESET: usize = 0;
pub const UPDATE: usize = 1;
pub const CANDIDATE: usize = 2;

impl Cell {
    /// How many parts `x` and `q` have: 3 for a GRU, and 1 for an Elman cell.
    pub fn gates(self) -> usize {
        if self.is_gru() { 3 } else { 1 }
    }

    /// Whether the cell is one of the GRUs.
    pub fn is_gru(self) -> bool {
        matches!(self, Self::Gru | Self::GruResetBefore)
    }

    /// How many leading gates multiply their weights by `h`. The rest multiply them by `r h`.
    pub(crate) fn direct_gates(self) -> usize {
        if self == Self::GruResetBefore { CANDIDATE } else { self.gates() }
    }

    /// The ranges of gates whose weights multiply the same vector. Each is one product.
    pub(crate) fn stages(self) -> impl Iterator<Item = Range<usize>> {
        [0..self.direct_gates(), self.direct_gates()..self.gates()]
            .into_iter()
            .filter(|gates| !gates.is_empty())
    }
}
