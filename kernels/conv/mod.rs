//! The causal depthwise convolution.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod portable;

use burn::tensor::DType;

use crate::common::{Sequences, Spec, wide_dtype};

/// Everything that planning may depend on, checked already.
///
/// The inputs are `x`, a `[channels, width]` weight, and optionally a bias and a state. All but `x` are wide.
#[derive(Clone, Debug)]
pub struct Problem {
    pub sequences: Sequences,
    pub channels: usize,
    pub width: usize,
    pub silu: bool,
    /// Of `x` and the output.
    pub dtype: DType,
}

impl Problem {
    pub fn output(&self) -> Spec {
        Spec::new([self.sequences.batch, self.sequences.time, self.channels], self.dtype)
    }

    pub fn state(&self) -> Spec {
        Spec::new([self.sequences.count(), self.width - 1, self.channels], wide_dtype(self.dtype))
    }
}
