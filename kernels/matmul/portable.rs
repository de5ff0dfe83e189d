//! A matrix product in plain f32 arithmetic. One compiled kernel serves all sizes and strides.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::gpu::{
    baseline::{Launch, element},
    quad::Quad,
    register_tile::*,
};

// Units can be laid along either the terms or the quads of lines, and load a quad for each block.
const _: () = assert!(DEPTH == SIDE_QUADS);

/// A tensor's memory, seen as a batch of matrices.
#[derive(Clone)]
pub struct Matrices {
    pub tensor: CubeTensor,
    pub dims: [usize; 3],
    pub strides: [usize; 3],
}

impl Matrices {
    pub fn transposed(mut self) -> Self {
        self.dims.swap(1, 2);
        self.strides.swap(1, 2);
        self
    }

    fn bind<E: Float>(&self, launch: &Launch) -> OperandLaunch<E> {
        let [batch_step, line_step, depth_step] = self.strides;
        OperandLaunch::new(launch.bind(&self.tensor), self.dims[1], batch_step, line_step, depth_step)
    }
}

/// Fills the contiguous `result` with `left right`. The operands have one dtype.
pub fn product(left: Matrices, right: Matrices, result: &CubeTensor) {
    let ([batch, rows, depth], columns) = (left.dims, right.dims[2]);
    assert!(right.dims[..2] == [batch, depth] && result.meta.num_elements() == batch * rows * columns);
    let cubes = batch * rows.div_ceil(SIDE) * columns.div_ceil(SIDE);
    let launch = Launch::new(result, cubes, UNITS, SHARED_BYTES);
    let addresses = [&left.tensor, &right.tensor].map(CubeTensor::required_address_type);
    // SAFETY: each operand's dims and strides lie within its tensor, and the sizes were checked above.
    unsafe {
        multiply_tiles::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            addresses.into_iter().fold(result.required_address_type(), Ord::max),
            left.bind(&launch),
            right.transposed().bind(&launch),
            launch.bind(result),
            batch,
            depth,
            [element(left.tensor.dtype), element(result.dtype)],
        );
    }
}

/// Matrices of `[lines, depth]`. The lines are the rows of the left operand or the columns of the right.
#[derive(CubeLaunch, CubeType)]
struct Operand<E: Float> {
    data: Box<[E]>,
    lines: usize,
    batch_step: usize,
    line_step: usize,
    depth_step: usize,
}

#[cube]
impl<E: Float> Operand<E> {
    /// The term and the quad of lines that this unit loads. Neighbouring units read neighbouring
    /// memory, whichever way the operand lies.
    fn place(&self, #[comptime] share: usize) -> (usize, usize) {
        let index = UNIT_POS as usize + share * UNITS;
        let (near, far) = (index % DEPTH, index / DEPTH);
        (select(self.depth_step == 1, near, far), select(self.depth_step == 1, far, near))
    }

    /// Terms past the depth are zero. Lines past the end repeat the last, and their results are dropped.
    fn load(
        &self,
        matrix: usize,
        first_line: usize,
        first_term: usize,
        depth: usize,
        #[comptime] share: usize,
    ) -> Quad {
        let (term, quad) = self.place(share);
        let mut values = Quad::new(0.0f32);
        if first_term + term < depth {
            let start = matrix * self.batch_step + (first_term + term) * self.depth_step;
            #[unroll]
            for i in 0..4usize {
                let line = (first_line + 4 * quad + i).min(self.lines - 1);
                values.insert(i, f32::cast_from(self.data[start + line * self.line_step]));
            }
        }
        values
    }

    fn put(
        &self,
        stage: &mut Shared<[Quad]>,
        #[comptime] side: usize,
        values: Quad,
        #[comptime] share: usize,
    ) {
        let (term, quad) = self.place(share);
        stage[side + term * PITCH + quad] = values;
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn multiply_tiles<I: Float, O: Float>(
    left: &Operand<I>,
    right: &Operand<I>,
    result: &mut [O],
    batch: usize,
    depth: usize,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let (down, across) = (left.lines.div_ceil(SIDE), right.lines.div_ceil(SIDE));
    let matrix = CUBE_POS / across / down;
    if matrix >= batch {
        terminate!();
    }
    let (first_row, first_column) = (CUBE_POS / across % down * SIDE, CUBE_POS % across * SIDE);
    let mut stage = Shared::<[Quad]>::new_slice(STAGE_QUADS);
    let mut next_left = Array::<Quad>::new(BLOCKS);
    let mut next_right = Array::<Quad>::new(BLOCKS);
    let mut tile = Tile::zeros();

    // Each round requests terms, and works on those that the round before requested.
    for round in 0..depth.div_ceil(DEPTH) + 1 {
        #[unroll]
        for share in 0..BLOCKS {
            left.put(&mut stage, LEFT, next_left[share], share);
            right.put(&mut stage, RIGHT, next_right[share], share);
            next_left[share] = left.load(matrix, first_row, round * DEPTH, depth, share);
            next_right[share] = right.load(matrix, first_column, round * DEPTH, depth, share);
        }
        sync_cube();
        if round > 0 {
            tile.add_terms(&stage, round - 1, depth);
        }
        sync_cube();
    }

    #[unroll]
    for i in 0..ROWS {
        let row = first_row + 4 * row_quad() + i;
        #[unroll]
        for j in 0..4usize {
            let column = first_column + 4 * column_quad() + j;
            if row < left.lines && column < right.lines {
                result[(matrix * left.lines + row) * right.lines + column] =
                    O::cast_from(tile.rows[i].extract(j));
            }
        }
    }
}
