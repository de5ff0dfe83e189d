//! The arithmetic on states: one [`Sweep`], used four ways.
//!
//! With `G` the gradient of the state, `d` marking a gradient and `′` the next token's vectors:
//!
//! ```text
//! M = decay M + key ⊗ value                         output = Mᵀ query    value′ = Mᵀ probe′
//!                                                   dquery = M doutput   dprobe′ = M dvalue′
//! G = decay′ G + query ⊗ doutput + probe′ ⊗ dvalue′  dvalue = Gᵀ key      dkey = G value
//! ddecay = the row sums of G ⊙ (the M before this token)
//! ```
//!
//! Products with `Mᵀ` and `Gᵀ` run with the values across a vector's lanes. Once they are known
//! nothing joins one key's row to another, so the rest run on the transposed states, with the keys
//! across the lanes. No sum crosses lanes, so the vector width does not change any result either.

use pulp::{Arch, Simd, WithSimd};

use super::{
    chunk::{Chunk, Matrix, Panels},
    float::Float,
    recurrence::Terms,
    sweep::{Decay, Lanes, Sweep, cells, zero},
};

/// What the backward carries from chunk to chunk, and its room to work.
pub struct Adjoint<F> {
    pub grads: Chunk<F>,
    /// `G`, as `[key, value]`.
    pub state_grad: Panels<F>,
    /// `G` again, as `[value, key]`.
    pub transposed_grad: Panels<F>,
    /// `M` before the chunk, as `[value, key]`.
    pub transposed_state: Panels<F>,
    /// Row `t` is one panel of that `M` after token `t`.
    pub history: Matrix<F>,
}

pub enum Pass<'a, F> {
    /// Advances the state over the chunk, and adds to its values and outputs.
    Forward(&'a mut Chunk<F>, &'a mut Panels<F>),
    /// Takes `G` back over the chunk, and fills in the gradients from those of the outputs.
    Backward(&'a Chunk<F>, &'a mut Adjoint<F>),
}

impl<F: Float> Pass<'_, F> {
    pub fn run(self, terms: Terms, length: usize) {
        match terms {
            Terms::OneWrite => Arch::new().dispatch(Job::<F, false, false>(self, length)),
            Terms::OneWriteWithFeedback => Arch::new().dispatch(Job::<F, true, false>(self, length)),
            Terms::TwoWritesWithFeedback => Arch::new().dispatch(Job::<F, true, true>(self, length)),
        }
    }
}

struct Job<'a, F, const FEEDBACK: bool, const SECOND: bool>(Pass<'a, F>, usize);

impl<F: Float, const FEEDBACK: bool, const SECOND: bool> WithSimd for Job<'_, F, FEEDBACK, SECOND> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(pass, length) = self;
        let sweeper = |panel| Sweeper::<S, FEEDBACK, SECOND> { simd, panel, length };
        match pass {
            Pass::Forward(chunk, state) => {
                for panel in 0..state.count() {
                    sweeper(panel).outputs(chunk, state.panel(panel));
                }
            }
            Pass::Backward(
                chunk,
                Adjoint { grads, state_grad, transposed_grad, transposed_state, history },
            ) => {
                for panel in 0..state_grad.count() {
                    sweeper(panel).value_grads(chunk, grads, state_grad.panel(panel));
                }
                for panel in 0..transposed_grad.count() {
                    sweeper(panel).query_grads(chunk, grads, transposed_state.panel(panel), history);
                    sweeper(panel).key_grads(chunk, grads, transposed_grad.panel(panel), history);
                }
            }
        }
    }
}

/// Walks one panel through one chunk. Everything is inlined into the function that enables `S`.
#[derive(Clone, Copy)]
struct Sweeper<S, const FEEDBACK: bool, const SECOND: bool> {
    simd: S,
    panel: usize,
    length: usize,
}

impl<S: Simd, const FEEDBACK: bool, const SECOND: bool> Sweeper<S, FEEDBACK, SECOND> {
    #[inline(always)]
    fn outputs<F: Float>(self, chunk: &mut Chunk<F>, state: &mut [F]) {
        let rows = cells::<F, S>(state);
        for t in 0..self.length + 1 {
            let sweep = Sweep {
                before: rows,
                after: rows,
                decay: Decay::of_rows(chunk.decay.row(t)),
                writes: [
                    (chunk.key.row(t), self.get(&chunk.value, t)),
                    (chunk.second_key.row(t), self.get(&chunk.second_value, t)),
                ],
                reads: [chunk.query.row(t), chunk.probe.row(t + 1)],
                overlap: None,
            };
            let starts = [self.get(&chunk.output, t), self.get(&chunk.value, t + 1)];
            let [output, value, _] = sweep.run::<SECOND, FEEDBACK>(self.simd, starts);
            self.set(&mut chunk.output, t, output);
            self.set(&mut chunk.value, t + 1, value);
        }
        flush(state);
    }

    #[inline(always)]
    fn value_grads<F: Float>(self, chunk: &Chunk<F>, grads: &mut Chunk<F>, state_grad: &mut [F]) {
        let rows = cells::<F, S>(state_grad);
        for t in (0..self.length + 1).rev() {
            let sweep = Sweep {
                before: rows,
                after: rows,
                decay: Decay::of_rows(chunk.decay.row(t + 1)),
                writes: [
                    (chunk.query.row(t), self.get(&grads.output, t)),
                    (chunk.probe.row(t + 1), self.get(&grads.value, t + 1)),
                ],
                reads: [chunk.key.row(t), chunk.second_key.row(t)],
                overlap: None,
            };
            let [value, second_value, _] = sweep.run::<FEEDBACK, SECOND>(self.simd, zero());
            self.set(&mut grads.value, t, value);
            self.set(&mut grads.second_value, t, second_value);
        }
        flush(state_grad);
    }

    #[inline(always)]
    fn query_grads<F: Float>(
        self,
        chunk: &Chunk<F>,
        grads: &mut Chunk<F>,
        start: &mut [F],
        history: &mut Matrix<F>,
    ) {
        let mut before = cells::<F, S>(start);
        for (t, after) in history.padded_rows_mut().take(self.length + 1).enumerate() {
            let after = cells::<F, S>(after);
            let sweep = Sweep {
                before,
                after,
                decay: Decay::of_lanes(self.get(&chunk.decay, t)),
                writes: [
                    (chunk.value.row(t), self.get(&chunk.key, t)),
                    (chunk.second_value.row(t), self.get(&chunk.second_key, t)),
                ],
                reads: [grads.output.row(t), grads.value.row(t + 1)],
                overlap: None,
            };
            let [query, probe, _] = sweep.run::<SECOND, FEEDBACK>(self.simd, zero());
            self.set(&mut grads.query, t, query);
            self.set(&mut grads.probe, t + 1, probe);
            before = after;
        }
    }

    #[inline(always)]
    fn key_grads<F: Float>(
        self,
        chunk: &Chunk<F>,
        grads: &mut Chunk<F>,
        state_grad: &mut [F],
        history: &Matrix<F>,
    ) {
        let rows = cells::<F, S>(state_grad);
        for t in (0..self.length + 1).rev() {
            let sweep = Sweep {
                before: rows,
                after: rows,
                decay: Decay::of_lanes(self.get(&chunk.decay, t + 1)),
                writes: [
                    (grads.output.row(t), self.get(&chunk.query, t)),
                    (grads.value.row(t + 1), self.get(&chunk.probe, t + 1)),
                ],
                reads: [chunk.value.row(t), chunk.second_value.row(t)],
                overlap: Some(bytemuck::cast_slice(history.row(t.saturating_sub(1)))),
            };
            let [key, second_key, decay] = sweep.run::<FEEDBACK, SECOND>(self.simd, zero());
            self.set(&mut grads.key, t, key);
            self.set(&mut grads.second_key, t, second_key);
            self.set(&mut grads.decay, t, decay);
        }
        flush(state_grad);
    }

    #[inline(always)]
    fn get<F: Float>(self, vectors: &Matrix<F>, token: usize) -> Lanes<F, S> {
        bytemuck::cast_slice(vectors.padded(token))[self.panel]
    }

    #[inline(always)]
    fn set<F: Float>(self, vectors: &mut Matrix<F>, token: usize, lanes: Lanes<F, S>) {
        bytemuck::cast_slice_mut(vectors.padded_mut(token))[self.panel] = lanes;
    }
}

/// A decay above one half rounds the least subnormal to itself, so a state that nothing writes to
/// would otherwise stay slow for ever.
#[inline(always)]
fn flush<F: Float>(panel: &mut [F]) {
    for x in panel {
        *x = x.flushed();
    }
}
