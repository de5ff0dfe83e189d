//! A task's walks, from their first steps to their last.

use std::iter::zip;

use super::{EXTRA, FIRST_GATE, PREVIOUS, Rnn, Walk, left_operand, walks_at};
use crate::kernels::{
    Cell,
    cell::{CANDIDATE, RESET, UPDATE},
    cpu::{
        float::{Float, add_scaled, sigmoid, vectorised},
        matrix::{Matrix, Panels},
        tensor::Rows,
    },
};

/// Matrices with a row for each walk.
struct Room<F> {
    states: Matrix<F>,
    /// Each gate's `q`, and then its value.
    gates: Vec<Matrix<F>>,
    /// See [`EXTRA`].
    extra: Matrix<F>,
}

impl<F: Float> Rnn<F> {
    pub(super) fn walk_forward(
        &self,
        walks: &mut [Walk<F>],
        weights: &[Panels<F>],
        bias: &[F],
        x: &Rows<F>,
        start: &Rows<F>,
    ) {
        let (cell, size) = (self.cell, self.size());
        let matrix = || Matrix::new(walks.len(), size);
        let mut room =
            Room { states: matrix(), gates: weights.iter().map(|_| matrix()).collect(), extra: matrix() };
        let inputs: Vec<_> = walks.iter().map(|walk| self.rows_of(x, cell.gates(), walk)).collect();
        for (row, walk) in walks.iter().enumerate() {
            room.states
                .row_mut(row)
                .copy_from_slice(start.along(1, [walk.sequence, 0, 0]).row(walk.direction));
        }

        for step in 0..walks[0].length {
            let rows = walks_at(walks, step);
            for gate in 0..cell.gates() {
                let read = if gate < cell.direct_gates() { &room.states } else { &room.extra };
                left_operand(read, rows).set(room.gates[gate].grid_mut(0), weights[gate].grid());
                vectorised(
                    #[inline(always)]
                    || {
                        for (row, walk) in walks[..rows].iter().enumerate() {
                            let x = &inputs[row].row(walk.token(step))[gate * size..];
                            add_scaled(room.gates[gate].row_mut(row), F::one(), &bias[gate * size..]);
                            room.activate(cell, gate, row, x);
                        }
                    },
                );
            }
            vectorised(
                #[inline(always)]
                || {
                    for (row, walk) in walks[..rows].iter_mut().enumerate() {
                        let token = walk.token(step);
                        let [outputs, saved] = &mut walk.results;
                        if let Some(saved) = saved.get_mut(token) {
                            room.save(cell, row, saved);
                        }
                        room.advance(cell, row);
                        outputs[token].copy_from_slice(room.states.row(row));
                    }
                },
            );
        }
        for (row, walk) in walks.iter_mut().enumerate() {
            walk.end.copy_from_slice(room.states.row(row));
        }
    }
}

impl<F: Float> Room<F> {
    /// Turns a gate's `q` into its value.
    #[inline(always)]
    fn activate(&mut self, cell: Cell, gate: usize, row: usize, x: &[F]) {
        let (earlier, own) = self.gates.split_at_mut(gate);
        let (values, extra) = (own[0].row_mut(row), self.extra.row_mut(row));
        if cell == Cell::Gru && gate == CANDIDATE {
            extra.copy_from_slice(values);
            for (q, &r) in zip(&mut *values, earlier[RESET].row(row)) {
                *q *= r;
            }
        }
        add_scaled(values, F::one(), x);
        if cell == Cell::Relu {
            // `max` would hide a NaN.
            map(values, |sum| if sum < F::zero() { F::zero() } else { sum });
        } else if cell == Cell::Tanh || gate == CANDIDATE {
            map(values, tanh);
        } else {
            map(values, sigmoid);
        }
        if cell == Cell::GruResetBefore && gate == RESET {
            for (out, (&r, &h)) in zip(extra, zip(&*values, self.states.row(row))) {
                *out = r * h;
            }
        }
    }

    #[inline(always)]
    fn save(&self, cell: Cell, row: usize, saved: &mut [F]) {
        let mut put = |place: usize, values: &[F]| {
            saved[place * values.len()..][..values.len()].copy_from_slice(values);
        };
        put(PREVIOUS, self.states.row(row));
        for (gate, values) in self.gates.iter().enumerate() {
            put(FIRST_GATE + gate, values.row(row));
        }
        if cell.is_gru() {
            put(EXTRA, self.extra.row(row));
        }
    }

    #[inline(always)]
    fn advance(&mut self, cell: Cell, row: usize) {
        let state = self.states.row_mut(row);
        if cell.is_gru() {
            for (h, (&z, &n)) in zip(state, zip(self.gates[UPDATE].row(row), self.gates[CANDIDATE].row(row)))
            {
                *h = ((F::one() - z) * n + z * *h).flushed();
            }
        } else {
            for (h, &value) in zip(state, self.gates[0].row(row)) {
                *h = value.flushed();
            }
        }
    }
}

#[inline(always)]
fn map<F: Float>(values: &mut [F], function: impl Fn(F) -> F) {
    for value in values {
        *value = function(*value);
    }
}

/// With no branch or call, so that a loop over it is vectorised.
#[inline(always)]
fn tanh<F: Float>(x: F) -> F {
    let decay = (F::of(-2.0) * x.abs()).exp_flushed();
    let ratio = ((F::one() - decay) / (F::one() + decay)).copysign(x);
    // Near zero that difference cancels, and the series' next term is below the rounding.
    let square = x * x;
    let tail = F::of(-1.0 / 3.0) + square * (F::of(2.0 / 15.0) + square * F::of(-17.0 / 315.0));
    if square < F::epsilon().sqrt().sqrt() { x + x * square * tail } else { ratio }
}
