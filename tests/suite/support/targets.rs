use std::{env, fmt, sync::LazyLock};

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Device},
};
use burn_recurrent::{
    device::{DeviceChoice, open},
    ops::Path,
};

use super::Array;

const DEVICES: [(&str, DeviceChoice); 3] =
    [("cpu", DeviceChoice::Cpu), ("wgpu", DeviceChoice::Wgpu), ("cuda", DeviceChoice::Cuda)];

/// The devices that are GPUs.
pub const GPUS: &[&str] = &["wgpu", "cuda"];

const PATHS: [(&str, Path); 5] = [
    ("reference", Path::Reference),
    ("cpu", Path::Cpu),
    ("portable", Path::Portable),
    ("tensor-core", Path::TensorCore),
    ("emulated", Path::EmulatedTensorCore),
];

const TARGETS: [(&str, Path, DType); 12] = [
    ("cpu", Path::Reference, DType::F64),
    ("cpu", Path::Reference, DType::F32),
    ("cpu", Path::Cpu, DType::F64),
    ("cpu", Path::Cpu, DType::F32),
    ("cpu", Path::Cpu, DType::BF16),
    ("cpu", Path::Cpu, DType::F16),
    ("wgpu", Path::Portable, DType::F32),
    ("wgpu", Path::EmulatedTensorCore, DType::F32),
    ("cuda", Path::Portable, DType::F32),
    ("cuda", Path::Portable, DType::BF16),
    ("cuda", Path::TensorCore, DType::BF16),
    ("cuda", Path::TensorCore, DType::F16),
];

/// A path on a device, with the activations' dtype.
#[derive(Clone, Debug)]
pub struct Target {
    pub device_name: &'static str,
    /// Without autodiff.
    pub device: Device,
    pub path: Path,
    pub dtype: DType,
}

impl Target {
    /// What every other target is compared with.
    pub fn oracle() -> Self {
        Self { device_name: "cpu", device: Device::flex(), path: Path::Reference, dtype: DType::F64 }
    }

    pub fn is_gpu(&self) -> bool {
        self.device_name != "cpu"
    }

    pub fn is_half(&self) -> bool {
        matches!(self.dtype, DType::BF16 | DType::F16)
    }

    pub fn is_chunked(&self) -> bool {
        matches!(self.path, Path::TensorCore | Path::EmulatedTensorCore)
    }

    /// Whether the device has cooperative matrices, on which the tensor-core path takes f32.
    pub fn rounds_f32_on_request(&self) -> bool {
        has_bf16_fragments(&self.device)
    }

    /// Leaves NaNs in the memory that the allocator hands out next. Keeping the result moves later
    /// allocations, differently for each `run` up to 5.
    pub fn spoil_memory(&self, run: usize) -> Result<DispatchTensor, String> {
        let nans = |size: usize| Array::full(&[size], f64::NAN).upload(&self.device, DType::F32);
        let mut buffers: Vec<_> = (0..16).map(|power| nans((run + 4) << power)).collect();
        self.device.sync().map_err(|error| error.to_string())?;
        Ok(buffers.swap_remove(3 * run))
    }

    /// The dtype of gates and states.
    pub fn wide_dtype(&self) -> DType {
        if self.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.device_name, self.path, self.dtype.name())
    }
}

/// Whether it has cooperative matrices for bf16.
pub fn has_bf16_fragments(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "gpu")]
        burn::backend::DispatchDevice::Cube(cube) => {
            kernels::matmul::cooperative::rounded::operand_dtype(cube) == Some(DType::BF16)
        }
        _ => false,
    }
}

/// The devices that `TEST_DEVICES` names, without autodiff. Panics if one is missing.
pub fn devices() -> Vec<(&'static str, Device)> {
    static OPENED: LazyLock<Result<Vec<(&str, Device)>, String>> = LazyLock::new(|| {
        let default = match (cfg!(feature = "cuda"), cfg!(feature = "wgpu")) {
            (true, _) => "cpu,cuda",
            (false, true) => "cpu,wgpu",
            (false, false) => "cpu",
        };
        let opened = chosen("TEST_DEVICES", default, &DEVICES)?.into_iter().map(|(name, choice)| {
            let device = open(choice).map_err(|error| format!("TEST_DEVICES asks for {name}: {error}"))?;
            Ok((name, device))
        });
        opened.collect()
    });
    OPENED.clone().unwrap_or_else(|error| panic!("{error}"))
}

/// Every target on the [`devices`] whose path `TEST_PATHS` allows.
pub fn targets() -> Vec<Target> {
    let all = PATHS.map(|(name, _)| name).join(",");
    let paths = chosen("TEST_PATHS", &all, &PATHS).unwrap_or_else(|error| panic!("{error}"));
    let mut targets = Vec::new();
    for (device_name, device) in devices() {
        for (name, path, dtype) in TARGETS {
            if name == device_name && paths.iter().any(|&(_, allowed)| allowed == path) {
                targets.push(Target { device_name, device: device.clone(), path, dtype });
            }
        }
    }
    assert!(!targets.is_empty(), "no path in TEST_PATHS runs on a device in TEST_DEVICES");
    targets
}

/// Whether the run leaves out the CPU or some paths, after which any test may be left with no target.
pub(super) fn is_narrowed() -> bool {
    let leaves_out_cpu = env::var("TEST_DEVICES").is_ok_and(|names| !names.contains("cpu"));
    leaves_out_cpu || env::var_os("TEST_PATHS").is_some()
}

/// The entries of `known` that a variable lists, with commas between them.
fn chosen<T: Copy>(
    variable: &str,
    default: &str,
    known: &[(&'static str, T)],
) -> Result<Vec<(&'static str, T)>, String> {
    let find = |word: &str| {
        known.iter().copied().find(|(name, _)| *name == word.trim()).ok_or_else(|| {
            let names: Vec<_> = known.iter().map(|(name, _)| *name).collect();
            format!("{variable} has `{word}`, but takes a comma list of {names:?}")
        })
    };
    env::var(variable).as_deref().unwrap_or(default).split(',').map(find).collect()
}
