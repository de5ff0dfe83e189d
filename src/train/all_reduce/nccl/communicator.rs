//! This rank's end of NCCL, with streams of its own in the context that CubeCL uses.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DriverError, result, sys};

use super::{
    super::{
        backend::{VARIABLE, on_all},
        failed,
        scheduler::PAUSE,
    },
    library::{FLOAT_32, Handle, Nccl, SUM, UniqueId},
};
use crate::{Error, train::Ranks};

/// For connecting and a first sum. Thousands of ranks take about a minute.
const TIME_TO_JOIN: Duration = Duration::from_secs(300);

/// Its handle lasts until the process exits. NCCL's calls that free one wait for the other ranks to make
/// them too, so a rank that had failed would hang instead of ending the job.
pub struct Communicator {
    nccl: &'static Nccl,
    /// NCCL allows one thread at a time.
    handle: Mutex<Handle>,
    sums: Arc<CudaStream>,
    /// Apart from the sums, so that a look at the tickets waits for no other rank.
    copies: Arc<CudaStream>,
}

// SAFETY: the handle is tied to no thread, and is used only under its lock.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Every rank must call it. The inner error is one that all of them get.
    pub fn join(ranks: Ranks, device: usize) -> Result<Result<Self, String>, Error> {
        let (nccl, mut id) = match on_all(ranks, prepare(ranks)) {
            Ok(prepared) => prepared,
            Err(reason) => return Ok(Err(reason)),
        };
        ranks.broadcast(0, &mut id.0);
        // On a network that is set up wrongly, NCCL can block for ever.
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send(Self::connect(nccl, id, ranks, device)).ok());
        let connected = receiver.recv_timeout(TIME_TO_JOIN).map_err(|error| {
            // Its kernel may still hold the device, so MPI cannot take over.
            failed(format!("NCCL gave no answer ({error}). {VARIABLE}=mpi does without it"))
        })?;
        Ok(on_all(ranks, connected))
    }

    fn connect(nccl: &'static Nccl, id: UniqueId, ranks: Ranks, device: usize) -> Result<Self, String> {
        // The primary context, which this also makes current: NCCL takes its device from that.
        let context = CudaContext::new(device).map_err(driver)?;
        // Or the backward's kernels would keep every processor that comes free.
        let (_, highest) = result::stream::get_priority_range().map_err(driver)?;
        let stream = || context.new_stream_with_priority(highest).map_err(driver);
        let (sums, copies, mut handle) = (stream()?, stream()?, ptr::null_mut());
        // SAFETY: `handle` can be written, and the rank is below the count.
        let status =
            unsafe { (nccl.comm_init_rank)(&mut handle, ranks.count() as c_int, id, ranks.index() as c_int) };
        nccl.check("connect the ranks", status)?;
        let communicator = Self { nccl, handle: Mutex::new(handle), sums, copies };

        // NCCL opens its connections in the first sum, which must therefore come within the time limit.
        let zeros = communicator.sums.alloc_zeros::<f32>(1 << 20).map_err(driver)?;
        let address = zeros.device_ptr(&communicator.sums).0;
        // SAFETY: nothing else uses `zeros`, which is freed in this stream's order.
        unsafe { communicator.start_sum(address, zeros.len(), None) }?;
        communicator.wait()?;
        Ok(communicator)
    }

    /// Copies from the device, whatever its other streams are doing.
    ///
    /// # Safety
    ///
    /// `address` must hold `length` values.
    pub unsafe fn peek(&self, address: u64, length: usize) -> Result<Vec<f32>, String> {
        let mut values = vec![0f32; length];
        self.copies.context().bind_to_thread().map_err(driver)?;
        // SAFETY: the caller vouches for the source, and the copy ends before `values` moves on.
        unsafe { result::memcpy_dtoh_async(&mut values, address, self.copies.cu_stream()) }
            .map_err(driver)?;
        self.copies.synchronize().map_err(driver)?;
        Ok(values)
    }

    /// The sum goes to the `owner`, or else to all.
    ///
    /// # Safety
    ///
    /// `address` must hold `length` values, which nothing else touches until [`wait`](Self::wait) returns.
    pub unsafe fn start_sum(&self, address: u64, length: usize, owner: Option<usize>) -> Result<(), String> {
        let (values, stream) = (address as *mut c_void, self.sums.cu_stream());
        // SAFETY: the caller vouches for the values, and NCCL sums in place when both pointers are one.
        let status = self.with_handle(|handle| unsafe {
            match owner {
                Some(owner) => {
                    (self.nccl.reduce)(values, values, length, FLOAT_32, SUM, owner as c_int, handle, stream)
                }
                None => (self.nccl.all_reduce)(values, values, length, FLOAT_32, SUM, handle, stream),
            }
        })?;
        self.nccl.check("start a sum", status)
    }

    /// # Safety
    ///
    /// As for [`start_sum`](Self::start_sum).
    pub unsafe fn start_broadcast(&self, address: u64, length: usize, owner: usize) -> Result<(), String> {
        let (values, stream) = (address as *mut c_void, self.sums.cu_stream());
        // SAFETY: the caller vouches for the values, and NCCL works in place when both pointers are one.
        let status = self.with_handle(|handle| unsafe {
            (self.nccl.broadcast)(values, values, length, FLOAT_32, owner as c_int, handle, stream)
        })?;
        self.nccl.check("start a broadcast", status)
    }

    /// It polls, since a stream never ends once NCCL has lost a rank.
    pub fn wait(&self) -> Result<(), String> {
        loop {
            let mut status = 0;
            // SAFETY: the handle is live, and `status` can be written.
            let asked =
                self.with_handle(|handle| unsafe { (self.nccl.comm_get_async_error)(handle, &mut status) })?;
            self.nccl.check("report", asked).and_then(|()| self.nccl.check("finish a sum", status))?;
            // SAFETY: the stream is live, and its context is current.
            match unsafe { sys::cuStreamQuery(self.sums.cu_stream()) } {
                sys::CUresult::CUDA_ERROR_NOT_READY => thread::sleep(PAUSE),
                status => return status.result().map_err(driver),
            }
        }
    }

    fn with_handle<T>(&self, call: impl FnOnce(Handle) -> T) -> Result<T, String> {
        let handle = self.handle.lock().expect("no call to NCCL has panicked");
        self.sums.context().bind_to_thread().map_err(driver)?;
        Ok(call(*handle))
    }
}

/// Only the first rank's id is real.
fn prepare(ranks: Ranks) -> Result<(&'static Nccl, UniqueId), String> {
    let (nccl, mut id) = (Nccl::get()?, UniqueId([0; 128]));
    if ranks.index() == 0 {
        // SAFETY: `id` can be written.
        nccl.check("make an id", unsafe { (nccl.get_unique_id)(&mut id) })?;
    }
    Ok((nccl, id))
}

fn driver(error: DriverError) -> String {
    format!("the CUDA driver failed: {error}")
}
