//! Which engine a device has.

use std::sync::LazyLock;

use burn_cubecl::CubeDevice;

use super::Engine;
use crate::kernels::cube::is_cuda;

/// Makes a newer card plan as Ada does, so that one card can test both plans.
static PLANS_AS_ADA: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("BURN_RECURRENT_PLAN_AS").is_some_and(|card| card == "ada"));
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
    match target.strip_prefix("ptx_sm").and_then(|version| version.parse::<u32>().ok()) {
        Some(80..) if *PLANS_AS_ADA => Ok((Engine::Mma, shared_bytes.min(ADA_SHARED_BYTES))),
        Some(90) => Ok((Engine::Wgmma, shared_bytes)),
        Some(80..) => Ok((Engine::Mma, shared_bytes)),
        _ => Err(format!("it needs compute capability 8.0 or later, not {target}")),
    }
}
