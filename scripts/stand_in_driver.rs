//! Stands in for NVIDIA's and AMD's drivers, so that CubeCL compiles kernels for a GPU that is not there.
//!
//! `scripts/compile-for` builds it, and names the GPU in `STAND_IN_GPU`. It has no memory and launches
//! nothing, so whatever is read back is zero. Like NVIDIA's driver, it assembles the PTX that it is given.
#![allow(non_snake_case, reason = "these are the drivers' names")]

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    io::Write,
    mem::MaybeUninit,
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
};

type Status = c_int;
/// Where a call leaves its result.
type Out<'a, T> = &'a mut MaybeUninit<T>;

const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const INVALID_PTX: Status = 218;

const MEMORY_BYTES: usize = 24 << 30;
const MULTIPROCESSORS: c_int = 64;
const MOST_THREADS: c_int = 1024;
const MOST_CUBES: [c_int; 3] = [c_int::MAX, 65_535, 65_535];

fn gpu() -> String {
    env::var("STAND_IN_GPU").expect("STAND_IN_GPU names a GPU")
}

fn give<T>(out: Out<T>, value: T) -> Status {
    out.write(value);
    SUCCESS
}

/// An address or a handle that nothing else has, and that nobody follows.
fn reserve(bytes: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 32);
    NEXT.fetch_add(bytes.next_multiple_of(4096), Ordering::Relaxed)
}

/// Exports one function under several names. C's calling convention lets it leave out trailing parameters.
macro_rules! export {
    ($($name:ident)+ = fn $parameters:tt $body:block) => {
        $(
            // SAFETY: no real driver is loaded beside this one, so the name is unique.
            #[unsafe(no_mangle)]
            extern "C" fn $name $parameters -> Status $body
        )+
    };
}

export! {
    cuInit cuCtxSetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxSetLimit
    cuFuncSetAttribute cuLaunchKernel cuTensorMapEncodeTiled
    cuStreamSynchronize cuStreamWaitEvent cuStreamDestroy_v2 cuEventRecord cuEventSynchronize cuEventDestroy_v2
    cuMemFree_v2 cuMemFreeAsync cuMemFreeHost
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoDAsync_v2 cuMemcpy2DAsync_v2
    hipSetDevice hipSetDeviceFlags hipModuleLaunchKernel
    hipStreamSynchronize hipStreamWaitEvent hipStreamDestroy hipEventRecord hipEventSynchronize hipEventDestroy
    hipFree hipFreeHost hipMemcpyHtoDAsync hipMemcpyDtoDAsync hipMemcpy2DAsync
    = fn() { SUCCESS }
}

export! {
    cuDeviceGetName cuDeviceGetPCIBusId cuCtxGetStreamPriorityRange hipDeviceGetPCIBusId
    = fn() { INVALID_VALUE }
}

export! {
    cuDevicePrimaryCtxRetain cuStreamCreate cuStreamCreateWithPriority cuEventCreate cuModuleGetFunction
    hipStreamCreateWithFlags hipEventCreateWithFlags hipModuleLoadData hipModuleGetFunction
    = fn(handle: Out<usize>) { give(handle, reserve(1)) }
}

export! {
    cuMemAlloc_v2 cuMemAllocAsync hipMalloc
    = fn(address: Out<usize>, bytes: usize) { give(address, reserve(bytes)) }
}

export! {
    cuMemAllocHost_v2 hipHostMalloc
    = fn(address: Out<*mut u128>, bytes: usize) { give(address, vec![0; bytes.div_ceil(16)].leak().as_mut_ptr()) }
}

export! {
    cuDeviceGetCount hipGetDeviceCount
    = fn(count: Out<c_int>) { give(count, 1) }
}

export! {
    cuDeviceGet
    = fn(device: Out<c_int>) { give(device, 0) }
}

export! {
    cuDriverGetVersion
    = fn(version: Out<c_int>) { give(version, 13_000) }
}

export! {
    cuDeviceTotalMem_v2
    = fn(total: Out<usize>) { give(total, MEMORY_BYTES) }
}

export! {
    hipMemGetInfo
    = fn(free: Out<usize>, total: Out<usize>) { give(free, MEMORY_BYTES) | give(total, MEMORY_BYTES) }
}

export! {
    cuMemcpyDtoHAsync_v2 hipMemcpyDtoHAsync
    = fn(host: *mut u8, _device: usize, bytes: usize) {
        // SAFETY: the caller has that much room.
        unsafe { host.write_bytes(0, bytes) };
        SUCCESS
    }
}

export! {
    cuDeviceGetAttribute
    = fn(value: Out<c_int>, attribute: c_int) { cuda_attribute(attribute).map_or(INVALID_VALUE, |found| give(value, found)) }
}

export! {
    cuGetErrorString cuGetErrorName
    = fn(status: Status, text: Out<*const c_char>) {
        give(text, if status == INVALID_PTX { c"ptxas refused the kernel" } else { c"the stand-in lacks this" }.as_ptr())
    }
}

export! {
    cuModuleLoadData
    = fn(module: Out<usize>, ptx: *const c_char) {
        // SAFETY: CubeCL passes PTX, which ends in a zero.
        if assembles(unsafe { CStr::from_ptr(ptx) }) { give(module, reserve(1)) } else { INVALID_PTX }
    }
}

export! {
    hipGetDevicePropertiesR0600
    = fn(properties: Out<[u8; HIP_PROPERTIES_BYTES]>) { give(properties, hip_properties()) }
}

/// The numbers are those of `CUdevice_attribute`.
fn cuda_attribute(attribute: c_int) -> Option<c_int> {
    let capability: c_int = gpu().strip_prefix("sm_")?.parse().ok()?;
    let shared_kib = match capability {
        75 => 64,
        80 => 163,
        90 | 100 | 103 => 227,
        _ => 99,
    };
    Some(match attribute {
        1..=3 => MOST_THREADS,
        4 => 64,
        5..=7 => MOST_CUBES[attribute as usize - 5],
        10 => 32,
        16 => MULTIPROCESSORS,
        75 => capability / 10,
        76 => capability % 10,
        97 => shared_kib << 10,
        _ => return None,
    })
}

/// NVRTC copies inline PTX unread, so only this step refuses an instruction that the GPU lacks.
fn assembles(ptx: &CStr) -> bool {
    let ptx = ptx.to_string_lossy();
    let target = ptx.lines().find_map(|line| line.strip_prefix(".target ")).expect("PTX names its target");
    let mut ptxas = Command::new("ptxas")
        .args(["--gpu-name", target, "--output-file", "/dev/null", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("ptxas is on the PATH");
    let written = ptxas.stdin.take().is_some_and(|mut input| input.write_all(ptx.as_bytes()).is_ok());
    ptxas.wait().is_ok_and(|status| status.success()) && written
}

const HIP_PROPERTIES_BYTES: usize = 1472;

/// The offsets are those of `hipDeviceProp_tR0600`.
fn hip_properties() -> [u8; HIP_PROPERTIES_BYTES] {
    let name = gpu();
    let wavefront: c_int = if name.starts_with("gfx9") { 64 } else { 32 };
    let fields: [(usize, &[u8]); 7] = [
        (0, name.as_bytes()),
        (296, &(64usize << 10).to_ne_bytes()),
        (308, &wavefront.to_ne_bytes()),
        // The threads of a cube, and then of each of its axes.
        (320, &[MOST_THREADS.to_ne_bytes(); 4].concat()),
        (336, &MOST_CUBES.map(c_int::to_ne_bytes).concat()),
        (388, &MULTIPROCESSORS.to_ne_bytes()),
        (1160, name.as_bytes()),
    ];
    let mut properties = [0; HIP_PROPERTIES_BYTES];
    for (offset, bytes) in fields {
        properties[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    properties
}
