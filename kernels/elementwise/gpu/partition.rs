//! The units that share a group of channels, and their sums.

use cubecl::prelude::*;

/// The most units in a cube.
pub const UNITS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    /// In the group.
    pub vectors: usize,
    pub lanes: usize,
    /// The vectors that each lane takes.
    pub repeats: usize,
    /// The lanes that the first stage of a sum covers: a power of two that divides `lanes`.
    pub span: usize,
    /// Whether that stage can use a plane's shuffles.
    pub has_shuffles: bool,
}

impl Team {
    pub fn new(vectors: usize, has_shuffles: bool) -> Self {
        let (span, repeats) = (if has_shuffles { 32 } else { 16 }, vectors.div_ceil(UNITS));
        let lanes = vectors.div_ceil(repeats);
        let lanes = if lanes <= span { lanes.next_power_of_two() } else { lanes.next_multiple_of(span) };
        Self { vectors, lanes, repeats, span: span.min(lanes), has_shuffles }
    }
}

/// Shared memory in two halves that take turns, so that a sum needs no barrier after its reads.
#[derive(CubeType)]
pub struct Exchange {
    cells: Shared<[f32]>,
    half: usize,
}

#[cube]
impl Exchange {
    pub fn new(#[comptime] units: usize) -> Exchange {
        Exchange { cells: Shared::<[f32]>::new_slice(comptime!(2 * units)), half: 0usize }
    }

    /// The sum of `value` over a team, the same in all its lanes.
    pub fn total(&mut self, value: f32, #[comptime] team: Team) -> f32 {
        let mut sum = value;
        if team.has_shuffles {
            #[unroll]
            for bit in 0..comptime!(team.span.ilog2()) {
                sum += plane_shuffle_xor(sum, comptime!(1u32 << bit));
            }
        } else if comptime!(team.span > 1) {
            sum = self.add_up(sum, team.span, 1usize);
        }
        if comptime!(team.lanes > team.span) {
            sum = self.add_up(sum, team.lanes, team.span);
        }
        sum
    }

    /// Adds every `step`-th value of the `width` units around this one.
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
