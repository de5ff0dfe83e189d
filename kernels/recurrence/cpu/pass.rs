//! What the scan asks of the code that computes a chunk.

use super::{chunk::Chunk, float::Float, matrix::Panels, recurrence::Form};

/// One thread's room to work on chunks of `length` tokens, at least one.
pub trait Pass<F> {
    /// `sizes` are those of the keys and of the values.
    fn new(form: Form, sizes: [usize; 2], backward: bool) -> Self;

    /// Advances the state over the chunk, sets what its tokens probed and adds to their outputs.
    fn forward(&mut self, chunk: &mut Chunk<F>, length: usize, state: &mut Panels<F>);

    /// Takes the state's gradient back over the chunk, and fills in the other gradients from those of
    /// the outputs. It may spoil the transposed states.
    fn backward(&mut self, chunk: &Chunk<F>, length: usize, adjoint: &mut Adjoint<F>);
}

/// What the backward has beside a chunk's tokens.
pub struct Adjoint<F> {
    pub grads: Chunk<F>,
    /// The gradient of the state after the chunk, as `[key, value]`.
    pub state_grad: Panels<F>,
    /// That again, as `[value, key]`.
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
