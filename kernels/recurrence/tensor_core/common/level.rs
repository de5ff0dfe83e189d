//! Splits the decay between two tokens at a point between them, so that neither factor exceeds 1.
//!
//! A level cuts the chunk into blocks. It takes the pairs of a writer in an even block and a reader
//! in the next: the writer decays to its block's end, and the reader from its block's start. Each
//! pair of different tokens belongs to one level.

use cubecl::prelude::*;

use crate::common::tile::{
    Band, Fragment, Rows, Run, SIDE, SharedMemory, TILE, own_rows, pair, plain, rolled,
};

pub const PAIR_LEVELS: u32 = SIDE.ilog2();
/// Two more levels have the chunk as their one block. It reads the start state, and writes the end state.
pub const START: u32 = PAIR_LEVELS;
pub const END: u32 = START + 1;

/// Its exponential is already 0 in f32, and unlike −∞ it can be multiplied by a mask's zeros.
pub const LOG_OF_ZERO: f32 = -110.0;

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Level {
    /// The tokens of a block.
    pub size: u32,
    /// 1 if the first block counts as odd.
    first_block: u32,
}

#[cube]
impl Level {
    pub fn new(index: u32) -> Level {
        Level { size: 1u32 << index.min(PAIR_LEVELS), first_block: u32::cast_from(index == START) }
    }

    fn reads(&self, token: u32) -> bool {
        (token + self.first_block * self.size) & self.size != 0
    }

    pub fn block_start(&self, token: u32) -> u32 {
        token & (SIDE - self.size)
    }

    /// The steps whose decay scales a token. With a `lag` of 1, it reads before its own step.
    fn steps_of(&self, token: u32, lag: u32) -> Run {
        let (reads, start) = (self.reads(token), self.block_start(token));
        Run::new(select(reads, start, token + 1), select(reads, token + 1 - lag, start + self.size))
    }

    /// The converse of [`steps_of`](Self::steps_of).
    fn tokens_of(&self, step: u32, lag: u32) -> Run {
        let (reads, start) = (self.reads(step), self.block_start(step));
        Run::new(select(reads, step + lag, start), select(reads, start + self.size, step))
    }

    fn partners_of(&self, token: u32) -> Run {
        let start = self.block_start(token) ^ self.size;
        Run::new(start, start + self.size)
    }

    /// This level's pairs, either way round.
    pub fn pairs(&self) -> Band {
        let (upper, lower) = own_rows();
        Band::new(self.partners_of(upper), self.partners_of(lower))
    }

    /// 1 for a row that reads, and 0 for one that writes.
    pub fn readers(&self) -> Rows {
        let (upper, lower) = own_rows();
        pair(f32::cast_from(self.reads(upper)), f32::cast_from(self.reads(lower)))
    }

    pub fn writers(&self) -> Rows {
        Rows::new(1.0f32) - self.readers()
    }

    /// The logarithm of each token's decay, from the two tiles of split `log_decays`.
    pub fn sums(&self, smem: &SharedMemory, lag: u32, log_decays: u32) -> Fragment {
        let (upper, lower) = own_rows();
        let steps = Band::new(self.steps_of(upper, lag), self.steps_of(lower, lag));
        let ones = smem.filled(1.0f32).band_operand(steps);
        let mut sums = smem.filled(0.0f32);
        for part in 0..rolled(2u32) {
            smem.add_register_product(&mut sums, &ones, plain(log_decays + part * TILE));
        }
        sums
    }

    /// Adds to each step's row of `sum` the rows whose tokens it scales, of `parts` consecutive tiles.
    pub fn add_by_step(
        &self,
        smem: &SharedMemory,
        lag: u32,
        sum: &mut Fragment,
        tiles: u32,
        #[comptime] parts: u32,
    ) {
        let (upper, lower) = own_rows();
        let tokens = Band::new(self.tokens_of(upper, lag), self.tokens_of(lower, lag));
        let ones = smem.filled(1.0f32).band_operand(tokens);
        #[unroll]
        for part in 0..parts {
            smem.add_register_product(sum, &ones, plain(tiles + comptime![part * TILE]));
        }
    }
}
