//! Buckets in the host's memory, for a device without our GPU kernels. MPI sums each as soon as it is full, in every
//! batch, so a rank keeps only its own. A thread makes those calls while the backward goes on: MPI's own non-blocking
//! sums advance only inside a call.

use std::{
    iter::zip,
    mem, panic,
    sync::mpsc::{self, SyncSender},
    thread::{self, JoinHandle},
};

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

/// The full buckets that may wait for their sum, before the backward does.
const QUEUED_BUCKETS: usize = 2;

pub(super) struct OnHost {
    ranks: Ranks,
    /// During a step.
    summer: Option<Summer>,
    filling: Vec<f32>,
    /// Of the batch in hand.
    weight: f32,
    /// The batches that some rank has yet to begin in this step.
    rounds_left: usize,
}

/// Sums one step's buckets in the order in which they come. Nothing else may call MPI meanwhile.
struct Summer {
    queue: SyncSender<(usize, Vec<f32>)>,
    /// Gives each bucket's sum. Another rank's stays empty.
    thread: JoinHandle<Vec<Vec<f32>>>,
}

impl Summer {
    fn start(layout: &Layout, ranks: Ranks) -> Self {
        let (owners, (queue, full)) =
            (layout.owners.clone(), mpsc::sync_channel::<(usize, Vec<f32>)>(QUEUED_BUCKETS));
        let thread = thread::spawn(move || {
            let mut sums = vec![Vec::new(); owners.len()];
            for (bucket, mut terms) in full {
                match owners[bucket] {
                    Some(owner) => ranks.sum_at(owner, &mut terms),
                    None => ranks.sum(&mut terms),
                }
                if owners[bucket].is_none_or(|owner| owner == ranks.index()) {
                    sums[bucket].resize(terms.len(), 0.0);
                    zip(&mut sums[bucket], terms).for_each(|(sum, term)| *sum += term);
                }
            }
            sums
        });
        Self { queue, thread }
    }

    fn finish(self) -> Vec<Vec<f32>> {
        drop(self.queue);
        self.thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

impl OnHost {
    pub fn new(ranks: Ranks) -> Self {
        Self { ranks, summer: None, filling: Vec::new(), weight: 0.0, rounds_left: 0 }
    }

    pub fn begin_batch(
        &mut self,
        layout: &Layout,
        weight: Tensor<1>,
        index: usize,
        batches: usize,
    ) -> Result<(), Error> {
        self.weight = Array::download(weight)?.values[0];
        if index == 0 {
            // A step that failed leaves one.
            self.summer.take().map(Summer::finish);
            (self.filling, self.rounds_left) = (Vec::new(), self.ranks.max(batches));
            self.summer = Some(Summer::start(layout, self.ranks));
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
                self.send(place.bucket);
            }
        }
        Ok(())
    }

    fn send(&mut self, bucket: usize) {
        let summer = self.summer.as_ref().expect("a batch has begun");
        // If the thread has panicked, `means` says so.
        summer.queue.send((bucket, mem::take(&mut self.filling))).ok();
    }

    /// Each place's sum over the ranks, divided by the first's, if it reaches this rank.
    pub fn means(&mut self, layout: &Layout, device: &Device) -> Vec<Option<AnyRank>> {
        // Another rank has more batches, and waits for this one's part of their sums.
        for _ in 0..mem::take(&mut self.rounds_left) {
            for (bucket, &length) in layout.lengths.iter().enumerate() {
                self.filling = vec![0.0; length];
                self.send(bucket);
            }
        }
        let mut buckets = self.summer.take().expect("a batch has begun").finish();
        let count = buckets[0][0].max(1.0);
        let mean = |place: &Place| {
            let sums = buckets[place.bucket].get(place.start..place.end())?;
            let means =
                Array { shape: vec![sums.len()], values: sums.iter().map(|sum| sum / count).collect() };
            if layout.fills(place) {
                buckets[place.bucket] = Vec::new();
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
