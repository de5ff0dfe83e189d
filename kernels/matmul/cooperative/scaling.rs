//! Brings each line of an operand into f16's range with a power of two, and takes those out of the sums again.
//!
//! A line is a row of the left operand or a column of the right, so all of a sum's terms share its two factors.
//! Its largest value lands in [2¹⁴, 2¹⁵). Nothing then overflows, and values down to 2⁻²⁸ of that one are normal numbers.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    Spec,
    gpu::{
        dense::zeros,
        items::{item, unit_for_each},
    },
};

const MANTISSA_BITS: u32 = 23;
const BIAS: u32 = 127;
/// The exponent of a scaled line's largest value.
const TOP: u32 = 14;
/// The units that share a row, or the rows that a unit takes of each of its columns.
const RUN: usize = 32;

/// A matrix of f32 in memory. `pitch` and `width` count vectors of `vector_size`.
#[derive(Clone, Copy)]
pub struct Vectors {
    pub rows: usize,
    pub width: usize,
    pub pitch: usize,
    pub vector_size: usize,
}

pub fn exponents_spec(lines: usize) -> Spec {
    Spec::new([lines], DType::U32)
}

/// The largest biased exponent in each row of `source`, or in each column.
pub fn largest_exponents(source: &CubeTensor, layout: Vectors, of_rows: bool) -> CubeTensor {
    let Vectors { rows, width, pitch, vector_size } = layout;
    let (lines, items) =
        if of_rows { (rows, rows * RUN) } else { (width * vector_size, rows.div_ceil(RUN) * width) };
    let (exponents, launch) = (zeros(source, &exponents_spec(lines)), unit_for_each(source, items));
    // SAFETY: the source has these rows of whole vectors, and there is an exponent for each line.
    unsafe {
        raise_exponents::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            vector_size,
            launch.bind(source),
            launch.bind(&exponents),
            rows,
            width,
            pitch,
            of_rows,
        );
    }
    exponents
}

/// The maximum of integers does not depend on their order, so the atomics keep results repeatable.
#[cube(launch_unchecked)]
fn raise_exponents<N: Size>(
    source: &[Vector<f32, N>],
    exponents: &mut [Atomic<u32>],
    rows: usize,
    width: usize,
    pitch: usize,
    #[comptime] of_rows: bool,
) {
    let size = N::value().comptime();
    if of_rows {
        let row = item() / RUN;
        if row < rows {
            let mut largest = 0u32;
            for vector in range_stepped(item() % RUN, width, RUN) {
                let values = source[row * pitch + vector];
                #[unroll]
                for lane in 0..size {
                    largest = largest.max(exponent_of(values.extract(lane)));
                }
            }
            exponents[row].fetch_max(largest);
        }
    } else {
        let (first_row, vector) = (item() / width * RUN, item() % width);
        let mut largest = Vector::<u32, N>::new(0u32);
        for row in first_row..rows.min(first_row + RUN) {
            let values = source[row * pitch + vector];
            #[unroll]
            for lane in 0..size {
                largest.insert(lane, largest.extract(lane).max(exponent_of(values.extract(lane))));
            }
        }
        #[unroll]
        for lane in 0..size {
            exponents[vector * size + lane].fetch_max(largest.extract(lane));
        }
    }
}

/// Smaller exponents count as the least whose factor is a normal number, as is its inverse.
#[cube]
fn exponent_of(value: f32) -> u32 {
    ((u32::reinterpret(value) >> MANTISSA_BITS) & 0xff).max(TOP + 1)
}

#[cube]
fn power_of_two(biased_exponent: u32) -> f32 {
    f32::reinterpret(biased_exponent << MANTISSA_BITS)
}

/// A value of a line that has this largest exponent.
#[cube]
pub fn scaled(value: f32, exponent: u32) -> f32 {
    value * power_of_two(2 * BIAS + TOP - exponent)
}

/// The largest exponents of a product's lines.
#[derive(CubeLaunch, CubeType)]
pub struct Exponents {
    rows: Box<[u32]>,
    columns: Box<[u32]>,
}

#[cube]
impl Exponents {
    /// With two factors of nearly one size, the first step leaves f32's range only if the result does.
    pub fn unscaled(&self, sum: f32, row: usize, column: usize) -> f32 {
        let both = self.rows[row] + self.columns[column];
        sum * power_of_two(both / 2 - TOP) * power_of_two(both - both / 2 - TOP)
    }
}
