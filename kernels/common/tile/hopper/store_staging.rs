//! Results that TMA takes from a warpgroup's shared memory, while the warpgroup goes on.

use cubecl::prelude::*;

use crate::common::tile::{
    Format, Packed, SIDE, SharedMemory, Source, TILE, WARPS, address_of, lane,
    ptx::{self, read},
    warp,
};

/// The rows of a target's boxes. Each warp sends its own, so none waits for another.
pub const STAGING_ROWS: u32 = SIDE / WARPS;

/// Consecutive tiles, through which a row of results passes in turn.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct StoreStaging {
    pub tiles: u32,
    #[cube(comptime)]
    pub slots: u32,
    #[cube(comptime)]
    pub format: Format,
}

#[cube]
impl StoreStaging {
    /// Starts to write a tile at `row` and `column`. `order` counts a task's tiles from 0. What lies outside the
    /// target is dropped.
    pub fn send(
        &self,
        smem: &SharedMemory,
        packed: &Packed,
        target: &Source,
        row: u32,
        column: u32,
        #[comptime] order: u32,
    ) {
        let tile = self.tiles + comptime![order % self.slots * TILE];
        if comptime![order == 0] {
            self.await_reads(smem, 0u32);
        } else if comptime![order >= self.slots] {
            self.await_reads(smem, comptime![self.slots - 1]);
        }
        smem.put_packed(tile, packed);
        ptx::fence_for_wgmma();
        smem.warp_barrier();
        if lane() == 0 {
            gpu_asm!(
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [{target}, {{{column}, {row}}}], [{rows}];",
                "cp.async.bulk.commit_group;",
                target = in(_) address_of(target), column = in(_) read::<u32>(column),
                row = in(_) read::<u32>(row + warp() * STAGING_ROWS),
                rows = in(_) read::<u32>(smem.shared(tile + warp() * (TILE / WARPS))),
                options(explicit_mem, writes_address_space shared),
            );
        }
    }

    /// The cube's shared memory must outlast the copies from it.
    pub fn close(&self, smem: &SharedMemory) {
        self.await_reads(smem, 0u32);
    }

    fn await_reads(&self, smem: &SharedMemory, #[comptime] left: u32) {
        gpu_asm!("cp.async.bulk.wait_group.read {left};", options(explicit_mem, writes_address_space shared));
        smem.warp_barrier();
    }
}
