//! The published formats. Each has a file here that reads and writes its settings, and names its
//! tensors. Errors are the reason alone.

mod gated_delta_net;
mod mamba2;
mod mamba_ssm;
mod names;
mod qwen;
mod rwkv7;
pub(super) mod rwkv7_pth;
mod settings;

use std::{fmt, str::FromStr};

pub(super) use names::Names;
use serde_json::Value;
use settings::Settings;

use super::{config::FORMAT, differences::changes};
use crate::{
    Error,
    models::{BlockConfig, LanguageModelConfig},
};

/// The settings of a `LanguageModelConfig` that shape only start values and rounding.
const NOT_OF_THE_FUNCTION: [&str; 5] = ["architecture", "precision", "layer", "layers", "residual_blocks"];

/// Another library's way to store a model.
///
/// It parses from, and prints as, the name that each variant gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// `mamba2`: transformers' `Mamba2ForCausalLM`.
    Mamba2,
    /// `mamba-ssm`: mamba-ssm's `MambaLMHeadModel` with Mamba2 layers, and perhaps gated MLPs.
    MambaSsm,
    /// `rwkv7`: flash-linear-attention's `RWKV7ForCausalLM`.
    Rwkv7,
    /// `rwkv7-pth`: RWKV-LM's `.pth` file, which has no configuration.
    Rwkv7Pth,
    /// `gated-deltanet`: flash-linear-attention's `GatedDeltaNetForCausalLM`.
    GatedDeltaNet,
    /// `qwen3.5`: transformers' `Qwen3_5ForCausalLM`, or the text model of a multimodal Qwen3.5.
    Qwen35,
}

impl Format {
    pub(super) const ALL: [Self; 6] =
        [Self::Mamba2, Self::MambaSsm, Self::Rwkv7, Self::Rwkv7Pth, Self::GatedDeltaNet, Self::Qwen35];

    /// The format whose refusal says most about a model that none can hold.
    pub(super) fn nearest(model: &LanguageModelConfig) -> Self {
        match model.blocks[0] {
            _ if qwen::attention(model).is_some() => Self::Qwen35,
            BlockConfig::Mamba2(_) => Self::Mamba2,
            BlockConfig::Rwkv7TimeMix(_) => Self::Rwkv7,
            _ => Self::GatedDeltaNet,
        }
    }

    /// `has` says whether the files have a tensor, which tells a format's variants apart.
    pub(super) fn names(self, has: impl Fn(&str) -> bool) -> Names {
        match self {
            Self::Mamba2 => mamba2::names(has),
            Self::MambaSsm => mamba_ssm::NAMES,
            Self::Rwkv7 => rwkv7::names(has),
            Self::Rwkv7Pth => rwkv7_pth::NAMES,
            Self::GatedDeltaNet => gated_delta_net::NAMES,
            Self::Qwen35 => qwen::names(has),
        }
    }

    /// The `config.json` of the model in which each block is like the first of its kind in this one.
    pub(super) fn write_config(self, model: &LanguageModelConfig) -> Result<Option<Value>, String> {
        let config = match self {
            Self::Mamba2 => mamba2::write(model),
            Self::MambaSsm => mamba_ssm::write(model),
            Self::Rwkv7 => rwkv7::write(model),
            Self::Rwkv7Pth => return Ok(None),
            Self::GatedDeltaNet => gated_delta_net::write(model),
            Self::Qwen35 => qwen::write(model),
        };
        config.map(Some).ok_or("its blocks are of other kinds".into())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mamba2 => "mamba2",
            Self::MambaSsm => "mamba-ssm",
            Self::Rwkv7 => "rwkv7",
            Self::Rwkv7Pth => "rwkv7-pth",
            Self::GatedDeltaNet => "gated-deltanet",
            Self::Qwen35 => "qwen3.5",
        })
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|format| format.to_string() == text).ok_or_else(|| {
            let known = Self::ALL.map(|format| format.to_string()).join(", ");
            Error::invalid("Format", "name", format!("is {text:?}"), format!("one of {known}"))
        })
    }
}

/// Recognises another library's `config.json`, and accounts for every setting in it.
pub(super) fn read_config(config: Value) -> Result<(Format, LanguageModelConfig), String> {
    type Reader = fn(&mut Settings) -> Result<LanguageModelConfig, String>;
    let (format, read): (_, Reader) = match config["model_type"].as_str() {
        Some("mamba2") => (Format::Mamba2, mamba2::read),
        Some("rwkv7") => (Format::Rwkv7, rwkv7::read),
        Some("gated_deltanet") => (Format::GatedDeltaNet, gated_delta_net::read),
        Some("qwen3_5_text") => (Format::Qwen35, qwen::read),
        Some("qwen3_5") => (Format::Qwen35, qwen::read_multimodal),
        Some(kind) if kind.contains("_moe") => {
            return Err(format!("`model_type` is {kind:?}, a mixture of experts, which is not implemented"));
        }
        Some(kind) => {
            let known = "mamba2, rwkv7, gated_deltanet, qwen3_5 and qwen3_5_text";
            return Err(format!("`model_type` is {kind:?}, but only {known} are implemented"));
        }
        None if config.get("d_model").is_some() => (Format::MambaSsm, mamba_ssm::read),
        None => return Err(format!("has no `model_type`, no `d_model` and no `format` of \"{FORMAT}\"")),
    };
    let model = Settings::read(config, read)?;
    model.validate().map_err(|error| error.to_string())?;
    Ok((format, model))
}

/// Names a setting in which the second model computes something other than the first.
pub(super) fn check_same_function(
    model: &LanguageModelConfig,
    other: &LanguageModelConfig,
) -> Result<(), String> {
    let function = |model: &LanguageModelConfig| {
        let mut all =
            serde_json::to_value(model.resolved()).expect("a configuration has only strings as keys");
        let strip = |settings: &mut Value| {
            // The first time-mix block has no such projection.
            let unused = (settings["layer"] == 0).then_some("residual_rank");
            if let Value::Object(settings) = settings {
                settings.retain(|key, _| !NOT_OF_THE_FUNCTION.contains(&&**key) && Some(&**key) != unused);
            }
        };
        strip(&mut all);
        all["blocks"].as_array_mut().into_iter().flatten().for_each(strip);
        all
    };
    let changes = changes(&function(model), &function(other));
    // Another kind of block explains any other difference in it.
    let change = changes.iter().find(|change| change.setting.ends_with(".kind")).or(changes.first());
    change.map_or(Ok(()), |change| {
        Err(format!("`{}` is {}, but would be {}", change.setting, change.old, change.new))
    })
}

/// The configuration of the first block of a kind.
macro_rules! first {
    ($model:expr, $kind:ident) => {
        $model.blocks.iter().find_map(|block| match block {
            $crate::models::BlockConfig::$kind(config) => Some(config),
            _ => None,
        })
    };
}
use first;
