//! Contiguous copies and zeros. Burn's kernels for these are compiled anew for many sizes, so a new
//! length would wait for the compiler.

use std::iter::zip;

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::{kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::cube::{empty, grid};
use crate::common::Spec;

const UNITS: usize = 256;
const RANK: usize = 4;
/// WebGPU's widest vector.
const VECTOR: usize = 4;

/// The tensor with no padding between its rows, copied only if it has some or is out of order.
pub fn contiguous(tensor: CubeTensor) -> CubeTensor {
    if tensor.is_contiguous() || !is_indexable(&tensor) {
        return into_contiguous(tensor);
    }
    let (mut dims, mut strides, first) = ([1; RANK], [0; RANK], RANK - tensor.meta.num_dims());
    dims[first..].copy_from_slice(tensor.meta.shape());
    strides[first..].copy_from_slice(tensor.meta.strides());
    let [_, middle, inner, width] = dims;
    let [outer_step, middle_step, inner_step, step] = strides;
    let is_aligned = [width, outer_step, middle_step, inner_step].iter().all(|n| n.is_multiple_of(VECTOR));
    let vector = if step == 1 && is_aligned { VECTOR } else { 1 };
    let target = empty(&tensor, &Spec::new(tensor.meta.shape().clone(), tensor.dtype));
    let (client, count) = (tensor.client.clone(), tensor.meta.num_elements() / vector);
    let [width, outer_step, middle_step, inner_step] =
        [width, outer_step, middle_step, inner_step].map(|elements| elements / vector);
    // SAFETY: the layout is the source's own, in whole vectors, and the target holds `count` of those.
    unsafe {
        gather::launch_unchecked(
            &client,
            grid(&client, count.div_ceil(UNITS)),
            CubeDim::new_1d(UNITS as u32),
            vector,
            tensor.into_buffer_arg(),
            target.clone().into_buffer_arg(),
            LayoutLaunch::new(middle, inner, width, outer_step, middle_step, inner_step, step),
            count,
            dtype_to_storage_type(target.dtype),
        );
    }
    target
}

/// Zeros with no padding between their rows, on the device of `beside`.
pub fn zeros(beside: &CubeTensor, spec: &Spec) -> CubeTensor {
    let target = empty(beside, spec);
    let vector = if spec.shape.last().is_some_and(|width| width.is_multiple_of(VECTOR)) { VECTOR } else { 1 };
    let count = spec.elements() / vector;
    assert!(count <= u32::MAX as usize - (UNITS << 16), "{count} zeros are more than an index reaches");
    // SAFETY: the target holds `count` vectors.
    unsafe {
        clear::launch_unchecked(
            &target.client,
            grid(&target.client, count.div_ceil(UNITS)),
            CubeDim::new_1d(UNITS as u32),
            vector,
            target.clone().into_buffer_arg(),
            count,
            dtype_to_storage_type(spec.dtype),
        );
    }
    target
}

/// Whether [`gather`] can copy it. A few elements of a huge tensor can lie further apart than an index reaches.
fn is_indexable(tensor: &CubeTensor) -> bool {
    let meta = &tensor.meta;
    let axes = zip(meta.shape().iter(), meta.strides().iter());
    let last: usize = axes.map(|(size, stride)| size.saturating_sub(1) * stride).sum();
    let is_plain = !meta.is_tiled() && tensor.qparams.is_none() && meta.num_dims() <= RANK;
    is_plain && (1..=i32::MAX as usize).contains(&meta.num_elements()) && last <= i32::MAX as usize
}

/// Counted in vectors.
#[derive(CubeLaunch, CubeType)]
struct Layout {
    middle: usize,
    inner: usize,
    width: usize,
    outer_step: usize,
    middle_step: usize,
    inner_step: usize,
    step: usize,
}

#[cube(launch_unchecked)]
fn gather<E: Numeric, N: Size>(
    source: &[Vector<E, N>],
    target: &mut [Vector<E, N>],
    layout: &Layout,
    count: usize,
    #[define(E)] _dtype: ElemType,
) {
    let item = CUBE_POS * UNITS + UNIT_POS as usize;
    if item < count {
        let row = item / layout.width;
        let plane = row / layout.inner;
        target[item] = source[plane / layout.middle * layout.outer_step
            + plane % layout.middle * layout.middle_step
            + row % layout.inner * layout.inner_step
            + item % layout.width * layout.step];
    }
}

#[cube(launch_unchecked)]
fn clear<E: Numeric, N: Size>(target: &mut [Vector<E, N>], count: usize, #[define(E)] _dtype: ElemType) {
    let item = CUBE_POS * UNITS + UNIT_POS as usize;
    if item < count {
        target[item] = Vector::new(E::from_int(0));
    }
}
