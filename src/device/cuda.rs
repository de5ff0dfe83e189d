//! Opens a CUDA device, or names what is missing. CubeCL would panic instead.

use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use cudarc::{driver, nvrtc};
use kernels::common::{
    gpu::{cache, probe},
    warn_once,
};

use super::local_gpu;

/// Without an `index`, this is the rank's local GPU.
pub(super) fn open(index: Option<usize>) -> Result<Device, String> {
    let visible = count_gpus()?;
    let index = index.unwrap_or_else(|| local_gpu(visible));
    if index >= visible {
        return Err(format!("the visible GPUs end at cuda:{}", visible - 1));
    }
    check_toolkit()?;
    cache::enable();
    let device = CubeDevice::cuda(index).map_err(|error| format!("{error:?}"))?;
    probe::check(&device)?;
    if let Err(reason) = probe::check_tensor_cores(&device) {
        warn_once(format!(
            "the tensor-core path is not used, so training is slower and in f32 by default: {reason}"
        ));
    }
    Ok(Device::new(device))
}

pub(super) fn memory(index: usize) -> Option<u64> {
    let card = driver::result::device::get(index.try_into().ok()?).ok()?;
    // SAFETY: the driver has just given out this handle.
    unsafe { driver::result::device::total_mem(card) }.ok().map(|bytes| bytes as u64)
}

pub(super) fn release_spare_stacks(index: usize) -> Result<(), driver::DriverError> {
    let card = driver::result::device::get(index as i32)?;
    // SAFETY: the driver has just given out the card's handle, and CubeCL holds its primary context to the process's end.
    // That context is current only for the one call.
    unsafe {
        driver::sys::cuCtxPushCurrent_v2(driver::result::primary_ctx::retain(card)?).result()?;
        let outcome = driver::sys::cuCtxSetLimit(driver::sys::CUlimit::CU_LIMIT_STACK_SIZE, 0).result();
        driver::sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()).result().and(outcome)
    }
}

/// At least one.
fn count_gpus() -> Result<usize, String> {
    // SAFETY: this only loads NVIDIA's library, whose initialisers have no preconditions.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err("there is no NVIDIA driver: libcuda was not found".into());
    }
    match driver::result::init().and_then(|()| driver::result::device::get_count()) {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) | Err(driver::DriverError(driver::sys::CUresult::CUDA_ERROR_NO_DEVICE)) => {
            let visible = std::env::var("CUDA_VISIBLE_DEVICES")
                .map(|list| format!(" in CUDA_VISIBLE_DEVICES={list:?}"));
            Err(format!("the NVIDIA driver finds no GPU{}", visible.unwrap_or_default()))
        }
        Err(driver::DriverError(code)) => Err(format!("the NVIDIA driver did not start: {code:?}")),
    }
}

/// Kernels are compiled at run time, by the toolkit's NVRTC with its headers, to PTX that the driver must know.
fn check_toolkit() -> Result<(), String> {
    // SAFETY: as in `count_gpus`.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return Err("the CUDA toolkit's NVRTC library was not found: install the toolkit, and put its libraries on LD_LIBRARY_PATH".into());
    }
    let (mut major, mut minor, mut driver_version) = (0, 0, 0);
    // SAFETY: both libraries are present, and each call only writes the integers that it is given.
    unsafe {
        nvrtc::sys::nvrtcVersion(&mut major, &mut minor)
            .result()
            .map_err(|error| format!("NVRTC did not start: {error:?}"))?;
        driver::sys::cuDriverGetVersion(&mut driver_version)
            .result()
            .map_err(|error| format!("the driver has no version: {:?}", error.0))?;
    }
    let (driver_major, driver_minor) = (driver_version / 1000, driver_version % 1000 / 10);
    if (major, minor) > (driver_major, driver_minor) {
        return Err(format!(
            "the CUDA toolkit, {major}.{minor}, is newer than the driver, which runs {driver_major}.{driver_minor}: update the driver, or install that toolkit"
        ));
    }
    if !cubecl::cuda::install::cuda_path().is_some_and(|path| path.join("include/cuda_runtime.h").exists()) {
        return Err("the CUDA toolkit's headers were not found: set CUDA_PATH to the folder that has include/cuda_runtime.h".into());
    }
    Ok(())
}
