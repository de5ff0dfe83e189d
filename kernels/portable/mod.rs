//! CubeCL kernels within WebGPU's baseline limits.

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{Planned, Problem};

pub fn plan(_problem: &Problem, _device: &CubeDevice) -> Planned<CubeTensor> {
    Err("this op has no portable kernel".into())
}
