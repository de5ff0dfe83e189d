//! Buckets on a GPU, which its own kernels fill, so that a graph can replay the filling.

use std::{iter::zip, sync::Arc};

use burn::tensor::{DType, Device, Tensor, read_sync};
use burn_cubecl::tensor::CubeTensor;
use kernels::{
    common::{Spec, gpu::copy::duplicate},
    gradients::buckets::{self, CONTROL_LENGTH, Mode},
};

use super::{
    backend::on_all,
    failed,
    layout::{Layout, Place},
    link::{Buffers, Carrier, TwoWayLink},
    scheduler::Scheduler,
};
use crate::{
    Error,
    ops::backend::untracked::{launched, on_gpu},
    train::{
        stored::{Array, unreadable},
        weights::{self, AnyRank},
    },
};

pub(super) struct OnGpu {
    link: Box<dyn TwoWayLink>,
    rank: usize,
    /// Whether the link can look at the tickets without waiting for the backward.
    overlaps: bool,
    scheduler: Scheduler,
    buffers: Arc<Buffers>,
    /// Every launch here takes it, which also keeps Burn's queue from changing their order.
    control: Tensor<1>,
    batch: Option<Batch>,
    is_paused: bool,
}

#[derive(Clone)]
struct Batch {
    weight: Tensor<1>,
    mode: Mode,
    round: f32,
    is_last: bool,
}

impl OnGpu {
    pub fn new(layout: &Layout, carrier: &Carrier, device: &Device) -> Result<Self, Error> {
        // Kept out of the pools that the activations come from.
        let zeros = |length: usize| {
            device.memory_persistent_allocations((), |()| Tensor::<1>::zeros([length], (device, DType::F32)))
        };
        let buffer = |length: usize| launched(zeros(length).into_dispatch());
        let buckets = Vec::from_iter(layout.lengths.iter().copied().map(buffer));
        let buffers =
            Arc::new(Buffers { tickets: buffer(buckets.len()), buckets, owners: layout.owners.clone() });
        Ok(Self {
            link: carrier.link(&buffers).map_err(failed)?,
            rank: carrier.ranks().index(),
            overlaps: carrier.overlaps(),
            scheduler: Scheduler::new(layout.lengths.len()),
            buffers,
            control: zeros(CONTROL_LENGTH),
            batch: None,
            is_paused: false,
        })
    }

    /// Takes known values the way that gradients go and weights come back, on every rank at once. All get the inner error
    /// if any finds a wrong mean.
    pub fn check(carrier: &Carrier, device: &Device) -> Result<Result<(), String>, Error> {
        const LENGTH: usize = 4096;
        let (index, count) = (carrier.ranks().index() as f32, carrier.ranks().count() as f32);
        let layout = Layout::new(vec![(0, [1].into()), (0, [LENGTH].into())], 1, carrier.ranks().count());
        let ramp = |offset: f32| Vec::from_iter((0..LENGTH).map(|place| (place % 251) as f32 + offset));
        let upload = |values: Vec<f32>| Array { shape: vec![values.len()], values }.upload::<1>(device);

        let mut trial = Self::new(&layout, carrier, device)?;
        trial.begin_batch(upload(vec![2.0]), true, true)?;
        trial.pack(&layout, zip(&layout.places, [vec![1.0], ramp(index)].map(upload)).collect())?;
        let own =
            trial.means(&layout)?.swap_remove(1).map(|mean| (&layout.places[1], weights::duplicate(mean)));
        let means = Array::download(trial.broadcast(&layout, Vec::from_iter(own))?.swap_remove(1))?.values;
        let mut pairs = zip(means, ramp((count - 1.0) / 2.0));
        let wrong = pairs.find(|(got, want)| got.is_nan() || (got - want).abs() > 0.01);
        let verdict = wrong.map_or(Ok(()), |(got, want)| Err(format!("a trial's mean is {got}, not {want}")));
        Ok(on_all(carrier.ranks(), verdict))
    }

    pub fn begin_batch(&mut self, weight: Tensor<1>, is_first: bool, is_last: bool) -> Result<(), Error> {
        let mode = if is_first { Mode::Overwrite } else { Mode::Add };
        self.batch =
            Some(Batch { weight, mode, round: self.scheduler.next_round().map_err(failed)?, is_last });
        self.steer(false);
        Ok(())
    }

    /// Until [`resume`](Self::resume), the launches are the same, but they change nothing and no sum starts.
    pub fn pause(&mut self) -> Result<(), Error> {
        self.launch_all()?;
        self.steer(true);
        Ok(())
    }

    /// Whatever failed during the pause has left the buckets as they were.
    pub fn resume(&mut self) {
        self.queue("clear_failures", Vec::new(), Vec::new(), |buffers, _, _| {
            buffers.all().for_each(buckets::clear_failure);
            Vec::new()
        });
        self.steer(false);
    }

    /// The terms are in the layout's order, and all before them in their buckets have been packed.
    pub fn pack(&mut self, layout: &Layout, terms: Vec<(&Place, AnyRank)>) -> Result<(), Error> {
        let mut has_filled = false;
        for terms in terms.chunk_by(|(one, _), (next, _)| one.bucket == next.bucket) {
            let (starts, tensors): (Vec<_>, _) =
                terms.iter().map(|(place, term)| (place.start, term.clone())).unzip();
            let bucket = terms[0].0.bucket;
            let fills = terms.iter().any(|(place, _)| layout.fills(place));
            has_filled |= fills;
            self.queue("pack", tensors, Vec::new(), move |buffers, control, tensors| {
                buckets::pack(control, &buffers.buckets[bucket], zip(starts.clone(), tensors).collect());
                if fills {
                    buckets::write_ticket(control, &buffers.tickets, bucket);
                }
                Vec::new()
            });
        }
        // Without a graph, the host may be hardly ahead of the device, and would come to the tickets late.
        let is_summed = self.batch.as_ref().is_some_and(|batch| batch.is_last) && !self.is_paused;
        if has_filled && is_summed && self.overlaps {
            self.scheduler.advance(&mut *self.link).map_err(failed)?;
        }
        Ok(())
    }

    /// Each place's sum over the ranks, divided by the first's, if it reaches this rank. They hold until the next
    /// batch or broadcast.
    pub fn means(&mut self, layout: &Layout) -> Result<Vec<Option<AnyRank>>, Error> {
        self.launch_all()?;
        let early = self.scheduler.finish(&mut *self.link).map_err(failed)?;
        log::debug!("{early} of {} sums began before the backward ended", layout.lengths.len());

        let own =
            Vec::from_iter((0..layout.lengths.len()).filter(|&bucket| layout.reaches(bucket, self.rank)));
        let means = self.views(layout, move |buffers| {
            let count = duplicate(buckets::term(&buffers.buckets[0], 0, [1].into()));
            own.iter().for_each(|&bucket| buckets::divide(&buffers.buckets[bucket], &count));
        });
        let if_own = |(place, mean): (&Place, _)| layout.reaches(place.bucket, self.rank).then_some(mean);
        Ok(zip(&layout.places, means).map(if_own).collect())
    }

    /// Takes the terms of this rank's places, in their order, and returns every place's as its owner gave it.
    /// They hold until the next batch.
    pub fn broadcast(&mut self, layout: &Layout, own: Vec<(&Place, AnyRank)>) -> Result<Vec<AnyRank>, Error> {
        // Whatever reads the means must be launched before they are overwritten.
        self.launch_all()?;
        self.begin_batch(Tensor::ones([1], (&self.control.device(), DType::F32)), true, false)?;
        self.pack(layout, own)?;
        self.launch_all()?;
        read_sync(self.buffers.tickets.client.sync()).map_err(unreadable)?;
        for (bucket, owner) in layout.owners.iter().enumerate() {
            owner.iter().try_for_each(|&owner| self.link.start_broadcast(bucket, owner)).map_err(failed)?;
        }
        self.link.wait().map_err(failed)?;
        Ok(self.views(layout, |_| ()))
    }

    /// Each place where it lies, after what `first` launches.
    fn views(&self, layout: &Layout, first: impl Fn(&Buffers) + Send + Sync + 'static) -> Vec<AnyRank> {
        let places = layout.places.clone();
        let specs = places.iter().map(|place| Spec::new(place.shape.clone(), DType::F32)).collect();
        self.queue("views", Vec::new(), specs, move |buffers, _, _| {
            first(buffers);
            let term = |place: &Place| {
                buckets::term(&buffers.buckets[place.bucket], place.start, place.shape.clone())
            };
            places.iter().map(term).collect()
        })
    }

    fn steer(&mut self, is_paused: bool) {
        let Batch { weight, mode, round, .. } = self.batch.clone().expect("a batch has begun");
        let mode = if is_paused { Mode::Idle } else { mode };
        self.is_paused = is_paused;
        self.queue("steer", vec![weight], Vec::new(), move |_, control, weight| {
            buckets::steer(control, &weight[0], mode, round);
            Vec::new()
        });
    }

    /// Hands everything that is queued to the driver, without waiting for it to run. After a launch that
    /// failed, a ticket might never come, so that is an error.
    pub fn launch_all(&self) -> Result<(), Error> {
        // An operation of this thread's, so that it is this thread's queue that is emptied.
        let spec = Spec::new([CONTROL_LENGTH], DType::F32);
        let mut last = self.queue("control", Vec::new(), vec![spec], |_, control, _| vec![control.clone()]);
        let client = launched(last.remove(0).into_dispatch()).client;
        client.check(self.buffers.all().map(|buffer| &buffer.handle)).map_err(unreadable)
    }

    fn queue(
        &self,
        name: &'static str,
        tensors: Vec<AnyRank>,
        results: Vec<Spec>,
        launch: impl Fn(&Buffers, &CubeTensor, Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static,
    ) -> Vec<AnyRank> {
        let tensors = tensors.into_iter().chain([self.control.clone()]).map(Tensor::into_dispatch).collect();
        let buffers = self.buffers.clone();
        let results = on_gpu(name, tensors, results, move |mut tensors| {
            let control = tensors.pop().expect("the control comes last");
            launch(&buffers, &control, tensors)
        });
        results.into_iter().map(Tensor::from_dispatch).collect()
    }
}
