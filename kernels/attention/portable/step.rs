//! One new token against its cache. A cube takes a segment of the keys for four query heads that share
//! them, and a second kernel joins the segments in order.

use cubecl::prelude::*;

use super::heads::Heads;
use crate::{
    attention::{BLOCK, Blocks, LEAST_SCORE, Side, Sizes},
    common::gpu::quad::{QUAD_BYTES, Quad, add_scaled},
};

/// One for each channel of the largest head.
pub const UNITS: usize = 256;
/// A sequence's segments follow from its own length, so its neighbours change none of its bits.
pub const MOST_SEGMENTS: u32 = 128;
/// The units that share a key's dot products. They read a whole sector together.
const LANES: u32 = 8;
const KEYS_AT_ONCE: u32 = UNITS as u32 / LANES;
/// The loads of keys, or of values, that each unit keeps in flight.
const BATCH: usize = 32;
const SHARES: usize = (BLOCK * LANES) as usize;
pub const SHARED_BYTES: usize = (UNITS + SHARES + 2 * BLOCK as usize) * QUAD_BYTES;
/// What a segment leaves after its sums: its largest score, and `Σ exp(score − largest)`.
pub const TAIL: u32 = 2;

#[cube]
fn blocks_in_segment(keys: u32) -> u32 {
    keys.div_ceil(BLOCK).div_ceil(MOST_SEGMENTS)
}

/// Where a segment's results start. Every query has room for `segments` of them.
#[cube]
fn slot(sizes: &Sizes, index: u32, head: u32, segments: u32, segment: u32) -> u32 {
    ((index * sizes.query_heads + head) * segments + segment) * (sizes.size + TAIL)
}

#[cube(launch_unchecked)]
pub fn attend_to_segment<E: Float>(
    blocks: &Blocks,
    sizes: &Sizes,
    q: &Heads<E>,
    k: &Heads<E>,
    v: &Heads<E>,
    partials: &mut [f32],
    segments: u32,
    #[define(E)] _dtype: ElemType,
) {
    let (quads, key_heads) = (sizes.group.div_ceil(4u32), sizes.query_heads / sizes.group);
    let (first_member, rest) = (CUBE_POS as u32 % quads * 4, CUBE_POS as u32 / quads);
    let (first_head, segment) = (rest % key_heads * sizes.group + first_member, rest / key_heads % segments);
    let index = rest / key_heads / segments;
    if index >= blocks.count {
        terminate!();
    }
    let (block, side) = (blocks.block(index), comptime![Side::Queries]);
    let (members, channel) = (sizes.group - first_member, UNIT_POS.min(sizes.size - 1));
    let mut queries = Shared::<[Quad]>::new_slice(UNITS);
    let mut shares = Shared::<[Quad]>::new_slice(SHARES);
    let mut scores = Shared::<[Quad]>::new_slice(BLOCK as usize);
    let mut weights = Shared::<[Quad]>::new_slice(BLOCK as usize);
    let mut query = Quad::new(0.0f32);
    #[unroll]
    for member in 0..4usize {
        query.insert(member, q.at(block.first_query, first_head + (members - 1).min(member as u32), channel));
    }
    queries[UNIT_POS as usize] = query;

    let mut largest = Quad::new(LEAST_SCORE);
    let mut total = Quad::new(0.0f32);
    let mut sum = Quad::new(0.0f32);
    let length = blocks_in_segment(block.keys);
    for meeting in segment * length..((segment + 1) * length).min(block.meetings(sizes.group, side)) {
        let met = block.met(meeting, first_head, sizes.group, side);
        sync_cube();
        let mut upper = Quad::new(0.0f32);
        let mut lower = Quad::new(0.0f32);
        let mut loaded = Array::<f32>::new(BATCH);
        for first in range_stepped(UNIT_POS % LANES, sizes.size, comptime![BATCH as u32 / 2 * LANES]) {
            #[unroll]
            for i in 0..BATCH {
                let key = UNIT_POS / LANES + comptime![i as u32 % 2 * KEYS_AT_ONCE];
                loaded[i] = k.within(met, key, first + comptime![i as u32 / 2 * LANES]);
            }
            #[unroll]
            for i in 0..comptime![BATCH / 2] {
                let factors = queries[(first + comptime![i as u32 * LANES]) as usize];
                upper = add_scaled(upper, loaded[comptime![2 * i]], factors);
                lower = add_scaled(lower, loaded[comptime![2 * i + 1]], factors);
            }
        }
        shares[UNIT_POS as usize] = upper;
        shares[UNIT_POS as usize + UNITS] = lower;
        sync_cube();
        let mut score = Quad::new(0.0f32);
        if UNIT_POS < met.count {
            for lane in 0..LANES {
                score += shares[(UNIT_POS * LANES + lane) as usize];
            }
            score *= Quad::new(sizes.scale);
            scores[UNIT_POS as usize] = score;
        }
        sync_cube();
        let mut next = largest;
        for key in 0..met.count {
            next = next.max(scores[key as usize]);
        }
        if UNIT_POS < BLOCK {
            weights[UNIT_POS as usize] =
                select(UNIT_POS < met.count, (score - next).exp(), Quad::new(0.0f32));
        }
        let kept = (largest - next).exp();
        largest = next;
        total *= kept;
        sum *= kept;
        sync_cube();
        for first in range_stepped(0u32, met.count, comptime![BATCH as u32]) {
            #[unroll]
            for i in 0..BATCH {
                loaded[i] = v.within(met, first + comptime![i as u32], channel);
            }
            #[unroll]
            for i in 0..BATCH {
                let weight = weights[first as usize + i];
                total += weight;
                sum = add_scaled(sum, loaded[i], weight);
            }
        }
    }

    #[unroll]
    for member in 0..4usize {
        if members > member as u32 && UNIT_POS < sizes.size {
            let start = slot(sizes, index, first_head + member as u32, segments, segment);
            partials[(start + UNIT_POS) as usize] = sum.extract(member);
            if UNIT_POS == 0 {
                partials[(start + sizes.size) as usize] = largest.extract(member);
                partials[(start + sizes.size + 1) as usize] = total.extract(member);
            }
        }
    }
}

#[cube(launch_unchecked)]
pub fn join_segments<E: Float>(
    blocks: &Blocks,
    sizes: &Sizes,
    partials: &[f32],
    y: &mut [E],
    logsumexps: &mut [f32],
    segments: u32,
    #[define(E)] _dtype: ElemType,
) {
    let (index, head) = (CUBE_POS as u32 / sizes.query_heads, CUBE_POS as u32 % sizes.query_heads);
    if index >= blocks.count || UNIT_POS >= sizes.size {
        terminate!();
    }
    let block = blocks.block(index);
    let count = block.keys.div_ceil(BLOCK).div_ceil(blocks_in_segment(block.keys));
    let mut largest = LEAST_SCORE.runtime();
    for segment in 0..count {
        largest = largest.max(partials[(slot(sizes, index, head, segments, segment) + sizes.size) as usize]);
    }
    let mut total = 0.0f32;
    let mut sum = 0.0f32;
    for segment in 0..count {
        let start = slot(sizes, index, head, segments, segment);
        let kept = (partials[(start + sizes.size) as usize] - largest).exp();
        total += kept * partials[(start + sizes.size + 1) as usize];
        sum += kept * partials[(start + UNIT_POS) as usize];
    }
    let row = block.first_query * sizes.query_heads + head;
    y[(row * sizes.size + UNIT_POS) as usize] = E::cast_from(sum / total);
    if UNIT_POS == 0 {
        logsumexps[row as usize] = largest + total.ln();
    }
}
