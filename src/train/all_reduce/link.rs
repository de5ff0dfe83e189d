//! What carries a GPU's buckets between the ranks.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use cubecl::bytes::Bytes;

#[cfg(feature = "cuda")]
use super::nccl::{Communicator, OverNccl};
use super::scheduler::Link;
use crate::train::Ranks;

pub(super) struct Buffers {
    pub buckets: Vec<CubeTensor>,
    /// For each bucket, the round in which it was last filled.
    pub tickets: CubeTensor,
}

impl Buffers {
    pub fn all(&self) -> impl Iterator<Item = &CubeTensor> {
        self.buckets.iter().chain([&self.tickets])
    }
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

    pub fn link(&self, buffers: &Arc<Buffers>) -> Result<Box<dyn Link + Send + Sync>, String> {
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
        let bucket = &self.buffers.buckets[bucket];
        let mut values = download(bucket)?;
        self.ranks.sum(&mut values);
        bucket.client.write(&bucket.handle, Bytes::from_elems(values));
        Ok(())
    }

    fn wait(&mut self) -> Result<(), String> {
        Ok(())
    }
}

fn download(buffer: &CubeTensor) -> Result<Vec<f32>, String> {
    let bytes = buffer.client.read_one(buffer.handle.clone()).map_err(|error| error.to_string())?;
    let values = bytes.chunks_exact(size_of::<f32>()).take(buffer.meta.num_elements());
    Ok(values.map(bytemuck::pod_read_unaligned).collect())
}
