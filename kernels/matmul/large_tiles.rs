//! A matrix product in plain f32 arithmetic, for results that fill the device with tiles of 128 × 128. A unit has two or
//! four times the sums that it has in [`portable`](super::portable), and adds each one's terms in the same order.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    portable::Matrices,
    tiling::{Lines, SLICE_MULTIPLE, Sizes, Tiling},
};
use crate::common::gpu::{
    baseline::Launch,
    cube::{has_many_registers, processors},
    quad::{QUAD_BYTES, Quad, add_scaled},
};

const SIDE: usize = 128;
const SIDE_QUADS: usize = SIDE / 4;
/// The terms of each sum that are on the stage together.
const DEPTH: usize = 16;
const DEPTH_QUADS: usize = DEPTH / 4;
/// A unit's quads of rows, which are spread evenly over the tile, as its quads of columns are.
const ROW_QUADS: usize = 2;
const UNITS_DOWN: usize = SIDE_QUADS / ROW_QUADS;
/// An operand is copied in blocks of four lines by four terms. A cube has one or two units for each pair of blocks.
const BLOCKS: usize = SIDE_QUADS * DEPTH_QUADS;
/// The stage is shared memory, laid out as `[operand, term, quad of lines]`.
const RIGHT: usize = DEPTH * SIDE_QUADS;
const STAGE_QUADS: usize = 2 * RIGHT;

const _: () = assert!(SLICE_MULTIPLE.is_multiple_of(DEPTH));

/// Fills the contiguous `result` with `left right`. Returns whether the sizes and the strides suited this kernel.
pub(super) fn multiply(left: &Matrices, right: &Matrices, result: &CubeTensor) -> bool {
    plan(left, right, |tiling| tiling).map(|(operands, tiling)| run(operands, tiling, result)).is_some()
}

/// `left right` as a result for each split-K slice. `None` if the sizes or the strides do not suit this kernel.
pub(super) fn in_slices(left: &Matrices, right: &Matrices) -> Option<CubeTensor> {
    let (operands, tiling) = plan(left, right, |tiling| tiling.split(&left.tensor.client))?;
    let partials = tiling.partials(&left.tensor);
    run(operands, tiling, &partials);
    Some(partials)
}

fn plan<'a>(
    left: &'a Matrices,
    right: &'a Matrices,
    split: impl FnOnce(Tiling) -> Tiling,
) -> Option<([Lines<'a>; 2], Tiling)> {
    let tiling = split(Tiling::new(left, right, [SIDE; 2])?);
    let is_large =
        left.dims[1].min(tiling.columns) >= SIDE && tiling.cubes() >= processors(&left.tensor.client);
    Lines::of(left, right)
        .filter(|_| is_large && left.tensor.dtype == DType::F32)
        .map(|lines| (lines, tiling))
}

fn run([left, right]: [Lines; 2], tiling: Tiling, result: &CubeTensor) {
    let vector_size = |sizes: &[usize]| if sizes.iter().all(|size| size.is_multiple_of(4)) { 4 } else { 1 };
    let [left_size, right_size] = [&left, &right].map(|lines| vector_size(&[lines.width, lines.pitch]));
    let column_quads = if has_many_registers(&result.client) { 4 } else { 2 };
    let launch = Launch::new(result, tiling.cubes(), units(column_quads), STAGE_QUADS * QUAD_BYTES);
    // SAFETY: loads and stores are masked by the sizes, rows are whole vectors of the size that reads them, and the
    // lines and the tiling have checked that the indices fit.
    unsafe {
        multiply_large_tiles::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            left_size,
            right_size,
            vector_size(&[tiling.columns]),
            OperandLaunch::new(launch.bind(left.tensor), left.pitch / left_size, left.is_along),
            OperandLaunch::new(launch.bind(right.tensor), right.pitch / right_size, right.is_along),
            launch.bind(result),
            tiling.sizes(result),
            column_quads,
        );
    }
}

/// Those of a cube, if each has this many quads of columns.
fn units(column_quads: usize) -> usize {
    UNITS_DOWN * SIDE_QUADS / column_quads
}

#[derive(CubeLaunch, CubeType)]
struct Operand<N: Size> {
    data: Box<[Vector<f32, N>]>,
    /// In vectors.
    pitch: usize,
    #[cube(comptime)]
    is_along: bool,
}

#[cube]
impl<N: Size> Operand<N> {
    /// The quad of terms and the quad of lines of this unit's block. Neighbouring units read neighbouring memory.
    fn place(&self) -> (usize, usize) {
        let block = UNIT_POS as usize % BLOCKS;
        let (term_step, line_step) =
            comptime![if self.is_along { (1, DEPTH_QUADS) } else { (SIDE_QUADS, 1) }];
        (block / term_step % DEPTH_QUADS, block / line_step % SIDE_QUADS)
    }

    /// Loads the block as it lies in memory. Terms from `end_term` on are zero. Lines past the end repeat others,
    /// and their results are dropped.
    fn load(
        &self,
        block: &mut Array<Quad>,
        first_line: usize,
        lines: usize,
        first_term: usize,
        end_term: usize,
    ) {
        let ((term_quad, line_quad), size) = (self.place(), N::value().comptime());
        let (line, term) = (first_line + 4 * line_quad, first_term + 4 * term_quad);
        #[unroll]
        for row in 0..4usize {
            let mut quad = Quad::new(0.0f32);
            #[unroll]
            for part in 0..comptime![4 / size] {
                let (own_line, own_term) = comptime![if self.is_along { (row, part) } else { (part, row) }];
                let (line, term) = ((line + own_line).min(lines - 1), term + own_term);
                if term < end_term {
                    let index = if comptime![self.is_along] {
                        line * self.pitch + term / size
                    } else {
                        term * self.pitch + line / size
                    };
                    let values = self.data[index];
                    #[unroll]
                    for lane in 0..size {
                        quad.insert(comptime![part + lane], values.extract(lane));
                    }
                }
            }
            block[row] = quad;
        }
    }

    fn put(&self, stage: &mut Shared<[Quad]>, #[comptime] side: usize, block: &Array<Quad>) {
        let (term_quad, line_quad) = self.place();
        let first = side + on_stage(term_quad, line_quad);
        #[unroll]
        for term in 0..4usize {
            let mut quad = block[term];
            if comptime![self.is_along] {
                #[unroll]
                for line in 0..4usize {
                    quad.insert(line, block[line].extract(term));
                }
            }
            stage[first + term * SIDE_QUADS] = quad;
        }
    }
}

/// Where a block's first term is. The stage has no room for padding, so each quad of terms has its own order of
/// lines, which spreads them over the banks.
#[cube]
fn on_stage(term_quad: usize, line_quad: usize) -> usize {
    4 * term_quad * SIDE_QUADS + (line_quad ^ (2 * term_quad))
}

/// This unit's first quad of rows and of columns. Neighbours differ in their rows, so that they share their reads of
/// the right operand.
#[cube]
fn corner(#[comptime] units_across: usize) -> (usize, usize) {
    let unit = UNIT_POS as usize;
    (unit / (2 * units_across) * 2 + unit % 2, unit / 2 % units_across)
}

/// Adds four terms to `sums`, which are laid out as `[row, quad of columns]`.
#[cube]
fn add_terms(
    sums: &mut Array<Quad>,
    stage: &Shared<[Quad]>,
    term_quad: usize,
    #[comptime] column_quads: usize,
) {
    let units_across = comptime![SIDE_QUADS / column_quads];
    let (row_quad, column_quad) = corner(units_across);
    let (left, right) = (on_stage(term_quad, row_quad), RIGHT + on_stage(term_quad, column_quad));
    #[unroll]
    for term in 0..4usize {
        let mut columns = Array::<Quad>::new(column_quads);
        #[unroll]
        for j in 0..column_quads {
            columns[j] = stage[right + comptime![term * SIDE_QUADS + j * units_across]];
        }
        #[unroll]
        for i in 0..ROW_QUADS {
            let rows = stage[left + comptime![term * SIDE_QUADS + i * UNITS_DOWN]];
            #[unroll]
            for place in 0..comptime![4 * column_quads] {
                let (index, row, j) =
                    comptime![(4 * i * column_quads + place, place / column_quads, place % column_quads)];
                sums[index] = add_scaled(sums[index], rows.extract(row), columns[j]);
            }
        }
    }
}

#[cube(launch_unchecked)]
fn multiply_large_tiles<L: Size, R: Size, N: Size>(
    left: &Operand<L>,
    right: &Operand<R>,
    result: &mut [Vector<f32, N>],
    sizes: &Sizes,
    #[comptime] column_quads: usize,
) {
    if CUBE_POS >= sizes.cubes {
        terminate!();
    }
    let (task, copies_left) = (sizes.task(SIDE, SIDE), (UNIT_POS as usize) < BLOCKS);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let copies_both = comptime![units(column_quads) == BLOCKS];
    // A unit that copies only one operand keeps either in `next`, to save registers.
    let mut next = Array::<Quad>::new(4usize);
    let mut next_right = Array::<Quad>::new(4usize);
    let mut sums = Array::<Quad>::new(comptime![4 * ROW_QUADS * column_quads]);
    // Lavapipe takes seconds to compile the terms unrolled.
    let properties = comptime::device_properties();
    let is_hardware = comptime![properties.identity.physical.is_some()];

    if copies_both {
        left.load(&mut next, task.first_row, sizes.rows, task.first_term, task.end_term);
        right.load(&mut next_right, task.first_column, sizes.columns, task.first_term, task.end_term);
    } else if copies_left {
        left.load(&mut next, task.first_row, sizes.rows, task.first_term, task.end_term);
    } else {
        right.load(&mut next, task.first_column, sizes.columns, task.first_term, task.end_term);
    }
    for term in range_stepped(task.first_term, task.end_term, DEPTH) {
        if copies_both {
            left.put(&mut stage, 0usize, &next);
            right.put(&mut stage, RIGHT, &next_right);
            left.load(&mut next, task.first_row, sizes.rows, term + DEPTH, task.end_term);
            right.load(&mut next_right, task.first_column, sizes.columns, term + DEPTH, task.end_term);
        } else if copies_left {
            left.put(&mut stage, 0usize, &next);
            left.load(&mut next, task.first_row, sizes.rows, term + DEPTH, task.end_term);
        } else {
            right.put(&mut stage, RIGHT, &next);
            right.load(&mut next, task.first_column, sizes.columns, term + DEPTH, task.end_term);
        }
        sync_cube();
        if is_hardware {
            #[unroll]
            for term_quad in 0..DEPTH_QUADS {
                add_terms(&mut sums, &stage, term_quad, column_quads);
            }
        } else {
            for term_quad in 0..((term + DEPTH).min(task.end_term) - term).div_ceil(4) {
                add_terms(&mut sums, &stage, term_quad, column_quads);
            }
        }
        sync_cube();
    }

    let units_across = comptime![SIDE_QUADS / column_quads];
    let ((row_quad, column_quad), size) = (corner(units_across), N::value().comptime());
    #[unroll]
    for index in 0..comptime![4 * ROW_QUADS * column_quads] {
        let (i, j) = comptime![(index / column_quads, index % column_quads)];
        let row = task.first_row + 4 * row_quad + comptime![i / 4 * 4 * UNITS_DOWN + i % 4];
        #[unroll]
        for part in 0..comptime![4 / size] {
            let column = task.first_column + 4 * column_quad + comptime![4 * j * units_across + part];
            if row < sizes.rows && column < sizes.columns {
                let mut values = Vector::<f32, N>::empty();
                #[unroll]
                for lane in 0..size {
                    values.insert(lane, sums[index].extract(comptime![part + lane]));
                }
                result[((task.slice * sizes.rows + row) * sizes.columns + column) / size] = values;
            }
        }
    }
}
