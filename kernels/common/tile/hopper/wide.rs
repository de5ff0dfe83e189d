//! A warpgroup's sum of products over a row of up to four tiles, by Hopper's widest `wgmma`.
//!
//! The sum lies in registers with names of their own. The compiler then sees no copy of it between
//! one product and the next, and lets a product start before the last has ended.

use cubecl::prelude::*;

use crate::common::tile::{
    Engine, Format, Fragment, Packed, Rows, SIDE, SharedMemory, TILE,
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

/// The first `blocks` tiles of the sum with this number, and the instructions that work on them.
#[derive(Clone, Copy)]
struct Registers {
    sum: u32,
    blocks: u32,
}

impl Registers {
    fn name(self, index: u32) -> String {
        format!("wide{}_{index}", self.sum)
    }

    fn each(self, instruction: impl Fn(String, u32) -> String) -> String {
        (0..32 * self.blocks).map(|index| instruction(self.name(index), index)).collect()
    }

    fn zeros(self) -> String {
        self.each(|name, _| format!("mov.b32 {name}, 0;"))
    }

    /// Over a factor for each of the thread's two rows.
    fn scaling(self) -> String {
        self.each(|name, index| format!("mul.f32 {name}, {name}, %{};", index / 2 % 2))
    }

    fn moves_of(self, block: u32) -> String {
        (0..32).map(|index| format!("mov.f32 %{index}, {};", self.name(32 * block + index))).collect()
    }

    /// One `wgmma` for each step. `operands` gives what prepares them, and their list.
    fn product(self, format: Format, steps: u32, operands: impl Fn(u32) -> [String; 2]) -> String {
        let (kind, columns) = (format.ptx_name(), SIDE * self.blocks);
        let sum = Vec::from_iter((0..32 * self.blocks).map(|index| self.name(index))).join(",");
        let step = |[preparation, list]: [String; 2]| {
            format!(
                "{preparation}wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{sum}}}, {list};\n"
            )
        };
        let steps = String::from_iter((0..steps).map(operands).map(step));
        format!(".reg .b32 low; .reg .b64 left, right;\nwgmma.fence.sync.aligned;\n{steps}")
    }

    /// Over the left descriptor and the right one.
    fn addition(self, WideShape { left_transposed, right_transposed, format }: WideShape) -> String {
        self.product(format, 4, |step| {
            [
                ptx::describe("left", 0, step, left_transposed)
                    + &ptx::describe("right", 1, step, !right_transposed),
                format!(
                    "left, right, 1, 1, 1, {}, {}",
                    u8::from(left_transposed),
                    u8::from(!right_transposed)
                ),
            ]
        })
    }

    /// Likewise.
    fn overlaps(self, parts: u32) -> String {
        self.product(Format::Bf16, 4 * parts, |step| {
            [
                ptx::describe("left", 0, step, false)
                    + &ptx::describe("right", 1, step / 4 * 4 * self.blocks + step % 4, false),
                format!("left, right, {}, 1, 1, 0, 0", u8::from(step > 0)),
            ]
        })
    }

    /// Over the right descriptor and the left operand's sixteen registers.
    fn weighing(self) -> String {
        self.product(Format::Bf16, 4, |step| {
            let left = Vec::from_iter((1..=4).map(|word| format!("%{}", 4 * step + word))).join(",");
            [ptx::describe("right", 0, step, true), format!("{{{left}}}, right, 1, 1, 1, 1")]
        })
    }
}

/// The low word of a descriptor: a tile's address, and the tiles from one block of columns to the next.
#[cube]
fn descriptor(smem: &SharedMemory, tile: u32, #[comptime] pitch: u32) -> u32 {
    // In a cluster, an address has its cube's rank in the high bits, which would add to the distance.
    ((smem.shared(tile) & 0x3_ffffu32) >> 4) | comptime![((pitch * TILE) >> 4) << 16]
}

#[derive(CubeType)]
pub struct WideSum {
    #[cube(comptime)]
    number: u32,
}

#[cube]
impl WideSum {
    /// Each sum of a kernel has a number of its own, and is made outside any branch.
    pub fn new(#[comptime] number: u32) -> WideSum {
        let count = comptime![32 * MOST_BLOCKS];
        gpu_asm!(".reg .f32 wide{number}_<{count}>;", options(explicit_mem));
        WideSum { number }
    }

    /// Zeroes the first `blocks` tiles of the sum.
    pub fn clear(&self, #[comptime] blocks: u32) {
        let moves = comptime![Registers { sum: self.number, blocks }.zeros()];
        gpu_asm!("{moves}", options(explicit_mem));
    }

    /// Scales the rows of the first `blocks` tiles of the settled sum.
    pub fn scale_rows(&self, factors: Rows, #[comptime] blocks: u32) {
        let products = comptime![Registers { sum: self.number, blocks }.scaling()];
        gpu_asm!("/* {factors} */ {products}", factors = in(_) read::<Rows>(factors), options(explicit_mem));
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
        let instructions = comptime![Registers { sum: self.number, blocks }.addition(shape)];
        start_on_tiles(smem, left, right, instructions);
    }

    /// Starts to replace the sum with the dot products of 64 rows and `blocks` times as many others, which are
    /// all `parts` tiles long. Each part of the others has its `blocks` tiles in a run.
    pub fn start_overlaps(
        &self,
        smem: &SharedMemory,
        rows: u32,
        others: u32,
        #[comptime] parts: u32,
        #[comptime] blocks: u32,
    ) {
        let instructions = comptime![Registers { sum: self.number, blocks }.overlaps(parts)];
        start_on_tiles(smem, rows, others, instructions);
    }

    /// Starts to add such others, each times its column of `weights`, which has a tile for each of their blocks.
    pub fn start_weighing(
        &self,
        smem: &SharedMemory,
        weights: &Sequence<Packed>,
        others: u32,
        #[comptime] parts: u32,
    ) {
        let instructions = comptime![Registers { sum: self.number, blocks: parts }.weighing()];
        #[unroll]
        for block in 0..weights.len() {
            let left = ptx::gather::<u32, Const<16>>(&weights.index(block).words, 0usize);
            let right =
                descriptor(smem, others + comptime![block as u32 * TILE], comptime![weights.len() as u32]);
            gpu_asm!(
                "{{ /* {right} {left} */ {instructions} }}",
                right = in(_) read::<u32>(right), left = in(_) read::<Vector<u32, Const<16>>>(left),
                options(explicit_mem, reads_address_space shared),
            );
        }
        commit();
    }

    /// Waits for all of the warpgroup's products, of any sum, but the newest `left_running`.
    pub fn settle(&self, #[comptime] left_running: u32) {
        gpu_asm!("wgmma.wait_group.sync.aligned {left_running};", options(explicit_mem, reads_address_space shared));
    }

    /// One tile of the settled sum.
    pub fn block(&self, #[comptime] block: u32) -> Fragment {
        let moves = comptime![Registers { sum: self.number, blocks: MOST_BLOCKS }.moves_of(block)];
        let values: Accumulator;
        gpu_asm!("/* {values} */ {moves}", values = out(_) values, options(explicit_mem));
        let mut fragment = Fragment::uninitialised(Engine::Wgmma);
        fragment.set(values);
        fragment
    }
}

#[cube]
fn start_on_tiles(smem: &SharedMemory, left: u32, right: u32, #[comptime] instructions: String) {
    gpu_asm!(
        "{{ /* {left} {right} */ {instructions} }}",
        left = in(_) read::<u32>(descriptor(smem, left, 1u32)),
        right = in(_) read::<u32>(descriptor(smem, right, 1u32)),
        options(explicit_mem, reads_address_space shared),
    );
    commit();
}

#[cube]
fn commit() {
    gpu_asm!("wgmma.commit_group.sync.aligned;", options(explicit_mem, reads_address_space shared));
}
