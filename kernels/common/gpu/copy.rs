//! Copies of float tensors, to new buffers or to ones whose address must stay.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{
    baseline::element,
    cube::{empty, grid},
    dense::contiguous,
    items::{UNITS, item, unit_for_each},
};
use crate::common::Spec;

/// The copies in one launch of [`overwrite_all`], on a device that binds that many buffers.
const MOST_COPIES: usize = 64;
/// The values that each of its units loads at once.
const BATCH: usize = 8;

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

/// [`overwrite`] for each `[target, source]` of equal sizes, in few launches. All sources are read as they were before.
pub fn overwrite_all(copies: Vec<[CubeTensor; 2]>) {
    let memory = |tensor: &CubeTensor| tensor.handle.memory.descriptor().id;
    let written = Vec::from_iter(copies.iter().map(|[target, _]| memory(target)));
    let readable = |[target, source]: [CubeTensor; 2]| {
        assert!(target.is_contiguous() && target.dtype == source.dtype);
        assert_eq!(target.meta.num_elements(), source.meta.num_elements());
        [target, if written.contains(&memory(&source)) { duplicate(source) } else { contiguous(source) }]
    };
    let copies = Vec::from_iter(copies.into_iter().map(readable));
    for alike in copies.chunk_by(|[one, _], [next, _]| one.dtype == next.dtype) {
        let (client, dtype) = (&alike[0][0].client, alike[0][0].dtype);
        let most = (client.properties().hardware.max_bindings as usize / 2).min(MOST_COPIES);
        for copies in alike.chunks(most) {
            let buffers = |side: usize| copies.iter().map(move |copy| copy[side].clone().into_buffer_arg());
            let (mut extents, mut cubes) = (Vec::new(), 0);
            for length in copies.iter().map(|[target, _]| target.meta.num_elements()) {
                extents.push(ExtentLaunch::new(cubes, length));
                cubes += length.div_ceil(UNITS * BATCH);
            }
            // SAFETY: both buffers of a copy hold its extent's length, and no source is a target.
            unsafe {
                copy_each::launch_unchecked(
                    client,
                    grid(client, cubes),
                    CubeDim::new_1d(UNITS as u32),
                    buffers(1).collect(),
                    buffers(0).collect(),
                    extents.into_iter().collect(),
                    element(dtype),
                );
            }
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    first_cube: usize,
    length: usize,
}

#[cube(launch_unchecked)]
fn copy_each<E: Float>(
    sources: &Sequence<Box<[E]>>,
    targets: &mut Sequence<Box<[E]>>,
    extents: &Sequence<Extent>,
    #[define(E)] _dtype: ElemType,
) {
    let mut values = Array::<E>::new(BATCH);
    #[unroll]
    for index in 0..extents.len() {
        let extent = extents.index(index);
        let start = (CUBE_POS - extent.first_cube) * comptime![UNITS * BATCH];
        if CUBE_POS >= extent.first_cube && start < extent.length {
            #[unroll]
            for i in 0..BATCH {
                let at = start + UNIT_POS as usize + comptime![i * UNITS];
                values[i] = sources.index(index)[at.min(extent.length - 1)];
            }
            #[unroll]
            for i in 0..BATCH {
                let at = start + UNIT_POS as usize + comptime![i * UNITS];
                if at < extent.length {
                    targets.index_mut(index)[at] = values[i];
                }
            }
        }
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
