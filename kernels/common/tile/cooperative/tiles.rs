//! Each thread's own part of the tiles, and their way through the exchange.

use cubecl::prelude::*;

use super::{OPERAND_PITCH, SUM_PITCH};
use crate::common::tile::{
    Fragment, Packed, SharedMemory, TILE,
    fragment::{column, pair, row, trips},
    ptx::Pair,
    shared_memory::SharedMemoryExpand,
};

/// A thread's part of a tile, as pairs of bf16.
pub const TILE_WORDS: usize = 16;

#[cube]
pub(super) fn operand_pair(word: u32) -> Pair {
    pair(f32::reinterpret(word << 16), f32::reinterpret(word & 0xffff_0000u32))
}

/// The address of the word that holds an element of an operand in the exchange.
#[cube]
pub(super) fn operand_address(operand: u32, row: u32, column: u32) -> u32 {
    operand + row * OPERAND_PITCH + column / 2 * 4
}

#[cube]
impl SharedMemory {
    pub(in crate::common::tile) fn own_word(&self, tile: u32, word: usize) -> u32 {
        self.own_words[(tile / TILE) as usize * TILE_WORDS + word]
    }

    pub(in crate::common::tile) fn set_own_word(&self, tile: u32, word: usize, value: u32) {
        // SAFETY: no other thread has this array.
        let words = unsafe { self.own_words.as_mut_unchecked() };
        words[(tile / TILE) as usize * TILE_WORDS + word] = value;
    }

    pub(in crate::common::tile) fn own_part(&self, tile: u32) -> Packed {
        let mut packed = Packed::uninitialised(self.engine);
        for word in 0..trips(TILE_WORDS, self.engine) {
            packed.words[word] = self.own_word(tile, word);
        }
        packed
    }

    pub(in crate::common::tile) fn set_own_part(&self, tile: u32, packed: &Packed) {
        for word in 0..trips(TILE_WORDS, self.engine) {
            self.set_own_word(tile, word, packed.words[word]);
        }
    }

    /// Writes this thread's part of an operand in the exchange.
    pub(super) fn share_operand(&self, operand: u32, packed: &Packed) {
        for word in 0..trips(TILE_WORDS, self.engine) {
            self.set_word(operand_address(operand, row(2 * word), column(2 * word)), packed.words[word]);
        }
    }

    /// The bits of one element of an operand in the exchange, in the low half.
    pub(super) fn shared_half(&self, operand: u32, row: u32, column: u32) -> u32 {
        (self.word(operand_address(operand, row, column)) >> (column % 2 * 16)) & 0xffffu32
    }

    /// This thread's part of the transpose.
    pub(in crate::common::tile) fn transposed_part(&self, packed: &Packed) -> Packed {
        let (operand, mut transposed) = (self.exchange(), Packed::uninitialised(self.engine));
        self.share_operand(operand, packed);
        self.rendezvous();
        for word in 0..trips(TILE_WORDS, self.engine) {
            let (low, high) = (2 * word, 2 * word + 1);
            transposed.words[word] = self.shared_half(operand, column(low), row(low))
                | (self.shared_half(operand, column(high), row(high)) << 16);
        }
        self.rendezvous();
        transposed
    }

    /// Keeps a fragment's f32 bits in two consecutive tiles.
    pub(in crate::common::tile) fn set_own_floats(&self, tiles: u32, fragment: &Fragment) {
        for e in 0..trips(32usize, self.engine) {
            self.set_own_word(tiles, e, u32::reinterpret(fragment.values[e]));
        }
    }

    /// What [`set_own_floats`](Self::set_own_floats) kept, moved down by `shift` rows, with ones above it.
    pub(in crate::common::tile) fn own_floats(&self, tiles: u32, #[comptime] shift: u32) -> Fragment {
        let mut fragment = Fragment::uninitialised(self.engine);
        for e in 0..trips(32usize, self.engine) {
            fragment.values[e] = f32::reinterpret(self.own_word(tiles, e));
        }
        if comptime![shift > 0] {
            for e in 0..trips(32usize, self.engine) {
                self.set_float(self.sum_address(row(e), column(e)), fragment.values[e]);
            }
            self.rendezvous();
            for e in 0..trips(32usize, self.engine) {
                let above = self.float(self.sum_address(row(e).max(shift) - shift, column(e)));
                fragment.values[e] = select(row(e) < shift, 1.0f32, above);
            }
            self.rendezvous();
        }
        fragment
    }

    /// The address of an element of an f32 tile in the exchange.
    pub(super) fn sum_address(&self, row: u32, column: u32) -> u32 {
        self.exchange() + row * SUM_PITCH + column * 4
    }
}
