//! The product of a weight with one token of each of a few sequences.
//!
//! It reads the weight where it lies, and rounds it to the tokens' dtype in registers. A row's sums have
//! one order, whatever rows are beside it.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    SingleStep, Spec,
    gpu::{
        baseline::{Launch, element},
        cube::{empty, required, unpack},
        strip::{SHARES, STRIP, Strip, UNITS},
        token_rows,
    },
};

/// With more rows than this, the tiled products' reuse of the tokens matters more than their idle rows.
const MAX_ROWS: usize = 16;
/// The rows that share each load of the weight. Further ones go to neighbouring cubes, and so find it cached.
const GROUP: usize = 4;
/// The loads of the weight that each unit keeps in flight.
const BATCH: usize = 16;

/// `x weight`, for `x` as `[batch, 1, inputs]` and `weight` as `[inputs, outputs]` with any strides.
#[derive(Debug)]
pub struct FewRows(());

impl FewRows {
    pub fn plan(x: &Spec) -> Option<Self> {
        (x.shape[0] <= MAX_ROWS && x.shape[1] == 1).then_some(Self(()))
    }
}

impl SingleStep<CubeTensor> for FewRows {
    const NAME: &str = "product";

    fn step(&self, inputs: Vec<Option<CubeTensor>>) -> Vec<CubeTensor> {
        let [x, weight] = unpack(inputs).map(required);
        let ([rows, _, depth], [weight_rows, columns]) = (x.meta.shape().dims(), weight.meta.shape().dims());
        assert_eq!(depth, weight_rows);
        let ((x, pitch), strides) = (token_rows(x, 1), weight.meta.strides());
        let y = empty(&x, &Spec::new([rows, 1, columns], x.dtype));
        let group = if rows == 1 { 1 } else { GROUP };
        let cubes = rows.div_ceil(group) * columns.div_ceil(STRIP);
        let launch = Launch::new(&y, cubes, UNITS, group * SHARES * size_of::<f32>());
        // SAFETY: reads are clamped to the operands' own dims, and writes are checked against the result's.
        unsafe {
            multiply_rows::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                weight.required_address_type().max(x.required_address_type()),
                launch.bind(&x),
                launch.bind(&weight),
                launch.bind(&y),
                SizesLaunch::new(rows, depth, columns, pitch, strides[0], strides[1]),
                group,
                [element(x.dtype), element(weight.dtype)],
            );
        }
        vec![y]
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    rows: usize,
    depth: usize,
    columns: usize,
    /// Between the rows of `x`.
    pitch: usize,
    /// The weight's strides.
    depth_step: usize,
    column_step: usize,
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn multiply_rows<E: Float, W: Float>(
    x: &[E],
    weight: &[W],
    y: &mut [E],
    sizes: &Sizes,
    #[comptime] group: usize,
    #[define(E, W)] _dtypes: [ElemType; 2],
) {
    let groups = sizes.rows.div_ceil(group);
    let (first_row, first_column) = (CUBE_POS % groups * group, CUBE_POS / groups * STRIP);
    if first_column >= sizes.columns {
        terminate!();
    }
    let strip = Strip::for_row_step(sizes.depth_step);
    let column = first_column + strip.lane;
    // Spare units shadow the last column, since all must reach the barriers.
    let start = column.min(sizes.columns - 1) * sizes.column_step;

    let mut sums = Array::<f32>::new(group);
    #[unroll]
    for row in 0..group {
        sums[row] = 0.0f32;
    }
    let mut weights = Array::<f32>::new(BATCH);
    for first in range_stepped(strip.part, sizes.depth, STRIP * BATCH) {
        #[unroll]
        for i in 0..BATCH {
            let term = (first + i * STRIP).min(sizes.depth - 1);
            let stored = f32::cast_from(weight[start + term * sizes.depth_step]);
            weights[i] = f32::cast_from(E::cast_from(stored));
        }
        #[unroll]
        for row in 0..group {
            let token = (first_row + row).min(sizes.rows - 1) * sizes.pitch;
            #[unroll]
            for i in 0..BATCH {
                let term = first + i * STRIP;
                let factor = f32::cast_from(x[token + term.min(sizes.depth - 1)]);
                sums[row] = select(term < sizes.depth, fma(factor, weights[i], sums[row]), sums[row]);
            }
        }
    }

    let mut shares = Shared::<[f32]>::new_slice(group * SHARES);
    #[unroll]
    for row in 0..group {
        let sum = strip.total(&mut shares, row, sums[row]);
        if strip.part == 0 && column < sizes.columns && first_row + row < sizes.rows {
            y[(first_row + row) * sizes.columns + column] = E::cast_from(sum);
        }
    }
}
