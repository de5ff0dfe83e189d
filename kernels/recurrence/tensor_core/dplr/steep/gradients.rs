//! The gradients of one block of a steep chunk's key-sized vectors.

use cubecl::prelude::*;

use super::sides::{SIDES, load};
use crate::{
    common::tile::{
        Fragment, Launch, Rows, SharedMemory, TILE, Triangle, VECTOR, Words, plain, rolled, transposed,
    },
    recurrence::tensor_core::{
        common::{
            geometry::Geometry,
            level::{END, Level, PAIR_LEVELS, START},
        },
        dplr::{
            gradients::{CARRIED, CORRECTIONS, Inputs, OUTPUT_GRAD, STATE, STATE_GRAD, VALUES},
            vectors::{B, K, R, Vectors},
        },
    },
};

const LEVELS: u32 = END + 1;

// These take the place of the value-sized tiles. Each pair is for this side, then the other.
const SCORE_GRADS: u32 = CORRECTIONS;
const SCALED: u32 = SCORE_GRADS + 2 * TILE;
const TERMS: u32 = SCALED + 2 * TILE;

const DECAYS: u32 = CARRIED + VECTOR;
pub const BYTES: u32 = DECAYS + VECTOR;

/// Adds the gradient of the scores of one side's rows against one side's columns. A row reads the
/// columns before it, and is read by those after it.
#[cube]
fn add_score_grads(smem: &SharedMemory, sum: &mut Fragment, rows: u32, columns: u32) {
    let mut reading =
        smem.product(plain(OUTPUT_GRAD + rows * TILE), transposed(CORRECTIONS + columns * TILE), 1u32);
    reading.keep(Triangle::StrictLower);
    sum.add(&reading);
    let mut writing =
        smem.product(plain(CORRECTIONS + rows * TILE), transposed(OUTPUT_GRAD + columns * TILE), 1u32);
    writing.keep(Triangle::StrictUpper);
    sum.add(&writing);
}

/// Takes a side's gradients through every level, and adds that of the log-decays to `w`.
///
/// `reader` and `writer` come as the gradients of the vectors that meet the states, with their
/// decays, and leave as those of the vectors themselves.
#[cube]
fn pass_levels(
    smem: &SharedMemory,
    side: u32,
    reader: &mut Fragment,
    writer: &mut Fragment,
    w: &mut Fragment,
) {
    for done in 0..rolled(LEVELS) {
        let index = END - done;
        let level = Level::new(index);
        // This side comes last, as its factors are needed again.
        let mut factors = smem.filled(0.0f32);
        for turn in u32::cast_from(index >= PAIR_LEVELS)..SIDES {
            let other = 1 - turn;
            factors.assign(&level.factors(smem, side ^ other));
            level.put(smem, side ^ other, &factors, SCALED + other * TILE);
        }
        smem.barrier();

        let mut grad = smem.filled(0.0f32);
        if index == END {
            grad.assign(&*writer);
            writer.fill(0.0f32);
        } else if index == START {
            grad.assign(&*reader);
            reader.fill(0.0f32);
        } else {
            for other in 0..rolled(SIDES) {
                let score_grads = smem.get(SCORE_GRADS + other * TILE).band_operand(level.pairs());
                smem.add_register_product(&mut grad, &score_grads, plain(SCALED + other * TILE));
            }
        }
        let mut terms = smem.get(SCALED);
        terms.multiply(&grad);
        smem.put(TERMS, &terms);
        grad.multiply(&factors);
        reader.add_scaled(&grad, level.readers());
        writer.add_scaled(&grad, level.writers());
        smem.barrier();
        level.add_by_step(smem, side, w, TERMS, 1u32);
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
    let smem = SharedMemory::open(launch, BYTES);
    let (item, key_block) = (CUBE_POS as u32 / geometry.key_blocks, CUBE_POS as u32 % geometry.key_blocks);
    if inputs.steep.flag(item) == 0 {
        terminate!();
    }
    let (chunk, head) = (geometry.own_chunk(item / geometry.heads), item % geometry.heads);
    let region = chunk.region(head, key_block);
    smem.fetch_vectors(decays, CUBE_POS as u32, DECAYS, 1u32);
    load(&smem, &inputs.vectors, region);

    let mut w = smem.filled(0.0f32);
    // Each key's part of the loss through what is left of the start state.
    let mut carried = Rows::new(0.0f32);
    // The gradients of each token's scores against itself.
    let mut own_rb = Rows::new(0.0f32);
    let mut own_rk = Rows::new(0.0f32);
    for side in 0..rolled(SIDES) {
        let mut reader = smem.filled(0.0f32);
        let mut writer = smem.filled(0.0f32);
        let mut within = smem.filled(0.0f32);
        let mut across = smem.filled(0.0f32);
        for block in 0..geometry.value_blocks {
            smem.rendezvous();
            inputs.fetch(&smem, &geometry, chunk, head, key_block, block);
            smem.await_copies(0u32);
            smem.barrier();
            smem.add_product(&mut reader, plain(OUTPUT_GRAD + side * TILE), transposed(STATE));
            smem.add_product(&mut writer, plain(CORRECTIONS + side * TILE), transposed(STATE_GRAD));
            add_score_grads(&smem, &mut within, side, side);
            add_score_grads(&smem, &mut across, side, 1 - side);
            if side == 0 {
                carried += smem.get(STATE).row_dots(&smem.get(STATE_GRAD));
                let output_grad = smem.get(OUTPUT_GRAD);
                own_rb += output_grad.row_dots(&smem.get(CORRECTIONS));
                own_rk += output_grad.row_dots(&smem.get(VALUES));
            }
        }
        smem.rendezvous();
        smem.put(SCORE_GRADS, &within);
        smem.put(SCORE_GRADS + TILE, &across);
        pass_levels(&smem, side, &mut reader, &mut writer, &mut w);

        let (rb, rk) = (smem.sum_rows(own_rb), smem.sum_rows(own_rk));
        writer.add_scaled(&smem.get(R * TILE), if side == 0 { rb } else { rk });
        if side == 0 {
            reader.add_scaled(&smem.get(B * TILE), rb);
            reader.add_scaled(&smem.get(K * TILE), rk);
            grads.r.emit(&smem, region, &reader, SCORE_GRADS);
            grads.b.emit(&smem, region, &writer, SCORE_GRADS);
        } else {
            grads.a.emit(&smem, region, &reader, SCORE_GRADS);
            grads.k.emit(&smem, region, &writer, SCORE_GRADS);
        }
    }
    smem.set_rows(CARRIED, smem.sum_rows(carried) * smem.rows(DECAYS));
    smem.rendezvous();
    w.add_columns(&smem.columns(CARRIED));
    grads.w.write(region, &w);
}
