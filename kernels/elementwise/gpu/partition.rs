//! The units of a cube that share one group of channels, and the reduction across them.

use cubecl::prelude::*;

/// The most units in a cube.
pub const UNITS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Partition {
    /// The vectors in the group.
    pub vectors: usize,
    /// The units in the partition.
    pub lanes: usize,
    /// The vectors that each lane takes.
    pub repeats: usize,
    /// The lanes that the first stage of a sum covers: a power of two that divides `lanes`.
    pub span: usize,
    /// Whether that stage can use warp shuffles.
    pub has_shuffles: bool,
}

impl Partition {
    pub fn new(vectors: usize, has_shuffles: bool) -> Self {
        let (span, repeats) = (if has_shuffles { 32 } else { 16 }, vectors.div_ceil(UNITS));
        let lanes = vectors.div_ceil(repeats);
        let lanes = if lanes <= span { lanes.next_power_of_two() } else { lanes.next_multiple_of(span) };
        Self { vectors, lanes, repeats, span: span.min(lanes), has_shuffles }
    }
}

/// Shared memory for sums. It is double-buffered, so that a sum needs no barrier after its reads.
#[derive(CubeType)]
pub struct Reduction {
    cells: Shared<[f32]>,
    half: usize,
}

#[cube]
impl Reduction {
    pub fn new(#[comptime] units: usize) -> Reduction {
        Reduction { cells: Shared::<[f32]>::new_slice(comptime!(2 * units)), half: 0usize }
    }

    /// The sum of `value` over a partition, the same in all its lanes.
    pub fn total(&mut self, value: f32, #[comptime] partition: Partition) -> f32 {
        let mut sum = value;
        if partition.has_shuffles {
            #[unroll]
            for bit in 0..comptime!(partition.span.ilog2()) {
                sum += plane_shuffle_xor(sum, comptime!(1u32 << bit));
            }
        } else if comptime!(partition.span > 1) {
            sum = self.add_up(sum, partition.span, 1usize);
        }
        if comptime!(partition.lanes > partition.span) {
            sum = self.add_up(sum, partition.lanes, partition.span);
        }
        sum
    }

    /// Adds every `step`-th value within this unit's aligned block of `width` units.
    fn add_up(&mut self, value: f32, #[comptime] width: usize, #[comptime] step: usize) -> f32 {
        let unit = UNIT_POS as usize;
        self.half = CUBE_DIM as usize - self.half;
        self.cells[self.half + unit] = value;
        sync_cube();
        let mut sum = 0.0f32;
        #[unroll]
        for index in 0..comptime!(width / step) {
            sum += self.cells[self.half + unit / width * width + index * step];
        }
        sum
    }
}
