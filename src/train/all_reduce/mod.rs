//! The mean of a step's gradients over the ranks, as a reduce-scatter, and the way back of the new weights, as an
//! all-gather. Each weight has one owner, which alone gets its gradient and updates it.
//!
//! As each stage of the backward ends, its gradients go into flat f32 buckets, weighted by the batch's count.
//! A GPU's buckets are summed in a step's last batch: by NCCL as soon as each is full, or else by MPI after the backward.
//! If it shards the gradients, they pass through a small ring in every batch instead.

mod backend;
#[cfg(feature = "gpu")]
mod gpu;
mod host;
mod layout;
#[cfg(feature = "gpu")]
mod link;
#[cfg(feature = "cuda")]
mod nccl;
#[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "only the estimate of its size is used"))]
mod ring;
#[cfg(feature = "gpu")]
mod scheduler;

use std::iter::zip;

use burn::{
    module::Module,
    tensor::{DType, Device, Tensor},
};
use kernels::common::warn_once;

pub(super) use self::backend::Backend;
pub(crate) use self::ring::sharded_values;
use self::{
    backend::{VARIABLE, cuda_index, on_all},
    host::OnHost,
    layout::Layout,
};
#[cfg(feature = "gpu")]
use self::{gpu::OnGpu, link::Carrier};
use super::{
    Ranks,
    weights::{self, AnyRank, LOSS_STAGE, Trainable},
};
use crate::Error;

/// The count of targets and the loss come before the weights' gradients.
const FIGURES: usize = 2;

pub(super) struct AllReduce {
    ranks: Ranks,
    device: Device,
    layout: Layout,
    buckets: Buckets,
}

enum Buckets {
    Host(OnHost),
    #[cfg(feature = "gpu")]
    Gpu(Box<OnGpu>),
}

fn layout(ranks: Ranks, trainable: &[Trainable], first_stages: &[usize]) -> Layout {
    let weights = zip(first_stages, trainable).map(|(&stage, weight)| (stage, weight.leaf.shape()));
    Layout::new(
        vec![(LOSS_STAGE, [1].into()); FIGURES].into_iter().chain(weights).collect(),
        FIGURES,
        ranks.count(),
    )
}

/// For each weight, whether it is this rank's to update.
pub(super) fn owned(ranks: Ranks, trainable: &[Trainable], first_stages: &[usize]) -> Vec<bool> {
    let layout = layout(ranks, trainable, first_stages);
    by_weight(&layout, layout.places.iter().map(|place| layout.reaches(place.bucket, ranks.index())))
}

/// Takes something for each place, and leaves out the figures'.
fn by_weight<T>(layout: &Layout, items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut pairs = Vec::from_iter(zip(&layout.places, items).skip(FIGURES));
    pairs.sort_by_key(|(place, _)| place.term);
    pairs.into_iter().map(|(_, item)| item).collect()
}

impl AllReduce {
    /// Every rank must call it, and all must agree on whether a GPU `shards` the gradients.
    pub fn join(
        ranks: Ranks,
        backend: Option<Backend>,
        shards: bool,
        trainable: &[Trainable],
        first_stages: &[usize],
    ) -> Result<Self, Error> {
        let device = trainable[0].leaf.device().without_autodiff();
        let layout = layout(ranks, trainable, first_stages);

        let index = match backend {
            Some(Backend::Mpi) => Err(format!("{VARIABLE} is mpi")),
            _ => cuda_index(&device).ok_or_else(|| "the model is not on a CUDA device".to_owned()),
        };
        let is_expected = index.is_ok();
        let attempt = match on_all(ranks, index) {
            Ok(index) => Buckets::with_nccl(&layout, ranks, index, &device, shards)?,
            Err(reason) => Err(reason),
        };
        let buckets = match attempt {
            Ok(buckets) => buckets,
            Err(reason) if backend == Some(Backend::Nccl) => {
                return Err(Error::unsupported("Trainer", format!("{VARIABLE} is nccl, but {reason}")));
            }
            Err(reason) => {
                if is_expected && ranks.index() == 0 {
                    warn_once(format!("MPI sums the gradients, which is slower than NCCL: {reason}"));
                }
                Buckets::with_mpi(&layout, ranks, &device, shards)?
            }
        };
        Ok(Self { ranks, device, layout, buckets })
    }

    /// `targets` counts those of the batch whose backward comes next: `[1]`. It has this `index` among the step's `batches`.
    pub fn begin_batch(&mut self, targets: Tensor<1>, index: usize, batches: usize) -> Result<(), Error> {
        match &mut self.buckets {
            Buckets::Host(buckets) => buckets.begin_batch(&self.layout, targets, index, batches),
            // It is for the forward to refuse a batch on another device.
            #[cfg(feature = "gpu")]
            Buckets::Gpu(buckets) => {
                buckets.begin_batch(&self.layout, targets.to_device(&self.device), index, batches)
            }
        }
    }

    /// Runs `work`, in which a backward launches what it always does, but counts for nothing.
    #[cfg(feature = "gpu")]
    pub fn dry_run<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        if let Buckets::Gpu(buckets) = &mut self.buckets {
            buckets.pause()?;
        }
        let result = work(self);
        if let Buckets::Gpu(buckets) = &mut self.buckets {
            buckets.resume();
        }
        Ok(result)
    }

    /// Takes the gradients that are final once the backward has passed `stage`, and with the last stage's the loss.
    pub fn take(
        &mut self,
        stage: usize,
        loss: &Tensor<1>,
        gradients: &mut [Option<AnyRank>],
        trainable: &[Trainable],
    ) -> Result<(), Error> {
        let mut term = |index: usize| match index.checked_sub(FIGURES) {
            Some(weight) => gradients[weight].take().unwrap_or_else(|| trainable[weight].zeros()),
            None if index == 0 => loss.ones_like(),
            None => loss.clone(),
        };
        let places = self.layout.places.iter().filter(|place| place.stage == stage);
        let terms = places.map(|place| (place, term(place.term).cast(DType::F32))).collect();
        match &mut self.buckets {
            Buckets::Host(buckets) => buckets.pack(&self.layout, terms),
            #[cfg(feature = "gpu")]
            Buckets::Gpu(buckets) => buckets.pack(&self.layout, terms),
        }
    }

    /// The mean loss, and the mean gradients of this rank's weights, which hold until the next batch or gathering.
    pub fn finish(&mut self, trainable: &[Trainable]) -> Result<(Tensor<1>, Vec<Option<AnyRank>>), Error> {
        let means = match &mut self.buckets {
            Buckets::Host(buckets) => buckets.means(&self.layout, &self.device),
            #[cfg(feature = "gpu")]
            Buckets::Gpu(buckets) => buckets.means(&self.layout)?,
        };
        let loss = means[FIGURES - 1].clone().expect("every rank gets the loss");
        let gradients = zip(by_weight(&self.layout, means), trainable);
        let gradients = gradients.map(|(mean, weight)| Some(mean?.cast(weight.leaf.dtype()))).collect();
        // The caller may read the loss after later steps.
        #[cfg(feature = "gpu")]
        if let Buckets::Gpu(_) = self.buckets {
            return Ok((weights::duplicate(loss), gradients));
        }
        Ok((loss, gradients))
    }

    /// Replaces each weight by its owner's. If the caller `owns_weights`, they stay at their addresses on a GPU.
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU's addresses matter"))]
    pub fn gather(&mut self, model: &mut impl Module, owns_weights: bool) -> Result<(), Error> {
        let Self { ranks, layout, buckets, .. } = self;
        let (ranks, trainable) = (*ranks, weights::trainable(model));
        #[cfg(feature = "gpu")]
        if let Buckets::Gpu(buckets) = buckets
            && trainable.iter().all(|weight| weight.leaf.dtype() == DType::F32)
        {
            return weights::update(model, trainable, |mut weights| {
                let outcome = buckets.broadcast(layout, &mut weights, owns_weights);
                (weights, outcome)
            });
        }
        let owners =
            by_weight(layout, layout.places.iter().map(|place| layout.owners[place.bucket].unwrap_or(0)));
        weights::update(model, trainable, |old| {
            let mut outcome = Ok(());
            let newest = |(old, owner): (AnyRank, _)| {
                let new = outcome.clone().and_then(|()| host::broadcast(ranks, owner, old.clone()));
                new.map_err(|error| outcome = Err(error)).unwrap_or(old)
            };
            (zip(old, owners).map(newest).collect(), outcome)
        })
    }
}

impl Buckets {
    #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "the host's buckets need no link"))]
    fn with_mpi(layout: &Layout, ranks: Ranks, device: &Device, shards: bool) -> Result<Self, Error> {
        #[cfg(feature = "gpu")]
        if let burn::backend::DispatchDevice::Cube(_) = device.as_dispatch() {
            return Self::on_gpu(layout, &Carrier::Mpi(ranks), device, shards)?.map_err(failed);
        }
        Ok(Self::Host(OnHost::new(ranks)))
    }

    /// The inner error is one that all ranks know of, and after which MPI can take over.
    #[cfg(feature = "cuda")]
    fn with_nccl(
        layout: &Layout,
        ranks: Ranks,
        index: usize,
        device: &Device,
        shards: bool,
    ) -> Result<Result<Self, String>, Error> {
        match nccl::Communicator::join(ranks, index)? {
            Ok(communicator) => {
                Self::on_gpu(layout, &Carrier::Nccl(ranks, communicator.into()), device, shards)
            }
            Err(reason) => Ok(Err(reason)),
        }
    }

    #[cfg(not(feature = "cuda"))]
    fn with_nccl(_: &Layout, _: Ranks, _: usize, _: &Device, _: bool) -> Result<Result<Self, String>, Error> {
        unreachable!("only the `cuda` feature has CUDA devices")
    }

    /// The inner error says that the carrier failed its trial.
    #[cfg(feature = "gpu")]
    fn on_gpu(
        layout: &Layout,
        carrier: &Carrier,
        device: &Device,
        shards: bool,
    ) -> Result<Result<Self, String>, Error> {
        match OnGpu::check(carrier, device, shards)? {
            Ok(()) => Ok(Ok(Self::Gpu(OnGpu::new(layout, carrier, device, shards)?.into()))),
            Err(reason) => Ok(Err(reason)),
        }
    }
}

#[cfg(feature = "gpu")]
fn failed(reason: String) -> Error {
    Error::unsupported("Trainer", format!("the ranks' gradients cannot be summed: {reason}"))
}
