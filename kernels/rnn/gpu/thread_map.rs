//! Maps each thread to its output columns and its slice of the reduction.

use cubecl::prelude::*;

use super::config::Config;

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct ThreadMap {
    first_column: usize,
    /// The index of its split-K slice. It is the same across a warp.
    pub split: usize,
    #[cube(comptime)]
    round_columns: usize,
}

#[cube]
impl ThreadMap {
    pub fn new(#[comptime] config: Config) -> ThreadMap {
        let (thread, width) = (UNIT_POS as usize, comptime!(config.width));
        let split = if comptime!(config.splits > 1) { thread / width } else { 0usize.runtime() };
        ThreadMap {
            first_column: CUBE_POS % config.cubes * width + thread % width,
            split,
            round_columns: comptime!(config.cubes * width),
        }
    }

    pub fn column(&self, round: usize) -> usize {
        round * self.round_columns + self.first_column
    }

    /// Whether this thread receives its columns' complete sums and runs the epilogue: the gates and the new
    /// state.
    pub fn is_leader(&self) -> bool {
        self.split == 0
    }
}
