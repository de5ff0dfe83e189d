//! A warpgroup's sum of products over a row of up to four tiles, by Hopper's widest `wgmma`.
//!
//! The sum lies in registers with names of their own. The compiler then sees no copy of it between
//! one product and the next, and lets a product start before the last has ended.

use cubecl::prelude::*;

use crate::common::tile::{
    Format, Fragment, SIDE, SharedMemory, TILE,
    ptx::{self, Accumulator, read},
};

/// The tiles in the widest product.
pub const MOST_BLOCKS: u32 = 4;

/// The operands of a wide product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WideShape {
    pub left_transposed: bool,
    pub right_transposed: bool,
    pub format: Format,
}

impl WideShape {
    /// The instructions, over the left descriptor and the right one.
    fn instructions(self, blocks: u32) -> String {
        let kind = self.format.ptx_name();
        let sum = (0..32 * blocks).map(|index| format!("wide{index}")).collect::<Vec<_>>().join(",");
        let mut text = String::from(".reg .b32 low; .reg .b64 left, right;\n");
        text += "wgmma.fence.sync.aligned;\n";
        for step in 0..4 {
            text += &ptx::describe("left", 0, step, self.left_transposed);
            text += &ptx::describe("right", 1, step, !self.right_transposed);
            text += &format!(
                "wgmma.mma_async.sync.aligned.m64n{}k16.f32.{kind}.{kind} {{{sum}}}, left, right, 1, 1, 1, {}, {};\n",
                SIDE * blocks,
                u8::from(self.left_transposed),
                u8::from(!self.right_transposed),
            );
        }
        text + "wgmma.commit_group.sync.aligned;"
    }
}

fn zeros_for(blocks: u32) -> String {
    (0..32 * blocks).map(|index| format!("mov.b32 wide{index}, 0;")).collect()
}

fn moves_of(block: u32) -> String {
    (0..32).map(|index| format!("mov.f32 %{index}, wide{};", 32 * block + index)).collect()
}

/// The low word of a descriptor: a tile's address, and the distance from one tile of columns to the next.
#[cube]
fn descriptor(smem: &SharedMemory, tile: u32) -> u32 {
    // In a cluster, an address has its cube's rank in the high bits, which would add to the distance.
    ((smem.shared(tile) & 0x3_ffffu32) >> 4) | comptime![(TILE >> 4) << 16]
}

#[derive(CubeType)]
pub struct WideSum {}

#[cube]
impl WideSum {
    /// A kernel may have one, which it must make outside any branch.
    pub fn new() -> WideSum {
        let count = comptime![32 * MOST_BLOCKS];
        gpu_asm!(".reg .f32 wide<{count}>;", options(explicit_mem));
        WideSum {}
    }

    /// Zeroes the first `blocks` tiles of the sum.
    pub fn clear(&self, #[comptime] blocks: u32) {
        let moves = comptime![zeros_for(blocks)];
        gpu_asm!("{moves}", options(explicit_mem));
    }

    /// Starts to add the product of the tile `left` and `blocks` tiles from `right` on.
    pub fn start(
        &self,
        smem: &SharedMemory,
        left: u32,
        right: u32,
        #[comptime] blocks: u32,
        #[comptime] shape: WideShape,
    ) {
        let instructions = comptime![shape.instructions(blocks)];
        gpu_asm!(
            "{{ /* {left} {right} */ {instructions} }}",
            left = in(_) read::<u32>(descriptor(smem, left)), right = in(_) read::<u32>(descriptor(smem, right)),
            options(explicit_mem, reads_address_space shared),
        );
    }

    /// Waits for all products but the newest `left_running`.
    pub fn settle(&self, #[comptime] left_running: u32) {
        gpu_asm!("wgmma.wait_group.sync.aligned {left_running};", options(explicit_mem, reads_address_space shared));
    }

    /// One tile of the settled sum.
    pub fn block(&self, #[comptime] block: u32) -> Fragment {
        let moves = comptime![moves_of(block)];
        let values: Accumulator;
        gpu_asm!("/* {values} */ {moves}", values = out(_) values, options(explicit_mem));
        let mut fragment = Fragment::uninitialised(true);
        fragment.set(values);
        fragment
    }
}
