//! The layers as Burn modules. Each maps `[batch, time, width]` to the same shape, with no
//! residual connection and no norm before it.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use burn_recurrent::{Documents, blocks::GatedDeltaNetConfig};
//!
//! let device = Device::flex().autodiff();
//! let block = GatedDeltaNetConfig::new(32).init(&device);
//! let input = |time| Tensor::random([1, time, 32], Distribution::Default, &device);
//!
//! let (_, state) = block.forward(input(10), None);
//! let (y, _) = block.forward(input(1), Some(state.detach()));
//! assert_eq!(y.dims(), [1, 1, 32]);
//!
//! let (_, state) = block.forward_packed(input(10), &Documents::from_lengths(&[3, 7])?, None);
//! assert_eq!(state.recurrent().unwrap().dims(), [2, 1, 128, 128]);
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

mod attention_heads;
mod bidirectional;
mod block;
mod cell;
mod conv;
mod delta_heads;
mod feed_forward;
mod gated_attention;
mod gated_delta_net;
mod gated_mlp;
pub(crate) mod init;
mod kda;
mod learned_start;
pub(crate) mod limits;
pub(crate) mod lora;
mod mamba2;
mod mamba3;
pub(crate) mod methods;
pub(crate) mod multipliers;
pub(crate) mod names;
pub(crate) mod norm;
mod parallel_hybrid;
pub mod parts;
pub(crate) mod pass;
mod precision;
mod products;
pub(crate) mod role;
mod rwkv7;
mod self_attention;
mod squared_relu_mlp;
mod stackable;
pub(crate) mod state;
mod stateless;
pub(crate) mod ties;

pub use bidirectional::Bidirectional;
pub use block::Block;
pub use cell::{Gru, GruConfig, Nonlinearity, Rnn, RnnConfig};
pub use gated_attention::{GatedAttention, GatedAttentionConfig};
pub use gated_delta_net::{GatedDeltaNet, GatedDeltaNetConfig};
pub use gated_mlp::{GatedMlp, GatedMlpConfig};
pub use kda::{KimiDeltaAttention, KimiDeltaAttentionConfig};
pub use learned_start::LearnedStart;
pub use mamba2::{GatedNorm, Mamba2, Mamba2Config};
pub use mamba3::{Mamba3, Mamba3Config, RateLaw};
pub use parallel_hybrid::{ParallelHybrid, ParallelHybridConfig};
pub use precision::Precision;
pub use role::{Role, WithRole};
pub use rwkv7::{Rwkv7ChannelMix, Rwkv7ChannelMixConfig, Rwkv7TimeMix, Rwkv7TimeMixConfig};
pub use self_attention::{SelfAttention, SelfAttentionConfig};
pub use squared_relu_mlp::{SquaredReluMlp, SquaredReluMlpConfig};
pub use stackable::Stackable;
pub use state::State;
