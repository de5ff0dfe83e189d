//! The cells whose whole state passes through a dense matrix at every token. See `docs/gru.md`.

#[cfg(feature = "gpu")]
pub mod gpu;

use std::ops::Range;

/// The step of an [`rnn`](crate::ops::rnn), from a token's inputs `x` and the state `h`.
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

    pub(crate) fn is_gru(self) -> bool {
        matches!(self, Self::Gru | Self::GruResetBefore)
    }

    /// How many gates, from the first on, multiply the state itself. The rest multiply `r h`.
    pub(crate) fn direct_gates(self) -> usize {
        if self == Self::GruResetBefore { CANDIDATE } else { self.gates() }
    }

    /// The runs of gates whose weights multiply the same vector.
    pub(crate) fn stages(self) -> impl Iterator<Item = Range<usize>> {
        [0..self.direct_gates(), self.direct_gates()..self.gates()]
            .into_iter()
            .filter(|gates| !gates.is_empty())
    }
}
