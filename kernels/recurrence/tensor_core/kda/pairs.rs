//! The decay between the pairs of a chunk's tokens, for one block of keys.
//!
//! The pairs are taken by [`Level`]s. If no step is steep, one *widened* level stands for the finer ones too: it takes
//! every pair within two of its blocks. Readers in the even block and writers in the odd one then grow.

use cubecl::prelude::*;

use crate::{
    common::tile::{
        Band, Floats, Fragment, Matrix, Region, Rows, Run, SIDE, SharedMemory, TILE, WARPS, lane, own_rows,
        pair, rolled, warp,
    },
    recurrence::tensor_core::common::level::{LOG_OF_ZERO, Level},
};

// A cube that takes one chunk starts its shared memory with these tiles.
pub const Q: u32 = 0;
pub const K: u32 = TILE;
const LOG_DECAYS: u32 = 2 * TILE;
pub const TILES_END: u32 = LOG_DECAYS + 2 * TILE;

/// For a block of a widened level. Growth by e^60 leaves f32 and bf16 twelve orders of magnitude on either side.
const LEAST_SUM: f32 = -60.0;
/// A widened level finds a step's gradient as a difference of terms that its decay has not shrunk. Past this,
/// too few of their 16 bits would be left.
const LEAST_STEP: f32 = -6.0;
/// The level whose blocks are a warp's rows.
const WARP_LEVEL: u32 = (SIDE / WARPS).ilog2();
const _: () = assert!(LEAST_STEP * (1 << (WARP_LEVEL - 1)) as f32 >= LEAST_SUM);

/// The op's key-sized inputs, or their gradients.
#[derive(CubeType, CubeLaunch)]
pub struct Keys {
    pub q: Matrix,
    pub k: Matrix,
    pub g: Floats,
}

#[cube]
impl Keys {
    /// Starts the copies that [`receive`](Self::receive) awaits.
    pub fn fetch(&self, smem: &SharedMemory, region: Region) {
        self.g.fetch(smem, region, LOG_DECAYS);
        self.q.fetch(smem, region, Q);
        self.k.fetch(smem, region, K);
        smem.commit_copies();
    }

    pub fn anticipate(&self, smem: &SharedMemory, region: Region) {
        self.g.anticipate(smem, region);
        self.q.anticipate(smem, region);
        self.k.anticipate(smem, region);
    }

    /// Makes the log-decays operands, and returns the first level that they need. The warps compare their
    /// steps and sums through the vector `spare`. It ends in a barrier.
    pub fn receive(&self, smem: &SharedMemory, region: Region, spare: u32) -> u32 {
        smem.await_copies(0u32);
        let mut log_decays = self.g.take(smem, region, LOG_DECAYS);
        log_decays.raise_to(LOG_OF_ZERO);
        smem.put_split(LOG_DECAYS, &log_decays);
        let mut least = pair(log_decays.least(), log_decays.least_column_sum(smem));
        for step in 0..rolled(5u32) {
            least = least.min(smem.shuffle(least, lane() ^ (1u32 << step)));
        }
        if lane() == 0 {
            smem.set_float(spare + warp() * 8, least.extract(0usize));
            smem.set_float(spare + warp() * 8 + 4, least.extract(1usize));
        }
        smem.barrier();

        #[unroll]
        for other in 0..WARPS {
            let address = spare + comptime![other * 8];
            least = least.min(pair(smem.float(address), smem.float(address + 4)));
        }
        let (least_step, least_sum) = (least.extract(0usize), least.extract(1usize));
        let doublings =
            u32::cast_from(least_sum >= LEAST_SUM) + u32::cast_from(2.0f32 * least_sum >= LEAST_SUM);
        select(least_step >= LEAST_STEP, comptime![WARP_LEVEL - 1] + doublings, 0u32)
    }
}

/// Each token's decay in a level that meets a state.
#[cube]
pub fn decays(smem: &SharedMemory, level: Level) -> Fragment {
    level.sums(smem, 0u32, LOG_DECAYS).exp(smem, 1i32)
}

/// A tile times `factors`.
#[cube]
pub fn scaled(smem: &SharedMemory, tile: u32, factors: &Fragment) -> Fragment {
    let mut vectors = smem.get(tile);
    vectors.multiply(factors);
    vectors
}

/// The pairs of one level.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Pairs {
    pub level: Level,
    is_widened: bool,
}

#[cube]
impl Pairs {
    /// `first` is what [`Keys::receive`] returned.
    pub fn new(index: u32, first: u32) -> Pairs {
        Pairs { level: Level::new(index), is_widened: index == first && first > 0 }
    }

    fn start(&self, token: u32) -> u32 {
        token & (SIDE - 2 * self.level.size)
    }

    fn writers_of(&self, token: u32) -> Run {
        Run::new(self.start(token), select(self.is_widened, token, self.level.block_start(token)))
    }

    fn readers_of(&self, token: u32) -> Run {
        let first = select(self.is_widened, token + 1, self.level.block_start(token) + self.level.size);
        Run::new(first, self.start(token) + 2 * self.level.size)
    }

    /// The pairs, where rows read.
    pub fn below_diagonal(&self) -> Band {
        let (upper, lower) = own_rows();
        Band::new(self.writers_of(upper), self.writers_of(lower))
    }

    /// The pairs, where rows write.
    pub fn above_diagonal(&self) -> Band {
        let (upper, lower) = own_rows();
        Band::new(self.readers_of(upper), self.readers_of(lower))
    }

    /// 1 for a row in an odd block, and −1 for one in an even block.
    pub fn signs(&self) -> Rows {
        self.level.readers() - self.level.writers()
    }

    /// The log-decay between each token and the middle of its two blocks.
    pub fn sums(&self, smem: &SharedMemory) -> Fragment {
        self.level.sums(smem, 0u32, LOG_DECAYS)
    }

    pub fn reader_decays(&self, smem: &SharedMemory, sums: &Fragment) -> Fragment {
        self.exp(smem, sums, self.signs())
    }

    pub fn writer_decays(&self, smem: &SharedMemory, sums: &Fragment) -> Fragment {
        self.exp(smem, sums, -self.signs())
    }

    /// Unless the level is widened, no pair uses the rows that would grow.
    fn exp(&self, smem: &SharedMemory, sums: &Fragment, signs: Rows) -> Fragment {
        sums.times_rows(select(self.is_widened, signs, Rows::new(1.0f32))).exp(smem, 1i32)
    }
}
