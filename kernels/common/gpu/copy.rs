//! Copies of f32 tensors, to new buffers or to ones whose address must stay.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{item, unit_for_each};
use crate::kernels::{Spec, cube::empty, dense::contiguous};

/// The same values in a contiguous buffer of their own.
pub fn duplicate(source: CubeTensor) -> CubeTensor {
    let target = empty(&source, &Spec::new(source.meta.shape().clone(), source.dtype));
    overwrite(&target, Some(source));
    target
}

/// Fills the contiguous `target` from another buffer, or with zeros, whoever else holds it.
pub fn overwrite(target: &CubeTensor, source: Option<CubeTensor>) {
    let (source, length) = (source.map(contiguous), target.meta.num_elements());
    assert!(target.is_contiguous() && target.dtype == DType::F32);
    assert!(source.iter().all(|source| source.meta.num_elements() == length && source.dtype == DType::F32));
    let launch = unit_for_each(target, length);
    // SAFETY: both hold `length` values, and an absent source is not read.
    unsafe {
        copy_or_clear::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            launch.bind_optional(source.as_ref()),
            launch.bind(target),
            source.is_some().into(),
            length,
        );
    }
}

#[cube(launch_unchecked)]
fn copy_or_clear(source: &[f32], target: &mut [f32], has_source: u32, length: usize) {
    if item() < length {
        let mut value = 0.0f32;
        if has_source != 0 {
            value = source[item()];
        }
        target[item()] = value;
    }
}
