//! The interface between the scan and the code that computes a chunk.

use super::chunk::Chunk;
use crate::{
    common::cpu::{float::Float, matrix::Panels},
    recurrence::Form,
};

/// Computes chunks of `length ≥ 1` tokens, and owns one thread's scratch memory.
pub trait Pass<F> {
    /// `sizes` are those of the keys and of the values.
    fn new(form: Form, sizes: [usize; 2], backward: bool) -> Self;

    /// Advances the state over the chunk, sets what its tokens probed and adds to their outputs.
    fn forward(&mut self, chunk: &mut Chunk<F>, length: usize, state: &mut Panels<F>);

    /// Backpropagates the state's gradient through the chunk, and computes the other gradients from those of
    /// the outputs. It may overwrite the transposed states.
    fn backward(&mut self, chunk: &Chunk<F>, length: usize, adjoint: &mut Adjoint<F>);
}

/// The backward's working data for one chunk.
pub struct Adjoint<F> {
    pub grads: Chunk<F>,
    /// The gradient of the state after the chunk, as `[key, value]`.
    pub state_grad: Panels<F>,
    /// The same gradient, as `[value, key]`.
    pub transposed_grad: Panels<F>,
    /// The state before the chunk, as `[value, key]`.
    pub transposed_state: Panels<F>,
}

impl<F: Float> Adjoint<F> {
    pub fn new(form: Form, sizes @ [key_size, value_size]: [usize; 2]) -> Self {
        Self {
            grads: Chunk::new(form, sizes),
            state_grad: Panels::new(sizes),
            transposed_grad: Panels::new([value_size, key_size]),
            transposed_state: Panels::new([value_size, key_size]),
        }
    }
}
