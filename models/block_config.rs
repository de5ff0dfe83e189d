//! The configuration of any one block of a stack.

use std::{any::Any, fmt::Debug};

use serde_json::Value;

use super::{any_block::AnyBlock, custom::CustomConfig};
use crate::{
    Error,
    blocks::{
        GatedAttentionConfig, GatedDeltaNetConfig, GatedMlpConfig, GruConfig, KimiDeltaAttentionConfig,
        Mamba2Config, Mamba3Config, ParallelHybridConfig, Precision, RnnConfig, Rwkv7ChannelMixConfig,
        Rwkv7TimeMixConfig, SelfAttentionConfig, SquaredReluMlpConfig, Stackable, init::Init,
    },
};

/// Our kinds have variants of their own, which programs match on and stored configurations name.
macro_rules! block_config {
    ($($kind:ident($config:ty)),*) => {
        /// Configures one block of a stack. Each of our blocks' configurations converts into this, and
        /// [`custom`](Self::custom) takes yours.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(tag = "kind", rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum BlockConfig {
            $(
                #[doc = concat!("A [`", stringify!($kind), "`](crate::blocks::", stringify!($kind), ").")]
                $kind($config),
            )*
            /// A block of your own.
            Custom(CustomConfig),
        }

        $(impl From<$config> for BlockConfig {
            fn from(config: $config) -> Self {
                Self::$kind(config)
            }
        })*

        impl BlockConfig {
            pub(crate) fn get(&self) -> &dyn AnyConfig {
                match self {
                    $(Self::$kind(config) => config,)*
                    Self::Custom(custom) => &*custom.config,
                }
            }

            pub(super) fn get_mut(&mut self) -> &mut dyn AnyConfig {
                match self {
                    $(Self::$kind(config) => config,)*
                    Self::Custom(custom) => &mut *custom.config,
                }
            }
        }
    };
}

block_config!(
    Rwkv7TimeMix(Rwkv7TimeMixConfig),
    Rwkv7ChannelMix(Rwkv7ChannelMixConfig),
    GatedDeltaNet(GatedDeltaNetConfig),
    Mamba2(Mamba2Config),
    GatedAttention(GatedAttentionConfig),
    GatedMlp(GatedMlpConfig),
    Gru(GruConfig),
    Rnn(RnnConfig),
    SelfAttention(SelfAttentionConfig),
    SquaredReluMlp(SquaredReluMlpConfig),
    ParallelHybrid(ParallelHybridConfig),
    KimiDeltaAttention(KimiDeltaAttentionConfig),
    Mamba3(Mamba3Config)
);

impl BlockConfig {
    /// Whether it is a layer's second block, which follows one that mixes tokens.
    pub(crate) fn is_feed_forward(&self) -> bool {
        matches!(self, Self::GatedMlp(_) | Self::SquaredReluMlp(_) | Self::Rwkv7ChannelMix(_))
    }
}

/// [`Stackable`], for a configuration whose type is not known.
pub(crate) trait AnyConfig: Any + Debug + Send + Sync {
    fn name(&self) -> &'static str;
    fn validate(&self) -> Result<(), Error>;
    fn build(&self, init: &mut Init) -> AnyBlock;
    fn width(&self) -> usize;
    fn is_causal(&self) -> bool;
    fn is_replayable(&self) -> bool;
    fn precision(&self) -> Precision;
    fn set_precision(&mut self, precision: Precision);
    fn resolve(&mut self);
    fn set_head_size(&mut self, size: usize);
    fn required_index(&self) -> Option<usize>;
    fn attention_channels(&self) -> usize;
    fn recomputes_input(&self) -> bool;
    fn to_json(&self) -> serde_json::Result<Value>;
    fn boxed_clone(&self) -> Box<dyn AnyConfig>;
    fn equals(&self, other: &dyn Any) -> bool;
}

macro_rules! delegate {
    ($($method:ident -> $result:ty),*) => {$(
        fn $method(&self) -> $result {
            Stackable::$method(self)
        }
    )*};
}

impl<C: Stackable> AnyConfig for C {
    delegate!(
        validate -> Result<(), Error>,
        width -> usize,
        is_causal -> bool,
        is_replayable -> bool,
        precision -> Precision,
        required_index -> Option<usize>,
        attention_channels -> usize,
        recomputes_input -> bool
    );

    fn name(&self) -> &'static str {
        C::NAME
    }

    fn build(&self, init: &mut Init) -> AnyBlock {
        AnyBlock::new(self.clone(), Stackable::build(self, init))
    }

    fn set_precision(&mut self, precision: Precision) {
        Stackable::set_precision(self, precision);
    }

    fn resolve(&mut self) {
        *self = self.resolved();
    }

    fn set_head_size(&mut self, size: usize) {
        Stackable::set_head_size(self, size);
    }

    fn to_json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }

    fn boxed_clone(&self) -> Box<dyn AnyConfig> {
        Box::new(self.clone())
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}
