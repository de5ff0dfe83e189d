use std::collections::HashMap;

use burn::{config::Config, nn::DropoutConfig};

use super::{Architecture, BlockConfig, Stack, stack::Residual};
use crate::{
    Error,
    blocks::{
        GatedAttentionConfig, GatedDeltaNetConfig, GatedMlpConfig, KimiDeltaAttentionConfig, Mamba2Config,
        Mamba3Config, Precision, Rwkv7ChannelMixConfig, Rwkv7TimeMixConfig, SelfAttentionConfig,
        methods::init_methods,
        parts::{Init, Limits, Norm},
    },
};

/// The norm before each block, and after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormKind {
    /// Divides by the root mean square, then scales.
    Rms,
    /// Subtracts the mean, divides by the deviation, then scales and shifts.
    Layer,
}

/// Configures a [`Stack`]. List the blocks, or start from a [`preset`](Self::preset).
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct StackConfig {
    /// The width of the input, the output and every block.
    pub width: usize,
    /// The blocks in order.
    pub blocks: Vec<BlockConfig>,
    /// The indices of the blocks, in rising order, whose norm comes after them: they add `norm(block(stream))`.
    pub post_norm_blocks: Option<Vec<usize>>,
    /// A constant factor for each block's output.
    pub residual_multiplier: Option<f64>,
    /// The kind of every norm in the stack itself.
    #[config(default = "NormKind::Rms")]
    pub norm: NormKind,
    /// What those norms add under their roots.
    #[config(default = 1e-5)]
    pub norm_epsilon: f64,
    /// The probability with which training drops each channel of each block's output, at least 0 and below 1.
    #[config(default = 0.0)]
    pub dropout: f64,
    /// The precision of every block, unless this is [`Precision::Input`].
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl StackConfig {
    init_methods!(Stack);

    /// The architecture's layers and norms as published, with each block's default sizes.
    pub fn preset(architecture: Architecture, width: usize, layers: usize) -> Self {
        let layer = |layer| match architecture {
            Architecture::Rwkv7 => vec![
                Rwkv7TimeMixConfig::new(width).with_layer(layer).with_layers(layers).into(),
                Rwkv7ChannelMixConfig::new(width).with_layer(layer).with_layers(layers).into(),
            ],
            Architecture::GatedDelta => {
                vec![GatedDeltaNetConfig::new(width).into(), GatedMlpConfig::new(width).into()]
            }
            Architecture::Mamba2 => vec![Mamba2Config::new(width).with_residual_blocks(layers).into()],
            Architecture::Kda => {
                vec![KimiDeltaAttentionConfig::new(width).into(), GatedMlpConfig::new(width).into()]
            }
            Architecture::Mamba3 => vec![
                Mamba3Config::new(width).with_residual_blocks(layers.saturating_mul(2)).into(),
                // mamba-ssm rounds an MLP's width so.
                GatedMlpConfig::new(width)
                    .with_hidden_width(Some(width.div_ceil(64).saturating_mul(128)))
                    .into(),
            ],
        };
        let config = Self::new(width, (0..layers).flat_map(layer).collect());
        match architecture {
            Architecture::Rwkv7 => config.with_norm(NormKind::Layer),
            Architecture::GatedDelta | Architecture::Kda => config.with_norm_epsilon(1e-6),
            Architecture::Mamba2 | Architecture::Mamba3 => config,
        }
    }

    /// Puts attention in the place of every `period`th block that mixes tokens, or of none for 0. It is
    /// [`SelfAttention`](crate::blocks::SelfAttention) without positions for Mamba, as in Nemotron-H, and otherwise
    /// [`GatedAttention`](crate::blocks::GatedAttention), as in Qwen3.5.
    pub fn with_attention_every(mut self, period: usize) -> Self {
        let mixers = self.blocks.iter_mut().filter(|block| !block.is_feed_forward());
        for (_, block) in (1usize..).zip(mixers).filter(|(number, _)| number.is_multiple_of(period)) {
            *block = match block {
                BlockConfig::Mamba2(_) | BlockConfig::Mamba3(_) => {
                    SelfAttentionConfig::new(self.width).into()
                }
                _ => GatedAttentionConfig::new(self.width).into(),
            };
        }
        // RWKV-7's blocks know their place among their own kind.
        let time_mixes = self.blocks.iter_mut().filter_map(|block| match block {
            BlockConfig::Rwkv7TimeMix(config) => Some(config),
            _ => None,
        });
        let time_mixes = Vec::from_iter(time_mixes);
        let layers = time_mixes.len();
        for (layer, config) in time_mixes.into_iter().enumerate() {
            (config.layer, config.layers) = (layer, layers);
        }
        self
    }

    /// Sets the size of every block's heads, and of Mamba2's state.
    pub fn with_head_size(mut self, size: usize) -> Self {
        self.blocks.iter_mut().for_each(|block| block.get_mut().set_head_size(size));
        self
    }

    /// Checks every setting, the blocks' included.
    pub fn validate(&self) -> Result<(), Error> {
        self.validate_within(Limits("StackConfig"))
    }

    pub(super) fn validate_within(&self, limits: Limits) -> Result<(), Error> {
        limits.size("width", self.width)?;
        limits.size("blocks.len()", self.blocks.len())?;
        limits.positive("norm_epsilon", self.norm_epsilon)?;
        let is_probability = (0.0..1.0).contains(&self.dropout);
        limits.require("dropout", self.dropout, is_probability, || "to be at least 0 and below 1".into())?;
        limits.positive("residual_multiplier", self.residual_multiplier.unwrap_or(1.0))?;
        let (post_norms, count) = (self.post_norm_blocks.as_deref().unwrap_or_default(), self.blocks.len());
        let holds = post_norms.is_sorted_by(|a, b| a < b) && post_norms.iter().all(|&index| index < count);
        limits.require("post_norm_blocks", post_norms, holds, || format!("rising indices below {count}"))?;
        let mut counts = HashMap::new();
        for (index, block) in self.blocks.iter().enumerate() {
            block.validate()?;
            let (name, width) = (block.get().name(), block.get().width());
            let needed = || format!("{}, the model's width, in block {index}", self.width);
            limits.require("blocks[].width", width, width == self.width, needed)?;
            let earlier = counts.entry(name).or_insert(0);
            if let Some(layer) = block.get().required_index() {
                let needed = || format!("{earlier}, the number of `{name}` blocks before block {index}");
                limits.require("blocks[].layer", layer, layer == *earlier, needed)?;
            }
            *earlier += 1;
        }
        Ok(())
    }

    pub(super) fn build(&self, init: &mut Init) -> Stack {
        let residual = |(index, block): (usize, &BlockConfig)| {
            let norm = Some(self.new_norm(init));
            let is_after = self.post_norm_blocks.iter().flatten().any(|&listed| listed == index);
            let (pre_norm, post_norm) = if is_after { (None, norm) } else { (norm, None) };
            Residual { pre_norm, block: block.get().build(init), post_norm, start_state: None }
        };
        let stack = Stack {
            blocks: self.blocks.iter().enumerate().map(residual).collect(),
            residual_multiplier: self.residual_multiplier.unwrap_or(1.0),
            final_norm: self.new_norm(init),
            dropout: (self.dropout > 0.0).then(|| DropoutConfig::new(self.dropout).init()),
            width: self.width,
            norms_path: None,
        };
        if self.precision == Precision::Input { stack } else { stack.with_precision(self.precision) }
    }

    pub(super) fn new_norm(&self, init: &mut Init) -> Norm {
        match self.norm {
            NormKind::Rms => Norm::rms(init, self.width, self.width, self.norm_epsilon),
            NormKind::Layer => Norm::layer(init, self.width, self.width, self.norm_epsilon, 1.0),
        }
    }
}
