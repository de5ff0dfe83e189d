//! Copies of float tensors, to new buffers or to ones whose address must stay.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    baseline::element,
    cube::empty,
    dense::contiguous,
    items::{item, unit_for_each},
};
use crate::common::Spec;

/// The same values in a contiguous buffer of their own.
pub fn duplicate(source: CubeTensor) -> CubeTensor {
    let target = empty(&source, &Spec::new(source.meta.shape().clone(), source.dtype));
    overwrite(&target, Some(source));
    target
}

/// Fills the contiguous `target` from another buffer and then with zeros, whoever else holds it.
pub fn overwrite(target: &CubeTensor, source: Option<CubeTensor>) {
    let (source, length) = (source.map(contiguous), target.meta.num_elements());
    let copied = source.as_ref().map_or(0, |source| source.meta.num_elements());
    assert!(target.is_contiguous() && copied <= length);
    assert!(source.iter().all(|source| source.dtype == target.dtype));
    let launch = unit_for_each(target, length);
    // SAFETY: the target holds `length` values, and the source `copied`.
    unsafe {
        copy_or_clear::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            launch.bind_optional(source.as_ref()),
            launch.bind(target),
            copied,
            length,
            element(target.dtype),
        );
    }
}

#[cube(launch_unchecked)]
fn copy_or_clear<E: Float>(
    source: &[E],
    target: &mut [E],
    copied: usize,
    length: usize,
    #[define(E)] _dtype: ElemType,
) {
    if item() < length {
        let mut value = E::cast_from(0.0f32);
        if item() < copied {
            value = source[item()];
        }
        target[item()] = value;
    }
}
