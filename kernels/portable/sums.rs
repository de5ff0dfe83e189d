//! Adds partial results in a fixed order.

use std::ops::Range;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::baseline::Launch;
use crate::kernels::{Spec, cube::empty};

const LANES: usize = 32;
/// How many units share a column.
const SLICES: usize = 8;
const UNITS: usize = LANES * SLICES;

/// Sums `planes` of f32 `partials`, laid out as `[rows, all_planes, columns]`, over the rows. The
/// result is laid out as `[columns, planes]`, and is given `shape`.
pub fn column_sums(
    partials: &CubeTensor,
    [rows, all_planes, columns]: [usize; 3],
    planes: Range<usize>,
    shape: &[usize],
) -> CubeTensor {
    let sums = empty(partials, &Spec::new(shape.to_vec(), DType::F32));
    assert_eq!(sums.meta.num_elements(), planes.len() * columns);
    assert!(planes.end <= all_planes && rows * all_planes * columns <= partials.meta.num_elements());
    let cubes = (planes.len() * columns).div_ceil(LANES);
    let launch = Launch::new(partials, cubes, UNITS, UNITS * size_of::<f32>());
    // SAFETY: the assertions above bound every index.
    unsafe {
        sum_columns::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            launch.bind(partials),
            launch.bind(&sums),
            planes.start * columns,
            all_planes * columns,
            rows,
            planes.len(),
            columns,
        );
    }
    sums
}

#[cube(launch_unchecked)]
fn sum_columns(
    partials: &[f32],
    sums: &mut [f32],
    offset: usize,
    pitch: usize,
    rows: usize,
    planes: usize,
    columns: usize,
) {
    let unit = UNIT_POS as usize;
    let index = CUBE_POS * LANES + unit % LANES;
    let is_live = index < planes * columns;
    let mut sum = 0.0f32;
    if is_live {
        for row in range_stepped(unit / LANES, rows, SLICES) {
            sum += partials[offset + row * pitch + index];
        }
    }
    let mut slices = Shared::<[f32]>::new_slice(UNITS);
    slices[unit] = sum;
    sync_cube();
    if is_live && unit < LANES {
        for slice in 1..SLICES {
            sum += slices[slice * LANES + unit];
        }
        sums[index % columns * planes + index / columns] = sum;
    }
}
