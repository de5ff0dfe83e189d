//! Buckets in the host's memory, for a device without our GPU kernels. MPI sums each as soon as it is full, in every
//! batch, so a rank keeps only its own.

use std::{iter::zip, mem};

use burn::tensor::{Device, Tensor, TensorData};

use super::layout::{Layout, Place};
use crate::{
    Error,
    train::{
        Ranks,
        stored::{Array, unreadable},
        weights::{AnyRank, flat, reshaped},
    },
};

pub(super) struct OnHost {
    ranks: Ranks,
    /// The step's sums so far. Another rank's stay empty.
    sums: Vec<Vec<f32>>,
    filling: Vec<f32>,
    /// Of the batch in hand.
    weight: f32,
    /// The batches that some rank has yet to begin in this step.
    rounds_left: usize,
}

impl OnHost {
    pub fn new(layout: &Layout, ranks: Ranks) -> Self {
        Self {
            ranks,
            sums: vec![Vec::new(); layout.lengths.len()],
            filling: Vec::new(),
            weight: 0.0,
            rounds_left: 0,
        }
    }

    pub fn begin_batch(&mut self, weight: Tensor<1>, index: usize, batches: usize) -> Result<(), Error> {
        self.weight = Array::download(weight)?.values[0];
        if index == 0 {
            self.sums.fill(Vec::new());
            (self.filling, self.rounds_left) = (Vec::new(), self.ranks.max(batches));
        }
        self.rounds_left -= 1;
        Ok(())
    }

    /// The terms are neighbours in the layout, and all before them have been packed.
    pub fn pack(&mut self, layout: &Layout, terms: Vec<(&Place, AnyRank)>) -> Result<(), Error> {
        for (place, term) in terms {
            let values = Array::download(flat(term))?.values;
            self.filling.resize(layout.lengths[place.bucket], 0.0);
            zip(&mut self.filling[place.start..], values)
                .for_each(|(term, value)| *term = value * self.weight);
            if layout.fills(place) {
                self.send(layout, place.bucket);
            }
        }
        Ok(())
    }

    fn send(&mut self, layout: &Layout, bucket: usize) {
        let mut terms = mem::take(&mut self.filling);
        match layout.owners[bucket] {
            Some(owner) => self.ranks.sum_at(owner, &mut terms),
            None => self.ranks.sum(&mut terms),
        }
        if layout.reaches(bucket, self.ranks.index()) {
            self.sums[bucket].resize(terms.len(), 0.0);
            zip(&mut self.sums[bucket], terms).for_each(|(sum, term)| *sum += term);
        }
    }

    /// Each place's sum over the ranks, divided by the first's, if it reaches this rank.
    pub fn means(&mut self, layout: &Layout, device: &Device) -> Vec<Option<AnyRank>> {
        // Another rank has more batches, and waits for this one's part of their sums.
        for _ in 0..mem::take(&mut self.rounds_left) {
            for (bucket, &length) in layout.lengths.iter().enumerate() {
                self.filling = vec![0.0; length];
                self.send(layout, bucket);
            }
        }
        let count = self.sums[0][0].max(1.0);
        let mean = |place: &Place| {
            let sums = self.sums[place.bucket].get(place.start..place.end())?;
            let means =
                Array { shape: vec![sums.len()], values: sums.iter().map(|sum| sum / count).collect() };
            if layout.fills(place) {
                self.sums[place.bucket] = Vec::new();
            }
            Some(reshaped(means.upload(device), place.shape.clone()))
        };
        layout.places.iter().map(mean).collect()
    }
}

/// The `owner`'s values of a weight of any dtype, on any device.
pub(super) fn broadcast(ranks: Ranks, owner: usize, weight: AnyRank) -> Result<AnyRank, Error> {
    let (shape, dtype, device) = (weight.shape(), weight.dtype(), weight.device());
    let (mut bytes, length, _) = flat(weight.clone()).try_into_data().map_err(unreadable)?.into_parts();
    ranks.broadcast(owner, &mut bytes);
    if owner == ranks.index() {
        return Ok(weight);
    }
    let data = TensorData::from_bytes(bytes, length, dtype);
    Ok(reshaped(Tensor::from_data(data, (&device, dtype)), shape))
}
