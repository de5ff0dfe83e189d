//! The vectors in a [`Level`].
//!
//! A token has one role in a level, so two tiles hold all four vectors: side 0 has rows of `r` and
//! `b`, and side 1 has rows of `a` and `k`. An `a` reads before its own step, so a side is also its lag.

use cubecl::prelude::*;

use crate::{
    common::tile::{Fragment, Region, SharedMemory, TILE},
    recurrence::tensor_core::{
        common::level::{LOG_OF_ZERO, Level, LevelExpand},
        dplr::vectors::{B, LOG_DECAYS, R, Vectors},
    },
};

pub const SIDES: u32 = 2;

/// Loads the vectors, and the log-decays as operands.
#[cube]
pub fn load(smem: &SharedMemory, vectors: &Vectors, region: Region) {
    vectors.fetch(smem, region, LOG_DECAYS);
    smem.await_copies(0u32);
    let mut log_decays = vectors.w.take(smem, region, LOG_DECAYS);
    log_decays.raise_to(LOG_OF_ZERO);
    smem.put_split(LOG_DECAYS, &log_decays);
    smem.barrier();
}

#[cube]
impl Level {
    /// Each token's decay.
    pub fn factors(&self, smem: &SharedMemory, side: u32) -> Fragment {
        self.sums(smem, side, LOG_DECAYS).exp(smem, 1i32)
    }

    /// Puts a side's vectors, times `factors`, in `tile`.
    pub fn put(&self, smem: &SharedMemory, side: u32, factors: &Fragment, tile: u32) {
        let mut vectors = smem.get((R + side) * TILE).times_rows(self.readers());
        vectors.add_scaled(&smem.get((B + side) * TILE), self.writers());
        vectors.multiply(factors);
        smem.put(tile, &vectors);
    }
}
