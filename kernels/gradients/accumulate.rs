//! A running sum of weighted f32 tensors. Burn's product and sum round once or twice, as its fusion
//! happens to group them with the work around them.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::{
    Spec,
    gpu::{
        cube::empty,
        dense::contiguous,
        items::{item, unit_for_each},
    },
};

/// Adds `term` times the `[1]` weight to `sum`, in place. That must be an earlier result that nothing else holds.
pub fn add_weighted(sum: Option<CubeTensor>, term: CubeTensor, weight: &CubeTensor) -> CubeTensor {
    let (term, has_sum) = (contiguous(term), sum.is_some());
    // A graph holds every page that it touches, so the next step could not reuse a sum's place in one.
    let spec = Spec::new(term.meta.shape().clone(), DType::F32);
    let sum = sum.unwrap_or_else(|| term.client.memory_persistent_allocation((), |()| empty(&term, &spec)));
    assert!(sum.is_contiguous() && sum.meta.shape() == term.meta.shape());
    assert!([&sum, &term, weight].iter().all(|tensor| tensor.dtype == DType::F32));
    let length = sum.meta.num_elements();
    let launch = unit_for_each(&sum, length);
    // SAFETY: the term and the sum hold `length` values, and a new sum is not read.
    unsafe {
        multiply_and_add::launch_unchecked(
            &launch.client,
            launch.grid(),
            launch.dim(),
            launch.bind(&term),
            launch.bind(weight),
            launch.bind(&sum),
            has_sum.into(),
            length,
        );
    }
    sum
}

#[cube(launch_unchecked)]
fn multiply_and_add(term: &[f32], weight: &[f32], sum: &mut [f32], has_sum: u32, length: usize) {
    if item() < length {
        let mut earlier = 0.0f32;
        if has_sum != 0 {
            earlier = sum[item()];
        }
        sum[item()] = fma(term[item()], weight[0], earlier);
    }
}
