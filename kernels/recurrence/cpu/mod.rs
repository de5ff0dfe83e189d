//! The recurrences on the CPU.
//!
//! Each op has a `rule` that turns its inputs into its form's vectors. `scan` loops over chunks of tokens,
//! which `gated` or `low_rank` computes. Tasks share no sums, so the thread count changes no result.

mod chunk;
mod gated;
mod gated_delta;
mod gated_linear;
mod low_rank;
mod pass;
mod rule;
mod scan;
mod ssd;
mod sweep;
mod triangle;
mod wkv7;

use std::sync::Arc;

use burn::{backend::flex::FlexTensor, tensor::DType};

use self::{gated_delta::GatedDelta, gated_linear::GatedLinear, scan::Scan, ssd::Ssd, wkv7::Wkv7};
use super::{Operation, Problem};
use crate::common::{Kernel, Planned, cpu::float::Float, stepping};

pub fn plan(problem: &Problem) -> Planned<FlexTensor> {
    problem.description().form.check_is_portable()?;
    Ok(if problem.dtype == DType::F64 { kernel::<f64>(problem) } else { kernel::<f32>(problem) })
}

fn kernel<F: Float>(problem: &Problem) -> Arc<dyn Kernel<FlexTensor>> {
    match problem.operation {
        Operation::Wkv7 { .. } => stepping(&problem.sequences, || Scan::<F, _, _>::new(problem, Wkv7)),
        Operation::GatedDelta { scale, l2_norm_epsilon } => {
            let rule = || GatedDelta { scale: F::of(scale), l2_norm_epsilon: l2_norm_epsilon.map(F::of) };
            stepping(&problem.sequences, || Scan::new(problem, rule()))
        }
        Operation::Kda { .. } => unreachable!("the plan has refused it"),
        Operation::Ssd => stepping(&problem.sequences, || Scan::<F, _, _>::new(problem, Ssd)),
        Operation::GatedLinear => stepping(&problem.sequences, || Scan::<F, _, _>::new(problem, GatedLinear)),
    }
}
