//! A chunk of [`Form::Linear`] or [`Form::Delta`], as matrix products.
//!
//! Token `t` reads the state `S` that entered the chunk, and the rows `p` that tokens `s` wrote:
//!
//! ```text
//! output = entering[t] Sᵀquery + Σ over s ≤ t of between[t][s] strength[s] (query · key[s]) p[s]
//! ```
//!
//! The delta rule's key reads likewise, from `s < t`, which makes `p` a triangular system. The three
//! factors are products of decays, so nothing is divided, and no gradient is a difference of sums.

use std::{array, iter::zip};

use super::{
    chunk::{CHUNK, Chunk},
    pass::{Adjoint, Pass},
    triangle::substitute,
};
use crate::{
    common::cpu::{
        float::{Float, dot, set_scaled, vectorised},
        matrix::{Matrix, Panels},
        product::{Product, Shape},
    },
    recurrence::Form,
};

/// One number for each token of a chunk.
type Tokens<F> = [F; CHUNK];

pub struct Gated<F> {
    is_delta: bool,
    sizes: [usize; 2],
    length: usize,
    strengths: Tokens<F>,
    /// The decay from the start of the chunk to each token.
    entering: Tokens<F>,
    /// `[t][s]` is the decay from token `s` to token `t`.
    between: Matrix<F>,
    /// The query and, in the delta rule, the key.
    reads: [Read<F>; 2],
    /// The keys or the written rows, as columns.
    columns: Matrix<F>,
    scaled_keys: Matrix<F>,
    scaled_values: Matrix<F>,
}

/// The `[t][s]` matrices for one reader of the state: the query or the key.
struct Read<F> {
    /// The reader at `t` dotted with the key at `s`, times the decay between them.
    overlaps: Matrix<F>,
    /// The weights of the next product.
    weights: Matrix<F>,
}

impl<F: Float> Pass<F> for Gated<F> {
    fn new(form: Form, sizes @ [key_size, value_size]: [usize; 2], _: bool) -> Self {
        let square = || Matrix::new(CHUNK, CHUNK);
        Self {
            is_delta: form == Form::Delta,
            sizes,
            length: 0,
            strengths: [F::zero(); CHUNK],
            entering: [F::zero(); CHUNK],
            between: square(),
            reads: array::from_fn(|_| Read { overlaps: square(), weights: square() }),
            columns: Matrix::new(key_size.max(value_size), CHUNK),
            scaled_keys: Matrix::new(CHUNK, key_size),
            scaled_values: Matrix::new(CHUNK, value_size),
        }
    }

    fn forward(&mut self, chunk: &mut Chunk<F>, length: usize, state: &mut Panels<F>) {
        vectorised(
            #[inline(always)]
            || {
                self.find_factors(chunk, length);
                self.find_overlaps(chunk);
                if self.is_delta {
                    self.probe(chunk, state);
                }
                self.read(chunk, state);
                self.advance(chunk, state);
            },
        );
    }

    fn backward(&mut self, chunk: &Chunk<F>, length: usize, adjoint: &mut Adjoint<F>) {
        vectorised(
            #[inline(always)]
            || {
                self.find_factors(chunk, length);
                self.find_overlaps(chunk);
                let exited = self.value_grads(chunk, adjoint);
                let entered = self.state_grads(chunk, adjoint);
                let pairs = self.pair_grads(chunk, &mut adjoint.grads);

                // A token's decay scales whatever passes from before it to it or later.
                let crossed = self.entering[length - 1] * self.crossed(adjoint);
                for (t, &pairs) in pairs[..length].iter().enumerate() {
                    let ends = exited[..t].iter().chain(&entered[t..length]).fold(crossed, |sum, &x| sum + x);
                    adjoint.grads.decay.row_mut(t + 1)[0] = ends + pairs;
                }
            },
        );
    }
}

impl<F: Float> Gated<F> {
    #[inline(always)]
    fn find_factors(&mut self, chunk: &Chunk<F>, length: usize) {
        self.length = length;
        let (mut entering, mut between) = (F::one(), [F::zero(); CHUNK]);
        for t in 0..length {
            let decay = chunk.decay.row(t + 1)[0];
            entering = (entering * decay).flushed();
            for kept in &mut between {
                *kept = (*kept * decay).flushed();
            }
            between[t] = F::one();
            (self.entering[t], self.strengths[t]) = (entering, chunk.strength.row(t + 1)[0]);
            self.between.row_mut(t).copy_from_slice(&between);
        }
    }

    #[inline(always)]
    fn find_overlaps(&mut self, chunk: &Chunk<F>) {
        let length = self.length;
        self.columns.load_columns(chunk.key.line(1), length);
        let reads = zip(&mut self.reads, [&chunk.query, &chunk.key]).take(1 + usize::from(self.is_delta));
        for (own, (Read { overlaps, .. }, readers)) in zip([1, 0], reads) {
            Product::of(readers.line(1), [length, self.sizes[0]], Shape::LowerResult)
                .set(overlaps.grid_mut(0), self.columns.grid(0));
            for t in 0..length {
                let row = overlaps.row_mut(t);
                row[t + own..].fill(F::zero());
                zip(row, self.between.row(t)).for_each(|(x, &kept)| *x = (*x * kept).flushed());
            }
        }
    }

    /// Solves for what the delta rule writes.
    #[inline(always)]
    fn probe(&mut self, chunk: &mut Chunk<F>, state: &Panels<F>) {
        self.keys(&chunk.key).set(chunk.probed.grid_mut(1), state.grid());
        let Read { overlaps, weights } = &mut self.reads[1];
        for t in 0..self.length {
            for (probed, &value) in zip(chunk.probed.row_mut(t + 1), chunk.value.row(t + 1)) {
                *probed = value - self.entering[t] * *probed;
            }
            for (weight, (&overlap, &strength)) in
                zip(weights.row_mut(t), zip(overlaps.row(t), &self.strengths))
            {
                *weight = -overlap * strength;
            }
        }
        substitute(&mut chunk.probed, weights, self.length, false);
    }

    #[inline(always)]
    fn read(&mut self, chunk: &mut Chunk<F>, state: &Panels<F>) {
        let Read { overlaps, weights } = &mut self.reads[0];
        for t in 0..self.length {
            set_flushed(self.scaled_keys.row_mut(t), self.entering[t], chunk.query.row(t + 1));
            for (weight, (&overlap, &strength)) in
                zip(weights.row_mut(t), zip(overlaps.row(t), &self.strengths[..=t]))
            {
                *weight = overlap * strength;
            }
            weights.row_mut(t)[t + 1..].fill(F::zero());
        }
        Product::of(self.scaled_keys.line(0), [self.length, self.sizes[0]], Shape::Full)
            .add(chunk.output.grid_mut(1), state.grid());
        let written = if self.is_delta { &chunk.probed } else { &chunk.value };
        self.square(&self.reads[0].weights).add(chunk.output.grid_mut(1), written.grid(1));
    }

    #[inline(always)]
    fn advance(&mut self, chunk: &Chunk<F>, state: &mut Panels<F>) {
        self.scale_written(chunk);
        let keys = self.keys(&chunk.key).transposed();
        keys.add_to_scaled(self.entering[self.length - 1], state.grid_mut(), self.scaled_values.grid(0));
        state.flush();
    }

    /// Fills `scaled_values` with what each written row contributes at the end of the chunk.
    #[inline(always)]
    fn scale_written(&mut self, chunk: &Chunk<F>) {
        for s in 0..self.length {
            let (factor, written) = (self.exiting(s) * self.strengths[s], self.written(chunk).row(s + 1));
            set_flushed(self.scaled_values.row_mut(s), factor, written);
        }
    }

    /// Sets the gradients of the values, of the strengths and of what the keys read. Returns each
    /// token's write times the gradient of the exiting state.
    #[inline(always)]
    fn value_grads(
        &mut self,
        chunk: &Chunk<F>,
        Adjoint { grads, state_grad, .. }: &mut Adjoint<F>,
    ) -> Tokens<F> {
        let (written, mut exited) = (self.written(chunk), [F::zero(); CHUNK]);
        self.keys(&chunk.key).set(grads.value.grid_mut(1), state_grad.grid());
        for (s, exited) in exited[..self.length].iter_mut().enumerate() {
            let (grad, exiting) = (grads.value.row_mut(s + 1), self.exiting(s));
            grad.iter_mut().for_each(|x| *x *= exiting);
            *exited = self.strengths[s] * dot(grad, written.row(s + 1));
        }
        self.square(&self.reads[0].overlaps).transposed().add(grads.value.grid_mut(1), grads.output.grid(1));
        if self.is_delta {
            let Read { overlaps, weights } = &mut self.reads[1];
            for t in 0..self.length {
                set_scaled(weights.row_mut(t), -self.strengths[t], overlaps.row(t));
            }
            substitute(&mut grads.value, weights, self.length, true);
        }
        for s in 0..self.length {
            let grad = grads.value.row_mut(s + 1);
            set_scaled(grads.probed.row_mut(s + 1), -self.strengths[s], grad);
            grads.strength.row_mut(s + 1)[0] = dot(grad, written.row(s + 1));
            grad.iter_mut().for_each(|x| *x *= self.strengths[s]);
        }
        exited
    }

    /// Sets the gradients of the queries and keys to the part that flows through the entering and exiting
    /// states, and backpropagates the state's gradient. Returns each token's reads of the entering state,
    /// times their gradients.
    #[inline(always)]
    fn state_grads(&mut self, chunk: &Chunk<F>, adjoint: &mut Adjoint<F>) -> Tokens<F> {
        let Adjoint { grads, state_grad, transposed_grad, transposed_state } = adjoint;
        let (mut entered, mut kept) = ([F::zero(); CHUNK], self.entering[self.length - 1]);
        let reads =
            [(&chunk.query, &grads.output, &mut grads.query), (&chunk.key, &grads.probed, &mut grads.key)];
        for (readers, read_grads, reader_grads) in reads.into_iter().take(1 + usize::from(self.is_delta)) {
            for t in 0..self.length {
                set_flushed(self.scaled_values.row_mut(t), self.entering[t], read_grads.row(t + 1));
            }
            self.scaled().set(reader_grads.grid_mut(1), transposed_state.grid());
            for (t, entered) in entered[..self.length].iter_mut().enumerate() {
                *entered += dot(reader_grads.row(t + 1), readers.row(t + 1));
            }
            self.keys(readers).transposed().add_to_scaled(
                kept,
                state_grad.grid_mut(),
                self.scaled_values.grid(0),
            );
            kept = F::one();
        }
        state_grad.flush();

        self.scale_written(chunk);
        if self.is_delta {
            self.scaled().add(grads.key.grid_mut(1), transposed_grad.grid());
        } else {
            self.scaled().set(grads.key.grid_mut(1), transposed_grad.grid());
        }
        entered
    }

    /// Adds the part of the queries' and keys' gradients that flows between two tokens of the chunk. Returns,
    /// for each token `t`, the sum over the pairs with `writer < t ≤ reader`, for its decay's gradient.
    #[inline(always)]
    fn pair_grads(&mut self, chunk: &Chunk<F>, grads: &mut Chunk<F>) -> Tokens<F> {
        let (length, mut spanning) = (self.length, [F::zero(); CHUNK]);
        self.columns.load_columns(self.written(chunk).line(1), length);
        for read in 0..1 + usize::from(self.is_delta) {
            let (readers, read_grads) = [(&chunk.query, &grads.output), (&chunk.key, &grads.probed)][read];
            let Read { overlaps, weights } = &mut self.reads[read];
            Product::of(read_grads.line(1), [length, self.sizes[1]], Shape::LowerResult)
                .set(weights.grid_mut(0), self.columns.grid(0));
            let mut by_writer = [F::zero(); CHUNK];
            for t in (0..length).rev() {
                let (row, unseen) = weights.row_mut(t).split_at_mut(t + 1 - read);
                unseen.fill(F::zero());
                let factors = zip(&self.strengths, zip(overlaps.row(t), self.between.row(t)));
                for ((weight, sum), (&strength, (&overlap, &kept))) in zip(zip(row, &mut by_writer), factors)
                {
                    *sum += *weight * strength * overlap;
                    *weight = (*weight * strength * kept).flushed();
                }
                spanning[t] = by_writer[..t].iter().fold(spanning[t], |sum, &x| sum + x);
            }
            let weights = self.square(&self.reads[read].weights);
            let reader_grads = if read == 0 { &mut grads.query } else { &mut grads.key };
            weights.add(reader_grads.grid_mut(1), chunk.key.grid(1));
            weights.transposed().add(grads.key.grid_mut(1), readers.grid(1));
        }
        spanning
    }

    /// The inner product of the entering state and the exiting state's gradient.
    #[inline(always)]
    fn crossed(&mut self, adjoint: &Adjoint<F>) -> F {
        let sums = self.scaled_keys.row_mut(0);
        adjoint.transposed_state.column_dots(&adjoint.transposed_grad, sums);
        sums.iter().fold(F::zero(), |sum, &x| sum + x)
    }

    #[inline(always)]
    fn exiting(&self, token: usize) -> F {
        self.between.row(self.length - 1)[token]
    }

    #[inline(always)]
    fn written<'a>(&self, chunk: &'a Chunk<F>) -> &'a Matrix<F> {
        if self.is_delta { &chunk.probed } else { &chunk.value }
    }

    /// A chunk's queries or keys.
    fn keys<'a>(&self, keys: &'a Matrix<F>) -> Product<'a, F> {
        Product::of(keys.line(1), [self.length, self.sizes[0]], Shape::Full)
    }

    fn scaled(&self) -> Product<'_, F> {
        Product::of(self.scaled_values.line(0), [self.length, self.sizes[1]], Shape::Full)
    }

    fn square<'a>(&self, pairs: &'a Matrix<F>) -> Product<'a, F> {
        Product::of(pairs.line(0), [self.length; 2], Shape::LowerOperand)
    }
}

/// `out = scale x`, with no subnormals to slow a product down.
#[inline(always)]
fn set_flushed<F: Float>(out: &mut [F], scale: F, x: &[F]) {
    for (out, &x) in zip(out, x) {
        *out = (scale * x).flushed();
    }
}
