//! The key-sized vectors: as they come, and with a chunk's decay moved into them.

use cubecl::prelude::*;

use crate::kernels::{
    chunked::geometry::Geometry,
    tile::{Floats, Fragment, Matrix, Region, Space, TILE, Triangle},
};

/// The order of the vectors' tiles: the two readers, then the two writers.
pub const R: u32 = 0;
pub const A: u32 = 1;
pub const B: u32 = 2;
pub const K: u32 = 3;
pub const KEY_VECTORS: u32 = 4;

/// A cube that takes one chunk starts its space with the vectors, and the log-decays in two parts.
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
    pub fn fetch(&self, space: &Space, region: Region, tiles: u32) {
        self.w.fetch(space, region, tiles);
        space.commit_copies();
        self.r.fetch(space, region, R * TILE);
        self.a.fetch(space, region, A * TILE);
        self.b.fetch(space, region, B * TILE);
        self.k.fetch(space, region, K * TILE);
        space.commit_copies();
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
        space: &Space,
        geometry: &Geometry,
        item: u32,
        #[comptime] vector: u32,
        key_block: u32,
        tile: u32,
    ) {
        if comptime![vector == B] {
            self.b.fetch(space, geometry.key_tile(item, key_block), tile);
        } else if comptime![vector == K] {
            self.k.fetch(space, geometry.key_tile(item, key_block), tile);
        } else {
            self.readers.fetch(space, geometry.key_tile(2 * item + vector, key_block), tile);
        }
    }

    /// Writes the four tiles at the start of the space.
    pub fn store(&mut self, space: &Space, geometry: &Geometry, item: u32, key_block: u32) {
        self.readers.store(space, geometry.key_tile(2 * item + R, key_block), R * TILE);
        self.readers.store(space, geometry.key_tile(2 * item + A, key_block), A * TILE);
        self.b.store(space, geometry.key_tile(item, key_block), B * TILE);
        self.k.store(space, geometry.key_tile(item, key_block), K * TILE);
    }
}

/// The running sum of the log-decays, through each token.
#[cube]
pub fn log_decay_sums(space: &Space) -> Fragment {
    let mut sums = space.filled(0.0f32);
    space.add_running_sum(&mut sums, LOG_DECAYS, 2u32, Triangle::Lower);
    sums
}

/// Lets the readers decay from the chunk's start, and the writers grow by as much. `decays` run
/// through each token, and take the place of the log-decays.
#[cube]
pub fn scale_vectors(space: &Space, decays: &Fragment) {
    scale(space, R, decays);
    space.rendezvous();
    space.put_exact(LOG_DECAYS, decays);
    let growth = decays.reciprocal();
    scale(space, B, &growth);
    scale(space, K, &growth);
    space.rendezvous();
    scale(space, A, &decays_before(space));
}

/// After [`scale_vectors`], the decays up to each token.
#[cube]
pub fn decays_before(space: &Space) -> Fragment {
    space.exact(LOG_DECAYS, 1u32)
}

/// After [`scale_vectors`], the decays through each token.
#[cube]
pub fn decays_through(space: &Space) -> Fragment {
    space.exact(LOG_DECAYS, 0u32)
}

#[cube]
fn scale(space: &Space, #[comptime] vector: u32, factors: &Fragment) {
    let mut scaled = space.get(vector * TILE);
    scaled.multiply(factors);
    space.put(vector * TILE, &scaled);
}
