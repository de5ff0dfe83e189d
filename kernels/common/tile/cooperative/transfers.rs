//! Moves tiles between global memory and the threads' own parts.
//!
//! Activations are f32, since SPIR-V has no arithmetic in bf16. The kernels' own buffers of tiles hold bf16, as it lies
//! in the threads.

use cubecl::prelude::*;

use super::{TILE_WORDS, operand_pair, tiles::operand_address};
use crate::common::tile::{
    Matrix, Region, SIDE, SharedMemory, THREADS,
    fragment::{column, pair, row, trips},
    matrix::MatrixExpand,
    ptx::{Quad, Words},
    rounded_pair,
};

/// The accesses that move a thread's part of a tile in bf16.
const ACCESSES: usize = TILE_WORDS / 4;
/// The accesses that move a tile's row in f32.
const ROW_QUADS: u32 = SIDE / 4;

#[cube]
fn own_index(region: Region, access: usize) -> usize {
    ((region.first_row / SIDE) as usize * ACCESSES + access) * THREADS as usize + UNIT_POS_X as usize
}

#[cube]
impl Matrix {
    /// Whether the activations hold an element of a region, and the index of the four values around it.
    fn place(&self, region: Region, row: u32, column: u32) -> (bool, usize) {
        let vector16 = region.block * 8 + column / 8;
        let index = (region.first_row + row) * self.row_stride + region.head * self.head_stride + vector16;
        (select(vector16 < self.size, region.rows, 0u32) > row, (2 * index + column / 4 % 2) as usize)
    }

    pub(in crate::common::tile) fn fetch_own_part(&self, smem: &SharedMemory, region: Region, tile: u32) {
        if self.is_tiles {
            for access in 0..trips(ACCESSES, smem.engine) {
                let words = self.data[own_index(region, access)];
                #[unroll]
                for i in 0..4usize {
                    smem.set_own_word(tile, access * 4 + i, words.extract(i));
                }
            }
        } else {
            for word in 0..trips(TILE_WORDS, smem.engine) {
                let (holds, index) = self.place(region, row(2 * word), column(2 * word));
                // What lies outside reads the buffer's start, so that no load waits for a branch.
                let quad = Quad::reinterpret(self.data[select(holds, index, 0usize)]);
                let values = select(
                    UNIT_POS_X.is_multiple_of(2),
                    pair(quad.extract(0usize), quad.extract(1usize)),
                    pair(quad.extract(2usize), quad.extract(3usize)),
                );
                let rounded = rounded_pair(values.extract(0usize), values.extract(1usize));
                smem.set_own_word(tile, word, select(holds, rounded, 0u32));
            }
        }
    }

    pub(in crate::common::tile) fn store_own_part(&mut self, smem: &SharedMemory, region: Region, tile: u32) {
        if self.is_tiles {
            for access in 0..trips(ACCESSES, smem.engine) {
                let mut words = Words::empty();
                #[unroll]
                for i in 0..4usize {
                    words.insert(i, smem.own_word(tile, access * 4 + i));
                }
                self.data[own_index(region, access)] = words;
            }
        } else {
            // A thread has only two of the four values that an access writes.
            smem.share_operand(smem.exchange(), &smem.own_part(tile));
            smem.rendezvous();
            for pass in 0..trips(comptime![(SIDE * ROW_QUADS / THREADS) as usize], smem.engine) {
                let access = pass as u32 * THREADS + UNIT_POS_X;
                let (row, column) = (access / ROW_QUADS, access % ROW_QUADS * 4);
                let mut quad = Quad::empty();
                #[unroll]
                for half in 0..2usize {
                    let address = operand_address(smem.exchange(), row, column + comptime![2 * half as u32]);
                    let values = operand_pair(smem.word(address));
                    quad.insert(comptime![2 * half], values.extract(0usize));
                    quad.insert(comptime![2 * half + 1], values.extract(1usize));
                }
                let (holds, index) = self.place(region, row, column);
                if holds {
                    self.data[index] = Words::reinterpret(quad);
                }
            }
            smem.rendezvous();
        }
    }
}
