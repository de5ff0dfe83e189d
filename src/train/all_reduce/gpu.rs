//! Buckets on a GPU, which its own kernels fill, so that a graph can replay the filling.
//!
//! With a [ring](super::ring) they are summed in every batch, and the host waits for a free slot, which no graph can.

mod sharding;

use std::{iter::zip, ops::Range, sync::Arc};

use burn::tensor::{DType, Device, Tensor, read_sync};
use burn_cubecl::tensor::CubeTensor;
use kernels::{
    common::{Spec, gpu::copy::duplicate},
    gradients::buckets::{self, CONTROL_LENGTH, Mode},
};

use self::sharding::Sharding;
use super::{
    backend::on_all,
    failed,
    layout::{Layout, Place},
    link::{Buffers, Carrier, TwoWayLink},
    ring::SLOTS,
    scheduler::Scheduler,
};
use crate::{
    Error,
    ops::backend::untracked::{launched, on_gpu},
    train::{
        Ranks,
        stored::{Array, unreadable},
        weights::{self, AnyRank},
    },
};

pub(super) struct OnGpu {
    link: Box<dyn TwoWayLink>,
    ranks: Ranks,
    /// Whether the link can look at the tickets without waiting for the backward.
    overlaps: bool,
    scheduler: Scheduler,
    buffers: Arc<Buffers>,
    /// Every launch here takes it, which also keeps Burn's queue from changing their order.
    control: Tensor<1>,
    batch: Option<Batch>,
    is_paused: bool,
    sharding: Option<Sharding>,
}

#[derive(Clone)]
struct Batch {
    weight: Tensor<1>,
    mode: Mode,
    round: f32,
    /// Whether its buckets go to the other ranks.
    is_summed: bool,
}

impl OnGpu {
    pub fn new(layout: &Layout, carrier: &Carrier, device: &Device, shards: bool) -> Result<Self, Error> {
        let ranks = carrier.ranks();
        // Kept out of the pools that the activations come from.
        let zeros = |length: usize| {
            device.memory_persistent_allocations((), |()| Tensor::<1>::zeros([length], (device, DType::F32)))
        };
        let buffer = |length: usize| launched(zeros(length).into_dispatch());
        let sharding = shards.then(|| Sharding::new(layout, ranks, zeros(CONTROL_LENGTH)));
        let buckets: Vec<_> = match &sharding {
            Some(sharding) => sharding.buckets(layout, buffer),
            None => layout.lengths.iter().copied().map(buffer).collect(),
        };
        let sum =
            |bucket: usize| if shards { buffer(layout.lengths[bucket]) } else { buckets[bucket].clone() };
        let sums =
            (0..buckets.len()).map(|bucket| layout.reaches(bucket, ranks.index()).then(|| sum(bucket)));
        let (sums, tickets) = (sums.collect(), buffer(buckets.len()));
        let buffers = Arc::new(Buffers { buckets, sums, tickets, owners: layout.owners.clone() });
        let held = |buffer: &CubeTensor| buffer.meta.num_elements();
        let values = sharding.as_ref().map_or(layout.lengths.iter().sum(), |Sharding { ring, .. }| {
            SLOTS * ring.slot_length + buffers.sums.iter().flatten().map(held).sum::<usize>()
        });
        log::debug!("this rank's buffers hold {values} values of gradients");
        Ok(Self {
            link: carrier.link(&buffers).map_err(failed)?,
            ranks,
            sharding,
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
    pub fn check(carrier: &Carrier, device: &Device, shards: bool) -> Result<Result<(), String>, Error> {
        const LENGTH: usize = 4096;
        let (index, count) = (carrier.ranks().index() as f32, carrier.ranks().count() as f32);
        let layout = Layout::new(vec![(0, [1].into()), (0, [LENGTH].into())], 1, carrier.ranks().count());
        let ramp = |offset: f32| Vec::from_iter((0..LENGTH).map(|place| (place % 251) as f32 + offset));
        let upload = |values: Vec<f32>| Array { shape: vec![values.len()], values }.upload::<1>(device);

        let mut trial = Self::new(&layout, carrier, device, shards)?;
        trial.begin_batch(&layout, upload(vec![2.0]), 0, 1)?;
        trial.pack(&layout, zip(&layout.places, [vec![1.0], ramp(index)].map(upload)).collect())?;
        let own = trial.means(&layout)?.swap_remove(1);
        let mut mean = [own.map_or_else(|| upload(ramp(-1.0)), weights::duplicate)];
        trial.broadcast(&layout, &mut mean, false)?;
        let means = Array::download(mean[0].clone())?.values;
        let mut pairs = zip(means, ramp((count - 1.0) / 2.0));
        let wrong = pairs.find(|(got, want)| got.is_nan() || (got - want).abs() > 0.01);
        let verdict = wrong.map_or(Ok(()), |(got, want)| Err(format!("a trial's mean is {got}, not {want}")));
        Ok(on_all(carrier.ranks(), verdict))
    }

    /// The batch has this `index` among the step's `batches`.
    pub fn begin_batch(
        &mut self,
        layout: &Layout,
        weight: Tensor<1>,
        index: usize,
        batches: usize,
    ) -> Result<(), Error> {
        let mode = if index == 0 { Mode::Overwrite } else { Mode::Add };
        if self.sharding.is_none() {
            return self.begin_round(weight, mode, index + 1 == batches);
        }
        let most_batches = (index == 0).then(|| self.ranks.max(batches));
        self.begin_sharded(layout, weight, mode, most_batches)
    }

    fn begin_round(&mut self, weight: Tensor<1>, mode: Mode, is_summed: bool) -> Result<(), Error> {
        self.batch =
            Some(Batch { weight, mode, round: self.scheduler.next_round().map_err(failed)?, is_summed });
        self.steer(false);
        Ok(())
    }

    fn one(&self) -> Tensor<1> {
        Tensor::ones([1], (&self.control.device(), DType::F32))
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
        let is_summed = self.batch.as_ref().is_some_and(|batch| batch.is_summed) && !self.is_paused;
        let mut has_filled = false;
        for terms in terms.chunk_by(|(one, _), (next, _)| one.bucket == next.bucket) {
            let (starts, tensors): (Vec<_>, _) =
                terms.iter().map(|(place, term)| (place.start, term.clone())).unzip();
            let bucket = terms[0].0.bucket;
            let fills = terms.iter().any(|(place, _)| layout.fills(place));
            has_filled |= fills;
            if is_summed {
                self.make_room(bucket)?;
            }
            self.queue("pack", tensors, Vec::new(), move |buffers, control, tensors| {
                buckets::pack(control, &buffers.buckets[bucket], zip(starts.clone(), tensors).collect());
                if fills {
                    buckets::write_ticket(control, &buffers.tickets, bucket);
                }
                Vec::new()
            });
            if let Some(sharding) = &mut self.sharding {
                sharding.is_full = is_summed && fills && bucket + 1 == layout.lengths.len();
            }
        }
        // Without a graph, the host may be hardly ahead of the device, and would come to the tickets late.
        if has_filled && is_summed && self.overlaps {
            self.scheduler.advance(&mut *self.link).map_err(failed)?;
        }
        Ok(())
    }

    fn finish_sums(&mut self, layout: &Layout) -> Result<(), Error> {
        self.launch_all()?;
        let early = self.scheduler.finish(&mut *self.link).map_err(failed)?;
        log::debug!("{early} of {} sums began before the backward ended", layout.lengths.len());
        Ok(())
    }

    /// Each place's sum over the ranks, divided by the first's, if it reaches this rank. They hold until the next
    /// batch or broadcast.
    pub fn means(&mut self, layout: &Layout) -> Result<Vec<Option<AnyRank>>, Error> {
        if self.sharding.is_some() { self.finish_sharded(layout) } else { self.finish_sums(layout) }?;

        let is_own = |place: &Place| layout.reaches(place.bucket, self.ranks.index());
        let mut means = self.views(layout.places.iter().filter(|place| is_own(place)), |buffers| {
            let figures = buffers.sums[0].as_ref().expect("every rank gets the figures");
            let count = duplicate(buckets::term(figures, 0, [1].into()));
            buffers.sums.iter().flatten().for_each(|sum| buckets::divide(sum, &count));
        });
        Ok(layout.places.iter().map(|place| if is_own(place) { means.next() } else { None }).collect())
    }

    /// Replaces each weight by its owner's. They are the layout's terms after the figures. If the caller
    /// `owns_weights`, they stay at their addresses.
    pub fn broadcast(
        &mut self,
        layout: &Layout,
        weights: &mut [AnyRank],
        owns_weights: bool,
    ) -> Result<(), Error> {
        let figures = layout.places.len() - weights.len();
        let all: Range<usize> = 0..layout.lengths.len();
        let groups = self.sharding.as_ref().map_or(vec![all], |sharding| sharding.ring.groups.clone());
        // Whatever reads the means must be launched before they are overwritten.
        self.launch_all()?;
        self.begin_round(self.one(), Mode::Overwrite, false)?;
        for group in groups {
            let places = layout.places[figures..].iter().filter(|place| group.contains(&place.bucket));
            let (own, others): (Vec<_>, Vec<_>) =
                places.partition(|place| layout.reaches(place.bucket, self.ranks.index()));
            self.pack(
                layout,
                own.into_iter().map(|place| (place, weights[place.term - figures].clone())).collect(),
            )?;
            self.launch_all()?;
            read_sync(self.buffers.tickets.client.sync()).map_err(unreadable)?;
            for bucket in group {
                let start = |owner| self.link.start_broadcast(bucket, owner);
                layout.owners[bucket].map_or(Ok(()), start).map_err(failed)?;
            }
            self.link.wait().map_err(failed)?;
            for (place, new) in zip(&others, self.views(others.iter().copied(), |_| ())) {
                let weight = &mut weights[place.term - figures];
                *weight = weights::assign(weight.clone(), new, owns_weights);
            }
            // The copies come before whatever overwrites these buckets.
            self.launch_all()?;
        }
        Ok(())
    }

    /// Each place in this rank's sum, or else in its bucket, after what `first` launches.
    fn views<'a>(
        &self,
        places: impl Iterator<Item = &'a Place>,
        first: fn(&Buffers),
    ) -> std::vec::IntoIter<AnyRank> {
        let places = Vec::from_iter(places.cloned());
        let specs = places.iter().map(|place| Spec::new(place.shape.clone(), DType::F32)).collect();
        let views = self.queue("views", Vec::new(), specs, move |buffers, _, _| {
            first(buffers);
            let term = |&Place { bucket, start, ref shape, .. }: &Place| {
                let home = buffers.sums[bucket].as_ref().unwrap_or(&buffers.buckets[bucket]);
                buckets::term(home, start, shape.clone())
            };
            places.iter().map(term).collect()
        });
        views.into_iter()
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
