//! Which engine a device has.

use burn::tensor::DType;
use burn_cubecl::CubeDevice;

use super::{Engine, cooperative::Adapter};
use crate::common::gpu::{cube::is_cuda, plan_as::plan_as};

const AMPERE_SHARED_BYTES: u32 = 163 << 10;
const ADA_SHARED_BYTES: u32 = 99 << 10;

/// The device's engine, and the shared memory that a cube may have.
pub fn hardware(device: &CubeDevice) -> Result<(Engine, u32), String> {
    if !is_cuda(device) {
        return Err("it needs a CUDA device, and this crate's `cuda` feature".into());
    }
    let client = device.client();
    let (target, shared_bytes) = (
        &client.properties().identity.fingerprint,
        client.properties().hardware.max_shared_memory_size as u32,
    );
    let target = if plan_as() == "turing" { "ptx_sm75" } else { target.as_str() };
    match target.strip_prefix("ptx_sm").and_then(|version| version.parse::<u32>().ok()) {
        Some(80..) if plan_as() == "ada" => Ok((Engine::Mma, shared_bytes.min(ADA_SHARED_BYTES))),
        Some(80..) if plan_as() == "ampere" => Ok((Engine::Mma, shared_bytes.min(AMPERE_SHARED_BYTES))),
        Some(90) => Ok((Engine::Wgmma, shared_bytes)),
        Some(80..) => Ok((Engine::Mma, shared_bytes)),
        _ => Err(format!("it needs compute capability 8.0 or later, not {target}")),
    }
}

const NEEDS_COOPERATIVE_MATRICES: &str =
    "it needs CUDA with bf16 or f16 activations, or the `vulkan` feature and cooperative matrices for bf16";
const HOPPER_SHARED_BYTES: u32 = 227 << 10;

/// What multiplies tiles of these activations, and the shared memory that a cube may have.
pub fn engine(dtype: DType, device: &CubeDevice, emulate: bool) -> Result<(Engine, u32), String> {
    match (emulate, dtype) {
        (true, DType::F32) => Ok((Engine::Loops, HOPPER_SHARED_BYTES)),
        (true, _) => Err(format!("it needs f32 activations, not {}", dtype.name())),
        (false, DType::BF16 | DType::F16) => hardware(device),
        // Ada's plans hold few tiles at a time, and each is 16 registers here.
        (false, DType::F32) if let Some(adapter) = cooperative_adapter(device) => {
            Ok((Engine::Cooperative(adapter), ADA_SHARED_BYTES))
        }
        (false, DType::F32) if !is_cuda(device) => Err(NEEDS_COOPERATIVE_MATRICES.into()),
        (false, _) => Err(format!("it needs bf16 or f16 activations, not {}", dtype.name())),
    }
}

fn cooperative_adapter(device: &CubeDevice) -> Option<Adapter> {
    let fragments = match plan_as() {
        "vulkan" => None,
        "vulkan-f16" => Some(DType::F16),
        _ => Some(DType::BF16),
    };
    Adapter::new(device, fragments)
}
