//! The key-sized vectors: as they come, and with a chunk's decay moved into them.

use cubecl::prelude::*;

use crate::{
    common::tile::{Floats, Fragment, Matrix, Region, SharedMemory, TILE, Triangle},
    recurrence::tensor_core::common::geometry::Geometry,
};

/// The order of the vectors' tiles: the two readers, then the two writers.
pub const R: u32 = 0;
pub const A: u32 = 1;
pub const B: u32 = 2;
pub const K: u32 = 3;
pub const KEY_VECTORS: u32 = 4;

/// A cube that takes one chunk starts its shared memory with the vectors, and the log-decays in two parts.
pub const LOG_DECAYS: u32 = KEY_VECTORS * TILE;
pub const VECTORS_END: u32 = LOG_DECAYS + 2 * TILE;

/// The op's inputs, or their gradients.
#[derive(CubeType, CubeLaunch)]
pub struct Vectors {
    pub r: Matrix,
    pub w: Floats,
    pub k: Matrix,
    pub a: Matrix,
    pub b: Matrix,
}

#[cube]
impl Vectors {
    /// Starts two groups of copies: the log-decays, to two `tiles`, and then the rest.
    pub fn fetch(&self, smem: &SharedMemory, region: Region, tiles: u32) {
        self.w.fetch(smem, region, tiles);
        smem.commit_copies();
        self.r.fetch(smem, region, R * TILE);
        self.a.fetch(smem, region, A * TILE);
        self.b.fetch(smem, region, B * TILE);
        self.k.fetch(smem, region, K * TILE);
        smem.commit_copies();
    }
}

/// The tiles that the scans read. Each buffer is as large as one of the gradients, which are
/// allocated just after these are freed.
#[derive(CubeType, CubeLaunch)]
pub struct Scaled {
    pub readers: Matrix,
    pub b: Matrix,
    pub k: Matrix,
}

#[cube]
impl Scaled {
    pub fn fetch(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        item: u32,
        #[comptime] vector: u32,
        key_block: u32,
        tile: u32,
    ) {
        if comptime![vector == B] {
            self.b.fetch(smem, geometry.key_tile(item, key_block), tile);
        } else if comptime![vector == K] {
            self.k.fetch(smem, geometry.key_tile(item, key_block), tile);
        } else {
            self.readers.fetch(smem, geometry.key_tile(2 * item + vector, key_block), tile);
        }
    }

    /// Writes the four tiles at the start of the shared memory.
    pub fn store(&mut self, smem: &SharedMemory, geometry: &Geometry, item: u32, key_block: u32) {
        self.readers.store(smem, geometry.key_tile(2 * item + R, key_block), R * TILE);
        self.readers.store(smem, geometry.key_tile(2 * item + A, key_block), A * TILE);
        self.b.store(smem, geometry.key_tile(item, key_block), B * TILE);
        self.k.store(smem, geometry.key_tile(item, key_block), K * TILE);
    }
}

/// The running sum of the log-decays, through each token.
#[cube]
pub fn log_decay_sums(smem: &SharedMemory) -> Fragment {
    let mut sums = smem.filled(0.0f32);
    smem.add_running_sum(&mut sums, LOG_DECAYS, 2u32, Triangle::Lower);
    sums
}

/// Lets the readers decay from the chunk's start, and the writers grow by as much. `decays` run
/// through each token, and take the place of the log-decays.
#[cube]
pub fn scale_vectors(smem: &SharedMemory, decays: &Fragment) {
    scale(smem, R, decays);
    smem.rendezvous();
    smem.put_exact(LOG_DECAYS, decays);
    let growth = decays.reciprocal();
    scale(smem, B, &growth);
    scale(smem, K, &growth);
    smem.rendezvous();
    scale(smem, A, &decays_before(smem));
}

/// After [`scale_vectors`], the decays up to each token.
#[cube]
pub fn decays_before(smem: &SharedMemory) -> Fragment {
    smem.exact(LOG_DECAYS, 1u32)
}

/// After [`scale_vectors`], the decays through each token.
#[cube]
pub fn decays_through(smem: &SharedMemory) -> Fragment {
    smem.exact(LOG_DECAYS, 0u32)
}

#[cube]
fn scale(smem: &SharedMemory, #[comptime] vector: u32, factors: &Fragment) {
    let mut scaled = smem.get(vector * TILE);
    scaled.multiply(factors);
    smem.put(vector * TILE, &scaled);
}
