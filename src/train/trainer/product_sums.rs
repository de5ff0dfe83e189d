//! Has a GPU's products sum their own weights' gradients over a step's batches. Several ranks sum them in buckets instead.

use burn::tensor::{DType, Tensor};

use super::Trainer;
use crate::{
    ops::accumulation::Accumulator,
    train::{
        Task,
        replay::Replay,
        weights::{AnyRank, Trainable, add},
    },
};

impl<M: Task> Trainer<M> {
    /// Once there are sums, a step of one batch uses them too, so that one graph serves every step.
    pub(super) fn begin_product_sums(&mut self, batches: usize, trainable: &[Trainable]) {
        // Any other task may run a backward of its own, which would add to the sums.
        let suits = || self.all_reduce.is_none() && self.model.check_replayable().is_ok();
        if self.accumulator.is_none() && batches > 1 && suits() {
            // Without recomputation, the backward would keep the rounded weights anyway.
            self.accumulator = Accumulator::new(&trainable[0].leaf.device(), !self.recompute);
            // An earlier graph knows nothing of the sums.
            self.replay = self.replay.take().map(|_| Replay::new());
        }
        if let Some(accumulator) = &self.accumulator {
            let leaves = |weight: &Trainable| weight.places().map(|place| place.leaf.clone()).collect();
            accumulator.begin_step(&Vec::from_iter(trainable.iter().map(leaves)));
        }
    }

    /// The next batch weighs as much as its `count`. A step's only batch has none.
    pub(super) fn weigh_product_sums(&self, count: Option<Tensor<1>>, trainable: &[Trainable]) {
        let Some(accumulator) = &self.accumulator else { return };
        let device = trainable[0].leaf.device().without_autodiff();
        // It is for the forward to refuse a batch on another device.
        let count = count.map(|count| count.to_device(&device));
        accumulator.set_factor(Some(count.unwrap_or_else(|| Tensor::ones([1], (&device, DType::F32)))));
    }

    /// Adds the sums, times any `share`, to the gradients of the weights' other uses.
    pub(super) fn with_product_sums(
        &self,
        mut gradients: Vec<Option<AnyRank>>,
        share: Option<Tensor<1>>,
    ) -> Vec<Option<AnyRank>> {
        let sums = self.accumulator.as_ref().map(|accumulator| accumulator.finish(share));
        for (index, sum) in sums.into_iter().flatten() {
            gradients[index] = Some(gradients[index].take().into_iter().fold(sum, add));
        }
        gradients
    }
}
