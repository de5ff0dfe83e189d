//! The gradients of one block of a steep chunk's key-sized vectors.

use cubecl::prelude::*;

use super::level::{END, LEVELS, Level, PAIR_LEVELS, SIDES, START, load};
use crate::kernels::{
    chunked::{
        geometry::Geometry,
        vector_decay::{
            gradients::{CARRIED, CORRECTIONS, Inputs, OUTPUT_GRAD, STATE, STATE_GRAD, VALUES},
            vectors::{B, K, R, Vectors},
        },
    },
    tile::{Fragment, Launch, Rows, Space, TILE, Triangle, VECTOR, Words, plain, rolled, transposed},
};

// These take the place of the value-sized tiles. Each pair is for this side, then the other.
const SCORE_GRADS: u32 = CORRECTIONS;
const SCALED: u32 = SCORE_GRADS + 2 * TILE;
const TERMS: u32 = SCALED + 2 * TILE;

const DECAYS: u32 = CARRIED + VECTOR;
pub const BYTES: u32 = DECAYS + VECTOR;

/// Adds the gradient of the scores of one side's rows against one side's columns. A row reads the
/// columns before it, and is read by those after it.
#[cube]
fn add_score_grads(space: &Space, sum: &mut Fragment, rows: u32, columns: u32) {
    let mut reading =
        space.product(plain(OUTPUT_GRAD + rows * TILE), transposed(CORRECTIONS + columns * TILE), 1u32);
    reading.keep(Triangle::StrictLower);
    sum.add(&reading);
    let mut writing =
        space.product(plain(CORRECTIONS + rows * TILE), transposed(OUTPUT_GRAD + columns * TILE), 1u32);
    writing.keep(Triangle::StrictUpper);
    sum.add(&writing);
}

/// Takes a side's gradients through every level, and adds that of the log-decays to `w`.
///
/// `reader` and `writer` come as the gradients of the vectors that meet the states, with their
/// decays, and leave as those of the vectors themselves.
#[cube]
fn pass_levels(space: &Space, side: u32, reader: &mut Fragment, writer: &mut Fragment, w: &mut Fragment) {
    for done in 0..rolled(LEVELS) {
        let index = END - done;
        let level = Level::new(index);
        // This side comes last, as its factors are needed again.
        let mut factors = space.filled(0.0f32);
        for turn in u32::cast_from(index >= PAIR_LEVELS)..SIDES {
            let other = 1 - turn;
            factors.assign(&level.factors(space, side ^ other));
            level.put(space, side ^ other, &factors, SCALED + other * TILE);
        }
        space.barrier();

        let mut grad = space.filled(0.0f32);
        if index == END {
            grad.assign(&*writer);
            writer.fill(0.0f32);
        } else if index == START {
            grad.assign(&*reader);
            reader.fill(0.0f32);
        } else {
            for other in 0..rolled(SIDES) {
                let score_grads = space.get(SCORE_GRADS + other * TILE).band_operand(level.pairs());
                space.add_register_product(&mut grad, &score_grads, plain(SCALED + other * TILE));
            }
        }
        let mut terms = space.get(SCALED);
        terms.multiply(&grad);
        space.put(TERMS, &terms);
        grad.multiply(&factors);
        reader.add_scaled(&grad, level.readers());
        writer.add_scaled(&grad, level.writers());
        space.barrier();
        level.add_by_step(space, side, w, TERMS);
    }
}

/// Takes the steep chunks, one side at a time, since the registers cannot hold both.
///
/// A log-decay's gradient adds only the terms that it scales, so nothing in it has to cancel.
#[cube(launch_unchecked)]
pub fn gradients_steep(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    decays: &[Words],
    mut grads: Vectors,
) {
    let space = Space::open(launch, BYTES);
    let (item, key_block) = (CUBE_POS as u32 / geometry.key_blocks, CUBE_POS as u32 % geometry.key_blocks);
    if inputs.steep.flag(item) == 0 {
        terminate!();
    }
    let (chunk, head) = (geometry.chunk(item / geometry.heads), item % geometry.heads);
    let region = chunk.region(head, key_block);
    space.fetch_vectors(decays, CUBE_POS as u32, DECAYS, 1u32);
    load(&space, &inputs.vectors, region);

    let mut w = space.filled(0.0f32);
    // Each key's part of the loss through what is left of the start state.
    let mut carried = Rows::new(0.0f32);
    // The gradients of each token's scores against itself.
    let mut own_rb = Rows::new(0.0f32);
    let mut own_rk = Rows::new(0.0f32);
    for side in 0..rolled(SIDES) {
        let mut reader = space.filled(0.0f32);
        let mut writer = space.filled(0.0f32);
        let mut within = space.filled(0.0f32);
        let mut across = space.filled(0.0f32);
        for block in 0..geometry.value_blocks {
            space.rendezvous();
            inputs.fetch(&space, &geometry, chunk, head, key_block, block);
            space.await_copies(0u32);
            space.barrier();
            space.add_product(&mut reader, plain(OUTPUT_GRAD + side * TILE), transposed(STATE));
            space.add_product(&mut writer, plain(CORRECTIONS + side * TILE), transposed(STATE_GRAD));
            add_score_grads(&space, &mut within, side, side);
            add_score_grads(&space, &mut across, side, 1 - side);
            if side == 0 {
                carried += space.get(STATE).row_dots(&space.get(STATE_GRAD));
                let output_grad = space.get(OUTPUT_GRAD);
                own_rb += output_grad.row_dots(&space.get(CORRECTIONS));
                own_rk += output_grad.row_dots(&space.get(VALUES));
            }
        }
        space.rendezvous();
        space.put(SCORE_GRADS, &within);
        space.put(SCORE_GRADS + TILE, &across);
        pass_levels(&space, side, &mut reader, &mut writer, &mut w);

        let (rb, rk) = (space.sum_rows(own_rb), space.sum_rows(own_rk));
        writer.add_scaled(&space.get(R * TILE), if side == 0 { rb } else { rk });
        if side == 0 {
            reader.add_scaled(&space.get(B * TILE), rb);
            reader.add_scaled(&space.get(K * TILE), rk);
            grads.r.emit(&space, region, &reader, SCORE_GRADS);
            grads.b.emit(&space, region, &writer, SCORE_GRADS);
        } else {
            grads.a.emit(&space, region, &reader, SCORE_GRADS);
            grads.k.emit(&space, region, &writer, SCORE_GRADS);
        }
    }
    space.set_rows(CARRIED, space.sum_rows(carried) * space.rows(DECAYS));
    space.rendezvous();
    w.add_columns(&space.columns(CARRIED));
    grads.w.write(region, &w);
}
