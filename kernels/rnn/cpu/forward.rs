//! The forward of one task's scans, from their first steps to their last.

use std::iter::zip;

use super::{EXTRA, FIRST_GATE, PREVIOUS, Rnn, Scan, left_operand, scans_at};
use crate::{
    common::cpu::{
        float::{Float, add_scaled, sigmoid, vectorised},
        matrix::{Matrix, Panels},
        tensor::Rows,
    },
    rnn::{CANDIDATE, Cell, RESET, UPDATE},
};

/// Matrices with a row for each scan.
struct Scratch<F> {
    states: Matrix<F>,
    /// Each gate's `q`, and then its value.
    gates: Vec<Matrix<F>>,
    /// See [`EXTRA`].
    extra: Matrix<F>,
}

impl<F: Float> Rnn<F> {
    pub(super) fn scan_forward(
        &self,
        scans: &mut [Scan<F>],
        weights: &[Panels<F>],
        bias: &[F],
        x: &Rows<F>,
        start: &Rows<F>,
    ) {
        let (cell, size) = (self.problem.cell, self.size());
        let matrix = || Matrix::new(scans.len(), size);
        let mut scratch =
            Scratch { states: matrix(), gates: weights.iter().map(|_| matrix()).collect(), extra: matrix() };
        let inputs: Vec<_> = scans.iter().map(|scan| self.rows_of(x, cell.gates(), scan)).collect();
        for (row, scan) in scans.iter().enumerate() {
            scratch
                .states
                .row_mut(row)
                .copy_from_slice(start.along(1, [scan.sequence, 0, 0]).row(scan.direction));
        }

        for step in 0..scans[0].length {
            let rows = scans_at(scans, step);
            for gate in 0..cell.gates() {
                let read = if gate < cell.direct_gates() { &scratch.states } else { &scratch.extra };
                left_operand(read, rows).set(scratch.gates[gate].grid_mut(0), weights[gate].grid());
                vectorised(
                    #[inline(always)]
                    || {
                        for (row, scan) in scans[..rows].iter().enumerate() {
                            let x = &inputs[row].row(scan.token(step))[gate * size..];
                            add_scaled(scratch.gates[gate].row_mut(row), F::one(), &bias[gate * size..]);
                            scratch.activate(cell, gate, row, x);
                        }
                    },
                );
            }
            vectorised(
                #[inline(always)]
                || {
                    for (row, scan) in scans[..rows].iter_mut().enumerate() {
                        let token = scan.token(step);
                        let [outputs, saved] = &mut scan.results;
                        if let Some(saved) = saved.get_mut(token) {
                            scratch.save(cell, row, saved);
                        }
                        scratch.advance(cell, row);
                        outputs[token].copy_from_slice(scratch.states.row(row));
                    }
                },
            );
        }
        for (row, scan) in scans.iter_mut().enumerate() {
            scan.end.copy_from_slice(scratch.states.row(row));
        }
    }
}

impl<F: Float> Scratch<F> {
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

/// Has no branch or call, so that a loop over it is vectorised.
#[inline(always)]
fn tanh<F: Float>(x: F) -> F {
    let decay = (F::of(-2.0) * x.abs()).exp_flushed();
    let ratio = ((F::one() - decay) / (F::one() + decay)).copysign(x);
    // Near zero `1 − decay` loses its precision, so use the Taylor series, whose next term is below rounding
    // error there.
    let square = x * x;
    let tail = F::of(-1.0 / 3.0) + square * (F::of(2.0 / 15.0) + square * F::of(-17.0 / 315.0));
    if square < F::epsilon().sqrt().sqrt() { x + x * square * tail } else { ratio }
}
