#[cfg(feature = "cuda")]
mod hopper_head;
mod softmax;
#[cfg(feature = "cuda")]
mod sparse_head;
#[cfg(feature = "cuda")]
mod target_order;

use std::sync::Arc;

use burn::{backend::ops::FloatTensorOps, tensor::DType};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{Loss, LossPasses};
use crate::{
    common::{
        Kernel, Spec,
        gpu::{
            baseline::{Launch, element},
            cube::empty,
            dense::contiguous,
            items::{UNITS, cube_sum, item},
        },
    },
    matmul::gpu as matmul,
};

/// Enough to fill a device, and few enough to leave at once when there is nothing to scale.
const SCALING_CUBES: usize = 1024;

impl LossPasses for CubeBackend {
    fn losses(loss: Loss, logits: CubeTensor, targets: CubeTensor) -> CubeTensor {
        let [losses, _] = softmax::run(loss, logits, contiguous(targets), None);
        losses
    }

    fn losses_and_grad(
        loss: Loss,
        logits: CubeTensor,
        targets: CubeTensor,
        factors: CubeTensor,
    ) -> [CubeTensor; 2] {
        softmax::run(loss, logits, contiguous(targets), Some(contiguous(factors)))
    }

    fn per_target(values: Option<CubeTensor>, targets: CubeTensor) -> CubeTensor {
        let (values, targets) = (values.map(contiguous), contiguous(targets));
        let (result, tokens) = (empty(&targets, &Spec::new([1], DType::F32)), targets.meta.num_elements());
        assert!(values.iter().all(|values| values.meta.num_elements() == tokens));
        let launch = Launch::new(&targets, 1, UNITS, 2 * UNITS * size_of::<f32>());
        // SAFETY: both hold `tokens` values, and absent ones are not read.
        unsafe {
            divide_by_targets::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind_optional(values.as_ref()),
                launch.bind(&targets),
                launch.bind(&result),
                values.is_some().into(),
                tokens,
            );
        }
        result
    }

    /// In place: the values are gradients that the forward saved for this alone.
    fn scaled(values: CubeTensor, factor: CubeTensor) -> CubeTensor {
        // A tied head's gradient lies transposed, and the order is of no account.
        let is_dense = CubeBackend::float_transpose(values.clone()).is_contiguous();
        let values = if is_dense { values } else { contiguous(values) };
        let launch =
            Launch::new(&values, SCALING_CUBES.min(values.meta.num_elements().div_ceil(UNITS)), UNITS, 0);
        // SAFETY: the values are contiguous, and the factor holds one f32.
        unsafe {
            scale_unless_one::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&values),
                launch.bind(&factor),
                values.meta.num_elements(),
                element(values.dtype),
            );
        }
        values
    }

    fn product(x: &CubeTensor, weight: &CubeTensor) -> Arc<dyn Kernel<CubeTensor>> {
        let [x_spec, weight] = [x, weight].map(|tensor| Spec::new(tensor.meta.shape().clone(), tensor.dtype));
        matmul::single(&x.device, &x_spec, weight)
    }

    #[cfg(feature = "cuda")]
    fn head(chunk: &Spec, weight: CubeTensor) -> Box<dyn super::Head<CubeTensor>> {
        match hopper_head::HopperHead::new(chunk, &weight) {
            Some(head) => Box::new(head),
            None => Box::new(super::PlainHead::<Self>::new(weight)),
        }
    }

    #[cfg(feature = "cuda")]
    fn sparse_head(
        chunk: &Spec,
        weight: &CubeTensor,
        learns: bool,
    ) -> Option<Box<dyn super::Head<CubeTensor>>> {
        Some(Box::new(sparse_head::SparseHead::new(chunk, weight, learns)?))
    }
}

#[cube(launch_unchecked)]
fn divide_by_targets(values: &[f32], targets: &[f32], result: &mut [f32], has_values: u32, tokens: usize) {
    let mut sum = 0.0f32;
    let mut count = 0.0f32;
    for token in range_stepped(UNIT_POS as usize, tokens, UNITS) {
        count += select(targets[token] >= 0.0f32, 1.0f32, 0.0f32);
        if has_values != 0 {
            sum += values[token];
        }
    }
    let quotient = select(has_values != 0, cube_sum(sum), 1.0f32) / cube_sum(count).max(1.0f32);
    if UNIT_POS == 0 {
        result[0] = quotient;
    }
}

#[cube(launch_unchecked)]
fn scale_unless_one<E: Float>(
    values: &mut [E],
    factor: &[f32],
    length: usize,
    #[define(E)] _dtype: ElemType,
) {
    if factor[0] != 1.0f32 {
        for index in range_stepped(item(), length, SCALING_CUBES * UNITS) {
            values[index] = E::cast_from(f32::cast_from(values[index]) * factor[0]);
        }
    }
}
