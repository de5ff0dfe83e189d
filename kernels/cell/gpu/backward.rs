//! Walks a group of sequences from their last steps to their first, for the gradients of the inputs
//! and of the start states.
//!
//! The board holds the gradients of the later step's `q`. A turn asks for its own step's values, takes
//! those gradients through the transposed weights while it waits, and leaves its own for the next turn.

use cubecl::prelude::*;

use super::{
    blueprint::{Blueprint, SAVED_Q, SAVED_STATE, SAVED_SUMS},
    board::{Board, Spill},
    forward::tanh,
    group::{Group, Leg, NO_STEP},
    seat::Seat,
    weights::{Stage, Weights},
};
use crate::kernels::{
    Cell,
    cell::{CANDIDATE, RESET, UPDATE},
    portable::{Chunks, sigmoid},
    tile::Words,
};

/// `state_grads` holds the gradients of the states after the leg, and receives those of the states before it.
#[cube(launch_unchecked)]
pub fn walk_backward<E: Float, N: Size>(
    chunks: &Chunks,
    leg: &Leg,
    spill: Spill<N>,
    packed: &[Words],
    state_grads: &mut [f32],
    saved: &[E],
    y_grads: &[E],
    x_grads: &mut [E],
    has_y_grad: u32,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _dtype: ElemType,
) {
    let (cell, gates, vectors) = comptime!((blueprint.cell, blueprint.gates(), blueprint.saved_vectors()));
    let direct = comptime!(Stage { first_gate: 0, end_gate: cell.direct_gates(), plane_step: 1 });
    // The plane of that part of the state's gradient which passes through no weight.
    let carried = comptime!(2 * gates);
    // The reset's gradient waits for a second product, if the reset comes before the first.
    let late_gates = comptime!(usize::from(cell == Cell::GruResetBefore));
    let (zero, one) = (Vector::<f32, N>::new(0.0f32), Vector::<f32, N>::new(1.0f32));
    let (group, seat) = (Group::<N>::open(chunks, leg, blueprint.cubes), Seat::new(blueprint));
    let mut board = Board::<N>::open(spill, comptime!(blueprint.backward_planes()), blueprint);
    let mut weights = Weights::<N>::open(packed, group.direction, seat, blueprint);
    if seat.leads() {
        for round in 0..blueprint.rounds {
            let column = seat.column(round);
            board.keep(carried, column, group.at_ends(column).state(&*state_grads, leg.has_state));
            #[unroll]
            for gate in 0..gates {
                board.post(gate, column, zero);
            }
        }
    }
    board.barrier(gates);

    // The last turn has no step, and only completes the gradient of the state before the first.
    for turn in 0..group.steps + 1 {
        let later_step = leg.first_step + group.steps - turn;
        let step = select(turn < group.steps, later_step - 1, NO_STEP);
        let (old, new) = (turn % 2 * gates, (1 - turn % 2) * gates);
        for round in 0..blueprint.rounds {
            let column = seat.column(round);
            let site = group.at_step(step, column);
            let mut y_grad = Vector::<E, N>::cast_from(zero);
            let mut stored = Array::<Vector<E, N>>::new(vectors);
            if seat.leads() {
                #[unroll]
                for vector in 0..vectors {
                    stored[vector] = site.load::<E>(saved, vectors, vector);
                }
                if has_y_grad != 0 {
                    y_grad = site.load::<E>(y_grads, 1usize, 0usize);
                }
            }
            if blueprint.prefetches && seat.split == blueprint.splits - 1 {
                let ahead = group.at_step(step.max(2) - 2, column);
                ahead.prefetch::<E>(saved, vectors);
                if has_y_grad != 0 {
                    ahead.prefetch::<E>(y_grads, 1usize);
                }
            }
            let products = weights.products(packed, &board, old, column, later_step, direct);
            if seat.leads() {
                let mut state_grad = board.get(carried, column);
                #[unroll]
                for gate in 0..comptime!(direct.end_gate) {
                    state_grad += products[gate];
                }

                let grad = state_grad + Vector::cast_from(y_grad);
                if comptime!(cell.is_gru()) {
                    let h = Vector::<f32, N>::cast_from(stored[SAVED_STATE]);
                    let z =
                        sigmoid::<N>(Vector::cast_from(stored[SAVED_SUMS + UPDATE]), blueprint.approximate);
                    let n = tanh::<N>(Vector::cast_from(stored[SAVED_SUMS + CANDIDATE]));
                    let written = grad * (one - z);
                    let (z_grad, n_grad) = (written * z * (h - n), written * (one - n * n));
                    board.keep(carried, column, site.choose(grad * z, state_grad));
                    board.post(new + UPDATE, column, site.choose(z_grad, zero));
                    if comptime!(cell == Cell::Gru) {
                        let r = sigmoid::<N>(
                            Vector::cast_from(stored[SAVED_SUMS + RESET]),
                            blueprint.approximate,
                        );
                        let r_grad = n_grad * r * (one - r) * Vector::cast_from(stored[SAVED_Q]);
                        board.post(new + RESET, column, site.choose(r_grad, zero));
                        board.post(new + CANDIDATE, column, site.choose(n_grad * r, zero));
                        site.store::<E>(x_grads, gates, RESET, r_grad);
                    } else {
                        board.post(new + CANDIDATE, column, site.choose(n_grad, zero));
                    }
                    site.store::<E>(x_grads, gates, UPDATE, z_grad);
                    site.store::<E>(x_grads, gates, CANDIDATE, n_grad);
                } else {
                    let sum = Vector::<f32, N>::cast_from(stored[SAVED_SUMS]);
                    let sum_grad = if comptime!(cell == Cell::Relu) {
                        select_many(zero.less_than(&sum), grad, zero)
                    } else {
                        let h = tanh(sum);
                        grad * (one - h * h)
                    };
                    board.keep(carried, column, site.choose(zero, state_grad));
                    board.post(new, column, site.choose(sum_grad, zero));
                    site.store::<E>(x_grads, gates, 0usize, sum_grad);
                }
            }
        }
        board.barrier(comptime!(gates - late_gates));

        if comptime!(cell == Cell::GruResetBefore) {
            let stage = comptime!(Stage { first_gate: CANDIDATE, end_gate: gates, plane_step: 1 });
            for round in 0..blueprint.rounds {
                let column = seat.column(round);
                let site = group.at_step(step, column);
                let h = site.load::<E>(saved, vectors, SAVED_STATE);
                let sum = site.load::<E>(saved, vectors, SAVED_SUMS + RESET);
                let products = weights.products(packed, &board, new, column, later_step, stage);
                if seat.leads() {
                    let r = sigmoid::<N>(Vector::cast_from(sum), blueprint.approximate);
                    let passed = products[CANDIDATE] * r;
                    let r_grad = passed * (one - r) * Vector::cast_from(h);
                    let state_grad = board.get(carried, column) + site.choose(passed, zero);
                    board.keep(carried, column, state_grad);
                    board.post(new + RESET, column, site.choose(r_grad, zero));
                    site.store::<E>(x_grads, gates, RESET, r_grad);
                }
            }
            board.barrier(late_gates);
        }
    }

    if seat.leads() {
        for round in 0..blueprint.rounds {
            let column = seat.column(round);
            group.at_ends(column).store::<f32>(state_grads, 1usize, 0usize, board.get(carried, column));
        }
    }
}
