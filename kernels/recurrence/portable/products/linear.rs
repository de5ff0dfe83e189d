//! The chunked replacement for the sweep, for [`Form::Linear`]. Its writes do not depend on the state, so all
//! chunks run in parallel, apart from one running sum over them.
//!
//! The backward swaps the queries and the keys, and reverses time.

use cubecl::prelude::*;

use super::{factors::factor, scratch::*, site::Site, view::*};
use crate::{
    common::gpu::{chunks::Chunks, register_tile::*},
    recurrence::portable::layout::*,
};

pub const CARRYING_UNITS: usize = 128;
/// How many chunks' additions a unit has in flight at once.
const BATCH: usize = 8;

/// Fills each key head's square with the overlaps `Q Kᵀ`.
#[cube(launch_unchecked)]
pub fn find_overlaps(chunks: &Chunks, keys: &[Quad], scratch: &mut [Quad], sizes: &Sizes, places: &Places) {
    let (index, key_head) = (CUBE_POS / sizes.key_heads, CUBE_POS % sizes.key_heads);
    if index >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, index);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let tile = overlaps(&mut stage, keys, sizes, &site, key_head, QUERY);
    site.square(sizes, places, key_head, QUERY).store::<f32>(scratch, &tile);
}

/// The dot product of every token's vector in `slot` with every token's key.
#[cube]
pub fn overlaps(
    stage: &mut Shared<[Quad]>,
    keys: &[Quad],
    sizes: &Sizes,
    site: &Site,
    key_head: usize,
    slot: usize,
) -> Tile {
    let (left, right) = (site.keys(sizes, key_head, slot, 0usize), site.keys(sizes, key_head, KEY, 0usize));
    let mut tile = Tile::zeros();
    add_rows_by_rows::<f32, f32>(&mut tile, stage, keys, &left, keys, &right);
    tile
}

/// Writes to `trace` what each chunk adds to the state.
#[cube(launch_unchecked)]
pub fn find_additions<E: Float>(
    chunks: &Chunks,
    keys: &[Quad],
    scratch: &[Quad],
    inputs: &[Vector<E, Const<4>>],
    trace: &mut [Quad],
    sizes: &Sizes,
    places: &Places,
    #[comptime] backward: bool,
    #[define(E)] _dtype: ElemType,
) {
    let task = CUBE_POS / places.value_tiles / places.key_tiles;
    let (index, head) = (task / sizes.heads, task % sizes.heads);
    if index >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, index);
    let key_quad = CUBE_POS / places.value_tiles % places.key_tiles * SIDE_QUADS;
    let value_quad = CUBE_POS % places.value_tiles * SIDE_QUADS;
    let slot = comptime!(if backward { QUERY } else { KEY });
    let weights = comptime!(if backward { Weights::Entering } else { Weights::Exiting });

    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let mut tile = Tile::zeros();
    add_product::<f32, E>(
        &mut tile,
        &mut stage,
        keys,
        &site.keys(sizes, sizes.key_head(head), slot, key_quad),
        inputs,
        &site.values(sizes, 0usize, head, value_quad),
        scratch,
        places.planes(sizes, site.index, head),
        comptime!(Recipe(Terms::Down, weights, Terms::Down)),
    );
    site.state(sizes, head, 4 * key_quad, value_quad).store::<f32>(trace, &tile);
}

/// Replaces each chunk's addition with the state that enters it. A unit takes one quad of a state.
/// `states` holds the start state if `has_state` is set, and receives the final one.
#[cube(launch_unchecked)]
pub fn carry_states(
    chunks: &Chunks,
    scratch: &[Quad],
    states: &mut [Quad],
    trace: &mut [Quad],
    sizes: &Sizes,
    places: &Places,
    has_state: u32,
    backward: u32,
) {
    let own = CUBE_POS * CARRYING_UNITS + UNIT_POS as usize;
    let state_quads = sizes.key_size * sizes.value_quads;
    let (sequence, head) = (own / state_quads / sizes.heads, own / state_quads % sizes.heads);
    if sequence >= chunks.sequences {
        terminate!();
    }
    let span = chunks.span(sequence);
    let count = chunks.chunks_in(&span);
    let mut state = Quad::new(0.0f32);
    if has_state != 0 {
        state = states[own];
    }
    let mut places_in_trace = Array::<usize>::new(BATCH);
    let mut additions = Array::<Quad>::new(BATCH);
    let mut decays = Array::<f32>::new(BATCH);
    for first in range_stepped(0usize, count, BATCH) {
        #[unroll]
        for i in 0..BATCH {
            let step = (first + i).min(count - 1);
            let index = span.first_chunk + select(backward != 0, count - 1 - step, step);
            places_in_trace[i] = sizes.saved_state(index, head, 0usize, 0usize) + own % state_quads;
            additions[i] = trace[places_in_trace[i]];
            let planes = places.planes(sizes, index, head);
            decays[i] = factor(scratch, planes, ENTERING, PLANE - 1).extract(3usize);
        }
        #[unroll]
        for i in 0..BATCH {
            if first + i < count {
                trace[places_in_trace[i]] = state;
                state = add_scaled(additions[i], decays[i], state);
            }
        }
    }
    states[own] = state;
}

/// Computes the outputs: each token's read of the entering state, plus its reads of the chunk's own writes.
#[cube(launch_unchecked)]
pub fn find_outputs<E: Float>(
    chunks: &Chunks,
    keys: &[Quad],
    scratch: &[Quad],
    inputs: &[Vector<E, Const<4>>],
    trace: &[Quad],
    outputs: &mut [Vector<E, Const<4>>],
    sizes: &Sizes,
    places: &Places,
    #[comptime] backward: bool,
    #[define(E)] _dtype: ElemType,
) {
    let task = CUBE_POS / places.value_tiles;
    let (index, head) = (task / sizes.heads, task % sizes.heads);
    if index >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, index);
    let (key_head, planes) = (sizes.key_head(head), places.planes(sizes, site.index, head));
    let value_quad = CUBE_POS % places.value_tiles * SIDE_QUADS;
    let values = site.values(sizes, 0usize, head, value_quad);
    let slot = comptime!(if backward { KEY } else { QUERY });
    let weights = comptime!(if backward { Weights::Exiting } else { Weights::Entering });
    let pair_terms = comptime!(if backward { Terms::Down } else { Terms::Across });

    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let mut tile = Tile::zeros();
    add_product::<f32, f32>(
        &mut tile,
        &mut stage,
        keys,
        &site.keys(sizes, key_head, slot, 0usize),
        trace,
        &site.state(sizes, head, 0usize, value_quad),
        scratch,
        planes,
        comptime!(Recipe(Terms::Across, Weights::One, Terms::Down)),
    );
    let skip = factor(scratch, planes, SKIPS, 0usize).extract(0usize);
    #[unroll]
    for block in 0..BLOCKS {
        let factors = row_weights(scratch, planes, row_quad() + block, weights);
        #[unroll]
        for i in 0..4usize {
            let row = comptime!(4 * block + i);
            let read = tile.rows[row] * Quad::new(factors.extract(i));
            tile.rows[row] = add_scaled(read, skip, values.own::<E>(inputs, row));
        }
    }
    add_product::<f32, E>(
        &mut tile,
        &mut stage,
        scratch,
        &site.square(sizes, places, key_head, QUERY),
        inputs,
        &values,
        scratch,
        planes,
        comptime!(Recipe(pair_terms, Weights::Pairs, Terms::Down)),
    );
    values.store::<E>(outputs, &tile);
}
