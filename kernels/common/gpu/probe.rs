//! Finds out whether a device computes correctly, before anything depends on it.

use std::{
    collections::HashMap,
    panic::catch_unwind,
    sync::{LazyLock, Mutex, PoisonError},
};

use burn_cubecl::CubeDevice;
use cubecl::prelude::*;

/// Old versions of Mesa's software driver end a thread's loops after 65,535 rounds, silently.
const ROUNDS: usize = 1 << 17;

/// Whether the device is a graphics driver that runs on the CPU.
pub fn is_software(device: &CubeDevice) -> bool {
    matches!(device, CubeDevice::Wgpu(_)) && device.client().properties().identity.physical.is_none()
}

/// Refuses a software adapter that fails [`check`]. Hardware is trusted.
pub fn check_if_software(device: &CubeDevice) -> Result<(), String> {
    if is_software(device) { check(device) } else { Ok(()) }
}

/// Refuses a device on which the tensor-core kernels cannot run.
pub fn check_tensor_cores(device: &CubeDevice) -> Result<(), String> {
    crate::common::tile::hardware(device).map(drop)
}

/// Starts the device and runs one long loop on it. The verdict is kept for later calls.
pub fn check(device: &CubeDevice) -> Result<(), String> {
    static VERDICTS: LazyLock<Mutex<HashMap<CubeDevice, Result<(), String>>>> = LazyLock::new(Mutex::default);
    let mut verdicts = VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    // CubeCL reports a driver that does not start, or a compiler that is missing, by panicking.
    let verdict = verdicts.entry(device.clone()).or_insert_with(|| {
        catch_unwind(|| run(&device.client())).unwrap_or_else(|panic| {
            let cause =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(format!(
                "the driver or the kernel compiler of {device:?} did not start: {}",
                cause.unwrap_or("it panicked")
            ))
        })
    });
    verdict.clone()
}

fn run(client: &Client) -> Result<(), String> {
    let name = &client.properties().identity.name;
    let cells = client.create_from_slice(bytemuck::cast_slice(&[1.0f32, 0.0]));
    // SAFETY: the buffer holds two f32 values.
    let argument = unsafe { BufferArg::from_raw_parts(cells.clone(), 2) };
    repeat_sum::launch(client, CubeCount::new_single(), CubeDim::new_single(), argument, ROUNDS);
    let bytes = client.read_one(cells).map_err(|error| format!("{name} cannot run a kernel: {error}"))?;
    let sum = f32::from_bytes(&bytes)[1];
    if sum == ROUNDS as f32 {
        return Ok(());
    }
    Err(format!(
        "{name} ends long loops early (it added {ROUNDS} ones to {sum}): install a newer version of this driver"
    ))
}

#[cube(launch)]
fn repeat_sum(cells: &mut [f32], rounds: usize) {
    let mut sum = 0.0f32;
    for _ in 0..rounds {
        sum += cells[0];
    }
    cells[1] = sum;
}
