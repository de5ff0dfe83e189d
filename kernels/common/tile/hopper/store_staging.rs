//! Results that Hopper's copy engine takes from a team's space, while the team goes on.

use cubecl::prelude::*;

use super::{
    Format, Fragment, SIDE, Source, Space, TILE, WARPS, address_of, lane,
    ptx::{self, read},
    warp,
};

/// The rows of a target's boxes. Each warp sends its own, so none waits for another.
pub const OUTBOX_ROWS: u32 = SIDE / WARPS;

/// Consecutive tiles, through which a row of results passes in turn.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Outbox {
    pub tiles: u32,
    #[cube(comptime)]
    pub slots: u32,
    #[cube(comptime)]
    pub format: Format,
}

#[cube]
impl Outbox {
    /// Starts to write the `block`th tile of a row of them that starts at `row` and `column`. They
    /// must come in order from 0. What lies outside the target is dropped.
    pub fn send(
        &self,
        space: &Space,
        fragment: &Fragment,
        target: &Source,
        row: u32,
        column: u32,
        #[comptime] block: u32,
    ) {
        let (tile, packed) = (self.tiles + comptime![block % self.slots * TILE], fragment.pack(self.format));
        if comptime![block == 0] {
            self.await_reads(space, 0u32);
        } else if comptime![block >= self.slots] {
            self.await_reads(space, comptime![self.slots - 1]);
        }
        space.put_packed(tile, &packed);
        ptx::fence_for_wgmma();
        space.warp_barrier();
        if lane() == 0 {
            gpu_asm!(
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [{target}, {{{column}, {row}}}], [{rows}];",
                "cp.async.bulk.commit_group;",
                target = in(_) address_of(target), column = in(_) read::<u32>(column + block * SIDE),
                row = in(_) read::<u32>(row + warp() * OUTBOX_ROWS),
                rows = in(_) read::<u32>(space.shared(tile + warp() * (TILE / WARPS))),
                options(explicit_mem, writes_address_space shared),
            );
        }
    }

    /// The cube's space must outlast the copies from it.
    pub fn close(&self, space: &Space) {
        self.await_reads(space, 0u32);
    }

    fn await_reads(&self, space: &Space, #[comptime] left: u32) {
        gpu_asm!("cp.async.bulk.wait_group.read {left};", options(explicit_mem, writes_address_space shared));
        space.warp_barrier();
    }
}
