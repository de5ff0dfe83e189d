use burn::tensor::Tensor;
use kernels::recurrence::{Operation, Problem};

use super::{
    Call, HeadMapping,
    arguments::{Arguments, Checked},
};
use crate::Error;

/// The tensors that [`ssd`] needs, named as in the paper.
#[derive(Clone, Debug)]
pub struct SsdInputs {
    /// The input: `[batch, time, heads, head_size]`.
    pub x: Tensor<4>,
    /// The step size, at least 0 and already through softplus: `[batch, time, heads]`.
    pub dt: Tensor<3>,
    /// `A`, the rate of decay, at most 0: `[heads]`.
    pub a: Tensor<1>,
    /// `B`, which writes the state: `[batch, time, groups, state_size]`. `groups` divides `heads`,
    /// and consecutive heads share a group.
    pub b: Tensor<4>,
    /// `C`, which reads the state: `[batch, time, groups, state_size]`.
    pub c: Tensor<4>,
}

/// Marks a [`Call`] of [`ssd`].
#[derive(Clone, Debug)]
pub struct Ssd {
    inputs: SsdInputs,
    skip: Option<Tensor<1>>,
}

/// The state-space scan of [Mamba2](https://arxiv.org/abs/2405.21060). For each head:
///
/// ```text
/// M = exp(dt A) M + dt x ⊗ B
/// output = M C + D x
/// ```
///
/// # Shapes
///
/// - output: `[batch, time, heads, head_size]`
/// - state: `[sequences, heads, head_size, state_size]`
pub fn ssd(inputs: SsdInputs) -> Call<Ssd, 4> {
    Call::new(Ssd { inputs, skip: None }, check)
}

impl Call<Ssd, 4> {
    /// Sets `D`, the `[heads]` weights of the skip connection, which are zero otherwise.
    pub fn with_skip(mut self, skip: impl Into<Option<Tensor<1>>>) -> Self {
        self.op.skip = skip.into();
        self
    }
}

fn check(call: &Call<Ssd, 4>) -> Result<Checked, Error> {
    let Ssd { inputs: SsdInputs { x, dt, a, b, c }, skip } = &call.op;
    let mut arguments = Arguments::new("ssd", "x", x, call.documents.as_ref())?;
    let [_, _, heads, head_size] = x.dims();
    let [_, _, groups, state_size] = b.dims();
    arguments.heads(("b", [groups, state_size]), ("x", [heads, head_size]))?;
    let problem = Problem {
        operation: Operation::Ssd,
        sequences: arguments.sequences(),
        key_heads: groups,
        value_heads: heads,
        head_mapping: HeadMapping::Consecutive,
        key_size: state_size,
        value_size: head_size,
        dtype: arguments.dtype(),
    };
    arguments.described(&problem, Some(x))?;
    arguments.described(&problem, Some(dt))?;
    arguments.described(&problem, Some(a))?;
    arguments.described(&problem, Some(b))?;
    arguments.described(&problem, Some(c))?;
    arguments.described(&problem, skip.as_ref())?;
    arguments.finish(problem, call.state.as_ref())
}
