use burn::{
    config::Config,
    module::{Module, ModuleVisitor, Param},
    tensor::{Device, Tensor},
};

use super::{Architecture, BlockConfig, LanguageModel, embedding::Embedding, language_model::Residual};
use crate::{
    Error,
    blocks::{
        GatedDeltaNetConfig, GatedMlpConfig, Mamba2Config, Precision, Rwkv7ChannelMixConfig,
        Rwkv7TimeMixConfig,
        init::{Fill, Init},
        limits::Limits,
        methods::init_methods,
        norm::Norm,
    },
};

/// The norm before each block and before the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormKind {
    /// Divides by the root mean square, then scales.
    Rms,
    /// Subtracts the mean, divides by the deviation, then scales and shifts.
    Layer,
}

/// Configures a [`LanguageModel`]. Start from a [`preset`](Self::preset), or list the blocks.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct LanguageModelConfig {
    /// Whose start values the embedding and the head take. The blocks need not be of this family.
    pub architecture: Architecture,
    /// The number of distinct tokens.
    pub vocabulary: usize,
    /// The width of the residual stream, and of every block.
    pub width: usize,
    /// The blocks in order. Each adds `block(norm(stream))` to the stream.
    pub blocks: Vec<BlockConfig>,
    /// The kind of every norm in the stack itself.
    #[config(default = "NormKind::Rms")]
    pub norm: NormKind,
    /// What those norms add under their roots.
    #[config(default = 1e-5)]
    pub norm_epsilon: f64,
    /// Whether a norm follows the embedding.
    #[config(default = false)]
    pub embedding_norm: bool,
    /// Whether the head is the embedding, transposed.
    #[config(default = false)]
    pub tied_head: bool,
    /// The precision of the head and, unless this is [`Precision::Input`], of every block.
    #[config(default = "Precision::Input")]
    pub precision: Precision,
}

impl LanguageModelConfig {
    init_methods!(LanguageModel);

    /// The architecture as published, with this many layers and each block's default sizes.
    pub fn preset(architecture: Architecture, vocabulary: usize, width: usize, layers: usize) -> Self {
        let layer = |layer| match architecture {
            Architecture::Rwkv7 => vec![
                Rwkv7TimeMixConfig::new(width).with_layer(layer).with_layers(layers).into(),
                Rwkv7ChannelMixConfig::new(width).with_layer(layer).with_layers(layers).into(),
            ],
            Architecture::GatedDelta => {
                vec![GatedDeltaNetConfig::new(width).into(), GatedMlpConfig::new(width).into()]
            }
            Architecture::Mamba2 => vec![Mamba2Config::new(width).with_residual_blocks(layers).into()],
        };
        let config = Self::new(architecture, vocabulary, width, (0..layers).flat_map(layer).collect());
        match architecture {
            Architecture::Rwkv7 => config.with_norm(NormKind::Layer).with_embedding_norm(true),
            Architecture::GatedDelta => config.with_norm_epsilon(1e-6),
            Architecture::Mamba2 => config.with_tied_head(true),
        }
    }

    /// Sets the size of every block's heads, and of Mamba2's state.
    pub fn with_head_size(mut self, size: usize) -> Self {
        for block in &mut self.blocks {
            match block {
                BlockConfig::Rwkv7TimeMix(config) => config.head_size = size,
                BlockConfig::GatedDeltaNet(config) => (config.key_size, config.value_size) = (size, size),
                BlockConfig::Mamba2(config) => (config.head_size, config.state_size) = (size, size),
                BlockConfig::GatedAttention(config) => config.head_size = size,
                BlockConfig::Rwkv7ChannelMix(_) | BlockConfig::GatedMlp(_) => {}
            }
        }
        self
    }

    /// Counts the model's parameters, without making them.
    pub fn parameters(&self) -> Result<usize, Error> {
        struct Count(usize);

        impl ModuleVisitor for Count {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 += param.lazy_shape().num_elements();
            }
        }

        self.validate()?;
        let mut count = Count(0);
        self.build(&mut Init::placeholders(&Device::flex())).visit(&mut count);
        Ok(count.0)
    }

    /// The operations of attention's scores and sums for a token in training, on average over a sequence
    /// of this length: two products with half of the keys, and twice that in the backward.
    pub(crate) fn attention_flops(&self, length: usize) -> f64 {
        let channels = self.blocks.iter().map(|block| match block {
            BlockConfig::GatedAttention(config) => config.heads().1 * config.head_size,
            _ => 0,
        });
        6.0 * channels.sum::<usize>() as f64 * (length + 1) as f64
    }

    /// Checks every setting, the blocks' included.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("LanguageModelConfig");
        limits.size("vocabulary", self.vocabulary)?;
        limits.size("width", self.width)?;
        limits.size("blocks.len()", self.blocks.len())?;
        limits.positive("norm_epsilon", self.norm_epsilon)?;
        let mut time_mixes = 0;
        for (index, block) in self.blocks.iter().enumerate() {
            block.validate()?;
            let needed = || format!("{}, the model's width, in block {index}", self.width);
            limits.require("blocks[].width", block.width(), block.width() == self.width, needed)?;
            if let BlockConfig::Rwkv7TimeMix(config) = block {
                let needed = || format!("{time_mixes}, the number of time-mix blocks before block {index}");
                limits.require("blocks[].layer", config.layer, config.layer == time_mixes, needed)?;
                time_mixes += 1;
            }
        }
        Ok(())
    }

    /// The same model, with every size that was unset written out.
    pub(crate) fn resolved(&self) -> Self {
        Self { blocks: self.blocks.iter().map(BlockConfig::resolved).collect(), ..self.clone() }
    }

    pub(crate) fn build(&self, init: &mut Init) -> LanguageModel {
        let &Self { vocabulary, width, .. } = self;
        let (embedding, head) = match self.architecture {
            Architecture::Rwkv7 => {
                let gain = 0.5 * (vocabulary as f64 / width as f64).max(1.0).sqrt();
                (Fill::Uniform(1e-4), Fill::Orthogonal(gain))
            }
            Architecture::GatedDelta => (Fill::Normal(0.02), Fill::Normal(0.02)),
            Architecture::Mamba2 => (Fill::Normal(0.02), Fill::fan_in(width)),
        };
        let model = LanguageModel {
            embedding: Embedding { weight: init.tensor([vocabulary, width], embedding) },
            embedding_norm: self.embedding_norm.then(|| self.new_norm(init)),
            blocks: (self.blocks.iter())
                .map(|block| Residual {
                    pre_norm: self.new_norm(init),
                    block: block.build(init),
                    start_state: None,
                })
                .collect(),
            final_norm: self.new_norm(init),
            head: (!self.tied_head).then(|| init.linear(width, vocabulary, head)),
            config: self.resolved(),
        };
        if self.precision == Precision::Input { model } else { model.with_precision(self.precision) }
    }

    fn new_norm(&self, init: &mut Init) -> Norm {
        match self.norm {
            NormKind::Rms => Norm::rms(init, self.width, self.width, self.norm_epsilon),
            NormKind::Layer => Norm::layer(init, self.width, self.width, self.norm_epsilon, 1.0),
        }
    }
}
