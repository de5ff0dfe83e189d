//! The `--precision` flag.

use anyhow::{Result, ensure};
use burn::tensor::Device;
use burn_recurrent::{blocks::Precision, device};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Products {
    F32,
    Bf16,
}

impl Products {
    /// The one that was `given`, if the device has it, and otherwise the faster one there.
    pub fn choose(given: Option<Self>, device: &Device) -> Result<Self> {
        let chosen =
            given.unwrap_or_else(|| if device::prefers_bf16(device) { Self::Bf16 } else { Self::F32 });
        ensure!(
            chosen == Self::F32 || device::has_bf16(device),
            "this device has no bf16: give --precision f32. If it is a GPU with matrix units, the `vulkan` feature may reach them"
        );
        Ok(chosen)
    }

    pub fn precision(self) -> Precision {
        if self == Self::Bf16 { Precision::Bf16 } else { Precision::Input }
    }
}
