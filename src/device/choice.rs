use std::{fmt, str::FromStr};

use crate::Error;

/// Which device to [`open`](super::open). It parses from, and prints as, `auto`, `cpu`, `wgpu`, `cuda` or `rocm`. The last
/// three may have an index, as in `cuda:1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first that opens of CUDA, ROCm, a hardware wgpu adapter and the CPU. Never a software adapter.
    #[default]
    Auto,
    /// Burn's Flex backend.
    Cpu,
    /// The fastest wgpu adapter, which is a software one if there is no other. A rank takes its
    /// [local](super::local_gpu) one among several discrete GPUs.
    Wgpu,
    /// The first visible CUDA device, or a rank's [local](super::local_gpu) one.
    Cuda,
    /// The visible CUDA device with this index, from 0.
    CudaIndex(usize),
    /// The wgpu adapter with this index, from 0. Discrete GPUs come first, and software adapters last.
    WgpuIndex(usize),
    /// The first visible ROCm device, or a rank's [local](super::local_gpu) one.
    Rocm,
    /// The visible ROCm device with this index, from 0.
    RocmIndex(usize),
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Wgpu => f.pad("wgpu"),
            Self::Cuda => f.pad("cuda"),
            Self::CudaIndex(index) => f.pad(&format!("cuda:{index}")),
            Self::WgpuIndex(index) => f.pad(&format!("wgpu:{index}")),
            Self::Rocm => f.pad("rocm"),
            Self::RocmIndex(index) => f.pad(&format!("rocm:{index}")),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let index = text.split_once(':').and_then(|(_, index)| index.parse().ok());
        let indexed = index
            .into_iter()
            .flat_map(|index| [Self::WgpuIndex(index), Self::CudaIndex(index), Self::RocmIndex(index)]);
        let mut choices =
            [Self::Auto, Self::Cpu, Self::Wgpu, Self::Cuda, Self::Rocm].into_iter().chain(indexed);
        choices.find(|choice| choice.to_string() == text).ok_or_else(|| {
            Error::invalid(
                "DeviceChoice",
                "device",
                format!("is {text:?}"),
                "auto, cpu, wgpu[:N], cuda[:N] or rocm[:N]. Vulkan and Metal are `wgpu`",
            )
        })
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        choice.to_string()
    }
}
