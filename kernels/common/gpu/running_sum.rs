//! Changes a contiguous f32 sum in place. Each factor is a `[1]` tensor, so that a graph can replay another.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    Launch,
    items::{item, unit_for_each},
};

/// WebGPU's widest vector.
const VECTOR: usize = 4;

/// Adds up the `slices` of `partials` in order, and adds that times the factor. A factor of 0 changes nothing, even
/// beside a NaN.
pub fn add_slices(sum: &CubeTensor, partials: &CubeTensor, slices: usize, factor: &CubeTensor) {
    let (launch, vector, vectors) = unit_for_each_vector(sum, factor);
    assert!(partials.is_contiguous() && partials.dtype == DType::F32);
    assert_eq!(partials.meta.num_elements(), slices * sum.meta.num_elements());
    // SAFETY: the sum and each slice hold that many vectors.
    unsafe {
        add_multiple::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            vector,
            launch.bind(partials),
            launch.bind(factor),
            launch.bind(sum),
            slices,
            vectors,
        );
    }
}

/// Multiplies by the factor. One of 0 gives zeros, whatever the sum held.
pub fn scale(sum: &CubeTensor, factor: &CubeTensor) {
    let (launch, vector, vectors) = unit_for_each_vector(sum, factor);
    // SAFETY: the sum holds that many vectors.
    unsafe {
        multiply::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            vector,
            launch.bind(factor),
            launch.bind(sum),
            vectors,
        );
    }
}

/// Also returns the vectors' size and their number.
fn unit_for_each_vector(sum: &CubeTensor, factor: &CubeTensor) -> (Launch, usize, usize) {
    assert!(sum.is_contiguous() && sum.dtype == DType::F32 && factor.dtype == DType::F32);
    let length = sum.meta.num_elements();
    let vector = if length.is_multiple_of(VECTOR) { VECTOR } else { 1 };
    (unit_for_each(sum, length / vector), vector, length / vector)
}

#[cube(launch_unchecked)]
fn add_multiple<N: Size>(
    partials: &[Vector<f32, N>],
    factor: &[f32],
    sum: &mut [Vector<f32, N>],
    slices: usize,
    vectors: usize,
) {
    if item() < vectors && factor[0] != 0.0f32 {
        let earlier = sum[item()];
        let mut term = Vector::<f32, N>::new(0.0f32);
        for slice in 0..slices {
            term += partials[slice * vectors + item()];
        }
        sum[item()] = fma(term, Vector::new(factor[0]), earlier);
    }
}

#[cube(launch_unchecked)]
fn multiply<N: Size>(factor: &[f32], sum: &mut [Vector<f32, N>], vectors: usize) {
    if item() < vectors {
        let mut product = Vector::<f32, N>::new(0.0f32);
        if factor[0] != 0.0f32 {
            product = sum[item()] * Vector::new(factor[0]);
        }
        sum[item()] = product;
    }
}
