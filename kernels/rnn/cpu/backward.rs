//! The backward of one task's scans, from their last steps to their first.

use std::iter::zip;

use super::{EXTRA, FIRST_GATE, PREVIOUS, Rnn, Scan, left_operand, scans_at};
use crate::{
    common::cpu::{
        float::{Float, add_scaled, vectorised},
        matrix::{Matrix, Panels},
        tensor::Rows,
    },
    rnn::{CANDIDATE, Cell, RESET, UPDATE},
};

/// Gradients, with a row for each scan. They fade over a long sequence, so subnormals are flushed.
struct Scratch<F> {
    states: Matrix<F>,
    /// Of each gate's `q`.
    gates: Vec<Matrix<F>>,
    /// Of `r q_n` if the reset comes after the product, and of `r h` if before.
    reset_product: Matrix<F>,
    size: usize,
}

impl<F: Float> Rnn<F> {
    pub(super) fn scan_backward(
        &self,
        scans: &mut [Scan<F>],
        transposed_weights: &[Panels<F>],
        saved: &Rows<F>,
        y_grad: &Rows<F>,
        end_grad: &Rows<F>,
    ) {
        let (cell, size) = (self.problem.cell, self.size());
        let matrix = || Matrix::new(scans.len(), size);
        let gates = transposed_weights.iter().map(|_| matrix()).collect();
        let mut scratch = Scratch { states: matrix(), gates, reset_product: matrix(), size };
        let saved: Vec<_> =
            scans.iter().map(|scan| self.rows_of(saved, self.saved_vectors(), scan)).collect();
        let y_grads: Vec<_> = scans.iter().map(|scan| self.rows_of(y_grad, 1, scan)).collect();
        for (row, scan) in scans.iter().enumerate() {
            let grad = end_grad.along(1, [scan.sequence, 0, 0]).row(scan.direction);
            scratch.states.row_mut(row).copy_from_slice(grad);
        }

        for step in (0..scans[0].length).rev() {
            let rows = scans_at(scans, step);
            vectorised(
                #[inline(always)]
                || {
                    for (row, scan) in scans[..rows].iter().enumerate() {
                        let token = scan.token(step);
                        add_scaled(scratch.states.row_mut(row), F::one(), y_grads[row].row(token));
                        scratch.advance_backward(cell, row, saved[row].row(token));
                    }
                },
            );
            if cell == Cell::GruResetBefore {
                left_operand(&scratch.gates[CANDIDATE], rows)
                    .set(scratch.reset_product.grid_mut(0), transposed_weights[CANDIDATE].grid());
            }
            vectorised(
                #[inline(always)]
                || {
                    for (row, scan) in scans[..rows].iter_mut().enumerate() {
                        let token = scan.token(step);
                        if cell.is_gru() {
                            scratch.reset_backward(cell, row, saved[row].row(token));
                        }
                        let [x_grads, q_grads] = &mut scan.results;
                        scratch.store(row, x_grads[token]);
                        if cell == Cell::Gru {
                            x_grads[token][CANDIDATE * size..]
                                .copy_from_slice(scratch.reset_product.row(row));
                        }
                        if let Some(q_grad) = q_grads.get_mut(token) {
                            scratch.store(row, q_grad);
                        }
                    }
                },
            );
            for (grads, weight) in zip(&scratch.gates[..cell.direct_gates()], transposed_weights) {
                left_operand(grads, rows).add(scratch.states.grid_mut(0), weight.grid());
            }
        }
        for (row, scan) in scans.iter_mut().enumerate() {
            scan.end.copy_from_slice(scratch.states.row(row));
        }
    }
}

impl<F: Float> Scratch<F> {
    /// Backpropagates from the new state to the pre-activations, and through `z h` to the old state.
    #[inline(always)]
    fn advance_backward(&mut self, cell: Cell, row: usize, saved: &[F]) {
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

    /// Backpropagates through the product with `r`, to both of its factors.
    #[inline(always)]
    fn reset_backward(&mut self, cell: Cell, row: usize, saved: &[F]) {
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
