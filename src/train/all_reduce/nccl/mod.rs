//! Sums a CUDA device's buckets where they lie, while its backward goes on.

mod communicator;
mod library;

use std::{mem, sync::Arc};

use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

pub(super) use self::communicator::Communicator;
use super::{
    link::{Buffers, TwoWayLink},
    scheduler::Link,
};

pub(super) struct OverNccl {
    communicator: Arc<Communicator>,
    buckets: Vec<Pinned>,
    owners: Vec<Option<usize>>,
    tickets: Pinned,
    is_busy: bool,
}

impl OverNccl {
    pub fn new(communicator: Arc<Communicator>, buffers: &Buffers) -> Result<Self, String> {
        // The tickets are read outside CubeCL's stream, so their zeros must be there by then.
        burn::tensor::read_sync(buffers.tickets.client.sync()).map_err(|error| error.to_string())?;
        let buckets = buffers.buckets.iter().map(Pinned::new).collect::<Result<_, _>>()?;
        Ok(Self {
            communicator,
            buckets,
            owners: buffers.owners.clone(),
            tickets: Pinned::new(&buffers.tickets)?,
            is_busy: false,
        })
    }
}

impl Link for OverNccl {
    fn tickets(&mut self) -> Result<Vec<f32>, String> {
        // SAFETY: the buffer is pinned, and of this length.
        unsafe { self.communicator.peek(self.tickets.address, self.tickets.length) }
    }

    fn start_sum(&mut self, bucket: usize) -> Result<(), String> {
        let Pinned { address, length, .. } = self.buckets[bucket];
        self.is_busy = true;
        // SAFETY: the bucket is pinned until the wait, or else for good. Its ticket shows that the backward has
        // done with it, and the scheduler waits before anything else is launched on it.
        unsafe { self.communicator.start_sum(address, length, self.owners[bucket]) }
    }

    fn wait(&mut self) -> Result<(), String> {
        self.communicator.wait()?;
        self.is_busy = false;
        Ok(())
    }
}

impl TwoWayLink for OverNccl {
    fn start_broadcast(&mut self, bucket: usize, owner: usize) -> Result<(), String> {
        let Pinned { address, length, .. } = self.buckets[bucket];
        self.is_busy = true;
        // SAFETY: the bucket is pinned until the wait, or else for good, and the device is idle until then.
        unsafe { self.communicator.start_broadcast(address, length, owner) }
    }
}

impl Drop for OverNccl {
    /// The buckets must not go back to their pool while NCCL may write to them.
    fn drop(&mut self) {
        if self.is_busy {
            mem::forget(mem::take(&mut self.buckets));
        }
    }
}

/// A buffer that CubeCL will neither move nor free.
struct Pinned {
    address: u64,
    length: usize,
    _resource: Box<dyn Send>,
}

// SAFETY: the resource is only ever dropped.
unsafe impl Sync for Pinned {}

impl Pinned {
    fn new(buffer: &CubeTensor) -> Result<Self, String> {
        let resource = buffer.client.get_resource::<<CudaRuntime as Runtime>::Server>(buffer.handle.clone());
        let (resource, length) = (resource.map_err(|error| error.to_string())?, buffer.meta.num_elements());
        assert!(resource.resource().size as usize >= length * size_of::<f32>());
        Ok(Self { address: resource.resource().ptr, length, _resource: Box::new(resource) })
    }
}
