//! A language model: one stack, whose blocks may be of different kinds.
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

mod architecture;
mod block;
mod config;
mod embedding;
mod language_model;
pub(crate) mod names;
mod state;
mod tuned_states;

pub use architecture::Architecture;
pub use block::BlockConfig;
pub use config::{LanguageModelConfig, NormKind};
pub(crate) use embedding::ids;
pub(crate) use language_model::Flow;
pub use language_model::LanguageModel;
pub use state::ModelState;
