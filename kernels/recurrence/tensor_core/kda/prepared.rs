//! The layout of what [`prepare`](super::prepare) leaves for the other kernels.

use cubecl::prelude::*;

use crate::{
    common::tile::{Matrix, Region, SharedMemory, VECTOR, Words},
    recurrence::tensor_core::common::geometry::Geometry,
};

// The gates: f32 vectors with a factor for each token, so that no norm or strength is rounded into a key.
/// The query's norm, times the scale.
pub const READ: u32 = 0;
/// The key's norm, negated.
pub const RECALL: u32 = 1;
/// The key's norm, times `beta`.
pub const STRENGTH: u32 = 2;
pub const QUERY_NORM: u32 = 3;
/// From here on, a vector for each block of keys has each channel's decay over the whole chunk.
pub const DECAYS: u32 = 4;

// The decayed vectors.
/// The queries, decayed from the chunk's start.
pub const QUERIES: u32 = 0;
/// The keys, decayed from the chunk's start.
pub const KEYS: u32 = 1;
/// The keys, decayed to the chunk's end.
pub const WRITERS: u32 = 2;
pub const DECAYED: u32 = 3;

// The tiles of pairs of tokens.
/// Transposed, so that its rows write.
pub const INVERSE: u32 = 0;
/// Its rows read. It includes the norms, the scale and the strengths.
pub const SCORES: u32 = 1;
pub const PAIR_TILES: u32 = 2;

pub const fn gate_bytes(key_blocks: u32) -> u32 {
    (DECAYS + key_blocks) * VECTOR
}

#[cube]
pub fn decayed_tile(geometry: &Geometry, item: u32, vector: u32, key_block: u32) -> Region {
    geometry.key_tile(item * DECAYED + vector, key_block)
}

#[cube]
pub fn pair_tile(item: u32, tile: u32) -> Region {
    Region::tile(item * PAIR_TILES + tile)
}

/// Starts to copy an item's gates.
#[cube]
pub fn fetch_gates(
    smem: &SharedMemory,
    gates: &[Words],
    item: u32,
    address: u32,
    #[comptime] key_blocks: u32,
) {
    let count = comptime![DECAYS + key_blocks];
    smem.fetch_vectors(gates, item * count, address, count);
}

#[derive(CubeType, CubeLaunch)]
pub struct Tiles {
    pub decayed: Matrix,
    pub pairs: Matrix,
}
