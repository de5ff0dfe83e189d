//! Opens a wgpu adapter.

use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use cubecl::device::WgpuDeviceKind;
use kernels::common::{gpu::probe, warn_once};

use super::local_gpu;

const NO_ADAPTER: &str = "there is no Vulkan, Metal or DirectX 12 adapter: install a driver for your GPU";

pub(super) fn open(allow_software: bool) -> Result<Device, String> {
    let (default, kinds) = (adapter(WgpuDeviceKind::DefaultDevice)?, kinds());
    let discrete = kinds.iter().filter(|kind| matches!(kind, WgpuDeviceKind::DiscreteGpu(_))).count();
    let device = match local_gpu(discrete) {
        0 => default,
        index => adapter(WgpuDeviceKind::DiscreteGpu(index))?,
    };
    // Asking the list first avoids starting a software driver only to turn it down.
    if allow_software || kinds.iter().any(|kind| *kind != WgpuDeviceKind::Cpu) {
        probe::check(&device)?;
        if allow_software || !probe::is_software(&device) {
            return Ok(opened(device));
        }
    }
    Err("the only adapter is a software one, which is slower than the CPU path".into())
}

pub(super) fn open_by_index(index: usize) -> Result<Device, String> {
    let kinds = kinds();
    let Some(kind) = kinds.get(index) else {
        let listed = Vec::from_iter(
            kinds.iter().enumerate().map(|(index, kind)| format!("wgpu:{index} is {}", rank(kind).1)),
        );
        return Err(if kinds.is_empty() {
            NO_ADAPTER.into()
        } else {
            format!("there is no such adapter: {}", listed.join(", "))
        });
    };
    let device = adapter(kind.clone())?;
    probe::check(&device)?;
    Ok(opened(device))
}

/// WGSL cannot see an adapter's matrix units, so this can only say that they may be there.
fn opened(device: CubeDevice) -> Device {
    if !cfg!(any(feature = "vulkan", target_vendor = "apple")) && !probe::is_software(&device) {
        warn_once("this build leaves the GPU's matrix units idle: if it has any, the `vulkan` feature trains faster".into());
    }
    Device::new(device)
}

fn adapter(kind: WgpuDeviceKind) -> Result<CubeDevice, &'static str> {
    CubeDevice::wgpu(kind).map_err(|_| NO_ADAPTER)
}

/// Of every adapter, from the fastest kind on.
fn kinds() -> Vec<WgpuDeviceKind> {
    let mut kinds =
        Vec::from_iter(CubeDevice::enumerate_all().into_iter().filter_map(|device| match device {
            CubeDevice::Wgpu(adapter) => Some(adapter.kind),
            _ => None,
        }));
    kinds.sort_by_key(rank);
    kinds
}

/// The kind's place in that order, and its name.
fn rank(kind: &WgpuDeviceKind) -> (usize, &'static str) {
    match kind {
        WgpuDeviceKind::DiscreteGpu(_) => (0, "a discrete GPU"),
        WgpuDeviceKind::IntegratedGpu(_) => (1, "an integrated GPU"),
        WgpuDeviceKind::Cpu => (3, "a software adapter"),
        _ => (2, "a GPU of another kind"),
    }
}
