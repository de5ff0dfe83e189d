//! The forward scan of a few sequences, from their first steps to their last.
//!
//! Each step issues its loads before the product with the weights, which hides their latency.

use cubecl::prelude::*;

use super::{
    batch_tile::{BatchTile, Window},
    cell::{blend, next_state, save},
    config::{Config, SAVED_SUMS},
    step_buffer::{Spill, StepBuffer},
    thread_map::ThreadMap,
    weights::{Stage, Weights},
};
use crate::{
    common::{
        gpu::{Chunks, activation::tanh, sigmoid},
        tile::Words,
    },
    rnn::{CANDIDATE, Cell, RESET, UPDATE},
};

/// Slots 0 and 1 of the step buffer double-buffer the state. These two hold `r h` and `z` between the two
/// products of [`Cell::GruResetBefore`].
const RESET_STATE: usize = 2;
const KEPT_UPDATE: usize = 3;

/// `states` holds the states before the window, and receives those after it.
#[cube(launch_unchecked)]
pub fn scan_forward<E: Float, N: Size>(
    chunks: &Chunks,
    window: &Window,
    spill: Spill<N>,
    packed: &[Words],
    states: &mut [f32],
    xs: &[E],
    ys: &mut [E],
    saved: &mut [E],
    saves: u32,
    #[comptime] config: Config,
    #[define(E)] _dtype: ElemType,
) {
    let (cell, gates, vectors) = comptime!((config.cell, config.gates(), config.saved_vectors()));
    let direct = comptime!(Stage { first_gate: 0, end_gate: cell.direct_gates(), slot_step: 0 });
    let (batch, thread) = (BatchTile::<N>::open(chunks, window, config.cubes), ThreadMap::new(config));
    let mut buffer = StepBuffer::<N>::open(spill, comptime!(config.forward_slots()), config);
    let mut weights = Weights::<N>::open(packed, batch.direction, thread, config);
    if thread.is_leader() {
        for round in 0..config.rounds {
            let column = thread.column(round);
            buffer.publish(0usize, column, batch.at_state(column).state(&*states, window.has_state));
        }
    }
    buffer.barrier(1usize);

    for count in 0..batch.steps {
        let (step, old, new) = (window.first_step + count, count % 2, 1 - count % 2);
        for round in 0..config.rounds {
            let column = thread.column(round);
            let cursor = batch.at_step(step, column);
            let mut x = Array::<Vector<E, N>>::new(gates);
            let mut biases = Array::<f32>::new(gates);
            if thread.is_leader() {
                #[unroll]
                for gate in 0..comptime!(direct.end_gate) {
                    x[gate] = cursor.load::<E>(xs, gates, gate);
                    biases[gate] = weights.bias(packed, gate, column);
                }
            }
            if config.prefetches && thread.split == config.splits - 1 {
                batch.at_step(step + 2, column).prefetch::<E>(xs, gates);
            }
            let mut q = weights.products(packed, &buffer, old, column, step, direct);
            if thread.is_leader() {
                let mut sums = Array::<Vector<f32, N>>::new(gates);
                #[unroll]
                for gate in 0..comptime!(direct.end_gate) {
                    q[gate] += Vector::new(biases[gate]);
                    sums[gate] = Vector::cast_from(x[gate]) + q[gate];
                }

                let h = buffer.get(old, column);
                if comptime!(cell == Cell::GruResetBefore) {
                    let r = sigmoid(sums[RESET], config.approximate);
                    buffer.publish(RESET_STATE, column, cursor.choose(r * h, Vector::new(0.0f32)));
                    buffer.set_local(KEPT_UPDATE, column, sigmoid(sums[UPDATE], config.approximate));
                } else {
                    let next = next_state::<E, N>(h, &x, &q, &mut sums, config);
                    buffer.publish(new, column, cursor.choose(next, h));
                    cursor.store::<E>(ys, 1usize, 0usize, next);
                }
                if saves != 0 {
                    save::<E, N>(&cursor, saved, h, &q, &sums, config);
                }
            }
        }
        buffer.barrier(1usize);

        if comptime!(cell == Cell::GruResetBefore) {
            let stage = comptime!(Stage { first_gate: CANDIDATE, end_gate: gates, slot_step: 0 });
            for round in 0..config.rounds {
                let column = thread.column(round);
                let cursor = batch.at_step(step, column);
                let (x, bias) =
                    (cursor.load::<E>(xs, gates, CANDIDATE), weights.bias(packed, CANDIDATE, column));
                let q = weights.products(packed, &buffer, RESET_STATE, column, step, stage);
                if thread.is_leader() {
                    let sum = Vector::cast_from(x) + (q[CANDIDATE] + Vector::new(bias));
                    let h = buffer.get(old, column);
                    let next = blend(buffer.get(KEPT_UPDATE, column), tanh(sum), h);
                    buffer.publish(new, column, cursor.choose(next, h));
                    cursor.store::<E>(ys, 1usize, 0usize, next);
                    if saves != 0 {
                        cursor.store::<E>(saved, vectors, SAVED_SUMS + CANDIDATE, sum);
                    }
                }
            }
            buffer.barrier(1usize);
        }
    }

    if thread.is_leader() {
        for round in 0..config.rounds {
            let column = thread.column(round);
            batch.at_state(column).store::<f32>(states, 1usize, 0usize, buffer.get(batch.steps % 2, column));
        }
    }
}
