use std::{fmt, str::FromStr};

use crate::Error;

/// A published family of models, with its own layout, start values and optimizer settings.
///
/// It parses from, and prints as, `rwkv7`, `gated-delta` or `mamba2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Architecture {
    /// Layers of time-mix and channel-mix, with layer norms and a norm after the embedding.
    Rwkv7,
    /// Layers of gated delta net and gated MLP, with RMS norms.
    GatedDelta,
    /// Layers of Mamba2 alone, with RMS norms and a tied head.
    Mamba2,
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rwkv7 => "rwkv7",
            Self::GatedDelta => "gated-delta",
            Self::Mamba2 => "mamba2",
        })
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = [Self::Rwkv7, Self::GatedDelta, Self::Mamba2];
        known.into_iter().find(|architecture| architecture.to_string() == text).ok_or_else(|| {
            Error::invalid("Architecture", "name", format!("is {text:?}"), "rwkv7, gated-delta or mamba2")
        })
    }
}
