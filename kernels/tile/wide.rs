//! A team's sum of products over a row of up to four tiles, by Hopper's widest `wgmma`.
//!
//! The sum lies in registers with names of their own. The compiler then sees no copy of it between
//! one product and the next, and lets a product start before the last has ended.

use cubecl::prelude::*;

use super::{
    Format, Fragment, SIDE, Space, TILE,
    ptx::{self, Accumulator, read},
};

/// The operands of a wide product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WideShape {
    /// The right operand's tiles, which lie one after another.
    pub blocks: u32,
    pub left_transposed: bool,
    pub right_transposed: bool,
    pub format: Format,
}

impl WideShape {
    /// The instructions, over the left descriptor, the right descriptor, and whether to accumulate.
    fn instructions(self) -> String {
        let kind = if self.format == Format::F16 { "f16" } else { "bf16" };
        let sum = (0..32 * self.blocks).map(|index| format!("wide{index}")).collect::<Vec<_>>().join(",");
        let mut text = String::from(".reg .b32 low; .reg .b64 left, right; .reg .pred keep;\n");
        text += "setp.ne.u32 keep, %2, 0; wgmma.fence.sync.aligned;\n";
        for step in 0..4 {
            text += &ptx::describe("left", 0, step, self.left_transposed);
            text += &ptx::describe("right", 1, step, !self.right_transposed);
            text += &format!(
                "wgmma.mma_async.sync.aligned.m64n{}k16.f32.{kind}.{kind} {{{sum}}}, left, right, {}, 1, 1, {}, {};\n",
                SIDE * self.blocks,
                if step == 0 { "keep" } else { "1" },
                u8::from(self.left_transposed),
                u8::from(!self.right_transposed),
            );
        }
        text + "wgmma.commit_group.sync.aligned;"
    }
}

fn moves_of(block: u32) -> String {
    (0..32).map(|index| format!("mov.f32 %{index}, wide{};", 32 * block + index)).collect()
}

#[derive(CubeType)]
pub struct WideSum {
    #[cube(comptime)]
    shape: WideShape,
}

#[cube]
impl WideSum {
    /// A kernel may have one, which it must make outside any branch.
    pub fn new(#[comptime] shape: WideShape) -> WideSum {
        let count = comptime![32 * shape.blocks];
        gpu_asm!(".reg .f32 wide<{count}>;", options(explicit_mem));
        WideSum { shape }
    }

    /// Starts the product of the tile `left` and the tiles from `right` on. It is added to the sum if
    /// `accumulate` is set, and otherwise replaces it.
    pub fn start(&self, space: &Space, left: u32, right: u32, accumulate: bool) {
        let instructions = comptime![self.shape.instructions()];
        // A descriptor's second field is the distance from one tile of columns to the next.
        let right = (space.shared(right) >> 4) | comptime![(TILE >> 4) << 16];
        gpu_asm!(
            "{{ /* {left} {right} {keep} */ {instructions} }}",
            left = in(_) read::<u32>(ptx::descriptor(space.shared(left))), right = in(_) read::<u32>(right),
            keep = in(_) read::<u32>(u32::cast_from(accumulate)),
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
