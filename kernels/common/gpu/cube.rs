//! Host-side helpers that every CubeCL kernel's launch code shares.

use burn::tensor::{DType, Shape};
use burn_cubecl::{CubeDevice, ops::numeric::empty_device_contiguous_dtype, tensor::CubeTensor};
use cubecl::{
    ir::{PciVendor, features::Plane},
    prelude::*,
    zspace::metadata::Metadata,
};

use super::plan_as::plan_as;
use crate::common::Spec;

pub fn is_cuda(device: &CubeDevice) -> bool {
    cfg!(feature = "cuda") && matches!(device, CubeDevice::Cuda(_))
}

/// The multiprocessors that a launch should fill. wgpu does not say, so it gets a mid-sized card's.
pub fn processors(client: &Client) -> usize {
    const ASSUMED: u32 = 64;
    client.properties().hardware.num_streaming_multiprocessors.unwrap_or(ASSUMED) as usize
}

/// The units of the device's narrowest plane, or 1 if they cannot shuffle values.
pub fn shuffle_width(client: &Client) -> usize {
    let properties = client.properties();
    // A software adapter has shuffles too, which CubeCL does not report.
    let has_shuffles = as_planned(properties.features.plane.contains(Plane::Ops));
    if has_shuffles { properties.hardware.plane_size_min as usize } else { 1 }
}

/// Whether a unit is known to have about 250 registers. Intel's and Apple's have half of that.
pub fn has_many_registers(client: &Client) -> bool {
    as_planned(is_nvidia(client))
}

pub fn is_nvidia(client: &Client) -> bool {
    client.properties().identity.physical.as_ref().and_then(|card| card.vendor) == Some(PciVendor::Nvidia)
}

/// Whether the device has something that NVIDIA's have and WebGPU's baseline lacks, unless it poses as one of those.
fn as_planned(has: bool) -> bool {
    plan_as() == "nvidia" || has && plan_as() != "webgpu"
}

/// An uninitialised tensor with no padding between its rows, on the device of `beside`.
pub fn empty(beside: &CubeTensor, spec: &Spec) -> CubeTensor {
    empty_device_contiguous_dtype(
        beside.client.clone(),
        beside.device.clone(),
        spec.shape.clone(),
        spec.dtype,
    )
}

/// The tensor's own memory from element `start` on, with another shape, if a buffer may begin there.
pub fn view(
    tensor: &CubeTensor,
    start: usize,
    shape: impl Into<Shape>,
    strides: &[usize],
) -> Option<CubeTensor> {
    let offset = start * tensor.dtype.size();
    offset.is_multiple_of(view_alignment(tensor)).then(|| CubeTensor {
        handle: tensor.handle.clone().offset_start(offset as u64),
        meta: Box::new(Metadata::new(shape.into(), strides)),
        ..tensor.clone()
    })
}

/// The bytes whose multiples a [`view`] may start at. CUDA asks only that vectors stay aligned.
pub fn view_alignment(tensor: &CubeTensor) -> usize {
    const WIDEST_VECTOR_BYTES: usize = 32;
    match tensor.device {
        CubeDevice::Cuda(_) => WIDEST_VECTOR_BYTES,
        _ => WIDEST_VECTOR_BYTES.max(tensor.client.properties().memory.alignment as usize),
    }
}

/// Copies a table of indices to the device of `beside`.
pub fn upload(beside: &CubeTensor, table: &[u32]) -> CubeTensor {
    let handle = beside.client.create_from_slice(bytemuck::cast_slice(table));
    CubeTensor::new_contiguous(
        beside.client.clone(),
        beside.device.clone(),
        [table.len()].into(),
        handle,
        DType::U32,
    )
}

/// A grid of at least `cubes` cubes within the device's limit for each axis. Kernels take their
/// index from `CUBE_POS`, and those past `cubes` do nothing.
pub fn grid(client: &Client, cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(client.properties().hardware.max_cube_count.0 as usize).max(1);
    CubeCount::Static(cubes.div_ceil(rows).max(1) as u32, rows as u32, 1)
}

/// Refuses a buffer that the device cannot allocate, or that a 32-bit index cannot cover when
/// each index stands for `elements_per_index` elements.
pub fn check_fits(
    device: &CubeDevice,
    name: &str,
    spec: &Spec,
    elements_per_index: usize,
) -> Result<(), String> {
    let elements = spec.elements();
    let most_elements = (i32::MAX as usize).saturating_mul(elements_per_index);
    if elements > most_elements {
        return Err(format!(
            "{name} would have {elements} elements, but the kernels index at most {most_elements}"
        ));
    }
    let (bytes, most_bytes) =
        (elements as u64 * spec.dtype.size() as u64, device.client().properties().memory.max_page_size);
    if bytes > most_bytes {
        return Err(format!(
            "{name} would take {bytes} bytes, but a buffer on this device holds at most {most_bytes}"
        ));
    }
    Ok(())
}

/// Splits a list whose length the op fixes.
pub fn unpack<T, const N: usize>(items: Vec<T>) -> [T; N] {
    items.try_into().unwrap_or_else(|items: Vec<T>| panic!("expected {N} tensors, not {}", items.len()))
}

pub fn required(input: Option<CubeTensor>) -> CubeTensor {
    input.expect("the op's check supplies every required input")
}
