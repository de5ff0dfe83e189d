//! The forms that a recurrence takes on the CPU. An op says how a token's inputs become the vectors
//! of its form, and how their gradients go back.

use std::fmt::Debug;

use super::pass::Pass;

/// How a token changes the `[key, value]` state `M`, after which `output += Mᵀquery`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// `M = decay M + strength key ⊗ value`
    Linear,
    /// `M = decay M + strength key ⊗ probed`, with `probed = value − decay Mᵀkey`
    Delta,
    /// `M = diag(decay) M + correction ⊗ probed + key ⊗ value`, with `probed = Mᵀprobe`
    LowRank,
}

/// The vectors of one token, or their gradients. Those that the form does not name are empty, and a
/// number is a vector of one. The gradient of `decay` is that of its logarithm.
pub struct Step<T> {
    pub decay: T,
    pub strength: T,
    pub query: T,
    pub key: T,
    pub probe: T,
    pub correction: T,
    pub value: T,
    pub probed: T,
    pub output: T,
}

/// The shape of an input.
#[derive(Clone, Copy)]
pub enum Input {
    /// `[batch, time, key heads, key size]`
    Key,
    /// `[batch, time, value heads, value size]`
    Value,
    /// `[batch, time, value heads]`
    Gate,
    /// `[value heads]`
    Parameter,
}

/// An op with `N` inputs before its state. Both functions see one head of one token, and are inlined
/// into callers that enable the processor's vector instructions.
pub trait Recurrence<F, const N: usize>: Debug + Send + Sync {
    /// What computes the form.
    type Pass: Pass<F>;
    const INPUTS: [Input; N];
    const FORM: Form;
    /// Whether the op's states are `[value, key]`.
    const TRANSPOSED: bool = false;

    /// Fills in all of `step` but `probed`. Its `output` starts as zeros.
    fn step(&self, inputs: [&[F]; N], step: Step<&mut [F]>);

    /// Sets `input_grads` from the gradients of what [`step`](Self::step) filled in.
    fn step_backward(&self, inputs: [&[F]; N], grad: Step<&[F]>, input_grads: [&mut [F]; N]);
}
