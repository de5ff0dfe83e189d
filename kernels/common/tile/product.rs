//! Products of tiles, accumulated in f32.

use cubecl::prelude::*;

use super::{
    Engine, Fragment, Packed, SIDE, SharedMemory, TILE,
    fragment::{FragmentExpand, column, row, trips},
    ptx::{self, Accumulator, Quad, Wgmma, Words},
    shared_memory::{SharedMemoryExpand, block_address, element_address, transposed_block_address},
    warp,
};

/// A tile in a [`SharedMemory`], as a factor of a product.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Operand {
    pub(super) tile: u32,
    #[cube(comptime)]
    pub(super) transposed: bool,
}

#[cube]
pub fn plain(tile: u32) -> Operand {
    Operand { tile, transposed: comptime![false] }
}

#[cube]
pub fn transposed(tile: u32) -> Operand {
    Operand { tile, transposed: comptime![true] }
}

#[cube]
impl Operand {
    fn element(&self, smem: &SharedMemory, block: u32, row: u32, column: u32) -> f32 {
        let tile = self.tile + block * TILE;
        let down = if self.transposed { column } else { row };
        let across = if self.transposed { row } else { column };
        if comptime![smem.engine.is_cooperative()] {
            smem.shared_element(tile, down, across)
        } else {
            smem.float(element_address(tile, down, across))
        }
    }

    /// The four 8×8 quarters of a 16×16 block, down and then across, for `mma.sync`.
    pub(super) fn quarters(
        &self,
        smem: &SharedMemory,
        block_row: u32,
        block_column: u32,
        #[comptime] is_left: bool,
    ) -> Words {
        let tile = self.tile;
        let address = if self.transposed {
            transposed_block_address(tile, block_row, block_column)
        } else {
            block_address(tile, block_row, block_column)
        };
        // A left operand's registers hold pairs along a row, and a right operand's along a column.
        ptx::load_matrices(smem.shared(address), comptime![self.transposed == is_left])
    }

    fn shifted(&self, blocks: u32) -> Operand {
        Operand { tile: self.tile + blocks * TILE, transposed: self.transposed }
    }
}

#[cube]
impl SharedMemory {
    /// The sum of the products of `blocks` consecutive tiles of `left` and of `right`.
    pub fn product(&self, left: Operand, right: Operand, #[comptime] blocks: u32) -> Fragment {
        let mut result = self.start_product(left, right, blocks);
        self.settle(&mut result);
        result
    }

    /// Adds one tile's product to `sum`.
    pub fn add_product(&self, sum: &mut Fragment, left: Operand, right: Operand) {
        self.start_adding(sum, left, right);
        self.settle(sum);
    }

    /// Adds a product whose left operand is in registers.
    pub fn add_register_product(&self, sum: &mut Fragment, left: &Packed, right: Operand) {
        self.start_adding_registers(sum, left, right);
        self.settle(sum);
    }

    /// Adds the product of two pairs of tiles from [`put_split`](Self::put_split).
    pub fn add_split_product(&self, sum: &mut Fragment, left: Operand, right: Operand) {
        for term in 0..trips(3usize, self.engine) as u32 {
            self.add_product(sum, left.shifted(term % 2), right.shifted(term / 2));
        }
    }

    /// Waits for all started products. Until `result` has been through here, nothing may
    /// touch it, not even another product, and its operands must stay as they are.
    pub fn settle(&self, result: &mut Fragment) {
        if comptime![self.engine == Engine::Wgmma] {
            result.set(ptx::await_wgmma(result.accumulator()));
        }
    }

    /// Starts a [`product`](Self::product), which may run beside other work until it is settled.
    pub fn start_product(&self, left: Operand, right: Operand, #[comptime] blocks: u32) -> Fragment {
        let mut result = self.filled(0.0f32);
        self.multiply(&mut result, left, right, blocks, false);
        result
    }

    pub fn start_adding(&self, sum: &mut Fragment, left: Operand, right: Operand) {
        self.multiply(sum, left, right, 1u32, true);
    }

    pub fn start_adding_registers(&self, sum: &mut Fragment, left: &Packed, right: Operand) {
        self.start_registers(sum, left, right, true);
    }

    /// Starts a product whose left operand is in registers. `sum` holds zeros unless `accumulate` is set.
    pub fn start_registers(
        &self,
        sum: &mut Fragment,
        left: &Packed,
        right: Operand,
        #[comptime] accumulate: bool,
    ) {
        match comptime![self.engine] {
            Engine::Wgmma => {
                let words = ptx::gather::<u32, Const<16>>(&left.words, 0usize);
                let product = comptime![Wgmma {
                    left_transposed: None,
                    right_transposed: right.transposed,
                    blocks: 1,
                    accumulate
                }];
                let right = ptx::descriptor(self.shared(right.tile));
                sum.set(ptx::wgmma::<Vector<u32, Const<16>>>(sum.accumulator(), words, right, product));
            }
            Engine::Mma =>
            {
                #[unroll]
                for step in 0..4usize {
                    self.mma_step(sum, left.block(step), right, comptime![step as u32]);
                }
            }
            Engine::Cooperative(adapter) => {
                let mut lefts = Sequence::<Packed>::new();
                lefts.push(left.copy(self.engine));
                self.add_cooperative(sum, &lefts, false, right, adapter);
            }
            Engine::Loops => {
                self.put_packed(self.exchange(), left);
                self.warp_barrier();
                self.start_adding(sum, plain(self.exchange()), right);
                self.warp_barrier();
            }
        }
    }

    /// `sum` holds zeros unless `accumulate` is set.
    fn multiply(
        &self,
        sum: &mut Fragment,
        left: Operand,
        right: Operand,
        #[comptime] blocks: u32,
        #[comptime] accumulate: bool,
    ) {
        match comptime![self.engine] {
            Engine::Wgmma => {
                let product = comptime![Wgmma {
                    left_transposed: Some(left.transposed),
                    right_transposed: right.transposed,
                    blocks,
                    accumulate
                }];
                let (left, right) =
                    (ptx::descriptor(self.shared(left.tile)), ptx::descriptor(self.shared(right.tile)));
                sum.set(ptx::wgmma::<u32>(sum.accumulator(), left, right, product));
            }
            Engine::Mma =>
            {
                #[unroll]
                for step in 0..comptime![4 * blocks] {
                    let quarters =
                        left.shifted(comptime![step / 4]).quarters(self, warp(), comptime![step % 4], true);
                    self.mma_step(sum, quarters, right.shifted(comptime![step / 4]), comptime![step % 4]);
                }
            }
            Engine::Cooperative(adapter) => {
                let mut lefts = Sequence::<Packed>::new();
                #[unroll]
                for block in 0..blocks {
                    lefts.push(self.own_part(left.shifted(block).tile));
                }
                self.add_cooperative(sum, &lefts, left.transposed, right, adapter);
            }
            Engine::Loops => {
                self.add_by_loops(sum, left, right, blocks);
                // On hardware a warp has read all of its rows before any of its lanes goes on.
                self.warp_barrier();
            }
        }
    }

    pub(super) fn add_by_loops(
        &self,
        sum: &mut Fragment,
        left: Operand,
        right: Operand,
        #[comptime] blocks: u32,
    ) {
        for block in 0..trips(4usize, self.engine) {
            self.loops_block(sum, left, right, blocks, block * 8);
        }
    }

    /// Adds to the eight elements from `first`, whose two rows and four columns share their loads.
    fn loops_block(
        &self,
        sum: &mut Fragment,
        left: Operand,
        right: Operand,
        #[comptime] blocks: u32,
        first: usize,
    ) {
        let mut upper = Quad::new(0.0f32);
        let mut lower = Quad::new(0.0f32);
        for i in 0..trips(comptime![(blocks * SIDE) as usize], self.engine) as u32 {
            let (block, index) = (i / SIDE, i % SIDE);
            let mut factors = Quad::empty();
            #[unroll]
            for slot in 0..4usize {
                let e = comptime![slot / 2 * 4 + slot % 2];
                factors.insert(slot, right.element(self, block, index, column(first + e)));
            }
            upper += factors * Quad::new(left.element(self, block, row(0usize), index));
            lower += factors * Quad::new(left.element(self, block, row(2usize), index));
        }
        for e in 0..trips(8usize, self.engine) {
            sum.values[first + e] += select(e % 4 < 2, upper, lower).extract_dynamic(e / 4 * 2 + e % 2);
        }
    }

    /// Adds the terms of sixteen values of the summed index.
    fn mma_step(&self, sum: &mut Fragment, left: Words, right: Operand, #[comptime] step: u32) {
        #[unroll]
        for block in 0..4usize {
            let quarters = right.quarters(self, step, comptime![block as u32], false);
            #[unroll]
            for half in 0..2usize {
                let first = comptime![block * 8 + half * 4];
                let addend = ptx::gather::<f32, Const<4>>(&sum.values, first);
                let result = ptx::mma(
                    left,
                    quarters.extract(comptime![2 * half]),
                    quarters.extract(comptime![2 * half + 1]),
                    addend,
                );
                #[unroll]
                for i in 0..4usize {
                    sum.values[comptime![first + i]] = result.extract(i);
                }
            }
        }
    }
}

#[cube]
impl Fragment {
    fn accumulator(&self) -> Accumulator {
        ptx::gather::<f32, Const<32>>(&self.values, 0usize)
    }

    pub(super) fn set(&mut self, accumulator: Accumulator) {
        #[unroll]
        for e in 0..32usize {
            self.values[e] = accumulator.extract(e);
        }
    }
}
