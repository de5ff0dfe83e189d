//! What a chunk can work out without knowing the state.

use cubecl::prelude::*;

use crate::kernels::chunked::{
    geometry::Geometry,
    tile::{
        Floats, Fragment, Launch, Matrix, Region, SIDE, Space, TILE, Triangle, VECTOR, plain, transposed,
    },
};

/// The order of the key-sized vectors, in a [`Space`] and in the buffer of scaled tiles.
pub const R: u32 = 0;
pub const A: u32 = 1;
pub const B: u32 = 2;
pub const K: u32 = 3;
pub const KEY_VECTORS: u32 = 4;

const LOG_DECAYS: u32 = KEY_VECTORS * TILE;
const WEIGHTS: u32 = LOG_DECAYS + 2 * TILE;
pub const BYTES: u32 = WEIGHTS + VECTOR;

/// The tile of one block of one of the scaled vectors.
#[cube]
pub fn scaled_tile(geometry: &Geometry, item: u32, vector: u32, key_block: u32) -> Region {
    geometry.key_tile(item * KEY_VECTORS + vector, key_block)
}

/// The running sum of the log-decays that [`Space::put_split`] left at `tiles`: through each token
/// for [`Triangle::Lower`], and before it for [`Triangle::StrictLower`].
#[cube]
pub fn log_decay_sums(space: &Space, tiles: u32, #[comptime] triangle: Triangle) -> Fragment {
    let mut sums = space.filled(0.0f32);
    space.add_running_sum(&mut sums, tiles, 2u32, triangle);
    sums
}

#[cube]
fn scale(space: &Space, #[comptime] vector: u32, factors: &Fragment) {
    let mut scaled = space.get(vector * TILE);
    scaled.multiply(factors);
    space.put(vector * TILE, &scaled);
}

/// Moves the decay into the vectors: readers (`r`, `a`) decay from the chunk's start, and writers
/// (`b`, `k`) grow by as much. Also writes the whole chunk's decay, and the transpose of `N`, which
/// makes each correction see the earlier ones: `U = R + N R`.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn prepare(
    launch: Launch,
    geometry: Geometry,
    r: Matrix,
    w: Floats,
    k: Matrix,
    a: Matrix,
    b: Matrix,
    mut scaled: Matrix,
    mut inverses: Matrix,
    decays: &mut [f32],
) {
    let space = Space::open(launch, BYTES);
    let item = CUBE_POS as u32;
    let chunk = geometry.chunk(item / geometry.heads);
    if UNIT_POS_X < SIDE {
        space.set_float(WEIGHTS + UNIT_POS_X * 4, 1.0f32);
    }

    let mut overlaps = space.filled(0.0f32);
    for block in 0..geometry.key_blocks {
        let region = chunk.region(item % geometry.heads, block);
        w.fetch(&space, region, LOG_DECAYS);
        space.commit_copies();
        r.fetch(&space, region, R * TILE);
        a.fetch(&space, region, A * TILE);
        b.fetch(&space, region, B * TILE);
        k.fetch(&space, region, K * TILE);
        space.commit_copies();
        space.await_copies(1u32);
        space.put_split(LOG_DECAYS, &w.take(&space, region, LOG_DECAYS));
        space.await_copies(0u32);
        space.barrier();

        let sums = log_decay_sums(&space, LOG_DECAYS, Triangle::Lower);
        let decay = sums.exp(&space, 1i32);
        decay.emit_last_row(decays, item * geometry.key_blocks + block);
        scale(&space, R, &decay);
        let growth = sums.exp(&space, -1i32);
        scale(&space, B, &growth);
        scale(&space, K, &growth);
        scale(&space, A, &log_decay_sums(&space, LOG_DECAYS, Triangle::StrictLower).exp(&space, 1i32));
        space.barrier();

        #[unroll]
        for vector in 0..KEY_VECTORS {
            scaled.store(&space, scaled_tile(&geometry, item, vector, block), vector * TILE);
        }
        space.add_product(&mut overlaps, plain(B * TILE), transposed(A * TILE));
        space.rendezvous();
    }
    overlaps.keep(Triangle::StrictUpper);
    space.solve(&overlaps, WEIGHTS, 0u32, LOG_DECAYS);
    inverses.store(&space, Region::tile(item), LOG_DECAYS);
}
