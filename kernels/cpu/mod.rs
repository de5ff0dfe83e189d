//! Native CPU code, vectorised with the instructions found at run time and threaded with rayon.
//!
//! Each recurrence takes one of the forms in [`recurrence`]. [`scan`] walks it in chunks, which
//! [`gated`] or [`low_rank`] computes. Tasks share no sums, so the thread count changes no result.

mod chunk;
mod conv;
mod float;
mod gated;
mod gated_delta;
mod low_rank;
mod matrix;
mod memory;
mod pass;
mod product;
mod recurrence;
mod scan;
mod ssd;
mod sweep;
mod tensor;
mod triangle;
mod wkv7;

use std::sync::Arc;

use burn::{backend::flex::FlexTensor, tensor::DType};

use self::{conv::Conv, float::Float, gated_delta::GatedDelta, scan::Scan, ssd::Ssd, wkv7::Wkv7};
use super::{Kernel, Operation, Planned, Problem};

pub fn plan(problem: &Problem) -> Planned<FlexTensor> {
    Ok(if problem.wide_dtype() == DType::F64 { kernel::<f64>(problem) } else { kernel::<f32>(problem) })
}

fn kernel<F: Float>(problem: &Problem) -> Arc<dyn Kernel<FlexTensor>> {
    match problem.operation {
        Operation::Wkv7 { .. } => Arc::new(Scan::<F, _, _>::new(problem, Wkv7)),
        Operation::GatedDelta { scale, l2_norm_epsilon } => {
            let rule = GatedDelta { scale: F::of(scale), l2_norm_epsilon: l2_norm_epsilon.map(F::of) };
            Arc::new(Scan::new(problem, rule))
        }
        Operation::Ssd => Arc::new(Scan::<F, _, _>::new(problem, Ssd)),
        Operation::CausalConv { width, silu } => Arc::new(Conv::<F>::new(problem, width, silu)),
    }
}
