//! The recurrences as matrix products over chunks of 64 tokens. `docs/kernels.md` derives them.
//!
//! A forward and a backward scan carry the state through each sequence in registers. What comes before
//! and after them takes all chunks in parallel.

mod common;
mod dplr;
mod kda;
mod scalar_decay;

use std::sync::Arc;

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

pub use self::scalar_decay::mamba3;
use self::{common::plan::Plan, dplr::VectorDecay, kda::ChannelDelta, scalar_decay::ScalarDecay};
use super::{Form, portable::Step};
use crate::{
    common::{Kernel, Planned, with_single_step},
    recurrence::Problem,
};

/// With `emulate`, the products are plain f32 loops, which any device can run.
pub fn plan(problem: &Problem, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
    let plan = Plan::new(problem, device, emulate)?;
    let whole: Arc<dyn Kernel<CubeTensor>> = match problem.description().form {
        Form::LowRank => Arc::new(VectorDecay::new(plan)?),
        Form::ChannelDelta => Arc::new(ChannelDelta::new(plan)?),
        Form::Delta | Form::Linear => Arc::new(ScalarDecay::new(plan)?),
    };
    // One token would fill a 64th of each product.
    Ok(with_single_step(whole, Step::plan(problem, device)))
}
