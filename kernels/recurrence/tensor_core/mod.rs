//! The recurrences as matrix products over chunks of 64 tokens. `docs/kernels.md` derives them.
//!
//! A forward and a backward scan carry the state through each sequence in registers. What comes before
//! and after them takes all chunks in parallel.

pub mod attention;
mod geometry;
mod launcher;
mod plan;
mod scalar_decay;
mod schedule;
mod state;

mod vector_decay;

use std::sync::Arc;

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{Kernel, Operation, Planned, Problem, portable::Step, with_single_step};
use plan::Plan;

use scalar_decay::ScalarDecay;
use vector_decay::VectorDecay;

/// With `emulate`, the products are plain f32 loops, which any device can run.
pub fn plan(problem: &Problem, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
    let plan = || Plan::new(problem, device, emulate);
    let whole: Arc<dyn Kernel<CubeTensor>> = match problem.operation {
        Operation::Wkv7 { min_log_decay } => Arc::new(VectorDecay::new(plan()?, min_log_decay)?),
        Operation::GatedDelta { .. } | Operation::Ssd => Arc::new(ScalarDecay::new(plan()?)?),
        Operation::CausalConv { .. } => return Err("a convolution has no use for tensor cores".into()),
        Operation::Rnn(_) => unreachable!("a cell has kernels of its own"),
    };
    // One token would fill a 64th of each product.
    Ok(with_single_step(whole, Step::plan(problem, device)))
}
