//! What a chunk can work out without knowing the state.

use cubecl::prelude::*;

use super::{
    blocks,
    steep::{Steep, checked_decays},
    vectors::{A, B, LOG_DECAYS, Scaled, VECTORS_END, Vectors, log_decay_sums, scale_vectors},
};
use crate::{
    common::tile::{Fragment, Launch, Matrix, Region, SharedMemory, TILE, Triangle, plain, transposed},
    recurrence::tensor_core::common::geometry::Geometry,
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
    pub fn invert(&mut self, smem: &SharedMemory, item: u32, overlaps: &mut Fragment) {
        overlaps.keep(Triangle::StrictUpper);
        smem.invert(&*overlaps, 0u32, LOG_DECAYS);
        self.inverses.store(smem, Region::tile(item), LOG_DECAYS);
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
    let smem = SharedMemory::open(launch, BYTES);
    let item = CUBE_POS as u32;
    let chunk = geometry.own_chunk(item / geometry.heads);
    outputs.steep.clear(&smem, item);

    let mut overlaps = smem.filled(0.0f32);
    for block in 0..blocks(geometry.key_blocks, is_narrow) {
        let region = chunk.region(item % geometry.heads, block);
        vectors.fetch(&smem, region, LOG_DECAYS);
        smem.await_copies(1u32);
        let log_decays = vectors.w.take(&smem, region, LOG_DECAYS);
        let least_step = log_decays.least();
        smem.put_split(LOG_DECAYS, &log_decays);
        smem.await_copies(0u32);
        smem.barrier();

        let sums = log_decay_sums(&smem);
        outputs.steep.mark(item, least_step, &sums);
        let decays = checked_decays(&smem, &sums, outputs.steep.is_possible == 0, least_step);
        decays.emit_last_row(&mut outputs.decays, item * geometry.key_blocks + block);
        scale_vectors(&smem, &decays);
        smem.barrier();

        outputs.scaled.store(&smem, &geometry, item, block);
        smem.add_product(&mut overlaps, plain(B * TILE), transposed(A * TILE));
        smem.rendezvous();
    }
    outputs.invert(&smem, item, &mut overlaps);
}
