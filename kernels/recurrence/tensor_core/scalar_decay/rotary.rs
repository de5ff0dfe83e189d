//! Mamba-3's queries and keys, which a kernel makes from a group's `C` and `B` once it has loaded those.

use cubecl::prelude::*;

use crate::{
    common::tile::{Fragment, Matrix, Region, SharedMemory, TILE, Triangle, VECTOR, Words, plain},
    recurrence::tensor_core::common::geometry::Geometry,
};

/// `dt`.
pub const STEP: u32 = 0;
/// `λ dt`, the strength with which a token reads its own write.
pub const OWN: u32 = 1;
/// For each turned block of keys, the angles before the chunk's first token.
pub const ANGLES: u32 = 2;

/// Of each head and block of keys.
pub const QUERY_BIAS: u32 = 0;
pub const KEY_BIAS: u32 = 1;
pub const BIASES: u32 = 2;

/// The number of vectors for each chunk and head.
pub const fn vectors(turned_blocks: u32) -> u32 {
    if turned_blocks == 0 { 0 } else { ANGLES + turned_blocks }
}

/// What the preparation leaves for the other kernels.
#[derive(CubeType, CubeLaunch)]
pub struct Rotary {
    /// How fast each token turns each pair of columns: a tile for each chunk and turned block.
    pub rates: Matrix,
    pub vectors: Box<[Words]>,
    pub biases: Box<[Words]>,
    /// The first blocks of keys, in which some columns turn.
    #[cube(comptime)]
    pub turned_blocks: u32,
}

#[cube]
impl Rotary {
    pub fn fetch_rates(&self, smem: &SharedMemory, chunk: u32, block: u32, tile: u32) {
        self.rates.fetch(smem, Region::tile(chunk * self.turned_blocks + block), tile);
    }

    /// Starts to load all that a scan needs of a chunk.
    pub fn fetch_chunk(&self, smem: &SharedMemory, chunk: u32, item: u32, rates: u32, address: u32) {
        #[unroll]
        for block in 0..self.turned_blocks {
            self.fetch_rates(smem, chunk, block, rates + block * TILE);
        }
        self.fetch_vectors(smem, item, address);
    }

    pub fn fetch_vectors(&self, smem: &SharedMemory, item: u32, address: u32) {
        let count = comptime![vectors(self.turned_blocks)];
        smem.fetch_vectors(&self.vectors, item * count, address, count);
    }

    /// Starts to load a head's biases for this many `blocks` of keys, from the block `first`.
    pub fn fetch_biases(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        head: u32,
        first: u32,
        address: u32,
        #[comptime] blocks: u32,
    ) {
        let index = (head * geometry.key_blocks + first) * BIASES;
        smem.fetch_vectors(&self.biases, index, address, comptime![blocks * BIASES]);
    }
}

/// The rotation of each token in a turned block, given the block's `rates` and the item's `vectors`.
#[cube]
pub fn rotation(smem: &SharedMemory, rates: u32, vectors: u32, block: u32) -> Fragment {
    let mut steps = smem.filled(0.0f32);
    steps.set_columns(&smem.columns(vectors + STEP * VECTOR));
    steps.keep(Triangle::Lower);
    let mut angles = smem.filled(0.0f32);
    angles.set_columns(&smem.columns(vectors + (ANGLES + block) * VECTOR));
    // An angle's error is absolute, so both factors are split in two.
    smem.add_register_product(&mut angles, &steps.take_operand(), plain(rates));
    smem.add_register_product(&mut angles, &steps.operand(), plain(rates));
    angles.rotation()
}

/// A head's block of queries or keys before it is turned.
#[cube]
pub fn biased(smem: &SharedMemory, tile: u32, bias: u32) -> Fragment {
    let mut vectors = smem.get(tile);
    vectors.add_columns(&smem.columns(bias));
    vectors
}
