//! One step's product, for all sequences at once.

use cubecl::prelude::*;

use crate::common::tile::{Launch, Matrix, Pair, Region, SIDE, SharedMemory, TILE, plain, transposed};

/// The blocks of the summed index that a cube copies at once.
pub const BLOCKS_AT_ONCE: u32 = 4;
pub const BYTES: u32 = 2 * BLOCKS_AT_ONCE * TILE;

#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    sequences: u32,
    size: u32,
    /// The weight's square matrices: one for each direction and gate.
    squares: u32,
    /// The neighbouring squares that multiply one vector of the operand.
    sharing: u32,
    /// The split-K slices, which take turns among the summed index's runs of blocks.
    slices: u32,
}

/// Multiplies each sequence's vectors by their squares, or with `is_backward` by the transposes. A cube takes
/// a tile of one slice of `partials`, which are `[slices, sequences, squares, size]`.
#[cube(launch_unchecked)]
pub fn multiply(
    launch: Launch,
    sizes: Sizes,
    operand: Matrix,
    weight: Matrix,
    partials: &mut [Pair],
    #[comptime] is_backward: bool,
) {
    let smem = SharedMemory::open(launch, BYTES);
    let blocks = sizes.size.div_ceil(SIDE);
    let (column, rest) = (CUBE_POS as u32 % blocks, CUBE_POS as u32 / blocks);
    let (square, slice) = (rest % sizes.squares, rest / sizes.squares % sizes.slices);
    let first_row = rest / sizes.squares / sizes.slices * SIDE;
    let (rows, right) = (sizes.sequences - first_row, BLOCKS_AT_ONCE * TILE);

    let mut sum = smem.filled(0.0f32);
    for first in range_stepped(slice * BLOCKS_AT_ONCE, blocks, sizes.slices * BLOCKS_AT_ONCE) {
        let vectors = Region { first_row, rows, head: square / sizes.sharing, block: first };
        operand.fetch_blocks(&smem, vectors, 0u32, BLOCKS_AT_ONCE);
        #[unroll]
        for offset in 0..BLOCKS_AT_ONCE {
            let (row, block) = if is_backward { (column, first + offset) } else { (first + offset, column) };
            let terms = Region { first_row: row * SIDE, rows: sizes.size - row * SIDE, head: square, block };
            weight.fetch(&smem, terms, right + offset * TILE);
        }
        smem.commit_copies();
        smem.await_copies(0u32);
        smem.barrier();
        let factor = if is_backward { transposed(right) } else { plain(right) };
        sum.add(&smem.product(plain(0u32), factor, BLOCKS_AT_ONCE));
        smem.rendezvous();
    }
    let (pairs, skipped) = (sizes.size / 2, column * SIDE / 2);
    let start = ((slice * sizes.sequences + first_row) * sizes.squares + square) * pairs + skipped;
    sum.emit_pairs(partials, start, sizes.squares * pairs, rows, pairs - skipped);
}
