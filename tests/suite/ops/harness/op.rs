use std::fmt;

use burn::tensor::DType;
use burn_recurrent::ops::Path;

use crate::support::{Target, targets};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Wkv7,
    GatedDelta,
    Ssd,
    CausalConv,
    Kda,
    Mamba3,
}

/// What an input is to its op, which settles its shape and its dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Key,
    Value,
    /// A gate for each channel of a key.
    KeyGate,
    /// A gate for each head.
    Gate,
    /// A weight for each head, or for each of a convolution's channels.
    Weight,
    /// A weight for each channel of each head's key.
    KeyWeight,
    Taps,
    /// A gate for each angle, which the heads share.
    AngleGate,
    State,
    AngleState,
    KeyState,
    ValueState,
}

/// A convolution has `value_size` channels, and its width is `key_size`.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub batch: usize,
    pub time: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl Op {
    pub const ALL: [Self; 6] =
        [Self::Wkv7, Self::GatedDelta, Self::Ssd, Self::CausalConv, Self::Kda, Self::Mamba3];
    pub const RECURRENCES: [Self; 5] = [Self::Wkv7, Self::GatedDelta, Self::Ssd, Self::Kda, Self::Mamba3];

    pub fn name(self) -> &'static str {
        match self {
            Self::Wkv7 => "wkv7",
            Self::GatedDelta => "gated_delta",
            Self::Ssd => "ssd",
            Self::CausalConv => "causal_conv",
            Self::Kda => "kda",
            Self::Mamba3 => "mamba3",
        }
    }

    /// Every input, under the fixtures' names.
    pub fn inputs(self) -> &'static [(&'static str, Role)] {
        use Role::*;
        match self {
            Self::Wkv7 => &[
                ("r", Key),
                ("w", KeyGate),
                ("k", Key),
                ("v", Value),
                ("a", Key),
                ("b", Key),
                ("state", State),
            ],
            Self::GatedDelta => {
                &[("q", Key), ("k", Key), ("v", Value), ("g", Gate), ("beta", Gate), ("state", State)]
            }
            Self::Ssd => &[
                ("x", Value),
                ("dt", Gate),
                ("A", Weight),
                ("B", Key),
                ("C", Key),
                ("D", Weight),
                ("state", State),
            ],
            Self::CausalConv => &[("x", Value), ("weight", Taps), ("bias", Weight), ("state", State)],
            Self::Kda => {
                &[("q", Key), ("k", Key), ("v", Value), ("g", KeyGate), ("beta", Gate), ("state", State)]
            }
            Self::Mamba3 => &[
                ("x", Value),
                ("g", Gate),
                ("dt", Gate),
                ("trap", Gate),
                ("theta", AngleGate),
                ("B", Key),
                ("C", Key),
                ("B_bias", KeyWeight),
                ("C_bias", KeyWeight),
                ("D", Weight),
                ("state", State),
                ("angle_state", AngleState),
                ("key_state", KeyState),
                ("value_state", ValueState),
            ],
        }
    }

    /// The parts of the state, which are inputs and outputs.
    pub fn states(self) -> Vec<&'static str> {
        self.inputs().iter().filter(|(_, role)| role.is_state()).map(|(name, _)| *name).collect()
    }

    pub fn outputs(self) -> Vec<&'static str> {
        [vec!["y"], self.states()].concat()
    }

    /// The role of an input, an output or a gradient, with or without its prefix.
    pub fn role(self, name: &str) -> Role {
        let name = name.rsplit('.').next().unwrap_or(name);
        let mut roles = self.inputs().iter().chain(&[("y", Role::Value)]);
        roles.find(|(known, _)| *known == name).unwrap_or_else(|| panic!("{self} has no `{name}`")).1
    }

    pub fn shape(self, role: Role, sizes: Sizes, sequences: usize, angles: usize) -> Vec<usize> {
        let Sizes { batch, time, key_heads, value_heads, key_size, value_size } = sizes;
        match (self, role) {
            (Self::CausalConv, Role::Value) => vec![batch, time, value_size],
            (Self::CausalConv, Role::Weight) => vec![value_size],
            (Self::CausalConv, Role::State) => vec![sequences, key_size - 1, value_size],
            (Self::Ssd | Self::Mamba3, Role::State) => vec![sequences, value_heads, value_size, key_size],
            (_, Role::State) => vec![sequences, value_heads, key_size, value_size],
            (_, Role::AngleState) => vec![sequences, value_heads, angles],
            (_, Role::KeyState) => vec![sequences, value_heads, key_size],
            (_, Role::ValueState) => vec![sequences, value_heads, value_size],
            (_, Role::Key) => vec![batch, time, key_heads, key_size],
            (_, Role::KeyGate) => vec![batch, time, value_heads, key_size],
            (_, Role::AngleGate) => vec![batch, time, angles],
            (_, Role::KeyWeight) => vec![value_heads, key_size],
            (_, Role::Value) => vec![batch, time, value_heads, value_size],
            (_, Role::Gate) => vec![batch, time, value_heads],
            (_, Role::Weight) => vec![value_heads],
            (_, Role::Taps) => vec![value_size, key_size],
        }
    }

    /// The sizes that most tests share, because each new head size may compile new kernels.
    pub fn sizes(self, batch: usize, time: usize) -> Sizes {
        let key_size = if self == Self::CausalConv { 4 } else { 64 };
        let key_heads = if self == Self::Wkv7 { 2 } else { 1 };
        Sizes { batch, time, key_heads, value_heads: 2, key_size, value_size: 64 }
    }

    /// Every target that has this op.
    pub fn all_targets(self) -> Vec<Target> {
        targets().into_iter().filter(|target| self != Self::CausalConv || !target.is_chunked()).collect()
    }

    /// Leaves out the targets that differ from another only in how they load and store.
    pub fn targets(self) -> Vec<Target> {
        let is_main = |target: &Target| match (target.path, target.dtype) {
            (_, DType::F16) => false,
            (Path::Portable, DType::BF16) => self == Self::CausalConv,
            _ => true,
        };
        self.all_targets().into_iter().filter(is_main).collect()
    }

    /// The [`targets`](Self::targets) but the reference.
    pub fn kernels(self) -> Vec<Target> {
        self.targets().into_iter().filter(|target| target.path != Path::Reference).collect()
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Role {
    pub fn is_activation(self) -> bool {
        matches!(self, Self::Key | Self::Value)
    }

    pub fn is_weight(self) -> bool {
        matches!(self, Self::Weight | Self::KeyWeight | Self::Taps)
    }

    pub fn is_state(self) -> bool {
        matches!(self, Self::State | Self::AngleState | Self::KeyState | Self::ValueState)
    }
}

impl Sizes {
    pub fn with_heads(self, key_heads: usize, value_heads: usize) -> Self {
        Self { key_heads, value_heads, ..self }
    }

    pub fn with_head_sizes(self, key_size: usize, value_size: usize) -> Self {
        Self { key_size, value_size, ..self }
    }
}
