//! The recurrences as matrix products over chunks of tokens.

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{Planned, Problem};

pub fn plan(_problem: &Problem, _device: &CubeDevice, _emulate: bool) -> Planned<CubeTensor> {
    Err("this op has no chunked kernel".into())
}
