//! The mean of the gradients over the batches of a step, in a process alone.

use std::iter::zip;

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    tensor::Tensor,
};
#[cfg(feature = "gpu")]
use kernels::gradients::accumulate;

use super::weights::{AnyRank, add, reshaped};
#[cfg(feature = "gpu")]
use crate::ops::backend::untracked::{is_f32_on_gpu, like_first_on_gpu};

/// Sums in which each batch counts once for each of its targets, so the mean is that of one large batch.
#[derive(Default)]
pub(super) struct Average {
    count: Option<Tensor<1>>,
    /// The loss, and each weight's gradient. None shares its buffer.
    sums: Vec<Option<AnyRank>>,
}

impl Average {
    pub fn add(&mut self, targets: Tensor<1>, loss: Tensor<1>, gradients: Vec<Option<AnyRank>>) {
        self.count = Some(self.count.take().into_iter().fold(targets.clone(), add));
        self.sums.resize(1 + gradients.len(), None);
        for (sum, mean) in zip(&mut self.sums, [Some(loss)].into_iter().chain(gradients)) {
            if let Some(mean) = mean {
                *sum = Some(add_weighted(sum.take(), mean, &targets));
            }
        }
    }

    /// What turns a sum into the mean, once there is a batch.
    pub fn share(&self) -> Option<Tensor<1>> {
        Some(self.count.clone()?.clamp_min(1.0).recip())
    }

    /// Takes the mean loss and gradients.
    pub fn finish(&mut self) -> (Tensor<1>, Vec<Option<AnyRank>>) {
        let share = self.share().expect("a step has a batch");
        let mut means = self.sums.drain(..).map(|sum| Some(scaled(sum?, &share)));
        (means.next().flatten().expect("a batch has a loss"), means.collect())
    }
}

/// `sum`, which this function made, plus `term` times a `[1]` weight.
fn add_weighted(sum: Option<AnyRank>, term: AnyRank, weight: &Tensor<1>) -> AnyRank {
    #[cfg(feature = "gpu")]
    if is_f32_on_gpu(&term) {
        let tensors = [term, weight.clone()].into_iter().chain(sum).map(Tensor::into_dispatch).collect();
        return Tensor::from_dispatch(like_first_on_gpu("add_weighted", tensors, |tensors| {
            accumulate::add_weighted(tensors.get(2).cloned(), tensors[0].clone(), &tensors[1])
        }));
    }
    sum.into_iter().fold(scaled(term, weight), add)
}

/// The tensor times a `[1]` factor.
fn scaled(tensor: AnyRank, factor: &Tensor<1>) -> AnyRank {
    let factor = reshaped(factor.clone().cast(tensor.dtype()), vec![1; tensor.shape().num_dims()].into());
    Tensor::from_dispatch(Dispatch::float_mul(tensor.into_dispatch(), factor.into_dispatch()))
}
