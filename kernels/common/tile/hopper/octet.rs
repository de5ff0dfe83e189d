//! A thread's eight values in sixteen columns of a tile, for an epilogue's arithmetic.

use cubecl::prelude::*;

use crate::common::gpu::pairs;
use crate::common::tile::{
    Packed, SharedMemory, Words,
    fragment::PackedExpand,
    ptx,
    shared_memory::{SharedMemoryExpand, block_address},
    warp,
};

pub type Octet = Vector<f32, Const<8>>;

/// The values of bf16 words.
#[cube]
pub fn widened(words: Words) -> Octet {
    pairs::widened::<u32, Const<4>, Const<8>>(words)
}

#[cube]
impl Packed {
    /// Rounds the `block`th sixteen columns to bf16.
    pub fn set_block(&mut self, #[comptime] block: usize, values: Octet) {
        #[unroll]
        for i in 0..4usize {
            self.words[comptime![4 * block + i]] =
                ptx::pack(values.extract(2 * i), values.extract(2 * i + 1), "bf16");
        }
    }
}

#[cube]
impl SharedMemory {
    /// The words of the `block`th sixteen columns of this warp's rows of a tile.
    pub fn get_block(&self, tile: u32, #[comptime] block: usize) -> Words {
        ptx::load_matrices(self.shared(block_address(tile, warp(), comptime![block as u32])), false)
    }
}
