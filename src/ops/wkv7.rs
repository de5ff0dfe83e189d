use burn::tensor::Tensor;
use kernels::recurrence::{Operation, Problem};

use super::{
    Call, HeadMapping,
    arguments::{Arguments, Checked},
};
use crate::Error;

const OP: &str = "wkv7";

/// The tensors that [`wkv7`] reads at each token.
#[derive(Clone, Debug)]
pub struct Wkv7Inputs {
    /// The receptance, which reads the state: `[batch, time, heads, key_size]`.
    pub r: Tensor<4>,
    /// The logarithm of each channel's decay, at most 0: `[batch, time, heads, key_size]`.
    pub w: Tensor<4>,
    /// The key: `[batch, time, heads, key_size]`.
    pub k: Tensor<4>,
    /// The value: `[batch, time, heads, value_size]`.
    pub v: Tensor<4>,
    /// What the correction reads: `[batch, time, heads, key_size]`.
    pub a: Tensor<4>,
    /// Where the correction is written: `[batch, time, heads, key_size]`.
    pub b: Tensor<4>,
}

/// Marks a [`Call`] of [`wkv7`].
#[derive(Clone, Debug)]
pub struct Wkv7 {
    inputs: Wkv7Inputs,
    min_log_decay: Option<f64>,
}

/// The recurrence of [RWKV-7](https://arxiv.org/abs/2503.14456). For each head, with the old state
/// `M` in both terms:
///
/// ```text
/// M = diag(exp(w)) M + b ⊗ (Mᵀa) + k ⊗ v
/// output = Mᵀr
/// ```
///
/// # Shapes
///
/// - output: `[batch, time, heads, value_size]`
/// - state: `[sequences, heads, key_size, value_size]`
pub fn wkv7(inputs: Wkv7Inputs) -> Call<Wkv7, 4> {
    Call::new(Wkv7 { inputs, min_log_decay: None }, check)
}

impl Call<Wkv7, 4> {
    /// Promises that no element of `w` is below `bound`. Every path takes any decay without this.
    /// A bound of -1 or more saves the tensor-core path some memory and time, which it otherwise
    /// spends on being ready for strong decay.
    ///
    /// A broken promise never gives a finite wrong result. Given such a bound, the tensor-core path
    /// returns NaN from a log-decay below -1 on. The other paths ignore the bound.
    pub fn with_min_log_decay(mut self, bound: impl Into<Option<f64>>) -> Self {
        self.op.min_log_decay = bound.into();
        self
    }
}

fn check(call: &Call<Wkv7, 4>) -> Result<Checked, Error> {
    let Wkv7 { inputs: Wkv7Inputs { r, w, k, v, a, b }, min_log_decay } = &call.op;
    if let Some(bound) = min_log_decay.filter(|bound| bound.is_nan() || *bound > 0.0) {
        return Err(Error::invalid(OP, "min_log_decay", format!("is {bound}"), "to be at most 0"));
    }
    let mut arguments = Arguments::new(OP, "r", r, call.documents.as_ref())?;
    let [_, _, heads, key_size] = r.dims();
    let value_size = v.dims()[3];
    arguments.heads(("r", [heads, key_size]), ("v", [heads, value_size]))?;
    let problem = Problem {
        operation: Operation::Wkv7 { min_log_decay: *min_log_decay },
        sequences: arguments.sequences(),
        key_heads: heads,
        value_heads: heads,
        head_mapping: HeadMapping::Consecutive,
        key_size,
        value_size,
        dtype: arguments.dtype(),
    };
    for input in [r, w, k, v, a, b] {
        arguments.described(&problem, Some(input))?;
    }
    arguments.finish(problem, call.state.as_ref())
}
