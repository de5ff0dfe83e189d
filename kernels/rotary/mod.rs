//! Rotations whose angles depend on the data, as Mamba-3 has them.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod portable;

use burn::tensor::DType;

use crate::common::{Sequences, Spec, wide_dtype};

/// `rates, steps, start` to `angles, end`. At each token, `angle = (angle + rate step) mod 2π`.
///
/// `rates` is `[batch, time, turns]`, and `steps` is `[batch, time, heads]`. `start` may be absent. All are wide.
/// Padding has angles of 0, and its inputs must be finite.
#[derive(Clone, Debug)]
pub struct Angles {
    pub sequences: Sequences,
    pub heads: usize,
    pub turns: usize,
    pub dtype: DType,
}

/// `x, bias, angles` to a vector for each head: that of its group, plus its bias, with channels `2i` and `2i + 1`
/// turned by angle `i`.
///
/// `x` is `[batch, time, groups, size]`, and consecutive heads share a group. `bias` is `[heads, size]`. It and the
/// angles are wide, and may be absent.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub dims: [usize; 4],
    pub heads: usize,
    /// The angles of a head, or 0 without any.
    pub turns: usize,
    pub dtype: DType,
}

impl Angles {
    pub fn results(&self) -> [Spec; 2] {
        let Self { ref sequences, heads, turns, dtype } = *self;
        [
            Spec::new([sequences.batch, sequences.time, heads, turns], dtype),
            Spec::new([sequences.count(), heads, turns], dtype),
        ]
    }
}

impl Heads {
    pub fn result(&self) -> Spec {
        let [batch, time, _, size] = self.dims;
        Spec::new([batch, time, self.heads, size], self.dtype)
    }

    fn tokens(&self) -> usize {
        self.dims[0] * self.dims[1]
    }

    /// The gradients of the bias and the angles.
    fn wide_grads(&self) -> [Spec; 2] {
        let ([batch, time, _, size], wide) = (self.dims, wide_dtype(self.dtype));
        [Spec::new([self.heads, size], wide), Spec::new([batch, time, self.heads, self.turns], wide)]
    }
}
