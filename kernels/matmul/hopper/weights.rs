//! Rounds f32 weights of any strides into one matrix, side by side.

use cubecl::prelude::*;

use crate::common::tile::{Format, VECTOR16_LEN, Words, pack};

#[derive(CubeType, CubeLaunch)]
pub struct Weight {
    pub data: Box<[f32]>,
    pub row_stride: u32,
    pub column_stride: u32,
    /// Its columns in the joined matrix, and where the zeros after them end.
    pub first: u32,
    pub end: u32,
    pub padded_end: u32,
}

/// Each thread writes one 16-byte vector. Neighbours go down the rows if `is_transposed` is 1, so that they read neighbours.
#[cube(launch_unchecked)]
pub fn join_weights(
    weights: Sequence<Weight>,
    joined: &mut [Words],
    rows: u32,
    vector16s: u32,
    is_transposed: u32,
    #[comptime] format: Format,
) {
    let position = ABSOLUTE_POS as u32;
    if position >= rows * vector16s {
        terminate!();
    }
    let row = select(is_transposed == 1, position % rows, position / vector16s);
    let vector16 = select(is_transposed == 1, position / rows, position % vector16s);
    let column = vector16 * VECTOR16_LEN as u32;
    #[unroll]
    for index in 0..weights.len() {
        let weight = weights.index(index);
        if column >= weight.first && column < weight.padded_end {
            let mut words = Words::empty();
            #[unroll]
            for i in 0..4usize {
                let even = column + comptime![2 * i as u32];
                words.insert(
                    i,
                    pack(weight.at(row, even), weight.at(row, even + 1), comptime![format.ptx_name()]),
                );
            }
            joined[(row * vector16s + vector16) as usize] = words;
        }
    }
}

#[cube]
impl Weight {
    fn at(&self, row: u32, column: u32) -> f32 {
        let index = row * self.row_stride + (column.min(self.end - 1) - self.first) * self.column_stride;
        select(column < self.end, self.data[index as usize], 0.0f32)
    }
}
