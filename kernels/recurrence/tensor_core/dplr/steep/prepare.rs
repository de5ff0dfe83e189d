//! What a steep chunk can work out without knowing the state.

use cubecl::prelude::*;

use super::{
    AK, RB, RK, SCORES,
    level::{END, Level, PAIR_LEVELS, SIDES, START, load},
};
use crate::kernels::{
    chunked::{
        geometry::Geometry,
        vector_decay::{
            prepare::Outputs,
            vectors::{B, K, KEY_VECTORS, R, VECTORS_END, Vectors},
        },
    },
    tile::{Band, Fragment, Launch, Run, Space, TILE, Triangle, own_rows, plain, rolled, transposed},
};

const R_AND_B: u32 = VECTORS_END;
const A_AND_K: u32 = R_AND_B + TILE;
pub const BYTES: u32 = A_AND_K + TILE;

#[cube]
fn add_scores(space: &Space, scores: &mut Fragment, rows: u32, columns: u32, pairs: Band) {
    scores.add_band(&space.product(plain(rows), transposed(columns), 1u32), pairs);
}

/// The lower triangle of `scores`, and its mirror image. It passes through `tile`.
#[cube]
fn mirrored(space: &Space, scores: &Fragment, tile: u32) -> Fragment {
    let mut lower = scores.copy();
    lower.keep(Triangle::StrictLower);
    space.put(tile, &lower);
    space.barrier();
    let mut identity = space.filled(1.0f32);
    identity.keep(Triangle::Diagonal);
    let mut result = scores.copy();
    result.keep(Triangle::Lower);
    space.add_register_product(&mut result, &identity.operand(), transposed(tile));
    space.rendezvous();
    result
}

/// Prepares the steep chunks anew. Their readers decay from the chunk's start and their writers to
/// its end, so the scans cannot multiply the two, and get the scores from here.
#[cube(launch_unchecked)]
pub fn prepare_steep(launch: Launch, geometry: Geometry, vectors: Vectors, mut outputs: Outputs) {
    let space = Space::open(launch, BYTES);
    let item = CUBE_POS as u32;
    if outputs.steep.flag(item) == 0 {
        terminate!();
    }
    let chunk = geometry.chunk(item / geometry.heads);

    let mut rb = space.filled(0.0f32);
    let mut ak = space.filled(0.0f32);
    // Above the diagonal, this has the rows of `b` against the columns of `a`.
    let mut rk = space.filled(0.0f32);
    for block in 0..geometry.key_blocks {
        load(&space, &vectors, chunk.region(item % geometry.heads, block));
        let (upper, lower) = own_rows();
        let same_token = Band::new(Run::new(upper, upper + 1), Run::new(lower, lower + 1));
        add_scores(&space, &mut rb, R * TILE, B * TILE, same_token);
        add_scores(&space, &mut rk, R * TILE, K * TILE, same_token);

        for index in 0..rolled(PAIR_LEVELS) {
            let level = Level::new(index);
            for side in 0..rolled(SIDES) {
                level.put(&space, side, &level.factors(&space, side), R_AND_B + side * TILE);
            }
            space.barrier();
            add_scores(&space, &mut rb, R_AND_B, R_AND_B, level.pairs());
            add_scores(&space, &mut rk, R_AND_B, A_AND_K, level.pairs());
            add_scores(&space, &mut ak, A_AND_K, A_AND_K, level.pairs());
            space.rendezvous();
        }

        for vector in 0..rolled(KEY_VECTORS) {
            let (level, side) = (Level::new(select(vector < B, START, END)), vector % SIDES);
            let factors = level.factors(&space, side);
            if vector == R {
                factors.emit_last_row(&mut outputs.decays, item * geometry.key_blocks + block);
            }
            level.put(&space, side, &factors, vector * TILE);
        }
        outputs.scaled.store(&space, &geometry, item, block);
        space.rendezvous();
    }
    rb.spill_rounded(&mut outputs.steep.scores, item * SCORES + RB);
    ak.spill_rounded(&mut outputs.steep.scores, item * SCORES + AK);
    mirrored(&space, &rk, A_AND_K).spill_rounded(&mut outputs.steep.scores, item * SCORES + RK);
    outputs.invert(&space, item, &mut rk);
}
