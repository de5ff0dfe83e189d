//! The gradients that pass between two tokens of one chunk.
//!
//! A pair's term in the loss is `overlap × strength × decay × (the read's gradient · what was written)`.
//! It counts towards the gradient of the log-decay of every token after the writer, up to the reader.

use cubecl::prelude::*;

use super::{factors::*, linear::overlaps, scratch::*, site::Site, view::*};
use crate::{
    common::gpu::{
        chunks::Chunks,
        register_tile::{BLOCKS, LEFT, PITCH, RIGHT, STAGE_QUADS, Tile, column_quad, row_quad},
    },
    recurrence::portable::layout::*,
};

// Where the row and column sums of each 4 × 4 block of pairs lie in shared memory.
const ROW_SUMS: usize = LEFT;
const COLUMN_SUMS: usize = RIGHT;

/// Fills each key head's square with the gradients of the overlaps, and each head's planes with the gates'
/// partial gradients. `read` is the slot that reads the state. The offsets are those of [`Site::values`].
#[cube(launch_unchecked)]
pub fn find_pair_grads<G: Float, W: Float>(
    chunks: &Chunks,
    keys: &[Quad],
    scratch: &mut [Quad],
    read_grads: &[Vector<G, Const<4>>],
    written: &[Vector<W, Const<4>>],
    sizes: &Sizes,
    places: &Places,
    read: usize,
    read_grads_offset: usize,
    written_offset: usize,
    #[define(G, W)] _dtypes: [ElemType; 2],
) {
    let (index, key_head) = (CUBE_POS / sizes.key_heads, CUBE_POS % sizes.key_heads);
    if index >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, index);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let overlaps = overlaps(&mut stage, keys, sizes, &site, key_head, read);
    let mut totals = Tile::zeros();

    for member in 0..sizes.heads / sizes.key_heads {
        let head = sizes.member(key_head, member);
        let planes = places.planes(sizes, site.index, head);
        let left = site.values(sizes, read_grads_offset, head, 0usize);
        let right = site.values(sizes, written_offset, head, 0usize);
        let mut pairs = Tile::zeros();
        add_rows_by_rows::<G, W>(&mut pairs, &mut stage, read_grads, &left, written, &right);
        let strengths = factor(&*scratch, planes, STRENGTHS, column_quad());
        sync_cube();

        #[unroll]
        for block in 0..BLOCKS {
            let first = comptime!(4 * block);
            let quad = row_quad() + block;
            decay_pairs(&mut pairs.rows, first, &*scratch, planes, quad, column_quad());
            let is_diagonal = quad == column_quad();
            let mut column_sums = Quad::new(0.0f32);
            let mut row_sums = Quad::new(0.0f32);
            let mut diagonal_sums = Quad::new(0.0f32);
            #[unroll]
            for back in 0..4usize {
                let i = comptime!(3 - back);
                let mut row = pairs.rows[first + i];
                // A key reads before its own token writes.
                row.insert(i, select(is_diagonal && read == KEY, 0.0f32, row.extract(i)));
                totals.rows[first + i] = fma(row, strengths, totals.rows[first + i]);
                let terms = row * overlaps.rows[first + i];
                column_sums += terms;
                row_sums.insert(i, (terms * strengths).vector_sum());
                diagonal_sums.insert(i, earlier_sums(column_sums * strengths).extract(i));
            }
            if is_diagonal {
                row_sums = diagonal_sums;
            }
            stage[ROW_SUMS + quad * PITCH + column_quad()] = row_sums;
            stage[COLUMN_SUMS + quad * PITCH + column_quad()] = column_sums;
        }
        share_gate_grads(&mut stage, scratch, places, planes, read);
    }
    site.square(sizes, places, key_head, read).store::<f32>(scratch, &totals);
}

/// Reduces the blocks' sums. A unit takes four tokens, and adds the pairs that span each: those in its row of
/// blocks, in its column, and below and left of both. Nothing is subtracted, so nothing cancels.
#[cube]
fn share_gate_grads(
    stage: &mut Shared<[Quad]>,
    scratch: &mut [Quad],
    places: &Places,
    planes: usize,
    read: usize,
) {
    let own = UNIT_POS as usize;
    let mut in_row = Quad::new(0.0f32);
    sync_cube();
    if own < PLANE {
        for at in ROW_SUMS + own * PITCH..ROW_SUMS + own * PITCH + own {
            let sums = stage[at];
            stage[at] = in_row;
            in_row += sums;
        }
    }
    sync_cube();
    if own < PLANE {
        let mut around = Quad::new(0.0f32);
        let mut in_column = Quad::new(0.0f32);
        for below in own + 1..PLANE {
            around += stage[ROW_SUMS + below * PITCH + own];
            in_column += stage[COLUMN_SUMS + below * PITCH + own];
        }
        let mut grads = earlier_sums(in_column * factor(&*scratch, planes, STRENGTHS, own));
        let mut later = around.vector_sum();
        #[unroll]
        for back in 0..4usize {
            let i = comptime!(3 - back);
            later += in_row.extract(i);
            grads.insert(i, grads.extract(i) + later);
        }
        let diagonal = own * PITCH + own;
        scratch[planes + places.read_plane(read, PAIRS_DECAY) + own] = grads + stage[ROW_SUMS + diagonal];
        scratch[planes + places.read_plane(read, PAIRS_STRENGTH) + own] =
            in_column + stage[COLUMN_SUMS + diagonal];
    }
}

/// The exclusive prefix sums.
#[cube]
fn earlier_sums(x: Quad) -> Quad {
    let mut sums = Quad::new(0.0f32);
    #[unroll]
    for i in 0..3usize {
        sums.insert(comptime!(i + 1), sums.extract(i) + x.extract(i));
    }
    sums
}
