//! What lets a cube's warpgroups go at their own pace: barriers for only some of its threads.

use cubecl::prelude::*;

use crate::common::tile::{
    SIDE, SharedMemory, THREADS, TILE, Words,
    ptx::{self, read},
    shared_memory::SharedMemoryExpand,
};

/// Barrier 0 is the whole cube's, and each of two warpgroups has one of its own.
const FIRST_SIGNAL: u32 = 3;

/// Gives the signal of this number, below 13, which one other warpgroup takes with [`await_signal`].
#[cube]
pub fn signal(number: u32) {
    let threads = comptime![2 * THREADS];
    gpu_asm!(
        "bar.arrive {barrier}, {threads};",
        barrier = in(_) read::<u32>(number + FIRST_SIGNAL), options(explicit_mem, writes_address_space shared),
    );
}

#[cube]
pub fn await_signal(number: u32) {
    wait(number + FIRST_SIGNAL, comptime![2 * THREADS]);
}

#[cube]
fn wait(barrier: u32, #[comptime] threads: u32) {
    gpu_asm!(
        "bar.sync {barrier}, {threads};",
        barrier = in(_) read::<u32>(barrier), options(explicit_mem, writes_address_space shared),
    );
}

#[cube]
impl SharedMemory {
    /// A [`barrier`](Self::barrier) for this warpgroup alone.
    pub fn warpgroup_barrier(&self) {
        ptx::fence_for_wgmma();
        wait(1 + UNIT_POS_Y, THREADS);
    }

    /// Zeroes the rows from `first` on, in `parts` runs of `blocks` tiles that each hold the same rows.
    pub fn clear_rows(&self, tiles: u32, first: u32, #[comptime] parts: u32, #[comptime] blocks: u32) {
        for vector16 in range_stepped(first * 8 + UNIT_POS_X, comptime![blocks * SIDE * 8], THREADS) {
            #[unroll]
            for part in 0..parts {
                self.set_words(tiles + comptime![part * blocks * TILE] + vector16 * 16, Words::new(0u32));
            }
        }
    }
}
