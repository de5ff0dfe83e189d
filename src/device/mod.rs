//! Opens a device by name, with a clear error where there is none.
//!
//! ```
//! use burn_recurrent::device;
//!
//! let device = device::open("cpu".parse()?)?;
//! assert_eq!(device::name(&device), "CPU");
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

mod choice;
#[cfg(feature = "cuda")]
mod cuda;
mod local;
#[cfg(feature = "rocm")]
mod rocm;
#[cfg(feature = "wgpu")]
mod wgpu;

use burn::{
    backend::DispatchDevice,
    tensor::{DType, Device},
};
use kernels::common::warn_once;

pub use self::{choice::DeviceChoice, local::local_gpu};
use crate::{Error, ops::rounded_operand_dtype};

/// Opens a device, without autodiff. A GPU has run a test kernel by the time that it is returned.
///
/// The error names what is missing: the crate's feature, a driver, the CUDA toolkit or an adapter. A software adapter
/// that computes long loops wrongly is refused too. [`DeviceChoice::Auto`] always succeeds, and warns
/// through the `log` crate why it took no faster device.
///
/// If CUDA is the first GPU that the process opens, its compiled kernels are kept in the user's cache
/// folder for later runs. A `cubecl.toml` or a `burn.toml` takes over that choice.
pub fn open(choice: DeviceChoice) -> Result<Device, Error> {
    let device = match choice {
        DeviceChoice::Auto => Ok(best()),
        DeviceChoice::Cpu => Ok(Device::flex()),
        DeviceChoice::Wgpu => wgpu::open(true),
        DeviceChoice::WgpuIndex(index) => wgpu::open_by_index(index),
        DeviceChoice::Rocm => rocm::open(None),
        DeviceChoice::RocmIndex(index) => rocm::open(Some(index)),
        DeviceChoice::Cuda => cuda::open(None),
        DeviceChoice::CudaIndex(index) => cuda::open(Some(index)),
    };
    #[cfg(feature = "gpu")]
    if let Ok(DispatchDevice::Cube(device)) = device.as_ref().map(Device::as_dispatch) {
        // If it is too late for this, a recording says so.
        crate::ops::backend::exclusive::enrol(device).ok();
    }
    device.map_err(|reason| Error::unsupported("device::open", format!("cannot open {choice}: {reason}")))
}

/// The device's name for people, such as `CPU` or `NVIDIA H100 80GB HBM3 (cuda)`.
pub fn name(device: &Device) -> String {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => "CPU".into(),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device) => {
            let runtime = format!("{:?}", device.runtime()).to_lowercase();
            format!("{} ({runtime})", device.client().properties().identity.name)
        }
        other => format!("{other:?}"),
    }
}

/// Whether bf16 takes the tensor-core path on this device: CUDA, from compute capability 8.0 on.
pub fn has_tensor_cores(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device) => kernels::common::gpu::probe::check_tensor_cores(device).is_ok(),
        _ => false,
    }
}

/// Whether the blocks accept [`Precision::Bf16`](crate::blocks::Precision::Bf16) on this device.
pub fn has_bf16(device: &Device) -> bool {
    device.supports_dtype(DType::BF16) || rounded_operand_dtype(device).is_some()
}

/// Whether that precision runs on matrix units, and so is faster than f32: with [tensor cores](has_tensor_cores), and with the
/// `vulkan` feature on a GPU that has cooperative matrices for bf16 or f16.
pub fn prefers_bf16(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(cube) if kernels::common::gpu::probe::is_software(cube) => false,
        _ => has_tensor_cores(device) || rounded_operand_dtype(device).is_some(),
    }
}

/// The bytes of memory on a CUDA card. Other devices do not tell.
pub fn memory(device: &Device) -> Option<u64> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "cuda")]
        DispatchDevice::Cube(burn_cubecl::CubeDevice::Cuda(device)) => cuda::memory(device.index),
        _ => None,
    }
}

/// Frees the kilobyte of stack that CUDA reserves for every thread that a card can hold: about 250 MiB on an H100.
/// Other devices are left alone.
///
/// The driver takes back what a kernel needs, if it can tell. So do not call this in a process that runs recursive
/// CUDA kernels of its own, or NCCL's. Burn's and this crate's do not recurse.
pub fn release_spare_stacks(device: &Device) {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "cuda")]
        DispatchDevice::Cube(burn_cubecl::CubeDevice::Cuda(device)) => {
            if let Err(error) = cuda::release_spare_stacks(device.index) {
                warn_once(format!("the NVIDIA driver keeps its spare stacks: {:?}", error.0));
            }
        }
        _ => (),
    }
}

fn best() -> Device {
    let no_cuda = match cuda::open(None) {
        Ok(device) => return device,
        Err(reason) => reason,
    };
    let no_rocm = match rocm::open(None) {
        Ok(device) => return device,
        Err(reason) => reason,
    };
    if cfg!(feature = "rocm") {
        warn_once(format!("not using ROCm: {no_rocm}"));
    }
    match wgpu::open(false) {
        Ok(device) => {
            if cfg!(feature = "cuda") || name(&device).contains("NVIDIA") {
                warn_once(format!("using wgpu, which is slower than CUDA: {no_cuda}"));
            }
            device
        }
        Err(no_wgpu) => {
            warn_once(format!("using the CPU. CUDA: {no_cuda}. wgpu: {no_wgpu}."));
            Device::flex()
        }
    }
}

#[cfg(not(feature = "cuda"))]
mod cuda {
    pub fn open(_index: Option<usize>) -> Result<super::Device, String> {
        Err("this build lacks the `cuda` feature".into())
    }
}

#[cfg(not(feature = "rocm"))]
mod rocm {
    pub fn open(_index: Option<usize>) -> Result<super::Device, String> {
        Err("this build lacks the `rocm` feature".into())
    }
}

#[cfg(not(feature = "wgpu"))]
mod wgpu {
    pub fn open_by_index(_index: usize) -> Result<super::Device, String> {
        open(true)
    }

    pub fn open(_allow_software: bool) -> Result<super::Device, String> {
        Err("this build lacks the `wgpu` feature".into())
    }
}
