//! Which engine a device has.

use burn_cubecl::CubeDevice;

use super::Engine;

/// Set to `ada`, this makes a newer card plan as Ada does, so that one card can test both plans.
const PLAN_AS: &str = "BURN_RECURRENT_PLAN_AS";
const ADA_SHARED_BYTES: u32 = 99 << 10;

/// The device's engine, and the shared memory that a cube may have.
pub fn hardware(device: &CubeDevice) -> Result<(Engine, u32), String> {
    if !cfg!(feature = "cuda") || !matches!(device, CubeDevice::Cuda(_)) {
        return Err("it needs a CUDA device, and this crate's `cuda` feature".into());
    }
    let client = device.client();
    let (target, shared_bytes) = (
        &client.properties().identity.fingerprint,
        client.properties().hardware.max_shared_memory_size as u32,
    );
    match target.strip_prefix("ptx_sm").and_then(|version| version.parse::<u32>().ok()) {
        Some(80..) if std::env::var_os(PLAN_AS).is_some_and(|card| card == "ada") => {
            Ok((Engine::Mma, shared_bytes.min(ADA_SHARED_BYTES)))
        }
        Some(90) => Ok((Engine::Wgmma, shared_bytes)),
        Some(80..) => Ok((Engine::Mma, shared_bytes)),
        _ => Err(format!("it needs compute capability 8.0 or later, not {target}")),
    }
}
