//! The products of some weights with one token of each of a few sequences.
//!
//! It reads the weights where they lie, and rounds them to the tokens' dtype in registers. A row's sums have
//! one order, whatever rows are beside it.

use std::iter::zip;

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    SingleStep, Spec,
    gpu::{
        baseline::{Launch, element},
        cube::{empty, required, view, view_alignment},
        strip::{SHARES, STRIP, Strip, UNITS},
        token_rows,
    },
};

/// With more rows than this, the tiled products' reuse of the tokens matters more than their idle rows.
const MAX_ROWS: usize = 16;
/// The rows that share each load of a weight. Further ones go to neighbouring cubes, and so find it cached.
const GROUP: usize = 4;
/// The loads of a weight that each unit keeps in flight.
const BATCH: usize = 8;
const VECTOR_BYTES: usize = 16;
/// Each number of weights would be another compiled kernel, so a launch binds one or this many.
const MOST_WEIGHTS: usize = 4;

/// `x weight` for each weight, with `x` as `[batch, 1, inputs]` and a weight as `[inputs, outputs]` with any strides.
#[derive(Debug)]
pub struct FewRows(());

impl FewRows {
    pub fn plan(x: &Spec) -> Option<Self> {
        (x.shape[0] <= MAX_ROWS && x.shape[1] == 1).then_some(Self(()))
    }
}

/// How a weight is loaded.
#[derive(Clone, Copy, PartialEq)]
struct Access {
    dtype: burn::tensor::DType,
    vector: usize,
    /// Whether a vector runs along the summed index.
    is_along: bool,
}

impl Access {
    fn of(weight: &CubeTensor) -> Self {
        let (dims, strides, dtype) = (weight.meta.shape(), weight.meta.strides(), weight.dtype);
        let (along, across) = if strides[1] == 1 { (1, 0) } else { (0, 1) };
        let widest = (VECTOR_BYTES / dtype.size()).min(weight.client.properties().hardware.max_vector_size);
        let offset = weight.handle.offset_start.unwrap_or(0) as usize / dtype.size();
        let is_aligned =
            [dims[along], strides[across], offset].iter().all(|size| size.is_multiple_of(widest));
        Self {
            dtype,
            vector: if strides[along] == 1 && is_aligned { widest } else { 1 },
            is_along: along == 0,
        }
    }
}

impl SingleStep<CubeTensor> for FewRows {
    const NAME: &str = "product";

    fn step(&self, inputs: Vec<Option<CubeTensor>>) -> Vec<CubeTensor> {
        let mut weights = Vec::from_iter(inputs.into_iter().map(required));
        let (x, pitch) = token_rows(weights.remove(0), 1);
        let alike = weights.chunk_by(|one, next| Access::of(one) == Access::of(next));
        alike
            .flat_map(|run| run.chunks(MOST_WEIGHTS))
            .flat_map(|weights| multiply(&x, pitch, weights))
            .collect()
    }
}

/// One launch, whose results lie end to end in one buffer.
fn multiply(x: &CubeTensor, pitch: usize, weights: &[CubeTensor]) -> Vec<CubeTensor> {
    let ([rows, _, depth], Access { dtype, vector, is_along }) =
        (x.meta.shape().dims(), Access::of(&weights[0]));
    let (mut places, mut strips, mut length) = (Vec::new(), 0, 0);
    for weight in weights {
        let [weight_rows, columns] = weight.meta.shape().dims();
        assert_eq!(depth, weight_rows);
        places.push([strips, length, columns]);
        strips += columns.div_ceil(STRIP);
        length += (rows * columns).next_multiple_of(view_alignment(x) / x.dtype.size());
    }
    let (y, group) = (empty(x, &Spec::new([length], x.dtype)), if rows == 1 { 1 } else { GROUP });
    let launch = Launch::new(
        &y,
        rows.div_ceil(group) * strips,
        UNITS,
        (group * SHARES + UNITS * vector) * size_of::<f32>(),
    );
    let bind = |index: usize| {
        let (weight, [first_strip, start, columns]) =
            (weights.get(index), places.get(index).copied().unwrap_or([strips, 0, 0]));
        let [depth_step, column_step] =
            [0, 1].map(|axis| weight.map_or(0, |weight| weight.meta.strides()[axis]));
        WeightLaunch::new(launch.bind_optional(weight), first_strip, start, columns, depth_step, column_step)
    };
    // SAFETY: reads are clamped to the operands' own dims, and writes are checked against the results'.
    unsafe {
        multiply_rows::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            weights.iter().map(CubeTensor::required_address_type).fold(x.required_address_type(), Ord::max),
            vector,
            launch.bind(x),
            (0..if weights.len() == 1 { 1 } else { MOST_WEIGHTS }).map(bind).collect(),
            launch.bind(&y),
            SizesLaunch::new(rows, depth, pitch, strips),
            group,
            is_along,
            [element(x.dtype), element(dtype)],
        );
    }
    let ends = places.iter().skip(1).map(|&[_, start, _]| start).chain([length]);
    let result = |(&[_, start, columns], end): (&[usize; 3], usize)| {
        let mut part =
            view(&y, start, [rows, 1, columns], &[columns, columns, 1]).expect("each result is aligned");
        part.handle = part.handle.offset_end(((length - end) * x.dtype.size()) as u64);
        part
    };
    zip(&places, ends).map(result).collect()
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    rows: usize,
    depth: usize,
    /// Between the rows of `x`.
    pitch: usize,
    /// Of all weights.
    strips: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Weight<W: Float, N: Size> {
    data: Box<[Vector<W, N>]>,
    first_strip: usize,
    /// Of its result.
    start: usize,
    columns: usize,
    depth_step: usize,
    column_step: usize,
}

/// Adds a unit's terms to a vector of sums for each row. Neighbouring units read neighbouring memory.
#[cube]
#[allow(clippy::too_many_arguments)]
fn add_terms<E: Float, W: Float, N: Size>(
    x: &[E],
    weight: &Weight<W, N>,
    sizes: &Sizes,
    first_row: usize,
    first_column: usize,
    sums: &mut Array<Vector<f32, N>>,
    #[comptime] group: usize,
    #[comptime] is_along: bool,
) {
    let (size, unit) = (N::value().comptime(), UNIT_POS as usize);
    // The columns and the terms of one vector.
    let (width, length) = comptime![if is_along { (1, size) } else { (size, 1) }];
    let (lanes, parts) = comptime![(STRIP / width, UNITS / (STRIP / width))];
    let (lane, part) = if is_along { (unit / parts, unit % parts) } else { (unit % lanes, unit / lanes) };
    // Spare units shadow the last column, since all must reach the barriers.
    let start = (first_column + lane * width).min(weight.columns - width) * weight.column_step;
    let mut stored = Array::<Vector<W, N>>::new(BATCH);
    for first in range_stepped(part * length, sizes.depth, comptime![parts * length * BATCH]) {
        #[unroll]
        for i in 0..BATCH {
            let term = (first + comptime![i * parts * length]).min(sizes.depth - length);
            stored[i] = weight.data[(start + term * weight.depth_step) / size];
        }
        #[unroll]
        for i in 0..BATCH {
            let term = first + comptime![i * parts * length];
            let rounded = Vector::<E, N>::cast_from(Vector::<f32, N>::cast_from(stored[i]));
            #[unroll]
            for row in 0..group {
                let at = (first_row + row).min(sizes.rows - 1) * sizes.pitch + term.min(sizes.depth - length);
                let mut factors = Vector::<f32, N>::new(f32::cast_from(x[at]));
                #[unroll]
                for next in 1..length {
                    factors.insert(next, f32::cast_from(x[at + next]));
                }
                sums[row] = select(
                    term < sizes.depth,
                    fma(factors, Vector::cast_from(rounded), sums[row]),
                    sums[row],
                );
            }
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn multiply_rows<E: Float, W: Float, N: Size>(
    x: &[E],
    weights: &Sequence<Weight<W, N>>,
    y: &mut [E],
    sizes: &Sizes,
    #[comptime] group: usize,
    #[comptime] is_along: bool,
    #[define(E, W)] _dtypes: [ElemType; 2],
) {
    let (groups, size) = (sizes.rows.div_ceil(group), N::value().comptime());
    let (first_row, own_strip) = (CUBE_POS % groups * group, CUBE_POS / groups);
    if own_strip >= sizes.strips {
        terminate!();
    }
    let mut sums = Array::<Vector<f32, N>>::new(group);
    #[unroll]
    for row in 0..group {
        sums[row] = Vector::new(0.0f32);
    }
    let mut start = 0usize;
    let mut columns = 0usize;
    let mut first_column = 0usize;
    #[unroll]
    for index in 0..weights.len() {
        let weight = weights.index(index);
        if own_strip >= weight.first_strip && (own_strip - weight.first_strip) * STRIP < weight.columns {
            start = weight.start;
            columns = weight.columns;
            first_column = (own_strip - weight.first_strip) * STRIP;
            add_terms::<E, W, N>(x, weight, sizes, first_row, first_column, &mut sums, group, is_along);
        }
    }

    let strip = Strip::for_row_step(comptime![usize::from(is_along)].runtime());
    let mut spread = Shared::<[f32]>::new_slice(comptime![UNITS * size]);
    let mut shares = Shared::<[f32]>::new_slice(group * SHARES);
    #[unroll]
    for row in 0..group {
        let mut share = 0.0f32;
        if is_along {
            share = sums[row].vector_sum();
        } else {
            // Each unit trades its columns of one part for one column of as many parts.
            #[unroll]
            for i in 0..size {
                spread[UNIT_POS as usize * size + i] = sums[row].extract(i);
            }
            sync_cube();
            #[unroll]
            for i in 0..size {
                share += spread[comptime![i * UNITS] + UNIT_POS as usize];
            }
        }
        let (sum, column) = (strip.total(&mut shares, row, share), first_column + strip.lane);
        if strip.part == 0 && column < columns && first_row + row < sizes.rows {
            y[start + (first_row + row) * columns + column] = E::cast_from(sum);
        }
    }
}
