//! The op-specific part of the CPU path: how a token's inputs become the vectors of its form, and the
//! backward of that.

use std::fmt::Debug;

use super::pass::Pass;
use crate::recurrence::{Description, Form, InputShape};

/// The vectors of one token, or their gradients. Those that the form does not use are empty, and a scalar has
/// length 1. The gradient in `decay` is that of the log-decay.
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

/// An op with `N` inputs before its state. Both functions see one head of one token, and are inlined
/// into callers that enable the processor's vector instructions.
pub trait Recurrence<F, const N: usize>: Debug + Send + Sync {
    /// The code that computes a chunk of this op's form.
    type Pass: Pass<F>;
    const DESCRIPTION: Description;
    const INPUTS: [InputShape; N] = Self::DESCRIPTION.shapes();
    const FORM: Form = Self::DESCRIPTION.form;
    const TRANSPOSED: bool = Self::DESCRIPTION.is_state_transposed();

    /// Fills in all of `step` but `probed`. Its `output` starts as zeros.
    fn step(&self, inputs: [&[F]; N], step: Step<&mut [F]>);

    /// Sets `input_grads` from the gradients of what [`step`](Self::step) filled in.
    fn step_backward(&self, inputs: [&[F]; N], grad: Step<&[F]>, input_grads: [&mut [F]; N]);
}
