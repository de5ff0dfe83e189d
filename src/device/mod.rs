//! Opens a device by name, with a clear error where there is none.
//!
//! ```
//! use burn_recurrent::device;
//!
//! let device = device::open("cpu".parse()?)?;
//! assert_eq!(device::name(&device), "CPU");
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

use std::{fmt, str::FromStr};

use burn::{backend::DispatchDevice, tensor::Device};

use crate::Error;

/// Which kind of device to [`open`]. It parses from, and prints as, `auto`, `cpu`, `wgpu` or `cuda`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// CUDA, or else a hardware wgpu adapter, or else the CPU. Never a software adapter.
    #[default]
    Auto,
    /// Burn's Flex backend.
    Cpu,
    /// The fastest wgpu adapter, which is a software one if there is no other.
    Wgpu,
    /// The first CUDA device.
    Cuda,
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Wgpu => "wgpu",
            Self::Cuda => "cuda",
        })
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let choices = [Self::Auto, Self::Cpu, Self::Wgpu, Self::Cuda];
        choices.into_iter().find(|choice| choice.to_string() == text).ok_or_else(|| {
            Error::invalid("DeviceChoice", "device", format!("is {text:?}"), "auto, cpu, wgpu or cuda")
        })
    }
}

/// Opens a device, without autodiff. A GPU has run a test kernel by the time that it is returned.
///
/// The error names what is missing: the crate's feature, a driver or an adapter. A software adapter
/// that computes long loops wrongly is refused too. [`DeviceChoice::Auto`] always succeeds, and says
/// through the `log` crate why it passed over a GPU.
///
/// If CUDA is the first GPU that the process opens, its compiled kernels are kept in the user's cache
/// folder for later runs. A `cubecl.toml` or a `burn.toml` takes over that choice.
pub fn open(choice: DeviceChoice) -> Result<Device, Error> {
    let device = match choice {
        DeviceChoice::Auto => Ok(best()),
        DeviceChoice::Cpu => Ok(Device::flex()),
        DeviceChoice::Wgpu => wgpu(true),
        DeviceChoice::Cuda => cuda(),
    };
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

fn best() -> Device {
    let pass_over = |reason: &String| log::info!("passing over a kind of GPU: {reason}");
    let gpu = cuda().inspect_err(pass_over).or_else(|_| wgpu(false).inspect_err(pass_over));
    gpu.unwrap_or_else(|_| Device::flex())
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<Device, String> {
    crate::kernels::cache::enable();
    let device =
        burn_cubecl::CubeDevice::cuda(0).map_err(|_| "there is no NVIDIA driver, or it finds no GPU")?;
    crate::kernels::probe::check(&device)
        .map_err(|reason| format!("{reason}; kernels need the CUDA toolkit's NVRTC library and headers"))?;
    Ok(Device::new(device))
}

#[cfg(feature = "wgpu")]
fn wgpu(allow_software: bool) -> Result<Device, String> {
    use burn_cubecl::CubeDevice;
    use cubecl::device::WgpuDeviceKind;

    use crate::kernels::probe;

    let device = CubeDevice::wgpu(WgpuDeviceKind::DefaultDevice)
        .map_err(|_| "there is no Vulkan, Metal or DirectX 12 adapter: install a driver for your GPU")?;
    let is_hardware = |adapter: &CubeDevice| matches!(adapter, CubeDevice::Wgpu(adapter) if adapter.kind != WgpuDeviceKind::Cpu);
    // Asking the list first avoids starting a software driver only to turn it down.
    if allow_software || CubeDevice::enumerate_all().iter().any(is_hardware) {
        probe::check(&device)?;
        if allow_software || !probe::is_software(&device) {
            return Ok(Device::new(device));
        }
    }
    Err("the wgpu adapter is a software one, which is slower than the CPU path".into())
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Result<Device, String> {
    Err("this build lacks the `cuda` feature".into())
}

#[cfg(not(feature = "wgpu"))]
fn wgpu(_allow_software: bool) -> Result<Device, String> {
    Err("this build lacks the `wgpu` feature".into())
}
