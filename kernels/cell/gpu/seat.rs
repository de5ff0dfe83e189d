//! Which columns and which terms of a step's products are a unit's.

use cubecl::prelude::*;

use super::blueprint::Blueprint;

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Seat {
    first_column: usize,
    /// Which share of its columns' terms. It is the same across a warp.
    pub split: usize,
    #[cube(comptime)]
    round_columns: usize,
}

#[cube]
impl Seat {
    pub fn new(#[comptime] blueprint: Blueprint) -> Seat {
        let (unit, width) = (UNIT_POS as usize, comptime!(blueprint.width));
        let split = if comptime!(blueprint.splits > 1) { unit / width } else { 0usize.runtime() };
        Seat {
            first_column: CUBE_POS % blueprint.cubes * width + unit % width,
            split,
            round_columns: comptime!(blueprint.cubes * width),
        }
    }

    pub fn column(&self, round: usize) -> usize {
        round * self.round_columns + self.first_column
    }

    /// Whether this unit gets its columns' whole sums, and does the rest of their step.
    pub fn leads(&self) -> bool {
        self.split == 0
    }
}
