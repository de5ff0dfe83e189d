//! A square of a matrix product's results, in the registers of a cube.

use cubecl::prelude::*;

use super::quad::{QUAD_BYTES, Quad, add_scaled};

pub const SIDE: usize = 64;
pub const SIDE_QUADS: usize = SIDE / 4;
/// The terms of each sum that are on the stage together.
pub const DEPTH: usize = 16;
/// A unit holds this many blocks of four rows, one above the other, of one quad of columns.
pub const BLOCKS: usize = 2;
pub const ROWS: usize = 4 * BLOCKS;
pub const UNITS: usize = SIDE_QUADS * SIDE_QUADS / BLOCKS;

/// The stage is shared memory, laid out as `[operand, term, quad of lines]`. The lines are the rows
/// of the left operand or the columns of the right. An extra quad spreads a column over the banks.
pub const PITCH: usize = SIDE_QUADS + 1;
pub const LEFT: usize = 0;
pub const RIGHT: usize = DEPTH * PITCH;
pub const STAGE_QUADS: usize = 2 * RIGHT;
pub const SHARED_BYTES: usize = STAGE_QUADS * QUAD_BYTES;
const UNROLLED: usize = 4;

/// This unit's first quad of rows. Neighbours differ in their rows, so that they share their reads
/// of the right operand.
#[cube]
pub fn row_quad() -> usize {
    let unit = UNIT_POS as usize;
    (unit / (2 * SIDE_QUADS) * 2 + unit % 2) * BLOCKS
}

#[cube]
pub fn column_quad() -> usize {
    UNIT_POS as usize / 2 % SIDE_QUADS
}

/// One unit's part of the square.
#[derive(CubeType)]
pub struct Tile {
    pub rows: Array<Quad>,
}

#[cube]
impl Tile {
    pub fn zeros() -> Self {
        Tile { rows: Array::new(ROWS) }
    }

    /// Adds the terms of `round`, of `depth` in all, which are on the stage. Zeros follow the last.
    pub fn add_terms(&mut self, stage: &Shared<[Quad]>, round: usize, depth: usize) {
        // Lavapipe takes seconds to compile this loop unrolled, and unrolls it if it sees a bound on the count.
        let properties = comptime::device_properties();
        let unrolled = comptime!(if properties.identity.physical.is_some() { UNROLLED } else { 1 });
        let count = ((round + 1) * DEPTH).min(depth) - round * DEPTH;
        let (left, right) = (LEFT + row_quad(), RIGHT + column_quad());
        for first in range_stepped(0usize, count, unrolled) {
            #[unroll]
            for term in 0..unrolled {
                let columns = stage[right + first * PITCH + term * PITCH];
                #[unroll]
                for block in 0..BLOCKS {
                    let rows = stage[left + first * PITCH + (term * PITCH + block)];
                    #[unroll]
                    for i in 0..4usize {
                        self.rows[4 * block + i] =
                            add_scaled(self.rows[4 * block + i], rows.extract(i), columns);
                    }
                }
            }
        }
    }
}
