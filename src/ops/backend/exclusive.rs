//! Holds other threads' work on a GPU back for a while.
//!
//! While any stream records a graph, CUDA fails every other thread's allocations and waits. All of Burn's
//! operations pass through one fusion thread for each device, so work that runs on that thread has the device alone.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use burn::{
    backend::{
        DeviceHandle, DeviceId, DeviceService, DeviceServiceStage, DispatchDevice, ServerUtilitiesHandle,
        fusion::get_client,
    },
    tensor::{Device, Tensor},
};
use burn_cubecl::{CubeBackend, CubeDevice};
use cubecl::MemoryScope;

/// Another thread that is launching work fills Burn's queue, and stops, well within this.
const SETTLING_TIME: Duration = Duration::from_millis(2);
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A service with no state. Its stage gives it the fusion thread.
pub(crate) struct Turn;

impl DeviceService for Turn {
    fn init(_: DeviceId) -> Self {
        Self
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        Arc::new(())
    }

    fn stage() -> DeviceServiceStage {
        DeviceServiceStage::Upstream
    }
}

/// Gets a handle on the device's fusion thread, which lasts for the process.
///
/// CubeCL deadlocks if a service is added to a busy thread, so this must come before a second thread uses the device.
pub(crate) fn enrol(device: &CubeDevice) -> Result<DeviceHandle<Turn>, String> {
    static ENROLLED: Mutex<Vec<DeviceId>> = Mutex::new(Vec::new());
    let mut enrolled = ENROLLED.lock().unwrap_or_else(PoisonError::into_inner);
    if !enrolled.contains(&device.to_id()) {
        get_client::<CubeBackend>(device).sync(|| ());
        if device.client().memory_report(MemoryScope::Device).streams.len() > 1 {
            return Err("other threads used this GPU before `device::open` was called".into());
        }
        enrolled.push(device.to_id());
    }
    Ok(DeviceHandle::new(device.to_id()))
}

/// Runs `work` on the caller's stream, while other threads' tensor operations on the device wait.
pub(super) fn exclusively<T: Send>(
    device: &Device,
    work: impl FnOnce() -> Result<T, String> + Send,
) -> Result<T, String> {
    let DispatchDevice::Cube(device) = device.as_dispatch() else { return work() };
    enrol(device)?
        .exclusive(|| check_autodiff_is_free().and_then(|()| work()))
        .unwrap_or_else(|error| error.resume())
}

/// Burn's autodiff has one lock, under which it frees tensors. A thread that was stopped there would
/// never let our own backward go on.
fn check_autodiff_is_free() -> Result<(), String> {
    let (sender, receiver) = mpsc::channel();
    let probe = move || {
        thread::sleep(SETTLING_TIME);
        drop(Tensor::<1>::zeros([1], &Device::flex().autodiff()).require_grad());
        sender.send(())
    };
    thread::Builder::new().spawn(probe).map_err(|error| error.to_string())?;
    receiver.recv_timeout(LOCK_TIMEOUT).map_err(|_| "another thread was in the middle of a backward".into())
}
