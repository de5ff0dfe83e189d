//! The gradients of the queries and the keys, and the part of the gates' gradients that flows through the
//! states.

use cubecl::prelude::*;

use super::{scratch::*, site::Site, view::*};
use crate::{
    common::gpu::{chunks::Chunks, register_tile::*},
    recurrence::portable::layout::*,
};

/// Replaces `keys` with their gradients. A cube takes a tile of one chunk's keys, for every head that
/// reads them. The squares hold the gradients of the overlaps.
#[cube(launch_unchecked)]
pub fn find_key_grads<E: Float>(
    chunks: &Chunks,
    keys: &mut [Quad],
    scratch: &mut [Quad],
    values: &[Vector<E, Const<4>>],
    output_grads: &[Vector<E, Const<4>>],
    trace: &[Quad],
    grad_trace: &[Quad],
    sizes: &Sizes,
    places: &Places,
    #[comptime] form: Form,
    #[define(E)] _dtype: ElemType,
) {
    let (task, key_tile) = (CUBE_POS / places.key_tiles, CUBE_POS % places.key_tiles);
    let (index, key_head) = (task / sizes.key_heads, task % sizes.key_heads);
    if index >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, index);
    let own_queries = site.keys(sizes, key_head, QUERY, key_tile * SIDE_QUADS);
    let own_keys = site.keys(sizes, key_head, KEY, key_tile * SIDE_QUADS);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let mut query_grads = Tile::zeros();
    let mut key_grads = Tile::zeros();

    for member in 0..sizes.heads / sizes.key_heads {
        let head = sizes.member(key_head, member);
        let planes = places.planes(sizes, site.index, head);
        let state = site.state(sizes, head, key_tile * SIDE, 0usize);
        let tokens = site.values(sizes, 0usize, head, 0usize);
        let probes = site.values(sizes, sizes.first_probe, head, 0usize);

        let mut entered = Array::<Quad>::new(BLOCKS);
        let mut part = Tile::zeros();
        add_rows_by_rows::<E, f32>(&mut part, &mut stage, output_grads, &tokens, trace, &state);
        add_row_dots(&mut entered, &part, &*keys, &own_queries);
        add_weighted(&mut query_grads, &part, &*scratch, planes, Weights::Entering);
        if comptime!(form.has_probe()) {
            let mut part = Tile::zeros();
            add_rows_by_rows::<f32, f32>(&mut part, &mut stage, grad_trace, &probes, trace, &state);
            add_row_dots(&mut entered, &part, &*keys, &own_keys);
            add_weighted(&mut key_grads, &part, &*scratch, planes, Weights::Entering);
        }
        share(&entered, &mut stage, scratch, planes + places.tile_plane(key_tile, ENTERED));

        let mut exited = Array::<Quad>::new(BLOCKS);
        let mut part = Tile::zeros();
        if comptime!(form.has_probe()) {
            add_rows_by_rows::<f32, f32>(&mut part, &mut stage, trace, &probes, grad_trace, &state);
        } else {
            add_rows_by_rows::<E, f32>(&mut part, &mut stage, values, &tokens, grad_trace, &state);
        }
        add_row_dots(&mut exited, &part, &*keys, &own_keys);
        add_weighted(&mut key_grads, &part, &*scratch, planes, Weights::Exiting);
        share(&exited, &mut stage, scratch, planes + places.tile_plane(key_tile, EXITED));

        // An empty chunk has no saved states. That is harmless, as it has no gates to take this gradient.
        let mut crossed = Array::<Quad>::new(BLOCKS);
        for first in range_stepped(0usize, state.quads, SIDE_QUADS) {
            for i in 0..ROWS {
                let (row, quad) = (4 * row_quad() + i, first + column_quad());
                crossed[0] += state.get::<f32>(trace, row, quad) * state.get::<f32>(grad_trace, row, quad);
            }
        }
        share(&crossed, &mut stage, scratch, planes + places.tile_plane(key_tile, CROSSED));
    }

    for read in 0..places.reads {
        let square = site.square(sizes, places, key_head, read);
        let readers = site.keys(sizes, key_head, read, key_tile * SIDE_QUADS);
        add_causal(&mut key_grads, &mut stage, &*scratch, &square, &*keys, &readers, Terms::Down);
        let mut part = Tile::zeros();
        add_causal(&mut part, &mut stage, &*scratch, &square, &*keys, &own_keys, Terms::Across);
        #[unroll]
        for i in 0..ROWS {
            if read == QUERY {
                query_grads.rows[i] += part.rows[i];
            } else {
                key_grads.rows[i] += part.rows[i];
            }
        }
    }
    sync_storage();
    own_queries.store::<f32>(keys, &query_grads);
    own_keys.store::<f32>(keys, &key_grads);
}

/// Adds the product of a square, or with [`Terms::Down`] its transpose, and `own_keys`.
#[cube]
fn add_causal(
    tile: &mut Tile,
    stage: &mut Shared<[Quad]>,
    scratch: &[Quad],
    square: &View,
    keys: &[Quad],
    own_keys: &View,
    #[comptime] terms: Terms,
) {
    let recipe = comptime!(Recipe(terms, Weights::Causal, Terms::Down));
    add_product::<f32, f32>(tile, stage, scratch, square, keys, own_keys, scratch, 0usize, recipe);
}

#[cube]
fn add_weighted(
    total: &mut Tile,
    part: &Tile,
    scratch: &[Quad],
    planes: usize,
    #[comptime] weights: Weights,
) {
    #[unroll]
    for block in 0..BLOCKS {
        let factors = row_weights(scratch, planes, row_quad() + block, weights);
        #[unroll]
        for i in 0..4usize {
            let row = comptime!(4 * block + i);
            total.rows[row] = add_scaled(total.rows[row], factors.extract(i), part.rows[row]);
        }
    }
}

/// Adds this unit's part of the dot product of each row of `tile` with the same row of `own_keys`.
#[cube]
fn add_row_dots(sums: &mut Array<Quad>, tile: &Tile, keys: &[Quad], own_keys: &View) {
    #[unroll]
    for block in 0..BLOCKS {
        let mut dots = Quad::new(0.0f32);
        #[unroll]
        for i in 0..4usize {
            let row = comptime!(4 * block + i);
            dots.insert(i, (tile.rows[row] * own_keys.own::<f32>(keys, row)).vector_sum());
        }
        sums[block] += dots;
    }
}

/// Adds up the `sums` of the units that share rows, into the plane at `target`.
#[cube]
fn share(sums: &Array<Quad>, stage: &mut Shared<[Quad]>, scratch: &mut [Quad], target: usize) {
    sync_cube();
    #[unroll]
    for block in 0..BLOCKS {
        stage[column_quad() * PITCH + row_quad() + block] = sums[block];
    }
    sync_cube();
    let own = UNIT_POS as usize;
    if own < PLANE {
        let mut total = stage[own];
        for column in 1..SIDE_QUADS {
            total += stage[column * PITCH + own];
        }
        scratch[target + own] = total;
    }
}
