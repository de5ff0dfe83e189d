use burn::{
    config::Config,
    module::{Module, ModuleVisitor, Param},
    tensor::{Device, Tensor},
};

use super::{
    Architecture, BlockConfig, LanguageModel, NormKind, StackConfig, embedding::Embedding, inlined::Inlined,
};
use crate::{
    Error,
    blocks::{
        Precision, Role, WithRole,
        methods::init_methods,
        parts::{Fill, Init, Limits},
    },
};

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
    /// The indices of the blocks, in rising order, whose norm comes after them: they add `norm(block(stream))`.
    pub post_norm_blocks: Option<Vec<usize>>,
    /// A constant factor for the embedding.
    pub embedding_multiplier: Option<f64>,
    /// A constant factor for each block's output.
    pub residual_multiplier: Option<f64>,
    /// A constant factor for the logits.
    pub logits_multiplier: Option<f64>,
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
        let StackConfig { blocks, norm, norm_epsilon, .. } = StackConfig::preset(architecture, width, layers);
        let config = Self { norm, norm_epsilon, ..Self::new(architecture, vocabulary, width, blocks) };
        match architecture {
            Architecture::Rwkv7 => config.with_embedding_norm(true),
            Architecture::GatedDelta | Architecture::Kda => config,
            Architecture::Mamba2 | Architecture::Mamba3 => config.with_tied_head(true),
        }
    }

    /// Makes a hybrid. See [`StackConfig::with_attention_every`].
    pub fn with_attention_every(self, period: usize) -> Self {
        Self { blocks: self.stack().with_attention_every(period).blocks, ..self }
    }

    /// Sets the size of every block's heads, and of Mamba2's state.
    pub fn with_head_size(self, size: usize) -> Self {
        Self { blocks: self.stack().with_head_size(size).blocks, ..self }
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
        let channels = self.blocks.iter().map(|block| block.get().attention_channels());
        6.0 * channels.sum::<usize>() as f64 * (length + 1) as f64
    }

    /// Checks every setting, the blocks' included.
    pub fn validate(&self) -> Result<(), Error> {
        let limits = Limits("LanguageModelConfig");
        limits.size("vocabulary", self.vocabulary)?;
        limits.positive("embedding_multiplier", self.embedding_multiplier.unwrap_or(1.0))?;
        limits.positive("logits_multiplier", self.logits_multiplier.unwrap_or(1.0))?;
        self.stack().validate_within(limits)?;
        self.blocks.iter().position(|block| !block.get().is_causal()).map_or(Ok(()), |index| {
            let found = format!(
                "has a `{}` at index {index} that reads later tokens",
                self.blocks[index].get().name()
            );
            Err(Error::invalid(limits.0, "blocks", found, "only causal ones, since it predicts those tokens"))
        })
    }

    /// The same model, with every size that was unset written out.
    pub(crate) fn resolved(&self) -> Self {
        let mut resolved = self.clone();
        resolved.blocks.iter_mut().for_each(|block| block.get_mut().resolve());
        resolved.post_norm_blocks.take_if(|indices| indices.is_empty());
        let Self { embedding_multiplier, residual_multiplier, logits_multiplier, .. } = &mut resolved;
        for multiplier in [embedding_multiplier, residual_multiplier, logits_multiplier] {
            multiplier.take_if(|multiplier| *multiplier == 1.0);
        }
        resolved
    }

    pub(crate) fn build(&self, init: &mut Init) -> LanguageModel {
        let &Self { vocabulary, width, .. } = self;
        let (embedding, head) = match self.architecture {
            Architecture::Rwkv7 => {
                let gain = 0.5 * (vocabulary as f64 / width as f64).max(1.0).sqrt();
                (Fill::Uniform(1e-4), Fill::Orthogonal(gain))
            }
            Architecture::GatedDelta | Architecture::Kda => (Fill::Normal(0.02), Fill::Normal(0.02)),
            Architecture::Mamba2 | Architecture::Mamba3 => (Fill::Normal(0.02), Fill::fan_in(width)),
        };
        let stack = self.stack();
        let model = LanguageModel {
            embedding: Embedding { weight: init.tensor([vocabulary, width], embedding) },
            embedding_norm: self.embedding_norm.then(|| stack.new_norm(init)),
            stack: Inlined(stack.build(init)),
            head: (!self.tied_head)
                .then(|| WithRole::new(init.linear(width, vocabulary, head), Role::NO_PROJECTION)),
            config: self.resolved(),
        };
        if self.precision == Precision::Input { model } else { model.with_precision(self.precision) }
    }

    fn stack(&self) -> StackConfig {
        StackConfig::new(self.width, self.blocks.clone())
            .with_post_norm_blocks(self.post_norm_blocks.clone())
            .with_residual_multiplier(self.residual_multiplier)
            .with_norm(self.norm)
            .with_norm_epsilon(self.norm_epsilon)
    }
}
