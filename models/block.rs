//! Any one of the blocks, as a member of a stack.

use burn::{module::Module, tensor::Tensor};

use crate::{
    Documents, Error,
    blocks::{
        GatedAttention, GatedAttentionConfig, GatedDeltaNet, GatedDeltaNetConfig, GatedMlp, GatedMlpConfig,
        Mamba2, Mamba2Config, Precision, Rwkv7ChannelMix, Rwkv7ChannelMixConfig, Rwkv7TimeMix,
        Rwkv7TimeMixConfig, State, init::Init,
    },
    ops::{Path, Plan},
};

/// Configures one block of a stack. Each block's own configuration converts into this.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum BlockConfig {
    /// An [`Rwkv7TimeMix`].
    Rwkv7TimeMix(Rwkv7TimeMixConfig),
    /// An [`Rwkv7ChannelMix`].
    Rwkv7ChannelMix(Rwkv7ChannelMixConfig),
    /// A [`GatedDeltaNet`].
    GatedDeltaNet(GatedDeltaNetConfig),
    /// A [`Mamba2`].
    Mamba2(Mamba2Config),
    /// A [`GatedAttention`].
    GatedAttention(GatedAttentionConfig),
    /// A [`GatedMlp`].
    GatedMlp(GatedMlpConfig),
}

#[derive(Module, Debug)]
#[expect(clippy::large_enum_variant, reason = "a boxed module is no module")]
pub(super) enum Block {
    Rwkv7TimeMix(Rwkv7TimeMix),
    Rwkv7ChannelMix(Rwkv7ChannelMix),
    GatedDeltaNet(GatedDeltaNet),
    Mamba2(Mamba2),
    GatedAttention(GatedAttention),
    GatedMlp(GatedMlp),
}

/// Writes the methods that do the same for every kind.
macro_rules! for_every_kind {
    ($($kind:ident($config:ty)),*) => {
        $(impl From<$config> for BlockConfig {
            fn from(config: $config) -> Self {
                Self::$kind(config)
            }
        })*

        impl BlockConfig {
            pub(super) fn validate(&self) -> Result<(), Error> {
                match self { $(Self::$kind(config) => config.validate()),* }
            }

            pub(super) fn width(&self) -> usize {
                match self { $(Self::$kind(config) => config.width),* }
            }

            pub(super) fn set_precision(&mut self, precision: Precision) {
                match self { $(Self::$kind(config) => config.precision = precision),* }
            }

            pub(super) fn build(&self, init: &mut Init) -> Block {
                match self { $(Self::$kind(config) => Block::$kind(config.build(init))),* }
            }
        }

        impl Block {
            pub fn precision(&self) -> Precision {
                match self { $(Self::$kind(block) => block.precision()),* }
            }

            pub fn with_precision(self, precision: Precision) -> Self {
                match self { $(Self::$kind(block) => Self::$kind(block.with_precision(precision))),* }
            }
        }
    };
}

for_every_kind!(
    Rwkv7TimeMix(Rwkv7TimeMixConfig),
    Rwkv7ChannelMix(Rwkv7ChannelMixConfig),
    GatedDeltaNet(GatedDeltaNetConfig),
    Mamba2(Mamba2Config),
    GatedAttention(GatedAttentionConfig),
    GatedMlp(GatedMlpConfig)
);

impl BlockConfig {
    /// The same block, with every size that was unset written out.
    pub(super) fn resolved(&self) -> Self {
        match self {
            Self::Rwkv7TimeMix(config) => config.resolved().into(),
            Self::Rwkv7ChannelMix(config) => config.resolved().into(),
            Self::GatedDeltaNet(config) => config.resolved().into(),
            Self::Mamba2(_) => self.clone(),
            Self::GatedAttention(config) => config.resolved().into(),
            Self::GatedMlp(config) => config.resolved().into(),
        }
    }
}

impl Block {
    /// `v_first` travels up the stack, from the first time-mix block to the others.
    pub fn forward(
        &self,
        x: Tensor<3>,
        v_first: &mut Option<Tensor<3>>,
        documents: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        match self {
            Self::Rwkv7TimeMix(block) => {
                // An earlier block may have another precision.
                let cast = |values: Tensor<3>| {
                    if values.dtype() == x.dtype() { values } else { values.cast(x.dtype()) }
                };
                let values = v_first.take().map(cast);
                let (y, values, state) = block.try_forward_with_v_first(x, values, documents, state)?;
                *v_first = Some(values);
                Ok((y, state))
            }
            Self::Rwkv7ChannelMix(block) => block.try_forward(x, documents, state),
            Self::GatedDeltaNet(block) => block.try_forward(x, documents, state),
            Self::Mamba2(block) => block.try_forward(x, documents, state),
            Self::GatedAttention(block) => block.try_forward(x, documents, state),
            Self::GatedMlp(_) if state.is_some_and(|state| state.sequences().is_some()) => {
                Err(Error::invalid("GatedMlp", "state", "holds tensors", "to be empty for this block"))
            }
            Self::GatedMlp(block) => Ok((block.try_forward(x)?, State::default())),
        }
    }

    /// Refuses what the device or the path cannot run. A block without a recurrence or attention has no plan.
    pub fn plan(&self, x: &Tensor<3>, documents: Option<&Documents>) -> Result<Option<Plan>, Error> {
        match self {
            Self::Rwkv7TimeMix(block) => block.plan(x, documents).map(Some),
            Self::Rwkv7ChannelMix(block) => block.begin(x, documents).map(|_| None),
            Self::GatedDeltaNet(block) => block.plan(x, documents).map(Some),
            Self::Mamba2(block) => block.plan(x, documents).map(Some),
            Self::GatedMlp(block) => block.begin(x, None).map(|_| None),
            Self::GatedAttention(block) => block.plan(x, documents).map(Some),
        }
    }

    pub fn with_path(self, path: Option<Path>) -> Self {
        match self {
            Self::Rwkv7TimeMix(block) => Self::Rwkv7TimeMix(block.with_path(path)),
            Self::Rwkv7ChannelMix(block) => Self::Rwkv7ChannelMix(block.with_path(path)),
            Self::GatedDeltaNet(block) => Self::GatedDeltaNet(block.with_path(path)),
            Self::Mamba2(block) => Self::Mamba2(block.with_path(path)),
            Self::GatedAttention(block) => Self::GatedAttention(block.with_path(path)),
            Self::GatedMlp(_) => self,
        }
    }
}
