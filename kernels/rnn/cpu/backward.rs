//! A task's walks, from their last steps to their first.

use std::iter::zip;

use super::{EXTRA, FIRST_GATE, PREVIOUS, Rnn, Walk, left_operand, walks_at};
use crate::kernels::{
    Cell,
    cell::{CANDIDATE, RESET, UPDATE},
    cpu::{
        float::{Float, add_scaled, vectorised},
        matrix::{Matrix, Panels},
        tensor::Rows,
    },
};

/// Gradients, with a row for each walk. They fade over a long sequence, so subnormals are flushed.
struct Room<F> {
    states: Matrix<F>,
    /// Of each gate's `q`.
    gates: Vec<Matrix<F>>,
    /// Of `r q_n` if the reset comes after the product, and of `r h` if before.
    reset_product: Matrix<F>,
    size: usize,
}

impl<F: Float> Rnn<F> {
    pub(super) fn walk_backward(
        &self,
        walks: &mut [Walk<F>],
        transposed_weights: &[Panels<F>],
        saved: &Rows<F>,
        y_grad: &Rows<F>,
        end_grad: &Rows<F>,
    ) {
        let (cell, size) = (self.cell, self.size());
        let matrix = || Matrix::new(walks.len(), size);
        let gates = transposed_weights.iter().map(|_| matrix()).collect();
        let mut room = Room { states: matrix(), gates, reset_product: matrix(), size };
        let saved: Vec<_> =
            walks.iter().map(|walk| self.rows_of(saved, self.saved_vectors(), walk)).collect();
        let y_grads: Vec<_> = walks.iter().map(|walk| self.rows_of(y_grad, 1, walk)).collect();
        for (row, walk) in walks.iter().enumerate() {
            let grad = end_grad.along(1, [walk.sequence, 0, 0]).row(walk.direction);
            room.states.row_mut(row).copy_from_slice(grad);
        }

        for step in (0..walks[0].length).rev() {
            let rows = walks_at(walks, step);
            vectorised(
                #[inline(always)]
                || {
                    for (row, walk) in walks[..rows].iter().enumerate() {
                        let token = walk.token(step);
                        add_scaled(room.states.row_mut(row), F::one(), y_grads[row].row(token));
                        room.undo_advance(cell, row, saved[row].row(token));
                    }
                },
            );
            if cell == Cell::GruResetBefore {
                left_operand(&room.gates[CANDIDATE], rows)
                    .set(room.reset_product.grid_mut(0), transposed_weights[CANDIDATE].grid());
            }
            vectorised(
                #[inline(always)]
                || {
                    for (row, walk) in walks[..rows].iter_mut().enumerate() {
                        let token = walk.token(step);
                        if cell.is_gru() {
                            room.undo_reset(cell, row, saved[row].row(token));
                        }
                        let [x_grads, q_grads] = &mut walk.results;
                        room.store(row, x_grads[token]);
                        if cell == Cell::Gru {
                            x_grads[token][CANDIDATE * size..].copy_from_slice(room.reset_product.row(row));
                        }
                        if let Some(q_grad) = q_grads.get_mut(token) {
                            room.store(row, q_grad);
                        }
                    }
                },
            );
            for (grads, weight) in zip(&room.gates[..cell.direct_gates()], transposed_weights) {
                left_operand(grads, rows).add(room.states.grid_mut(0), weight.grid());
            }
        }
        for (row, walk) in walks.iter_mut().enumerate() {
            walk.end.copy_from_slice(room.states.row(row));
        }
    }
}

impl<F: Float> Room<F> {
    /// Takes the new state's gradient to the sums that made it, and to the old state that it kept.
    #[inline(always)]
    fn undo_advance(&mut self, cell: Cell, row: usize, saved: &[F]) {
        let (size, one) = (self.size, F::one());
        let (state, part) = (self.states.row_mut(row), |place: usize| &saved[place * size..][..size]);
        if let [_, z_grads, n_grads] = &mut self.gates[..] {
            let values = zip(part(PREVIOUS), zip(part(FIRST_GATE + UPDATE), part(FIRST_GATE + CANDIDATE)));
            let grads = zip(state, zip(z_grads.row_mut(row), n_grads.row_mut(row)));
            for ((grad, (z_grad, n_grad)), (&h, (&z, &n))) in zip(grads, values) {
                let written = *grad * (one - z);
                *z_grad = (written * z * (h - n)).flushed();
                *n_grad = (written * (one - n * n)).flushed();
                *grad = (*grad * z).flushed();
            }
        } else {
            for ((grad, sum_grad), &h) in zip(zip(state, self.gates[0].row_mut(row)), part(FIRST_GATE)) {
                let passed = if h > F::zero() { *grad } else { F::zero() };
                *sum_grad = if cell == Cell::Relu { passed } else { *grad * (one - h * h) }.flushed();
                *grad = F::zero();
            }
        }
    }

    /// Takes the gradient of the product with `r` to both of its factors.
    #[inline(always)]
    fn undo_reset(&mut self, cell: Cell, row: usize, saved: &[F]) {
        let size = self.size;
        let part = |place: usize| &saved[place * size..][..size];
        let [r_grads, _, n_grads] = &mut self.gates[..] else { unreachable!("a GRU has three gates") };
        let (factor, factor_grad) = if cell == Cell::Gru {
            self.reset_product.row_mut(row).copy_from_slice(n_grads.row(row));
            n_grads.row_mut(row).fill(F::zero());
            (part(EXTRA), n_grads.row_mut(row))
        } else {
            (part(PREVIOUS), self.states.row_mut(row))
        };
        let values = zip(self.reset_product.row(row), zip(part(FIRST_GATE + RESET), factor));
        for ((r_grad, factor_grad), (&grad, (&r, &factor))) in
            zip(zip(r_grads.row_mut(row), factor_grad), values)
        {
            *r_grad = (grad * r * (F::one() - r) * factor).flushed();
            *factor_grad += (grad * r).flushed();
        }
    }

    #[inline(always)]
    fn store(&self, row: usize, out: &mut [F]) {
        for (out, grads) in zip(out.chunks_exact_mut(self.size), &self.gates) {
            out.copy_from_slice(grads.row(row));
        }
    }
}
