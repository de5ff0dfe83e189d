//! What carries a GPU's buckets between the ranks.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use cubecl::bytes::Bytes;

#[cfg(feature = "cuda")]
use super::nccl::{Communicator, OverNccl};
use super::scheduler::Link;
use crate::train::Ranks;

pub(super) struct Buffers {
    /// What the ranks sum. In a [ring](super::ring), they are views of its slots, and overlap.
    pub buckets: Vec<CubeTensor>,
    /// Where each bucket's sum over a step ends up: in the bucket itself, or with a ring in a buffer that only its
    /// owner has.
    pub sums: Vec<Option<CubeTensor>>,
    /// As in the [`Layout`](super::layout::Layout).
    pub owners: Vec<Option<usize>>,
    /// For each bucket, the round in which it was last filled.
    pub tickets: CubeTensor,
}

impl Buffers {
    pub fn all(&self) -> impl Iterator<Item = &CubeTensor> {
        self.buckets.iter().chain(self.sums.iter().flatten()).chain([&self.tickets])
    }
}

/// A link that also takes buckets back from their owners.
pub(super) trait TwoWayLink: Link + Send + Sync {
    /// Starts to give every rank the owner's bucket. The device must be idle, and stay so until the wait.
    fn start_broadcast(&mut self, bucket: usize, owner: usize) -> Result<(), String>;
}

pub(super) enum Carrier {
    Mpi(Ranks),
    #[cfg(feature = "cuda")]
    Nccl(Ranks, Arc<Communicator>),
}

impl Carrier {
    pub fn ranks(&self) -> Ranks {
        match self {
            Self::Mpi(ranks) => *ranks,
            #[cfg(feature = "cuda")]
            Self::Nccl(ranks, _) => *ranks,
        }
    }

    pub fn overlaps(&self) -> bool {
        !matches!(self, Self::Mpi(_))
    }

    pub fn link(&self, buffers: &Arc<Buffers>) -> Result<Box<dyn TwoWayLink>, String> {
        Ok(match self {
            Self::Mpi(ranks) => Box::new(ThroughHosts { ranks: *ranks, buffers: buffers.clone() }),
            #[cfg(feature = "cuda")]
            Self::Nccl(_, communicator) => Box::new(OverNccl::new(communicator.clone(), buffers)?),
        })
    }
}

/// Each read waits for the whole backward.
struct ThroughHosts {
    ranks: Ranks,
    buffers: Arc<Buffers>,
}

impl Link for ThroughHosts {
    fn tickets(&mut self) -> Result<Vec<f32>, String> {
        download(&self.buffers.tickets)
    }

    fn start_sum(&mut self, bucket: usize) -> Result<(), String> {
        self.change(bucket, |values| match self.buffers.owners[bucket] {
            Some(owner) => self.ranks.sum_at(owner, values),
            None => self.ranks.sum(values),
        })
    }

    fn wait(&mut self) -> Result<(), String> {
        Ok(())
    }
}

impl TwoWayLink for ThroughHosts {
    fn start_broadcast(&mut self, bucket: usize, owner: usize) -> Result<(), String> {
        self.change(bucket, |values| self.ranks.broadcast(owner, bytemuck::cast_slice_mut(values)))
    }
}

impl ThroughHosts {
    fn change(&self, bucket: usize, change: impl FnOnce(&mut [f32])) -> Result<(), String> {
        let bucket = &self.buffers.buckets[bucket];
        let mut values = download(bucket)?;
        change(&mut values);
        bucket.client.write(&bucket.handle, Bytes::from_elems(values));
        Ok(())
    }
}

fn download(buffer: &CubeTensor) -> Result<Vec<f32>, String> {
    let bytes = buffer.client.read_one(buffer.handle.clone()).map_err(|error| error.to_string())?;
    let values = bytes.chunks_exact(size_of::<f32>()).take(buffer.meta.num_elements());
    Ok(values.map(bytemuck::pod_read_unaligned).collect())
}
