//! The forward and the gradients, with a cube for each block of each head.

use cubecl::prelude::*;

use super::heads::{Heads, Sums, overlaps};
use crate::{
    attention::{Blocks, Input, LEAST_SCORE, Side, Sizes, Tokens},
    common::gpu::{
        quad::{QUAD_BYTES, Quad},
        register_tile::{self, ROWS, SIDE_QUADS, STAGE_QUADS, UNITS, column_quad, row_quad},
    },
};

/// The units that share a quad of columns.
const SHARERS: usize = UNITS / SIDE_QUADS;
pub const SHARED_BYTES: usize = register_tile::SHARED_BYTES + UNITS * QUAD_BYTES;

/// `values` in this unit's row `i`, but `otherwise` past the met tokens and where the key follows the query.
#[cube]
fn masked(values: Quad, otherwise: f32, i: usize, met: Tokens, own: Tokens, #[comptime] side: Side) -> Quad {
    let row = (4 * row_quad() + i) as u32;
    let mut result = values;
    #[unroll]
    for j in 0..4usize {
        let (theirs, ours) = (met.position + row, own.position + (4 * column_quad() + j) as u32);
        let is_seen = if comptime![side == Side::Queries] { theirs <= ours } else { ours <= theirs };
        result.insert(j, select(is_seen && row < met.count, values.extract(j), otherwise));
    }
    result
}

/// Shows a value to the units that share this one's columns, at `shares[sharer × SIDE_QUADS + column_quad]`.
#[cube]
fn share(shares: &mut Shared<[Quad]>, value: Quad) {
    shares[4 * row_quad() / ROWS * SIDE_QUADS + column_quad()] = value;
    sync_cube();
}

#[cube(launch_unchecked)]
pub fn attend<E: Float>(
    blocks: &Blocks,
    sizes: &Sizes,
    q: &Heads<E>,
    k: &Heads<E>,
    v: &Heads<E>,
    y: &mut [E],
    logsumexps: &mut [f32],
    #[comptime] parts: usize,
    #[define(E)] _dtype: ElemType,
) {
    let (index, head) = (CUBE_POS as u32 / sizes.query_heads, CUBE_POS as u32 % sizes.query_heads);
    if index >= blocks.count {
        terminate!();
    }
    let (block, side) = (blocks.block(index), comptime![Side::Queries]);
    let own = block.own(head, side);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let mut shares = Shared::<[Quad]>::new_slice(UNITS);
    let mut sums = Sums::zeros(parts);
    let mut largest = Quad::new(LEAST_SCORE);
    // Over this unit's rows alone, until the end.
    let mut total = Quad::new(0.0f32);
    for meeting in 0..block.meetings(sizes.group, side) {
        let met = block.met(meeting, head, sizes.group, side);
        let mut weights = overlaps::<E>(&mut stage, k, met, q, own);
        let mut next = largest;
        #[unroll]
        for i in 0..ROWS {
            weights.rows[i] =
                masked(weights.rows[i] * Quad::new(sizes.scale), LEAST_SCORE, i, met, own, side);
            next = next.max(weights.rows[i]);
        }
        share(&mut shares, next);
        #[unroll]
        for sharer in 0..SHARERS {
            next = next.max(shares[sharer * SIDE_QUADS + column_quad()]);
        }
        let kept = (largest - next).exp();
        largest = next;
        total *= kept;
        #[unroll]
        for i in 0..ROWS {
            weights.rows[i] = (weights.rows[i] - largest).exp();
            total += weights.rows[i];
        }
        sums.scale(kept);
        sums.add::<E>(&mut stage, &weights, v, met);
    }

    share(&mut shares, total);
    total = Quad::new(0.0f32);
    #[unroll]
    for sharer in 0..SHARERS {
        total += shares[sharer * SIDE_QUADS + column_quad()];
    }
    sums.scale(Quad::new(1.0f32) / total);
    sums.store::<E>(y, own, sizes.query_heads, sizes.size);
    #[unroll]
    for j in 0..4usize {
        let query = (4 * column_quad() + j) as u32;
        if row_quad() == 0 && query < own.count {
            logsumexps[sizes.query_row(own, query)] = largest.extract(j) + total.extract(j).ln();
        }
    }
}

/// One side's tensors: the queries and the outputs' gradients, or the keys and the values.
#[derive(CubeLaunch, CubeType)]
pub struct Pair<E: Float> {
    scored: Heads<E>,
    weighted: Heads<E>,
}

/// One field of the summaries, for the queries of this unit's row `i`.
#[cube]
fn summary(
    summaries: &[f32],
    sizes: &Sizes,
    #[comptime] field: usize,
    i: usize,
    met: Tokens,
    own: Tokens,
    #[comptime] side: Side,
) -> Quad {
    let mut quad = Quad::new(0.0f32);
    if comptime![side == Side::Queries] {
        #[unroll]
        for j in 0..4usize {
            quad.insert(j, summaries[2 * sizes.query_row(own, (4 * column_quad() + j) as u32) + field]);
        }
    } else {
        quad = Quad::new(summaries[2 * sizes.query_row(met, (4 * row_quad() + i) as u32) + field]);
    }
    quad
}

#[cube(launch_unchecked)]
pub fn differentiate<E: Float>(
    blocks: &Blocks,
    sizes: &Sizes,
    owners: &Pair<E>,
    others: &Pair<E>,
    summaries: &[f32],
    grad: &mut [E],
    #[comptime] input: Input,
    #[comptime] parts: usize,
    #[define(E)] _dtype: ElemType,
) {
    let side = comptime![input.side()];
    let heads = sizes.heads(side);
    let (index, head) = (CUBE_POS as u32 / heads, CUBE_POS as u32 % heads);
    if index >= blocks.count {
        terminate!();
    }
    let block = blocks.block(index);
    let own = block.own(head, side);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let mut sums = Sums::zeros(parts);
    for meeting in 0..block.meetings(sizes.group, side) {
        let met = block.met(meeting, head, sizes.group, side);
        let mut weights = overlaps::<E>(&mut stage, &others.scored, met, &owners.scored, own);
        #[unroll]
        for i in 0..ROWS {
            let logsumexp = summary(summaries, sizes, 0usize, i, met, own, side);
            let scores = weights.rows[i] * Quad::new(sizes.scale) - logsumexp;
            weights.rows[i] = masked(scores, LEAST_SCORE, i, met, own, side).exp();
        }
        if comptime![input == Input::Values] {
            sums.add::<E>(&mut stage, &weights, &others.weighted, met);
        } else {
            let weight_grads = overlaps::<E>(&mut stage, &others.weighted, met, &owners.weighted, own);
            #[unroll]
            for i in 0..ROWS {
                weights.rows[i] *=
                    weight_grads.rows[i] - summary(summaries, sizes, 1usize, i, met, own, side);
            }
            sums.add::<E>(&mut stage, &weights, &others.scored, met);
        }
    }
    if comptime![input != Input::Values] {
        sums.scale(Quad::new(sizes.scale));
    }
    sums.store::<E>(grad, own, heads, sizes.size);
}

/// The units that share a query in [`summarise`].
pub const LANES: u32 = 16;

/// See [`Problem::summaries`](crate::attention::Problem::summaries).
#[cube(launch_unchecked)]
pub fn summarise<E: Float>(
    y: &Heads<E>,
    y_grad: &Heads<E>,
    logsumexps: &[f32],
    summaries: &mut [f32],
    rows: u32,
    heads: u32,
    #[define(E)] _dtype: ElemType,
) {
    let row = CUBE_POS as u32 * comptime![UNITS as u32 / LANES] + UNIT_POS / LANES;
    let mut sum = 0.0f32;
    if row < rows {
        for channel in range_stepped(UNIT_POS % LANES, y.size, LANES) {
            sum += y.at(row / heads, row % heads, channel) * y_grad.at(row / heads, row % heads, channel);
        }
    }
    let mut shares = Shared::<[f32]>::new_slice(UNITS);
    shares[UNIT_POS as usize] = sum;
    sync_cube();
    if row < rows && UNIT_POS.is_multiple_of(LANES) {
        for lane in 1..LANES {
            sum += shares[(UNIT_POS + lane) as usize];
        }
        summaries[2 * row as usize] = logsumexps[row as usize];
        summaries[2 * row as usize + 1] = sum;
    }
}
