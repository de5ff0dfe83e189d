//! Rounds weights of any strides into one matrix, side by side.

use std::ops::Range;

use burn::tensor::DType;
use burn_cubecl::{kernel::cast, tensor::CubeTensor};
use cubecl::prelude::*;

use super::MOST_WEIGHTS;
use crate::common::{
    Spec,
    gpu::{
        cube::{empty, grid},
        dense::contiguous,
    },
    tile::{
        Format, THREADS, VECTOR16_LEN, Words,
        arguments::{buffer, format},
        pack,
    },
};

/// A weight's place in the joined matrix. It starts at a whole 16-byte vector.
pub struct Placed<'a> {
    pub weight: &'a CubeTensor,
    pub first_row: usize,
    /// Its own columns and then zeros. Together, the weights cover all.
    pub columns: Range<usize>,
    pub scale: f32,
}

pub fn join(weights: &[Placed], spec: &Spec) -> CubeTensor {
    let joined = empty(weights[0].weight, spec);
    join_into(&[(weights, &joined)]);
    joined
}

/// Fills contiguous matrices of one dtype, in one launch.
pub fn join_into(matrices: &[(&[Placed], &CubeTensor)]) {
    let (_, first) = matrices[0];
    let vector16s: usize = matrices.iter().map(|(_, joined)| joined.meta.num_elements() / VECTOR16_LEN).sum();
    // SAFETY: reads are clamped to each weight's own shape, and threads past the last 16-byte vector do nothing.
    unsafe {
        join_weights::launch_unchecked(
            &first.client,
            grid(&first.client, vector16s.div_ceil(THREADS as usize)),
            CubeDim::new_1d(THREADS),
            matrices.iter().map(|(weights, joined)| bind(weights, joined.meta.shape().dims())).collect(),
            matrices.iter().map(|(_, joined)| buffer(joined)).collect(),
            format(first),
        );
    }
}

fn bind(weights: &[Placed], [rows, columns]: [usize; 2]) -> JoinedLaunch {
    let bind = |index: usize| {
        let Placed { weight, first_row, columns, scale } = &weights[index.min(weights.len() - 1)];
        let weight = cast((*weight).clone(), DType::F32);
        // A few elements of a huge tensor can lie further apart than an index reaches.
        let weight = if weight.handle.size() / 4 <= i32::MAX as u64 { weight } else { contiguous(weight) };
        let ([rows, width], strides) = (weight.meta.shape().dims(), weight.meta.strides());
        let padded_end = if index < weights.len() { columns.end } else { 0 };
        let [row_stride, column_stride, first_row, rows, first, end, padded_end] =
            [strides[0], strides[1], *first_row, rows, columns.start, columns.start + width, padded_end]
                .map(|size| size as u32);
        let data = weight.into_buffer_arg();
        WeightLaunch::new(data, row_stride, column_stride, first_row, rows, first, end, padded_end, *scale)
    };
    JoinedLaunch::new(
        (0..if weights.len() == 1 { 1 } else { MOST_WEIGHTS }).map(bind).collect(),
        rows as u32,
        (columns / VECTOR16_LEN) as u32,
        (weights[0].weight.meta.strides()[0] == 1).into(),
    )
}

#[derive(CubeType, CubeLaunch)]
struct Joined {
    weights: Sequence<Weight>,
    rows: u32,
    vector16s: u32,
    /// If this is 1, neighbouring threads go down the rows, so that they read neighbours.
    is_transposed: u32,
}

#[derive(CubeType, CubeLaunch)]
struct Weight {
    data: Box<[f32]>,
    row_stride: u32,
    column_stride: u32,
    first_row: u32,
    rows: u32,
    /// Its columns in the joined matrix, and where the zeros after them end.
    first: u32,
    end: u32,
    padded_end: u32,
    scale: f32,
}

/// Each thread writes one 16-byte vector.
#[cube(launch_unchecked)]
fn join_weights(
    matrices: &Sequence<Joined>,
    targets: &mut Sequence<Box<[Words]>>,
    #[comptime] format: Format,
) {
    let position = ABSOLUTE_POS as u32;
    let mut first = 0u32;
    #[unroll]
    for index in 0..matrices.len() {
        let matrix = matrices.index(index);
        let end = first + matrix.rows * matrix.vector16s;
        if first <= position && position < end {
            matrix.fill(targets.index_mut(index), position - first, format);
        }
        first = end;
    }
}

#[cube]
impl Joined {
    fn fill(&self, target: &mut [Words], position: u32, #[comptime] format: Format) {
        let row = select(self.is_transposed == 1, position % self.rows, position / self.vector16s);
        let vector16 = select(self.is_transposed == 1, position / self.rows, position % self.vector16s);
        let column = vector16 * VECTOR16_LEN as u32;
        #[unroll]
        for index in 0..self.weights.len() {
            let weight = self.weights.index(index);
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
                target[(row * self.vector16s + vector16) as usize] = words;
            }
        }
    }
}

#[cube]
impl Weight {
    fn at(&self, row: u32, column: u32) -> f32 {
        let (own_row, own_column) = (row - self.first_row, column.min(self.end - 1) - self.first);
        let value = self.data
            [(own_row.min(self.rows - 1) * self.row_stride + own_column * self.column_stride) as usize];
        select(column < self.end && own_row < self.rows, value * self.scale, 0.0f32)
    }
}
