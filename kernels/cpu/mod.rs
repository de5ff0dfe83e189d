//! Native CPU code, vectorised with the instructions found at run time and threaded with rayon.
//!
//! Each recurrence takes one of the forms in [`recurrence`]. [`scan`] walks it in chunks, which
//! [`gated`] or [`low_rank`] computes. Tasks share no sums, so the thread count changes no result.

pub mod attention;
mod cell;
mod chunk;
mod conv;
mod float;
mod formula;
mod gated;
mod gated_delta;
mod linear;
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
pub mod train;
mod triangle;
mod wkv7;

use std::sync::Arc;

use burn::{backend::flex::FlexTensor, tensor::DType};

pub use self::formula::Interpreter;
use self::{conv::Conv, float::Float, gated_delta::GatedDelta, scan::Scan, ssd::Ssd, wkv7::Wkv7};
use super::{Kernel, Operation, Planned, Problem, SingleStep, is_single_step, with_single_step};

pub fn plan(problem: &Problem) -> Planned<FlexTensor> {
    Ok(if problem.wide_dtype() == DType::F64 { kernel::<f64>(problem) } else { kernel::<f32>(problem) })
}

/// A linear layer's product, for an input of this dtype.
pub fn linear(dtype: DType) -> Arc<dyn Kernel<FlexTensor>> {
    match dtype {
        DType::F64 => Arc::new(linear::Linear::<f64>::default()),
        _ => Arc::new(linear::Linear::<f32>::default()),
    }
}

fn kernel<F: Float>(problem: &Problem) -> Arc<dyn Kernel<FlexTensor>> {
    match problem.operation {
        Operation::Wkv7 { .. } => stepping(problem, || Scan::<F, _, _>::new(problem, Wkv7)),
        Operation::GatedDelta { scale, l2_norm_epsilon } => {
            let rule = || GatedDelta { scale: F::of(scale), l2_norm_epsilon: l2_norm_epsilon.map(F::of) };
            stepping(problem, || Scan::new(problem, rule()))
        }
        Operation::Ssd => stepping(problem, || Scan::<F, _, _>::new(problem, Ssd)),
        Operation::CausalConv { width, silu } => stepping(problem, || Conv::<F>::new(problem, width, silu)),
        Operation::Rnn(cell) => Arc::new(cell::Rnn::<F>::new(problem, cell)),
    }
}

/// A kernel that has a single step of its own.
fn stepping<K>(problem: &Problem, new: impl Fn() -> K) -> Arc<dyn Kernel<FlexTensor>>
where
    K: Kernel<FlexTensor> + SingleStep<FlexTensor>,
{
    with_single_step(Arc::new(new()), is_single_step(&problem.sequences).then(new))
}
