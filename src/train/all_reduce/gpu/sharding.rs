//! Takes a GPU's buckets through the [`Ring`], and keeps the sums of this rank's own.

use std::{iter::zip, mem};

use burn::tensor::{DType, Tensor};
use burn_cubecl::tensor::CubeTensor;
use kernels::gradients::buckets::{self, Mode};

use super::{
    super::{
        failed,
        layout::Layout,
        ring::{Ring, SLOTS},
    },
    OnGpu,
};
use crate::{Error, train::Ranks};

pub(super) struct Sharding {
    pub ring: Ring,
    /// The control of the launches that take a bucket from the ring to its owner's sum.
    control: Tensor<1>,
    /// How many of this batch's buckets have left the ring.
    left: usize,
    /// Whether the batch has filled its last bucket, which has yet to leave.
    pub is_full: bool,
    /// The batches that some rank has yet to begin in this step.
    rounds_left: usize,
}

impl Sharding {
    pub fn new(layout: &Layout, ranks: Ranks, control: Tensor<1>) -> Self {
        Self { ring: Ring::new(layout, ranks.count()), control, left: 0, is_full: false, rounds_left: 0 }
    }

    /// Views of the slots, which `buffer` makes for their length.
    pub fn buckets(&self, layout: &Layout, buffer: impl Fn(usize) -> CubeTensor) -> Vec<CubeTensor> {
        let slots = [self.ring.slot_length; SLOTS].map(buffer);
        let view = |(&(slot, start), &length): (&(usize, _), _)| part(&slots[slot], start, length);
        zip(&self.ring.homes, &layout.lengths).map(view).collect()
    }
}

impl OnGpu {
    /// The `mode` is that of the sums. A step's first batch gives the `most_batches` that any rank has.
    pub(super) fn begin_sharded(
        &mut self,
        layout: &Layout,
        weight: Tensor<1>,
        mode: Mode,
        most_batches: Option<usize>,
    ) -> Result<(), Error> {
        self.empty_ring(layout)?;
        let sharding = self.sharding.as_mut().expect("there is a ring");
        sharding.rounds_left = most_batches.unwrap_or(sharding.rounds_left) - 1;
        let tensors = vec![sharding.control.clone(), self.one()];
        self.queue("steer_sums", tensors, Vec::new(), move |_, _, tensors| {
            buckets::steer(&tensors[0], &tensors[1], mode, 0.0);
            Vec::new()
        });
        self.begin_round(weight, Mode::Overwrite, true)
    }

    /// Queues all that is missing from the step's sums.
    pub(super) fn finish_sharded(&mut self, layout: &Layout) -> Result<(), Error> {
        // Another rank has more batches, and waits for this one's part of their sums.
        while self.sharding.as_ref().is_some_and(|sharding| sharding.rounds_left > 0) {
            self.begin_sharded(layout, self.one(), Mode::Add, None)?;
            for place in &layout.places {
                let zeros = Tensor::zeros([place.shape.num_elements()], (&self.control.device(), DType::F32));
                self.pack(layout, vec![(place, zeros)])?;
            }
        }
        self.empty_ring(layout)
    }

    /// Waits until the ranks have summed what lay in this bucket's slot. The device meanwhile works on later buckets.
    pub(super) fn make_room(&mut self, bucket: usize) -> Result<(), Error> {
        let Some(sharding) = &self.sharding else { return Ok(()) };
        let end = sharding.ring.must_leave_before(bucket);
        if end > sharding.left {
            self.launch_all()?;
            self.scheduler.finish_up_to(end, &mut *self.link).map_err(failed)?;
            self.keep_own(end);
        }
        Ok(())
    }

    /// Sums what a whole batch has left in the ring.
    fn empty_ring(&mut self, layout: &Layout) -> Result<(), Error> {
        if self.sharding.as_mut().is_some_and(|sharding| mem::take(&mut sharding.is_full)) {
            self.finish_sums(layout)?;
            self.keep_own(layout.lengths.len());
        }
        Ok(())
    }

    /// The ring's buckets before `end` have been summed. Adds this rank's to the step's sums.
    fn keep_own(&mut self, end: usize) {
        let sharding = self.sharding.as_mut().expect("there is a ring");
        let first = mem::replace(&mut sharding.left, end % self.buffers.buckets.len());
        let control = vec![sharding.control.clone()];
        self.queue("keep_own", control, Vec::new(), move |buffers, _, control| {
            for (bucket, sum) in zip(&buffers.buckets[first..end], &buffers.sums[first..end]) {
                sum.iter().for_each(|sum| buckets::pack(&control[0], sum, vec![(0, bucket.clone())]));
            }
            Vec::new()
        });
    }
}

/// A view of a slot that also ends where its values do, so that a transfer moves no more.
fn part(slot: &CubeTensor, start: usize, length: usize) -> CubeTensor {
    let view = buckets::term(slot, start, [length].into());
    let rest = (slot.meta.num_elements() - start - length) * size_of::<f32>();
    CubeTensor { handle: view.handle.clone().offset_end(rest as u64), ..view }
}
