//! Tools for CubeCL kernels that compute in f32 on any GPU. See `docs/portable.md`.

pub(crate) mod activation;
pub(crate) mod angle;
pub(crate) mod baseline;
pub(crate) mod bounds;
#[cfg(feature = "cuda")]
pub mod cache;
pub(crate) mod chunks;
pub mod copy;
pub mod cube;
pub(crate) mod dense;
pub(crate) mod fragment_shapes;
pub(crate) mod items;
pub(crate) mod pairs;
pub(crate) mod plan_as;
pub mod probe;
pub(crate) mod quad;
pub(crate) mod register_tile;
pub(crate) mod rows;
pub mod running_sum;
pub(crate) mod sort;
pub(crate) mod strip;
mod sums;
pub mod tables;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;

pub(crate) use self::{
    activation::sigmoid,
    baseline::{Launch, MAX_SHARED_BYTES, element},
    chunks::{Chunking, Chunks},
    rows::{Map, Rows, Slots, token_rows},
    running_sum::add_slices,
    sums::{column_sums, column_sums_in_order},
};

/// Refuses a device that cannot be trusted with these activations.
pub(crate) fn check_dtype(dtype: DType, device: &CubeDevice) -> Result<(), String> {
    probe::check_if_software(device)?;
    if !device.client().properties().supports_type(baseline::element(dtype)) {
        return Err(format!("this device cannot compute with {}", dtype.name()));
    }
    if dtype == DType::F64 {
        return Err("it computes in f32, but the inputs are f64".into());
    }
    Ok(())
}
