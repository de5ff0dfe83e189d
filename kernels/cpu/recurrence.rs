//! The one recurrence that the CPU computes, on a `[key, value]` state `M`:
//!
//! ```text
//! value  += Mᵀ probe                                            (with feedback)
//! M       = diag(decay) M + key ⊗ value + second_key ⊗ second_value
//! output += Mᵀ query
//! ```
//!
//! An op says how a token's inputs become these vectors, and how their gradients go back.

use std::fmt::Debug;

/// The vectors of one token, or their gradients.
pub struct Step<T> {
    pub decay: T,
    pub query: T,
    pub probe: T,
    pub key: T,
    pub second_key: T,
    pub value: T,
    pub second_value: T,
    pub output: T,
}

/// The terms that a recurrence has. The vectors of the others are never read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Terms {
    OneWrite,
    OneWriteWithFeedback,
    TwoWritesWithFeedback,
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

/// An op with `N` inputs before its state. Both functions see one head of one token.
pub trait Recurrence<F, const N: usize>: Debug + Send + Sync {
    const INPUTS: [Input; N];
    const TERMS: Terms;
    /// Whether the op's states are `[value, key]`.
    const TRANSPOSED: bool = false;

    /// Fills in `step`, whose `value` and `output` start as zeros.
    fn step(&self, inputs: [&[F]; N], step: Step<&mut [F]>);

    /// Sets `input_grads` from the gradients of what [`step`](Self::step) filled in.
    fn step_backward(
        &self,
        inputs: [&[F]; N],
        step: Step<&[F]>,
        grad: Step<&[F]>,
        input_grads: [&mut [F]; N],
    );
}
