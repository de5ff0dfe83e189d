//! A whole tile of sums in the registers of one warp, by `mma.sync`.
//!
//! A warp that holds a quarter of a [`Fragment`](super::Fragment) reads all of the right operand for sixteen
//! rows. This one reads it for 64, so shared memory keeps up with the tensor cores.

use cubecl::prelude::*;

use super::{
    Format, Operand, Pair, SharedMemory, lane, pair,
    ptx::{self, Words},
};

/// The blocks of sixteen along a tile's side.
const BLOCKS: usize = 4;

/// Sixteen values of the summed index, of a left tile and a right one.
#[derive(CubeType)]
pub struct Factors {
    left: Array<u32>,
    right: Array<u32>,
}

#[cube]
fn set_block(words: &mut Array<u32>, #[comptime] block: usize, quarters: Words) {
    #[unroll]
    for i in 0..4usize {
        words[comptime![4 * block + i]] = quarters.extract(i);
    }
}

#[cube]
impl Factors {
    pub fn new() -> Factors {
        Factors { left: Array::<u32>::new(4 * BLOCKS), right: Array::<u32>::new(4 * BLOCKS) }
    }

    /// Reads the `step`th sixteen.
    pub fn load(&mut self, smem: &SharedMemory, left: Operand, right: Operand, #[comptime] step: u32) {
        #[unroll]
        for block in 0..BLOCKS {
            set_block(&mut self.left, block, left.quarters(smem, comptime![block as u32], step, true));
            set_block(&mut self.right, block, right.quarters(smem, step, comptime![block as u32], false));
        }
    }
}

/// The word of the other lane in this one's pair. CubeCL's shuffle would first ask which lanes are active.
#[cube]
fn from_neighbour(word: u32) -> u32 {
    let other: u32;
    gpu_asm!(
        "shfl.sync.bfly.b32 {other}, {word}, 1, 31, 0xffffffff;",
        other = out(_) other, word = in(_) ptx::read::<u32>(word), options(explicit_mem),
    );
    other
}

/// Where a warp's tile goes in a dense matrix.
#[derive(CubeType)]
pub struct Corner {
    /// The tile's first row, counted through all matrices of the buffer.
    pub row: u32,
    pub column: u32,
    /// Of this matrix, from the tile's first on.
    pub rows_left: i32,
    /// A multiple of 8.
    pub columns: u32,
}

#[derive(CubeType)]
pub struct WarpSum {
    /// By block of rows and then by eight columns, the four values of an `mma.sync`.
    values: Array<f32>,
}

#[cube]
impl WarpSum {
    pub fn zeros() -> WarpSum {
        let mut values = Array::<f32>::new(8 * BLOCKS * BLOCKS);
        #[unroll]
        for i in 0..8 * BLOCKS * BLOCKS {
            values[i] = 0.0f32;
        }
        WarpSum { values }
    }

    pub fn add(&mut self, factors: &Factors, #[comptime] format: Format) {
        #[unroll]
        for index in 0..2 * BLOCKS * BLOCKS {
            let (row, column) = comptime![(index / (2 * BLOCKS), index % (2 * BLOCKS))];
            let result = ptx::mma_of(
                ptx::gather::<u32, Const<4>>(&factors.left, comptime![4 * row]),
                factors.right[comptime![2 * column]],
                factors.right[comptime![2 * column + 1]],
                ptx::gather::<f32, Const<4>>(&self.values, comptime![4 * index]),
                comptime![format.ptx_name()],
            );
            #[unroll]
            for i in 0..4usize {
                self.values[comptime![4 * index + i]] = result.extract(i);
            }
        }
    }

    /// Writes what lies within the matrix, whose elements have this format. Four lanes fill 32 bytes of a row.
    pub fn store(&self, target: &mut [Pair], corner: &Corner, #[comptime] format: Format) {
        let per_pair = comptime![if format == Format::F32 { 2u32 } else { 4u32 }];
        let is_odd = lane() % 2 == 1;
        let own = if comptime![format == Format::F32] {
            lane() % 4 * 2
        } else {
            lane() % 2 * 8 + lane() % 4 / 2 * 4
        };
        #[unroll]
        for eight in 0..2 * BLOCKS {
            let row = comptime![8 * eight as u32] + lane() / 4;
            let first = (corner.row + row) * (corner.columns / per_pair) + (corner.column + own) / per_pair;
            let columns_left = select(
                (row as i32) < corner.rows_left,
                corner.columns as i32 - (corner.column + own) as i32,
                0i32,
            );
            #[unroll]
            for place in 0..comptime![16 / per_pair as usize] {
                let column = comptime![place * 4 * per_pair as usize];
                let at = comptime![eight / 2 * 8 * BLOCKS + column / 2 + eight % 2 * 2];
                let mut values = pair(self.values[at], self.values[comptime![at + 1]]);
                if comptime![format != Format::F32] {
                    // Neighbouring lanes trade, so that each has four columns in a row.
                    let kind = comptime![format.ptx_name()];
                    let left = ptx::pack(self.values[at], self.values[comptime![at + 1]], kind);
                    let right =
                        ptx::pack(self.values[comptime![at + 4]], self.values[comptime![at + 5]], kind);
                    let traded = from_neighbour(select(is_odd, left, right));
                    values = pair(
                        f32::reinterpret(select(is_odd, traded, left)),
                        f32::reinterpret(select(is_odd, right, traded)),
                    );
                }
                if columns_left > comptime![column as i32] {
                    target[first as usize + comptime![4 * place]] = values;
                }
            }
        }
    }
}
