//! Walks a group of sequences from their first steps to their last.
//!
//! Each step asks for its inputs before it multiplies, which hides the wait for them.

use cubecl::prelude::*;

use super::{
    blueprint::{Blueprint, SAVED_Q, SAVED_STATE, SAVED_SUMS},
    board::{Board, Spill},
    group::{Group, Leg},
    seat::Seat,
    weights::{Stage, Weights},
};
use crate::kernels::{
    Cell,
    cell::{CANDIDATE, RESET, UPDATE},
    formula::{Unary, gpu::unary},
    portable::{Chunks, sigmoid},
    tile::Words,
};

/// The board's first two planes hold the state in turn. These are for a reset before the product.
const RESET_STATE: usize = 2;
const KEPT_UPDATE: usize = 3;

#[cube]
pub fn tanh<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    unary(Unary::Tanh, x, false)
}

#[cube]
fn blend<N: Size>(z: Vector<f32, N>, n: Vector<f32, N>, h: Vector<f32, N>) -> Vector<f32, N> {
    fma(z, h, (Vector::new(1.0f32) - z) * n)
}

/// `states` holds the states before the leg, and receives those after it.
#[cube(launch_unchecked)]
pub fn walk_forward<E: Float, N: Size>(
    chunks: &Chunks,
    leg: &Leg,
    spill: Spill<N>,
    packed: &[Words],
    states: &mut [f32],
    xs: &[E],
    ys: &mut [E],
    saved: &mut [E],
    saves: u32,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _dtype: ElemType,
) {
    let (cell, gates, vectors) = comptime!((blueprint.cell, blueprint.gates(), blueprint.saved_vectors()));
    let direct = comptime!(Stage { first_gate: 0, end_gate: cell.direct_gates(), plane_step: 0 });
    let (group, seat) = (Group::<N>::open(chunks, leg, blueprint.cubes), Seat::new(blueprint));
    let mut board = Board::<N>::open(spill, comptime!(blueprint.forward_planes()), blueprint);
    let mut weights = Weights::<N>::open(packed, group.direction, seat, blueprint);
    if seat.leads() {
        for round in 0..blueprint.rounds {
            let column = seat.column(round);
            board.post(0usize, column, group.at_ends(column).state(&*states, leg.has_state));
        }
    }
    board.barrier(1usize);

    for count in 0..group.steps {
        let (step, old, new) = (leg.first_step + count, count % 2, 1 - count % 2);
        for round in 0..blueprint.rounds {
            let column = seat.column(round);
            let site = group.at_step(step, column);
            let mut x = Array::<Vector<E, N>>::new(gates);
            let mut biases = Array::<f32>::new(gates);
            if seat.leads() {
                #[unroll]
                for gate in 0..comptime!(direct.end_gate) {
                    x[gate] = site.load::<E>(xs, gates, gate);
                    biases[gate] = weights.bias(packed, gate, column);
                }
            }
            if blueprint.prefetches && seat.split == blueprint.splits - 1 {
                group.at_step(step + 2, column).prefetch::<E>(xs, gates);
            }
            let mut q = weights.products(packed, &board, old, column, step, direct);
            if seat.leads() {
                let mut sums = Array::<Vector<f32, N>>::new(gates);
                #[unroll]
                for gate in 0..comptime!(direct.end_gate) {
                    q[gate] += Vector::new(biases[gate]);
                    sums[gate] = Vector::cast_from(x[gate]) + q[gate];
                }

                let h = board.get(old, column);
                let mut next = h;
                if comptime!(cell == Cell::Tanh) {
                    next = tanh(sums[0usize]);
                } else if comptime!(cell == Cell::Relu) {
                    // `max` would hide a NaN.
                    let zero = Vector::new(0.0f32);
                    next = select_many(sums[0usize].less_than(&zero), zero, sums[0usize]);
                } else {
                    let r = sigmoid(sums[RESET], blueprint.approximate);
                    let z = sigmoid(sums[UPDATE], blueprint.approximate);
                    if comptime!(cell == Cell::Gru) {
                        sums[CANDIDATE] = fma(r, q[CANDIDATE], Vector::cast_from(x[CANDIDATE]));
                        next = blend(z, tanh(sums[CANDIDATE]), h);
                    } else {
                        board.post(RESET_STATE, column, site.choose(r * h, Vector::new(0.0f32)));
                        board.keep(KEPT_UPDATE, column, z);
                    }
                }
                if comptime!(cell != Cell::GruResetBefore) {
                    board.post(new, column, site.choose(next, h));
                    site.store::<E>(ys, 1usize, 0usize, next);
                }
                if saves != 0 {
                    site.store::<E>(saved, vectors, SAVED_STATE, h);
                    #[unroll]
                    for gate in 0..comptime!(direct.end_gate) {
                        site.store::<E>(saved, vectors, SAVED_SUMS + gate, sums[gate]);
                    }
                    if comptime!(cell == Cell::Gru) {
                        site.store::<E>(saved, vectors, SAVED_Q, q[CANDIDATE]);
                    }
                }
            }
        }
        board.barrier(1usize);

        if comptime!(cell == Cell::GruResetBefore) {
            let stage = comptime!(Stage { first_gate: CANDIDATE, end_gate: gates, plane_step: 0 });
            for round in 0..blueprint.rounds {
                let column = seat.column(round);
                let site = group.at_step(step, column);
                let (x, bias) =
                    (site.load::<E>(xs, gates, CANDIDATE), weights.bias(packed, CANDIDATE, column));
                let q = weights.products(packed, &board, RESET_STATE, column, step, stage);
                if seat.leads() {
                    let sum = Vector::cast_from(x) + (q[CANDIDATE] + Vector::new(bias));
                    let h = board.get(old, column);
                    let next = blend(board.get(KEPT_UPDATE, column), tanh(sum), h);
                    board.post(new, column, site.choose(next, h));
                    site.store::<E>(ys, 1usize, 0usize, next);
                    if saves != 0 {
                        site.store::<E>(saved, vectors, SAVED_SUMS + CANDIDATE, sum);
                    }
                }
            }
            board.barrier(1usize);
        }
    }

    if seat.leads() {
        for round in 0..blueprint.rounds {
            let column = seat.column(round);
            group.at_ends(column).store::<f32>(states, 1usize, 0usize, board.get(group.steps % 2, column));
        }
    }
}
