//! The vectors that the gradient kernels leave for each chunk and head, and the way from them to the
//! gradients of `dt`, `A` and `D`.
//!
//! An item's first vectors stand for the chunks of its interval. That of an earlier chunk holds what
//! each token reads from it. That of any other holds what each token writes to it, for each unit of `dt`.

use cubecl::prelude::*;

use crate::{
    common::tile::{Launch, Rows, SharedMemory, THREADS, WARPS, lane, pair, warp},
    recurrence::tensor_core::{
        common::{
            geometry::Geometry,
            plan::{LINEAR_INTERVAL, Plan},
        },
        scalar_decay::{
            gates::{self, STRENGTH},
            warp_item::{DecayTerms, WRITE_BYTES, WarpItem, read_vector, sum_vectors, total, write_gate},
        },
    },
};

/// What the pairs within the chunk add to each token's log-decay.
pub const CROSSING: u32 = LINEAR_INTERVAL;
/// Its sum belongs to `D`.
pub const SKIP: u32 = CROSSING + 1;
const PAIR_VECTORS: u32 = SKIP + 1;

/// For each key block: what each token reads from the interval's start state, and what it writes to
/// the end state for each unit of `dt`.
pub const READ: u32 = 0;
pub const WRITTEN: u32 = 1;
const BLOCK_VECTORS: u32 = 2;

/// The items' vectors, and then those of [`carried`].
pub fn vectors(plan: &Plan) -> usize {
    let per_item = PAIR_VECTORS as usize + plan.key_blocks * BLOCK_VECTORS as usize;
    plan.items() * per_item + plan.schedule.intervals * plan.problem.value_heads * plan.key_blocks
}

#[cube]
pub fn first(geometry: &Geometry, item: u32) -> u32 {
    item * (PAIR_VECTORS + geometry.key_blocks * BLOCK_VECTORS)
}

#[cube]
pub fn of_key_block(geometry: &Geometry, item: u32, key_block: u32) -> u32 {
    first(geometry, item) + PAIR_VECTORS + key_block * BLOCK_VECTORS
}

/// A vector for each key block, whose sum passes from an interval's start state to its end state.
#[cube]
pub fn carried(geometry: &Geometry, interval_item: u32) -> u32 {
    first(geometry, geometry.chunks * geometry.heads) + interval_item * geometry.key_blocks
}

#[cube]
fn through_state(geometry: &Geometry, partials: &[f32], item: u32, #[comptime] vector: u32) -> Rows {
    sum_vectors(partials, of_key_block(geometry, item, 0u32) + vector, BLOCK_VECTORS, geometry.key_blocks)
}

/// What an item's tokens read from before the interval's chunk `end`.
#[cube]
fn read_before(geometry: &Geometry, partials: &[f32], item: u32, end: u32) -> Rows {
    through_state(geometry, partials, item, READ) + sum_vectors(partials, first(geometry, item), 1u32, end)
}

/// Writes the gradient of `dt`, and each chunk's share of the gradients of `A` and `D`, in pairs.
#[cube(launch_unchecked)]
pub fn sum(
    launch: Launch,
    geometry: Geometry,
    partials: &[f32],
    gate_vectors: &[f32],
    rates: &[f32],
    shares: &mut [f32],
    strength_grad: &mut [f32],
) {
    let smem = SharedMemory::open(launch, WRITE_BYTES);
    let item = WarpItem::new(&geometry);
    let (place, own) = (geometry.place(item.chunk), first(&geometry, item.index));
    let gate_count = comptime![gates::vectors(false)];

    // What passes over the whole chunk.
    let first_carried = carried(&geometry, geometry.item(place.interval, item.head));
    let mut all = sum_vectors(partials, first_carried, 1u32, geometry.key_blocks);
    for distance in 1..place.before + 1 {
        let writer = item.index - distance * geometry.heads;
        all += through_state(&geometry, partials, writer, WRITTEN)
            * read_vector(gate_vectors, writer * gate_count + STRENGTH);
    }
    for distance in 1..place.after + 1 {
        all += read_before(&geometry, partials, item.index + distance * geometry.heads, place.before);
    }

    let strength = read_vector(gate_vectors, item.index * gate_count + STRENGTH);
    let written_beyond = through_state(&geometry, partials, item.index, WRITTEN)
        + sum_vectors(partials, own + place.before + 1, 1u32, place.after);
    let terms = DecayTerms {
        up_to: read_before(&geometry, partials, item.index, place.before),
        after: written_beyond * strength,
        own: read_vector(partials, own + CROSSING),
        all,
    };
    let (written, skipped) =
        (written_beyond + read_vector(partials, own + place.before), read_vector(partials, own + SKIP));
    let log_decay_grad = terms.sum(&smem);
    let rate = Rows::new(rates[item.head as usize]);
    write_gate(&smem, &geometry, strength_grad, written + log_decay_grad * rate);
    let (rate_grad, skip_grad) = (total(&smem, log_decay_grad * strength), total(&smem, skipped));
    if item.is_own && lane() == 0 {
        shares[(item.index * 2) as usize] = rate_grad;
        shares[(item.index * 2 + 1) as usize] = skip_grad;
    }
}

pub const SUM_BYTES: u32 = WARPS * 8;

/// Adds up the shares that [`sum`] left, with a cube for each head.
#[cube(launch_unchecked)]
pub fn sum_shares(
    launch: Launch,
    geometry: Geometry,
    shares: &[f32],
    rate_grad: &mut [f32],
    skip_grad: &mut [f32],
) {
    let smem = SharedMemory::open(launch, SUM_BYTES);
    let mut sums = Rows::new(0.0f32);
    for chunk in range_stepped(UNIT_POS_X, geometry.chunks, THREADS) {
        let first = (geometry.item(chunk, CUBE_POS as u32) * 2) as usize;
        if geometry.chunk(chunk).tokens > 0 {
            sums += pair(shares[first], shares[first + 1]);
        }
    }
    let sums = smem.sum_lanes(sums, 32u32);
    if lane() == 0 {
        smem.set_float(warp() * 8, sums.extract(0usize));
        smem.set_float(warp() * 8 + 4, sums.extract(1usize));
    }
    smem.rendezvous();
    if UNIT_POS_X == 0 {
        let mut rate = 0.0f32;
        let mut skip = 0.0f32;
        for source in 0..WARPS {
            rate += smem.float(source * 8);
            skip += smem.float(source * 8 + 4);
        }
        rate_grad[CUBE_POS] = rate;
        skip_grad[CUBE_POS] = skip;
    }
}
