//! What a chunk can work out without knowing the state.

use cubecl::prelude::*;

use super::{
    blocks,
    steep::Steep,
    vectors::{A, B, LOG_DECAYS, Scaled, VECTORS_END, Vectors, log_decay_sums, scale_vectors},
};
use crate::kernels::{
    chunked::geometry::Geometry,
    tile::{Fragment, Launch, Matrix, Region, Space, TILE, Triangle, plain, transposed},
};

pub const BYTES: u32 = VECTORS_END;

#[derive(CubeType, CubeLaunch)]
pub struct Outputs {
    pub scaled: Scaled,
    /// The transpose of `(I − L)⁻¹`, which makes each correction see the earlier ones.
    pub inverses: Matrix,
    /// The whole chunk's decay.
    pub decays: Box<[f32]>,
    pub steep: Steep,
}

#[cube]
impl Outputs {
    /// Writes the inverse, from what each `b` (a row) gives each later `a`. It overwrites the
    /// vectors and the log-decays.
    pub fn invert(&mut self, space: &Space, item: u32, overlaps: &mut Fragment) {
        overlaps.keep(Triangle::StrictUpper);
        space.invert(&*overlaps, 0u32, LOG_DECAYS);
        self.inverses.store(space, Region::tile(item), LOG_DECAYS);
    }
}

/// Prepares every chunk, and marks the steep ones, for which its other results are of no use.
/// See [`blocks`] for `is_narrow`.
#[cube(launch_unchecked)]
pub fn prepare(
    launch: Launch,
    geometry: Geometry,
    vectors: Vectors,
    mut outputs: Outputs,
    #[comptime] is_narrow: bool,
) {
    let space = Space::open(launch, BYTES);
    let item = CUBE_POS as u32;
    let chunk = geometry.chunk(item / geometry.heads);
    outputs.steep.clear(item);

    let mut overlaps = space.filled(0.0f32);
    for block in 0..blocks(geometry.key_blocks, is_narrow) {
        let region = chunk.region(item % geometry.heads, block);
        vectors.fetch(&space, region, LOG_DECAYS);
        space.await_copies(1u32);
        let log_decays = vectors.w.take(&space, region, LOG_DECAYS);
        let least_step = log_decays.least();
        space.put_split(LOG_DECAYS, &log_decays);
        space.await_copies(0u32);
        space.barrier();

        let sums = log_decay_sums(&space);
        outputs.steep.mark(item, least_step, &sums);
        let decays = sums.exp(&space, 1i32);
        decays.emit_last_row(&mut outputs.decays, item * geometry.key_blocks + block);
        scale_vectors(&space, &decays);
        space.barrier();

        outputs.scaled.store(&space, &geometry, item, block);
        space.add_product(&mut overlaps, plain(B * TILE), transposed(A * TILE));
        space.rendezvous();
    }
    outputs.invert(&space, item, &mut overlaps);
}
