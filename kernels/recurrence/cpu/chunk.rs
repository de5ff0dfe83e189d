//! A thread's working copy of a chunk of tokens.

use super::rule::Step;
use crate::{
    common::cpu::{float::Float, matrix::Matrix},
    recurrence::Form,
};

/// The tokens between saved states. A panel's states over one chunk should fit the L2 cache.
pub const CHUNK: usize = 32;

/// The tokens are rows `1..=length`, with an identity step on either side. Each sweep finishes one token and
/// starts its neighbour, so this padding saves special cases at the ends.
pub type Chunk<F> = Step<Matrix<F>>;

macro_rules! each_vector {
    ($chunk:ident.$row:ident($token:ident)) => {
        Step {
            decay: $chunk.decay.$row($token),
            strength: $chunk.strength.$row($token),
            query: $chunk.query.$row($token),
            key: $chunk.key.$row($token),
            probe: $chunk.probe.$row($token),
            correction: $chunk.correction.$row($token),
            value: $chunk.value.$row($token),
            probed: $chunk.probed.$row($token),
            output: $chunk.output.$row($token),
        }
    };
}

impl<F: Float> Chunk<F> {
    pub fn new(form: Form, [key_size, value_size]: [usize; 2]) -> Self {
        let sizes = match form {
            Form::Linear => [1, 1, 0, 0, 0],
            Form::Delta => [1, 1, 0, 0, value_size],
            Form::ChannelDelta => unreachable!("the plan has refused it"),
            Form::LowRank => [key_size, 0, key_size, key_size, value_size],
        };
        let vectors = |size| Matrix::new(CHUNK + 2, size);
        let [decay, strength, probe, correction, probed] = sizes.map(vectors);
        let [query, key, value, output] = [key_size, key_size, value_size, value_size].map(vectors);
        let mut chunk = Self { decay, strength, query, key, probe, correction, value, probed, output };
        chunk.decay.row_mut(0).fill(F::one());
        chunk
    }

    #[inline(always)]
    pub fn token(&self, token: usize) -> Step<&[F]> {
        each_vector!(self.row(token))
    }

    #[inline(always)]
    pub fn token_mut(&mut self, token: usize) -> Step<&mut [F]> {
        each_vector!(self.row_mut(token))
    }

    /// Ends the chunk after `length` tokens, by writing the identity step there.
    pub fn close(&mut self, length: usize) {
        let after = self.token_mut(length + 1);
        after.decay.fill(F::one());
        after.probe.fill(F::zero());
        after.probed.fill(F::zero());
    }
}
