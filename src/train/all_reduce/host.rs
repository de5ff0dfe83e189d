//! Buckets in the host's memory, for a device without our GPU kernels. MPI sums them after the backward.

use std::iter::zip;

use burn::tensor::{Device, Tensor};

use super::layout::{Layout, Place};
use crate::{
    Error,
    train::{
        Ranks,
        stored::Array,
        weights::{AnyRank, reshaped},
    },
};

pub(super) struct OnHost {
    buckets: Vec<Vec<f32>>,
    /// Of the batch in hand.
    weight: f32,
}

impl OnHost {
    pub fn new(layout: &Layout) -> Self {
        Self { buckets: layout.lengths.iter().map(|&length| vec![0.0; length]).collect(), weight: 0.0 }
    }

    pub fn begin_batch(&mut self, weight: Tensor<1>, is_first: bool) -> Result<(), Error> {
        self.weight = Array::download(weight)?.values[0];
        if is_first {
            self.buckets.iter_mut().for_each(|bucket| bucket.fill(0.0));
        }
        Ok(())
    }

    pub fn pack(&mut self, terms: Vec<(&Place, AnyRank)>) -> Result<(), Error> {
        for (place, term) in terms {
            let values = Array::download(reshaped(term, [place.shape.num_elements()].into()))?.values;
            let sums = &mut self.buckets[place.bucket][place.start..place.end()];
            zip(sums, values).for_each(|(sum, value)| *sum += value * self.weight);
        }
        Ok(())
    }

    /// Each place's sum over the ranks, divided by the first's.
    pub fn means(&mut self, layout: &Layout, ranks: Ranks, device: &Device) -> Vec<AnyRank> {
        self.buckets.iter_mut().for_each(|bucket| ranks.sum(bucket));
        let count = self.buckets[0][0].max(1.0);
        let mean = |place: &Place| {
            let sums = &self.buckets[place.bucket][place.start..place.end()];
            let means =
                Array { shape: vec![sums.len()], values: sums.iter().map(|sum| sum / count).collect() };
            reshaped(means.upload(device), place.shape.clone())
        };
        layout.places.iter().map(mean).collect()
    }
}
