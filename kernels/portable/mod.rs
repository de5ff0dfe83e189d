//! CubeCL kernels that compute in f32 within WebGPU's baseline limits. See `docs/portable.md`.

mod activation;
pub mod attention;
mod baseline;
mod chunks;
mod conv;
mod few_rows;
mod product;
mod quad;
mod recurrence;
mod rows;
mod strip;
mod sums;
mod tile;
pub mod train;

use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

pub use self::{
    activation::sigmoid,
    baseline::{Launch, MAX_SHARED_BYTES, element},
    chunks::{Chunking, Chunks},
    few_rows::FewRows,
    product::{Matrices, product},
    recurrence::Step,
    rows::{Map, Rows, Slots, token_rows},
    sums::column_sums,
};
use super::{Operation, Planned, Problem, cube::check_fits, probe, with_single_step};

pub fn plan(problem: &Problem, device: &CubeDevice) -> Planned<CubeTensor> {
    check_dtype(problem.dtype, device)?;
    check_fits(device, "the output", &problem.output(), 1)?;
    check_fits(device, "the state", &problem.state(), 1)?;
    Ok(match problem.operation {
        Operation::CausalConv { width, silu } => Arc::new(conv::Conv::plan(problem, width, silu, device)?),
        _ => with_single_step(
            Arc::new(recurrence::Recurrence::plan(problem, device)?),
            Step::plan(problem, device),
        ),
    })
}

/// Refuses a device that cannot be trusted with these activations.
fn check_dtype(dtype: DType, device: &CubeDevice) -> Result<(), String> {
    probe::check_if_software(device)?;
    if !device.client().properties().supports_type(baseline::element(dtype)) {
        return Err(format!("this device cannot compute with {}", dtype.name()));
    }
    if dtype == DType::F64 {
        return Err("it computes in f32, but the inputs are f64".into());
    }
    Ok(())
}
