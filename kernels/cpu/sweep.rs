//! The arithmetic on states: one loop, used four ways.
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

use std::cell::Cell;

use pulp::{Arch, Simd, WithSimd};

use super::{
    chunk::{Chunk, Matrix, Panels},
    float::Float,
    recurrence::Terms,
};

/// A panel's row. Two registers keep the multipliers busy, and leave room for every sum in sixteen.
type Lanes<F, S> = [<F as Float>::Vector<S>; 2];

/// The width of a panel on this processor.
pub fn lanes<F: Float>() -> usize {
    struct Width<F>(std::marker::PhantomData<F>);
    impl<F: Float> WithSimd for Width<F> {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            size_of::<Lanes<F, S>>() / size_of::<F>()
        }
    }
    Arch::new().dispatch(Width::<F>(std::marker::PhantomData))
}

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

enum Decay<'a, F: Float, S: Simd> {
    OfRows(&'a [F]),
    OfLanes(Lanes<F, S>),
}

/// One step of a panel: `after = decay before + Σ column ⊗ lanes`, summed over each of `writes`.
struct Sweep<'a, F: Float, S: Simd> {
    before: &'a [Cell<Lanes<F, S>>],
    after: &'a [Cell<Lanes<F, S>>],
    decay: Decay<'a, F, S>,
    writes: [(&'a [F], Lanes<F, S>); 2],
    /// The columns that the new rows are weighted by, each for a sum of its own.
    reads: [&'a [F]; 2],
    /// A panel that the new one is multiplied by, for a third sum.
    overlap: Option<&'a [Lanes<F, S>]>,
}

impl<S: Simd, const FEEDBACK: bool, const SECOND: bool> Sweeper<S, FEEDBACK, SECOND> {
    #[inline(always)]
    fn outputs<F: Float>(self, chunk: &mut Chunk<F>, state: &mut [F]) {
        let rows = cells::<F, S>(state);
        for t in 0..self.length + 1 {
            let sweep = Sweep {
                before: rows,
                after: rows,
                decay: Decay::OfRows(chunk.decay.row(t)),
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
                decay: Decay::OfRows(chunk.decay.row(t + 1)),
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
                decay: Decay::OfLanes(self.get(&chunk.decay, t)),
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
                decay: Decay::OfLanes(self.get(&chunk.decay, t + 1)),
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

impl<F: Float, S: Simd> Sweep<'_, F, S> {
    /// Returns the three sums, of which the reads' begin at `starts`.
    #[inline(always)]
    fn run<const BOTH_WRITES: bool, const BOTH_READS: bool>(
        self,
        simd: S,
        starts: [Lanes<F, S>; 2],
    ) -> [Lanes<F, S>; 3] {
        // With every length the same, the loop checks no bounds.
        let rows = self.after.len();
        let before = &self.before[..rows];
        let columns = [&self.writes[0].0[..rows], &self.writes[1].0[..rows]];
        let reads = [&self.reads[0][..rows], &self.reads[1][..rows]];
        let overlap = self.overlap.map(|overlap| &overlap[..rows]);
        let decay: Decay<F, S> = match self.decay {
            Decay::OfRows(decays) => Decay::OfRows(&decays[..rows]),
            lanes => lanes,
        };

        let mut sums = [starts[0], starts[1], zero()];
        for row in 0..rows {
            let (scale, [left, right]) = (columns[0][row].splat(simd), self.writes[0].1);
            let mut new = [F::product(simd, scale, left), F::product(simd, scale, right)];
            if BOTH_WRITES {
                new = fma::<F, S>(simd, [columns[1][row].splat(simd); 2], self.writes[1].1, new);
            }
            // Fused last, so that a strongly decayed state is never rounded to a subnormal by itself.
            let decay = match decay {
                Decay::OfRows(decays) => [decays[row].splat(simd); 2],
                Decay::OfLanes(decays) => decays,
            };
            new = fma::<F, S>(simd, decay, before[row].get(), new);
            self.after[row].set(new);

            sums[0] = fma::<F, S>(simd, [reads[0][row].splat(simd); 2], new, sums[0]);
            if BOTH_READS {
                sums[1] = fma::<F, S>(simd, [reads[1][row].splat(simd); 2], new, sums[1]);
            }
            if let Some(overlap) = overlap {
                sums[2] = fma::<F, S>(simd, overlap[row], new, sums[2]);
            }
        }
        sums
    }
}

#[inline(always)]
fn fma<F: Float, S: Simd>(simd: S, a: Lanes<F, S>, b: Lanes<F, S>, c: Lanes<F, S>) -> Lanes<F, S> {
    [F::fma(simd, a[0], b[0], c[0]), F::fma(simd, a[1], b[1], c[1])]
}

#[inline(always)]
fn zero<T: bytemuck::Zeroable>() -> T {
    T::zeroed()
}

/// Cells let a sweep read and write either one panel or two.
#[inline(always)]
fn cells<F: Float, S: Simd>(panel: &mut [F]) -> &[Cell<Lanes<F, S>>] {
    Cell::from_mut(bytemuck::cast_slice_mut(panel)).as_slice_of_cells()
}

/// A decay above one half rounds the least subnormal to itself, so a state that nothing writes to
/// would otherwise stay slow for ever.
#[inline(always)]
fn flush<F: Float>(panel: &mut [F]) {
    for x in panel {
        *x = x.flushed();
    }
}
