//! What a steep chunk can work out without knowing the state.

use cubecl::prelude::*;

use super::{
    AK, RB, RK, SCORES,
    sides::{SIDES, load},
};
use crate::{
    common::tile::{
        Band, Fragment, Launch, Run, SharedMemory, TILE, Triangle, own_rows, plain, rolled, transposed,
    },
    recurrence::tensor_core::{
        common::{
            geometry::Geometry,
            level::{END, Level, PAIR_LEVELS, START},
        },
        dplr::{
            prepare::Outputs,
            vectors::{B, K, KEY_VECTORS, R, VECTORS_END, Vectors},
        },
    },
};

const R_AND_B: u32 = VECTORS_END;
const A_AND_K: u32 = R_AND_B + TILE;
pub const BYTES: u32 = A_AND_K + TILE;

#[cube]
fn add_scores(smem: &SharedMemory, scores: &mut Fragment, rows: u32, columns: u32, pairs: Band) {
    scores.add_band(&smem.product(plain(rows), transposed(columns), 1u32), pairs);
}

/// The lower triangle of `scores`, and its mirror image. It passes through `tile`.
#[cube]
fn mirrored(smem: &SharedMemory, scores: &Fragment, tile: u32) -> Fragment {
    let mut lower = scores.copy();
    lower.keep(Triangle::StrictLower);
    smem.put(tile, &lower);
    smem.barrier();
    let mut identity = smem.filled(1.0f32);
    identity.keep(Triangle::Diagonal);
    let mut result = scores.copy();
    result.keep(Triangle::Lower);
    smem.add_register_product(&mut result, &identity.operand(), transposed(tile));
    smem.rendezvous();
    result
}

/// Prepares the steep chunks anew. Their readers decay from the chunk's start and their writers to
/// its end, so the scans cannot multiply the two, and get the scores from here.
#[cube(launch_unchecked)]
pub fn prepare_steep(launch: Launch, geometry: Geometry, vectors: Vectors, mut outputs: Outputs) {
    let smem = SharedMemory::open(launch, BYTES);
    let item = CUBE_POS as u32;
    if outputs.steep.flag(item) == 0 {
        terminate!();
    }
    let chunk = geometry.own_chunk(item / geometry.heads);

    let mut rb = smem.filled(0.0f32);
    let mut ak = smem.filled(0.0f32);
    // Above the diagonal, this has the rows of `b` against the columns of `a`.
    let mut rk = smem.filled(0.0f32);
    for block in 0..geometry.key_blocks {
        load(&smem, &vectors, chunk.region(item % geometry.heads, block));
        let (upper, lower) = own_rows();
        let same_token = Band::new(Run::new(upper, upper + 1), Run::new(lower, lower + 1));
        add_scores(&smem, &mut rb, R * TILE, B * TILE, same_token);
        add_scores(&smem, &mut rk, R * TILE, K * TILE, same_token);

        for index in 0..rolled(PAIR_LEVELS) {
            let level = Level::new(index);
            for side in 0..rolled(SIDES) {
                level.put(&smem, side, &level.factors(&smem, side), R_AND_B + side * TILE);
            }
            smem.barrier();
            add_scores(&smem, &mut rb, R_AND_B, R_AND_B, level.pairs());
            add_scores(&smem, &mut rk, R_AND_B, A_AND_K, level.pairs());
            add_scores(&smem, &mut ak, A_AND_K, A_AND_K, level.pairs());
            smem.rendezvous();
        }

        for vector in 0..rolled(KEY_VECTORS) {
            let (level, side) = (Level::new(select(vector < B, START, END)), vector % SIDES);
            let factors = level.factors(&smem, side);
            if vector == R {
                factors.emit_last_row(&mut outputs.decays, item * geometry.key_blocks + block);
            }
            level.put(&smem, side, &factors, vector * TILE);
        }
        outputs.scaled.store(&smem, &geometry, item, block);
        smem.rendezvous();
    }
    rb.spill_rounded(&mut outputs.steep.scores, item * SCORES + RB);
    ak.spill_rounded(&mut outputs.steep.scores, item * SCORES + AK);
    mirrored(&smem, &rk, A_AND_K).spill_rounded(&mut outputs.steep.scores, item * SCORES + RK);
    outputs.invert(&smem, item, &mut rk);
}
