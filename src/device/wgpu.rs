//! Opens a wgpu adapter.

use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use cubecl::device::WgpuDeviceKind;
use kernels::common::gpu::probe;

use super::local_gpu;

pub(super) fn open(allow_software: bool) -> Result<Device, String> {
    let adapter = |kind| {
        CubeDevice::wgpu(kind)
            .map_err(|_| "there is no Vulkan, Metal or DirectX 12 adapter: install a driver for your GPU")
    };
    let default = adapter(WgpuDeviceKind::DefaultDevice)?;
    let kinds = Vec::from_iter(CubeDevice::enumerate_all().into_iter().filter_map(|device| match device {
        CubeDevice::Wgpu(adapter) => Some(adapter.kind),
        _ => None,
    }));
    let discrete = kinds.iter().filter(|kind| matches!(kind, WgpuDeviceKind::DiscreteGpu(_))).count();
    let device = match local_gpu(discrete) {
        0 => default,
        index => adapter(WgpuDeviceKind::DiscreteGpu(index))?,
    };
    // Asking the list first avoids starting a software driver only to turn it down.
    if allow_software || kinds.iter().any(|kind| *kind != WgpuDeviceKind::Cpu) {
        probe::check(&device)?;
        if allow_software || !probe::is_software(&device) {
            return Ok(Device::new(device));
        }
    }
    Err("the only adapter is a software one, which is slower than the CPU path".into())
}
