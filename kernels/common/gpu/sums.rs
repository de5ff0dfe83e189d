//! Adds partial results in a fixed order.

use std::ops::Range;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{baseline::Launch, cube::empty};
use crate::common::Spec;

const UNITS: usize = 256;
/// The loads that each unit keeps in flight.
const BATCH: usize = 16;
/// The rows for each unit, where a cube has enough columns.
const UNIT_ROWS: usize = 4;

/// Sums `planes` of f32 `partials`, laid out as `[rows, all_planes, columns]`, over the rows. The
/// result is laid out as `[columns, planes]`, and is given `shape`.
pub fn column_sums(
    partials: &CubeTensor,
    dims: [usize; 3],
    planes: Range<usize>,
    shape: &[usize],
) -> CubeTensor {
    column_sums_in_order(partials, dims, dims[0], planes, shape)
}

/// [`column_sums`] in the order that suits `usual_rows`, however many there are.
pub fn column_sums_in_order(
    partials: &CubeTensor,
    [rows, all_planes, columns]: [usize; 3],
    usual_rows: usize,
    planes: Range<usize>,
    shape: &[usize],
) -> CubeTensor {
    let sums = empty(partials, &Spec::new(shape.to_vec(), DType::F32));
    assert_eq!(sums.meta.num_elements(), planes.len() * columns);
    assert!(planes.end <= all_planes && rows * all_planes * columns <= partials.meta.num_elements());
    // The more rows there are, the more units share a column. Eight lanes still read whole sectors.
    let lanes = (UNITS * UNIT_ROWS / usual_rows.next_power_of_two()).clamp(8, UNITS);
    let cubes = (planes.len() * columns).div_ceil(lanes);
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
            lanes,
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
    lanes: usize,
) {
    let (unit, slices) = (UNIT_POS as usize, UNITS / lanes);
    let index = CUBE_POS * lanes + unit % lanes;
    let is_live = index < planes * columns;
    let mut sum = 0.0f32;
    if is_live {
        for first in range_stepped(unit / lanes, rows, slices * BATCH) {
            let mut terms = Array::<f32>::new(BATCH);
            #[unroll]
            for step in 0..BATCH {
                terms[step] = 0.0f32;
                if first + step * slices < rows {
                    terms[step] = partials[offset + (first + step * slices) * pitch + index];
                }
            }
            #[unroll]
            for step in 0..BATCH {
                sum += terms[step];
            }
        }
    }
    let mut shares = Shared::<[f32]>::new_slice(UNITS);
    shares[unit] = sum;
    sync_cube();
    if is_live && unit < lanes {
        for slice in 1..slices {
            sum += shares[slice * lanes + unit];
        }
        sums[index % columns * planes + index / columns] = sum;
    }
}
