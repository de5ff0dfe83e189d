//! CubeCL kernels that compute in f32 within WebGPU's baseline limits. See `docs/portable.md`.

mod baseline;
mod chunks;
mod conv;
mod product;
mod quad;
mod recurrence;
mod rows;
mod sums;
mod tile;

use std::sync::Arc;

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

pub use self::{
    product::{Matrices, product},
    rows::token_rows,
    sums::column_sums,
};
use super::{Operation, Planned, Problem, cube::check_fits, probe};

pub fn plan(problem: &Problem, device: &CubeDevice) -> Planned<CubeTensor> {
    probe::check_if_software(device)?;
    if !device.client().properties().supports_type(baseline::element(problem.dtype)) {
        return Err(format!("this device cannot compute with {}", problem.dtype.name()));
    }
    if problem.wide_dtype().size() > size_of::<f32>() {
        return Err("it computes in f32, but the inputs are f64".into());
    }
    check_fits(device, "the output", &problem.output(), 1)?;
    check_fits(device, "the state", &problem.state(), 1)?;
    Ok(match problem.operation {
        Operation::CausalConv { width, silu } => Arc::new(conv::Conv::plan(problem, width, silu, device)?),
        _ => Arc::new(recurrence::Recurrence::plan(problem, device)?),
    })
}
