//! A [`Stack`] of blocks, which may be of different kinds, and the [`LanguageModel`] that is built on it.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use burn_recurrent::models::{Architecture, LanguageModelConfig};
//!
//! let device = Device::flex();
//! let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 64, 2).init_with_seed(0, &device);
//!
//! let (logits, state) = model.forward(Tensor::from_data([[72, 101, 108]], &device), None);
//! assert_eq!(logits.dims(), [1, 3, 256]);
//! let (next, _) = model.forward(Tensor::from_data([[108]], &device), Some(state));
//! assert_eq!(next.dims(), [1, 1, 256]);
//! # Ok::<(), burn_recurrent::Error>(())
//! ```

mod any_block;
mod architecture;
mod block_config;
mod config;
mod custom;
mod embedding;
mod erased_walk;
mod inlined;
mod language_model;
mod stack;
mod stack_config;
mod stage;
mod state;
mod tuned_states;

pub use architecture::Architecture;
pub use block_config::BlockConfig;
pub use config::LanguageModelConfig;
pub use custom::CustomConfig;
pub(crate) use embedding::ids;
pub use language_model::LanguageModel;
pub(crate) use stack::Flow;
pub use stack::Stack;
pub use stack_config::{NormKind, StackConfig};
pub(crate) use stage::stage;
pub use state::ModelState;
