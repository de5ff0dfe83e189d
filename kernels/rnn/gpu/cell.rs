//! A cell's arithmetic for one column, apart from its products.

use cubecl::prelude::*;

use super::{
    batch_tile::Cursor,
    config::{Config, SAVED_Q, SAVED_STATE, SAVED_SUMS},
};
use crate::{
    common::gpu::{
        activation::{max, tanh},
        sigmoid,
    },
    rnn::{CANDIDATE, Cell, RESET, UPDATE},
};

#[cube]
pub fn blend<N: Size>(z: Vector<f32, N>, n: Vector<f32, N>, h: Vector<f32, N>) -> Vector<f32, N> {
    fma(z, h, (Vector::new(1.0f32) - z) * n)
}

/// The state after `h`, for a cell with one product. `sums` has `x + q`, and is left with the pre-activations.
#[cube]
pub fn next_state<E: Float, N: Size>(
    h: Vector<f32, N>,
    x: &Array<Vector<E, N>>,
    q: &Array<Vector<f32, N>>,
    sums: &mut Array<Vector<f32, N>>,
    #[comptime] config: Config,
) -> Vector<f32, N> {
    if comptime!(config.cell == Cell::Tanh) {
        tanh(sums[0usize])
    } else if comptime!(config.cell == Cell::Relu) {
        max(sums[0usize], Vector::new(0.0f32))
    } else {
        sums[CANDIDATE] =
            fma(sigmoid(sums[RESET], config.approximate), q[CANDIDATE], Vector::cast_from(x[CANDIDATE]));
        blend(sigmoid(sums[UPDATE], config.approximate), tanh(sums[CANDIDATE]), h)
    }
}

/// Keeps what the backward reads, but for the pre-activation of a second product.
#[cube]
pub fn save<E: Float, N: Size>(
    cursor: &Cursor<N>,
    saved: &mut [E],
    h: Vector<f32, N>,
    q: &Array<Vector<f32, N>>,
    sums: &Array<Vector<f32, N>>,
    #[comptime] config: Config,
) {
    let vectors = comptime!(config.saved_vectors());
    cursor.store::<E>(saved, vectors, SAVED_STATE, h);
    #[unroll]
    for gate in 0..comptime!(config.cell.direct_gates()) {
        cursor.store::<E>(saved, vectors, SAVED_SUMS + gate, sums[gate]);
    }
    if comptime!(config.cell == Cell::Gru) {
        cursor.store::<E>(saved, vectors, SAVED_Q, q[CANDIDATE]);
    }
}

/// Takes the gradient of a step's state back through it, and stores that of its `x`. Returns the part that
/// bypasses the weights, and the gradient of each gate's `q`. The reset gate of [`Cell::GruResetBefore`] needs a
/// second product, and is left out.
#[cube]
pub fn step_back<E: Float, N: Size>(
    cursor: &Cursor<N>,
    stored: &Array<Vector<E, N>>,
    grad: Vector<f32, N>,
    x_grads: &mut [E],
    #[comptime] config: Config,
) -> (Vector<f32, N>, Array<Vector<f32, N>>) {
    let (cell, gates) = comptime!((config.cell, config.gates()));
    let (zero, one) = (Vector::<f32, N>::new(0.0f32), Vector::<f32, N>::new(1.0f32));
    let mut q_grads = Array::<Vector<f32, N>>::new(gates);
    let mut bypass = zero;
    if comptime!(cell.is_gru()) {
        let h = Vector::<f32, N>::cast_from(stored[SAVED_STATE]);
        let z = sigmoid::<N>(Vector::cast_from(stored[SAVED_SUMS + UPDATE]), config.approximate);
        let n = tanh::<N>(Vector::cast_from(stored[SAVED_SUMS + CANDIDATE]));
        let written = grad * (one - z);
        let n_grad = written * (one - n * n);
        bypass = grad * z;
        q_grads[UPDATE] = written * z * (h - n);
        q_grads[CANDIDATE] = n_grad;
        if comptime!(cell == Cell::Gru) {
            let r = sigmoid::<N>(Vector::cast_from(stored[SAVED_SUMS + RESET]), config.approximate);
            q_grads[RESET] = n_grad * r * (one - r) * Vector::cast_from(stored[SAVED_Q]);
            q_grads[CANDIDATE] = n_grad * r;
            cursor.store::<E>(x_grads, gates, RESET, q_grads[RESET]);
        }
        cursor.store::<E>(x_grads, gates, UPDATE, q_grads[UPDATE]);
        cursor.store::<E>(x_grads, gates, CANDIDATE, n_grad);
    } else {
        let sum = Vector::<f32, N>::cast_from(stored[SAVED_SUMS]);
        q_grads[0usize] = if comptime!(cell == Cell::Relu) {
            select_many(zero.less_than(&sum), grad, zero)
        } else {
            let h = tanh(sum);
            grad * (one - h * h)
        };
        cursor.store::<E>(x_grads, gates, 0usize, q_grads[0usize]);
    }
    (bypass, q_grads)
}
