//! The published formats. Each has a file here that reads and writes its settings, and names its
//! tensors. Errors are the reason alone.

mod falcon_h1;
mod gated_delta_net;
mod granite;
mod hybrid;
mod kda;
mod mamba2;
mod mamba3;
mod mamba_ssm;
mod names;
mod nemotron_h;
mod olmo_hybrid;
mod qwen;
mod rwkv7;
pub(super) mod rwkv7_pth;
mod settings;

pub(super) use names::Names;
use serde_json::Value;
use settings::Settings;
use strum::{Display, EnumIter, EnumString, IntoEnumIterator, VariantNames};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumIter, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", parse_err_ty = Error, parse_err_fn = unknown_format)]
#[non_exhaustive]
pub enum Format {
    /// `mamba2`: transformers' `Mamba2ForCausalLM`.
    #[strum(serialize = "mamba2")]
    Mamba2,
    /// `mamba-ssm`: mamba-ssm's `MambaLMHeadModel` with Mamba2 or Mamba-3 layers, and perhaps gated MLPs.
    MambaSsm,
    /// `rwkv7`: flash-linear-attention's `RWKV7ForCausalLM`. The RWKV project's `Rwkv7ForCausalLM` loads too.
    #[strum(serialize = "rwkv7")]
    Rwkv7,
    /// `rwkv7-pth`: RWKV-LM's `.pth` file, which has no configuration.
    #[strum(serialize = "rwkv7-pth")]
    Rwkv7Pth,
    /// `gated-deltanet`: flash-linear-attention's `GatedDeltaNetForCausalLM`.
    #[strum(serialize = "gated-deltanet")]
    GatedDeltaNet,
    /// `qwen3.5`: transformers' `Qwen3_5ForCausalLM`, or the text model of a multimodal Qwen3.5.
    #[strum(serialize = "qwen3.5")]
    Qwen35,
    /// `granite`: transformers' `GraniteMoeHybridForCausalLM` without experts, such as Granite 4.0-H Micro.
    Granite,
    /// `nemotron-h`: transformers' `NemotronHForCausalLM` without experts.
    NemotronH,
    /// `falcon-h1`: transformers' `FalconH1ForCausalLM`.
    #[strum(serialize = "falcon-h1")]
    FalconH1,
    /// `olmo-hybrid`: transformers' `OlmoHybridForCausalLM`.
    OlmoHybrid,
    /// `kda`: flash-linear-attention's `KDAForCausalLM`.
    Kda,
    /// `mamba3`: flash-linear-attention's `Mamba3ForCausalLM`, in its SISO form.
    #[strum(serialize = "mamba3")]
    Mamba3,
}

impl Format {
    /// The format whose refusal says most about a model that none can hold.
    pub(super) fn nearest(model: &LanguageModelConfig) -> Self {
        match model.blocks[0] {
            BlockConfig::KimiDeltaAttention(_) => Self::Kda,
            BlockConfig::Mamba3(_) => Self::MambaSsm,
            BlockConfig::Rwkv7TimeMix(_) => Self::Rwkv7,
            _ if qwen::attention(model).is_some() => Self::Qwen35,
            BlockConfig::ParallelHybrid(_) => Self::FalconH1,
            _ if first!(model, SquaredReluMlp).is_some() => Self::NemotronH,
            _ if first!(model, SelfAttention).is_some() => match first!(model, GatedDeltaNet) {
                Some(_) => Self::OlmoHybrid,
                None => Self::Granite,
            },
            BlockConfig::Mamba2(_) => Self::Mamba2,
            _ => Self::GatedDeltaNet,
        }
    }

    /// The first format that is a class of PyTorch modules for transformers, and can hold the model.
    pub(super) fn of_modules(model: &LanguageModelConfig) -> Option<Self> {
        Self::iter().filter(|&format| format != Self::MambaSsm).find(|format| {
            let read_back =
                format.write_config(model).ok().flatten().and_then(|config| read_config(config).ok());
            read_back.is_some_and(|(_, other)| check_same_function(model, &other).is_ok())
        })
    }

    /// The names of the loaded model's modules. transformers renames some tensors on loading.
    pub(super) fn module_names(self) -> Names {
        match self {
            Self::NemotronH => Names { stack: "model.", ..self.names(|_| false) },
            Self::OlmoHybrid => olmo_hybrid::MODULE_NAMES,
            _ => self.names(|_| false),
        }
    }

    /// `has` says whether the files have a tensor, which tells a format's variants apart.
    pub(super) fn names(self, has: impl Fn(&str) -> bool) -> Names {
        match self {
            Self::Mamba2 => mamba2::names(has),
            Self::MambaSsm => mamba_ssm::NAMES,
            Self::Rwkv7 => rwkv7::names(has),
            Self::Rwkv7Pth => rwkv7_pth::NAMES,
            Self::GatedDeltaNet => gated_delta_net::names(has),
            Self::Qwen35 => qwen::names(has),
            Self::Granite => granite::NAMES,
            Self::NemotronH => nemotron_h::names(has),
            Self::FalconH1 => falcon_h1::NAMES,
            Self::OlmoHybrid => olmo_hybrid::NAMES,
            Self::Kda => kda::NAMES,
            Self::Mamba3 => mamba3::NAMES,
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
            Self::Granite => granite::write(model),
            Self::NemotronH => nemotron_h::write(model),
            Self::FalconH1 => falcon_h1::write(model),
            Self::OlmoHybrid => olmo_hybrid::write(model),
            Self::Kda => kda::write(model),
            Self::Mamba3 => mamba3::write(model),
        };
        config.map(Some).ok_or("its blocks are of other kinds".into())
    }
}

fn unknown_format(name: &str) -> Error {
    Error::invalid(
        "Format",
        "name",
        format!("is {name:?}"),
        format!("one of {}", Format::VARIANTS.join(", ")),
    )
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
        Some("granitemoehybrid") => (Format::Granite, granite::read),
        Some("nemotron_h") => (Format::NemotronH, nemotron_h::read),
        Some("falcon_h1") => (Format::FalconH1, falcon_h1::read),
        Some("olmo_hybrid") => (Format::OlmoHybrid, olmo_hybrid::read),
        Some("kda") => (Format::Kda, kda::read),
        Some("mamba3") => (Format::Mamba3, mamba3::read),
        Some(kind) if kind.contains("_moe") => {
            return Err(format!("`model_type` is {kind:?}, a mixture of experts, which is not implemented"));
        }
        Some(kind) => {
            let known = "mamba2, mamba3, rwkv7, gated_deltanet, kda, qwen3_5, qwen3_5_text, granitemoehybrid, \
                         nemotron_h, falcon_h1 and olmo_hybrid";
            return Err(format!("`model_type` is {kind:?}, but only {known} are implemented"));
        }
        None if config.get("d_model").is_some() => (Format::MambaSsm, mamba_ssm::read),
        None => {
            return Err(format!(
                "has no `model_type`, no `d_model` and no `format` of \"{FORMAT}\": a module of your own needs \
                 `RunConfig::load` or `load_module`"
            ));
        }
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
        strip(&mut all);
        all
    };
    let changes = changes(&function(model), &function(other));
    // Another kind of block explains any other difference in it.
    let change = changes.iter().find(|change| change.setting.ends_with(".kind")).or(changes.first());
    change.map_or(Ok(()), |change| {
        Err(format!("`{}` is {}, but would be {}", change.setting, change.old, change.new))
    })
}

/// Leaves only the settings that change what a model computes.
fn strip(settings: &mut Value) {
    match settings {
        Value::Array(blocks) => blocks.iter_mut().for_each(strip),
        Value::Object(settings) => {
            // The first time-mix block has no such projection.
            let unused = settings.get("layer").is_some_and(|layer| layer == 0).then_some("residual_rank");
            settings.retain(|key, _| !NOT_OF_THE_FUNCTION.contains(&&**key) && Some(&**key) != unused);
            settings.values_mut().for_each(strip);
        }
        _ => {}
    }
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
