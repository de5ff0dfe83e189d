//! The backward scan of a few sequences, from their last steps to their first. It gives the gradients of the
//! inputs and of the start states.
//!
//! The step buffer holds the gradients of the later step's `q`. Each iteration issues its own step's loads,
//! multiplies those gradients by the transposed weights to hide the latency, and publishes its own gradients
//! for the next iteration.

use cubecl::prelude::*;

use super::{
    batch_tile::{BatchTile, NO_STEP, Window},
    cell::step_back,
    config::{Config, SAVED_STATE, SAVED_SUMS},
    step_buffer::{Spill, StepBuffer},
    thread_map::ThreadMap,
    weights::{Stage, Weights},
};
use crate::{
    common::{
        gpu::{Chunks, sigmoid},
        tile::Words,
    },
    rnn::{CANDIDATE, Cell, RESET},
};

/// `state_grads` holds the gradients of the states after the window, and receives those before it.
#[cube(launch_unchecked)]
pub fn scan_backward<E: Float, N: Size>(
    chunks: &Chunks,
    window: &Window,
    spill: Spill<N>,
    packed: &[Words],
    state_grads: &mut [f32],
    saved: &[E],
    y_grads: &[E],
    x_grads: &mut [E],
    has_y_grad: u32,
    #[comptime] config: Config,
    #[define(E)] _dtype: ElemType,
) {
    let (cell, gates, vectors) = comptime!((config.cell, config.gates(), config.saved_vectors()));
    let direct = comptime!(Stage { first_gate: 0, end_gate: cell.direct_gates(), slot_step: 1 });
    // The slot for the part of the state's gradient that bypasses the weights.
    let carried = comptime!(2 * gates);
    // In `GruResetBefore` the reset gate's gradient needs a second product, so it is published later.
    let late_gates = comptime!(usize::from(cell == Cell::GruResetBefore));
    let (zero, one) = (Vector::<f32, N>::new(0.0f32), Vector::<f32, N>::new(1.0f32));
    let (batch, thread) = (BatchTile::<N>::open(chunks, window, config.cubes), ThreadMap::new(config));
    let mut buffer = StepBuffer::<N>::open(spill, comptime!(config.backward_slots()), config);
    let mut weights = Weights::<N>::open(packed, batch.direction, thread, config);
    if thread.is_leader() {
        for round in 0..config.rounds {
            let column = thread.column(round);
            buffer.set_local(carried, column, batch.at_state(column).state(&*state_grads, window.has_state));
            #[unroll]
            for gate in 0..gates {
                buffer.publish(gate, column, zero);
            }
        }
    }
    buffer.barrier(gates);

    // One extra iteration runs no step. It only completes the gradient of the window's start state.
    for iteration in 0..batch.steps + 1 {
        let later_step = window.first_step + batch.steps - iteration;
        let step = select(iteration < batch.steps, later_step - 1, NO_STEP);
        let (old, new) = (iteration % 2 * gates, (1 - iteration % 2) * gates);
        for round in 0..config.rounds {
            let column = thread.column(round);
            let cursor = batch.at_step(step, column);
            let mut y_grad = Vector::<E, N>::cast_from(zero);
            let mut stored = Array::<Vector<E, N>>::new(vectors);
            if thread.is_leader() {
                #[unroll]
                for vector in 0..vectors {
                    stored[vector] = cursor.load::<E>(saved, vectors, vector);
                }
                if has_y_grad != 0 {
                    y_grad = cursor.load::<E>(y_grads, 1usize, 0usize);
                }
            }
            if config.prefetches && thread.split == config.splits - 1 {
                let ahead = batch.at_step(step.max(2) - 2, column);
                ahead.prefetch::<E>(saved, vectors);
                if has_y_grad != 0 {
                    ahead.prefetch::<E>(y_grads, 1usize);
                }
            }
            let products = weights.products(packed, &buffer, old, column, later_step, direct);
            if thread.is_leader() {
                let mut state_grad = buffer.get(carried, column);
                #[unroll]
                for gate in 0..comptime!(direct.end_gate) {
                    state_grad += products[gate];
                }

                let grad = state_grad + Vector::cast_from(y_grad);
                let (bypass, q_grads) = step_back::<E, N>(&cursor, &stored, grad, x_grads, config);
                buffer.set_local(carried, column, cursor.choose(bypass, state_grad));
                #[unroll]
                for gate in late_gates..gates {
                    buffer.publish(new + gate, column, cursor.choose(q_grads[gate], zero));
                }
            }
        }
        buffer.barrier(comptime!(gates - late_gates));

        if comptime!(cell == Cell::GruResetBefore) {
            let stage = comptime!(Stage { first_gate: CANDIDATE, end_gate: gates, slot_step: 1 });
            for round in 0..config.rounds {
                let column = thread.column(round);
                let cursor = batch.at_step(step, column);
                let h = cursor.load::<E>(saved, vectors, SAVED_STATE);
                let sum = cursor.load::<E>(saved, vectors, SAVED_SUMS + RESET);
                let products = weights.products(packed, &buffer, new, column, later_step, stage);
                if thread.is_leader() {
                    let r = sigmoid::<N>(Vector::cast_from(sum), config.approximate);
                    let passed = products[CANDIDATE] * r;
                    let r_grad = passed * (one - r) * Vector::cast_from(h);
                    let state_grad = buffer.get(carried, column) + cursor.choose(passed, zero);
                    buffer.set_local(carried, column, state_grad);
                    buffer.publish(new + RESET, column, cursor.choose(r_grad, zero));
                    cursor.store::<E>(x_grads, gates, RESET, r_grad);
                }
            }
            buffer.barrier(late_gates);
        }
    }

    if thread.is_leader() {
        for round in 0..config.rounds {
            let column = thread.column(round);
            batch.at_state(column).store::<f32>(state_grads, 1usize, 0usize, buffer.get(carried, column));
        }
    }
}
