//! Opens an AMD GPU through ROCm.

use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use kernels::common::gpu::probe;

use super::local_gpu;

pub(super) fn open(index: Option<usize>) -> Result<Device, String> {
    let visible = (0..).take_while(|&index| CubeDevice::rocm(index).is_ok()).count();
    let index = index.unwrap_or_else(|| local_gpu(visible));
    let device = CubeDevice::rocm(index).map_err(|_| format!("ROCm's driver finds {visible} GPUs"))?;
    probe::check(&device)?;
    Ok(Device::new(device))
}
