use strum::{Display, EnumString, VariantNames};

use crate::Error;

/// A published family of models, with its own layout, start values and optimizer settings.
///
/// It parses from, and prints as, `rwkv7`, `gated-delta`, `mamba2`, `kda` or `mamba3`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", parse_err_ty = Error, parse_err_fn = unknown)]
#[non_exhaustive]
pub enum Architecture {
    /// Layers of time-mix and channel-mix, with layer norms and a norm after the embedding.
    Rwkv7,
    /// Layers of gated delta net and gated MLP, with RMS norms.
    GatedDelta,
    /// Layers of Mamba2 alone, with RMS norms and a tied head.
    Mamba2,
    /// Layers of Kimi Delta Attention and gated MLP, with RMS norms.
    Kda,
    /// Layers of Mamba-3 and gated MLP, with RMS norms and a tied head.
    Mamba3,
}

fn unknown(text: &str) -> Error {
    Error::invalid(
        "Architecture",
        "name",
        format!("is {text:?}"),
        format!("one of {}", Architecture::VARIANTS.join(", ")),
    )
}
