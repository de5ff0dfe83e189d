//! A unit takes one angle through a segment of its sequence, or a few channels through their heads.

mod angles;
mod heads;

use std::sync::Arc;

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{Angles, Heads};
use crate::common::{
    Planned,
    gpu::{check_dtype, cube::check_fits},
};

pub fn angles(problem: Angles, device: &CubeDevice) -> Planned<CubeTensor> {
    check_dtype(problem.dtype, device)?;
    problem.results().iter().try_for_each(|result| check_fits(device, "the angles", result, 1))?;
    Ok(Arc::new(problem))
}

pub fn heads(problem: Heads, device: &CubeDevice) -> Planned<CubeTensor> {
    check_dtype(problem.dtype, device)?;
    check_fits(device, "the heads' vectors", &problem.result(), 1)?;
    Ok(Arc::new(problem))
}
