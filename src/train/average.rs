//! The mean of the gradients over the batches of a step, in a process alone.

use std::iter::zip;

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    tensor::{DType, Tensor},
};

use super::{
    batch::Lesson,
    stored::Array,
    total::total,
    weights::{AnyRank, add, reshaped},
};

/// Sums in which each batch counts once for each of its targets, so the mean is that of one large batch.
#[derive(Default)]
pub(super) struct Average {
    /// The count of targets, the loss, and each weight's gradient. None shares a graph's buffer.
    sums: Vec<Option<AnyRank>>,
}

impl Average {
    pub fn add(&mut self, targets: Tensor<1>, loss: Tensor<1>, gradients: Vec<Option<AnyRank>>) {
        let weighted = [Some(loss)].into_iter().chain(gradients).map(|mean| Some(scaled(mean?, &targets)));
        let terms: Vec<_> = [Some(targets.clone())].into_iter().chain(weighted).collect();
        self.sums.resize(terms.len(), None);
        for (sum, term) in zip(&mut self.sums, terms) {
            *sum = sum.take().into_iter().chain(term).reduce(add);
        }
    }

    /// The mean loss and gradients.
    pub fn finish(self) -> (Tensor<1>, Vec<Option<AnyRank>>) {
        let mut sums = self.sums.into_iter();
        let share = sums.next().flatten().expect("a step has a batch").clamp_min(1.0).recip();
        let mut means = sums.map(|sum| Some(scaled(sum?, &share)));
        (means.next().flatten().expect("a batch has a loss"), means.collect())
    }
}

/// How many targets the lesson's loss is the mean of: `[1]`.
pub(super) fn count_targets(Lesson { targets, documents, .. }: &Lesson) -> Tensor<1> {
    let counted = targets.clone().greater_equal_scalar(0.0).float().cast(DType::F32).flatten(0, 1);
    let Some(documents) = documents.as_ref().filter(|documents| documents.sequences().has_padding()) else {
        return total(counted);
    };
    let mut inside = vec![0f32; counted.dims()[0]];
    documents.spans().for_each(|span| inside[span].fill(1.0));
    total(Array { shape: vec![inside.len()], values: inside }.upload(&targets.device()) * counted)
}

/// The tensor times a `[1]` factor.
fn scaled(tensor: AnyRank, factor: &Tensor<1>) -> AnyRank {
    let factor = reshaped(factor.clone().cast(tensor.dtype()), vec![1; tensor.shape().num_dims()].into());
    Tensor::from_dispatch(Dispatch::float_mul(tensor.into_dispatch(), factor.into_dispatch()))
}
