//! A running sum of weighted f32 tensors. Burn's product and sum round once or twice, as its fusion
//! happens to group them with the work around them.

use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;

use crate::common::{
    Spec,
    gpu::{add_slices, copy::overwrite, cube::empty, dense::contiguous},
};

/// Zeros, on the device of `beside`.
pub fn new_sum(beside: &CubeTensor, shape: Shape) -> CubeTensor {
    // A graph holds every page that it touches, so the next step could not reuse a sum's place in one.
    let spec = Spec::new(shape, DType::F32);
    let sum = beside.client.memory_persistent_allocation((), |()| empty(beside, &spec));
    overwrite(&sum, None);
    sum
}

/// Adds `term` times the `[1]` weight to `sum`, in place. That must be an earlier result that nothing else holds.
pub fn add_weighted(sum: Option<CubeTensor>, term: CubeTensor, weight: &CubeTensor) -> CubeTensor {
    let sum = sum.unwrap_or_else(|| new_sum(&term, term.meta.shape().clone()));
    add_slices(&sum, &contiguous(term), 1, weight);
    sum
}
