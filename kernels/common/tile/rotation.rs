//! Rotations of neighbouring columns, which one thread holds.
//!
//! A number for such a pair of columns, like its angle, is the sum of the pair's two elements. So one operand keeps
//! 16 bits of it, and products of operands leave sums of the same kind.

use cubecl::prelude::*;

use super::{
    Fragment, Region, Rows, SIDE, SharedMemory,
    fragment::{FragmentExpand, column, of_row, pair, row, trips},
    ptx,
};
use crate::common::gpu::angle::{cosine_and_sine, wrapped};

/// The pairs of columns in a tile.
pub const PAIRS: u32 = SIDE / 2;

#[cube]
impl Fragment {
    fn of_pair(&self, index: usize) -> f32 {
        self.values[2 * index] + self.values[2 * index + 1]
    }

    /// Rounds each pair's number to an operand, in this warp's rows of a tile.
    pub fn put_pairs(&self, smem: &SharedMemory, tile: u32) {
        smem.put(tile, &self.split_pairs());
    }

    /// The same numbers, with the bits that an operand keeps in each pair's first element.
    pub fn split_pairs(&self) -> Fragment {
        let mut split = Fragment::uninitialised(self.engine);
        for i in 0..trips(16usize, self.engine) {
            let high = f32::reinterpret(u32::reinterpret(self.of_pair(i)) & 0xffff_0000u32);
            split.values[2 * i] = high;
            split.values[2 * i + 1] = self.of_pair(i) - high;
        }
        split
    }

    /// Adds the numbers of `other`, with each row scaled by its factor. Second elements stay as they are, so
    /// zeros there take no registers.
    pub fn add_scaled_pairs(&mut self, other: &Fragment, factors: Rows) {
        for i in 0..trips(16usize, self.engine) {
            self.values[2 * i] += other.of_pair(i) * of_row(factors, 2 * i);
        }
    }

    /// [`row_dots`](Self::row_dots) of the pairs' numbers.
    pub fn pair_dots(&self, other: &Fragment) -> Rows {
        let mut sums = Rows::new(0.0f32);
        for block in 0..trips(8usize, self.engine) {
            let (upper, lower) = (2 * block, 2 * block + 1);
            sums +=
                pair(self.of_pair(upper) * other.of_pair(upper), self.of_pair(lower) * other.of_pair(lower));
        }
        sums
    }

    /// The cosine and the sine of each pair's angle, in that pair.
    pub fn rotation(&self) -> Fragment {
        let mut rotation = Fragment::uninitialised(self.engine);
        for i in 0..trips(16usize, self.engine) {
            if comptime![self.engine.has_ptx()] {
                let (cosine, sine) = ptx::cosine_and_sine(self.of_pair(i));
                rotation.values[2 * i] = cosine;
                rotation.values[2 * i + 1] = sine;
            } else {
                let (cosine, sine) = cosine_and_sine(wrapped(self.of_pair(i)));
                rotation.values[2 * i] = cosine;
                rotation.values[2 * i + 1] = sine;
            }
        }
        rotation
    }

    /// Turns each pair by its [`rotation`](Self::rotation). `direction` is 1, or −1 to turn back.
    pub fn rotate(&mut self, rotation: &Fragment, direction: f32) {
        for i in 0..trips(16usize, self.engine) {
            let (cosine, sine) = (rotation.values[2 * i], rotation.values[2 * i + 1] * direction);
            let (first, second) = (self.values[2 * i], self.values[2 * i + 1]);
            self.values[2 * i] = first * cosine - second * sine;
            self.values[2 * i + 1] = first * sine + second * cosine;
        }
    }

    /// Adds `factor` times the gradient of an angle that turns `vectors`, given their own `grads`.
    pub fn add_angle_grads(&mut self, grads: &Fragment, vectors: &Fragment, factor: f32) {
        for i in 0..trips(16usize, self.engine) {
            let (first, second) = (2 * i, 2 * i + 1);
            let grad =
                grads.values[second] * vectors.values[first] - grads.values[first] * vectors.values[second];
            self.values[first] += factor * grad;
        }
    }
}

/// A dense f32 `[rows, heads, size]` tensor with a number for each pair of columns.
#[derive(CubeType, CubeLaunch)]
pub struct PairFloats {
    pub data: Box<[f32]>,
    pub heads: u32,
    /// 0 for an absent tensor, which reads as zeros and ignores writes.
    pub size: u32,
}

#[cube]
impl PairFloats {
    /// Whether the tensor holds this thread's pair `i` of a region, and at which index.
    fn place(&self, region: Region, i: usize) -> (bool, usize) {
        let (row, column) = (row(2 * i), region.block * PAIRS + column(2 * i) / 2);
        let index = ((region.first_row + row) * self.heads + region.head) * self.size + column;
        (select(column < self.size, region.rows, 0u32) > row, index as usize)
    }

    pub fn read(&self, smem: &SharedMemory, region: Region) -> Fragment {
        let mut fragment = smem.filled(0.0f32);
        for i in 0..trips(16usize, fragment.engine) {
            let (holds, index) = self.place(region, i);
            if holds {
                fragment.values[2 * i] = self.data[index];
            }
        }
        fragment
    }

    pub fn write(&mut self, region: Region, fragment: &Fragment) {
        for i in 0..trips(16usize, fragment.engine) {
            let (holds, index) = self.place(region, i);
            if holds {
                self.data[index] = fragment.of_pair(i);
            }
        }
    }

    /// No other thread may touch this thread's part of the region.
    pub fn add(&mut self, region: Region, fragment: &Fragment) {
        for i in 0..trips(16usize, fragment.engine) {
            let (holds, index) = self.place(region, i);
            if holds {
                self.data[index] += fragment.of_pair(i);
            }
        }
    }
}
