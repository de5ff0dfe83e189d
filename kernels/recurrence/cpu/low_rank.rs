//! A chunk of [`Form::LowRank`], token by token: one [`Sweep`], used four ways.
//!
//! With `G` the gradient of the state, `d` marking a gradient and `′` the next token's vectors:
//!
//! ```text
//! M = decay M + correction ⊗ probed + key ⊗ value     output = Mᵀ query    probed′ = Mᵀ probe′
//!                                                     dquery = M doutput   dprobe′ = M dprobed′
//! G = decay′ G + query ⊗ doutput + probe′ ⊗ dprobed′  dvalue = Gᵀ key      dprobed = Gᵀ correction
//!                                                     dkey = G value       dcorrection = G probed
//! ddecay = the row sums of G ⊙ (the M before this token)
//! ```
//!
//! Products with `Mᵀ` and `Gᵀ` are vectorised over the values. Once they are known, the keys' rows are
//! independent, so the rest run on the transposed states, vectorised over the keys. No sum crosses SIMD
//! lanes, so the vector width changes no result.

use pulp::{Arch, Simd, WithSimd};

use super::{
    chunk::{CHUNK, Chunk},
    pass::{Adjoint, Pass},
    sweep::{Decay, Sweep, cells},
};
use crate::{
    common::cpu::{
        float::{Float, Lanes, lanes, product, zero},
        matrix::{Matrix, Panels},
    },
    recurrence::Form,
};

pub struct LowRank<F> {
    /// Row `t` is one panel of the transposed `M` after token `t`.
    history: Matrix<F>,
}

impl<F: Float> Pass<F> for LowRank<F> {
    fn new(_: Form, [_, value_size]: [usize; 2], backward: bool) -> Self {
        Self { history: Matrix::new(if backward { CHUNK + 1 } else { 0 }, value_size * lanes::<F>()) }
    }

    fn forward(&mut self, chunk: &mut Chunk<F>, length: usize, state: &mut Panels<F>) {
        Arch::new().dispatch(Forward(chunk, length, state));
    }

    fn backward(&mut self, chunk: &Chunk<F>, length: usize, adjoint: &mut Adjoint<F>) {
        Arch::new().dispatch(Backward(chunk, length, adjoint, &mut self.history));
    }
}

struct Forward<'a, F>(&'a mut Chunk<F>, usize, &'a mut Panels<F>);

impl<F: Float> WithSimd for Forward<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(chunk, length, state) = self;
        for panel in 0..state.count() {
            Sweeper { simd, panel, length }.outputs(chunk, state.panel(panel));
        }
        state.flush();
    }
}

struct Backward<'a, F>(&'a Chunk<F>, usize, &'a mut Adjoint<F>, &'a mut Matrix<F>);

impl<F: Float> WithSimd for Backward<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(chunk, length, Adjoint { grads, state_grad, transposed_grad, transposed_state }, history) =
            self;
        for panel in 0..state_grad.count() {
            Sweeper { simd, panel, length }.value_grads(chunk, grads, state_grad.panel(panel));
        }
        state_grad.flush();
        for panel in 0..transposed_grad.count() {
            let sweeper = Sweeper { simd, panel, length };
            sweeper.query_grads(chunk, grads, transposed_state.panel(panel), history);
            sweeper.key_grads(chunk, grads, transposed_grad.panel(panel), history);
        }
    }
}

/// Scans one panel over one chunk. Everything is inlined into the function that enables the instruction set
/// `S`.
#[derive(Clone, Copy)]
struct Sweeper<S> {
    simd: S,
    panel: usize,
    length: usize,
}

impl<S: Simd> Sweeper<S> {
    #[inline(always)]
    fn outputs<F: Float>(self, chunk: &mut Chunk<F>, state: &mut [F]) {
        let rows = cells::<F, S>(state);
        for t in 0..self.length + 1 {
            let sweep = Sweep {
                before: rows,
                after: rows,
                decay: Decay::of_rows(chunk.decay.row(t)),
                writes: [
                    (chunk.correction.row(t), self.get(&chunk.probed, t)),
                    (chunk.key.row(t), self.get(&chunk.value, t)),
                ],
                reads: [chunk.query.row(t), chunk.probe.row(t + 1)],
                overlap: None,
            };
            let starts = [self.get(&chunk.output, t), zero()];
            let [output, probed, _] = sweep.run(self.simd, starts);
            self.set(&mut chunk.output, t, output);
            self.set(&mut chunk.probed, t + 1, probed);
        }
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
                    (chunk.probe.row(t + 1), self.get(&grads.probed, t + 1)),
                ],
                reads: [chunk.correction.row(t), chunk.key.row(t)],
                overlap: None,
            };
            let [probed, value, _] = sweep.run(self.simd, zero());
            self.set(&mut grads.probed, t, probed);
            self.set(&mut grads.value, t, value);
        }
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
                    (chunk.probed.row(t), self.get(&chunk.correction, t)),
                    (chunk.value.row(t), self.get(&chunk.key, t)),
                ],
                reads: [grads.output.row(t), grads.probed.row(t + 1)],
                overlap: None,
            };
            let [query, probe, _] = sweep.run(self.simd, zero());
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
                    (grads.probed.row(t + 1), self.get(&chunk.probe, t + 1)),
                ],
                reads: [chunk.probed.row(t), chunk.value.row(t)],
                overlap: Some(bytemuck::cast_slice(history.row(t.saturating_sub(1)))),
            };
            let [correction, key, decay] = sweep.run(self.simd, zero());
            self.set(&mut grads.correction, t, correction);
            self.set(&mut grads.key, t, key);
            let kept = self.get(&chunk.decay, t);
            self.set(&mut grads.decay, t, product::<F, S>(self.simd, kept, decay));
        }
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
