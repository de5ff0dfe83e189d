//! Training steps. In one process none reads back from the device, and every sum has a fixed order.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use burn_recurrent::{
//!     models::{Architecture, LanguageModelConfig},
//!     train::{Batch, TrainerConfig},
//! };
//!
//! let device = Device::flex().autodiff();
//! let model = LanguageModelConfig::preset(Architecture::Rwkv7, 256, 64, 1).init(&device);
//! let mut trainer = TrainerConfig::recipe(Architecture::Rwkv7).init(model)?;
//!
//! let batch = Batch::new(Tensor::from_data([[1, 2, 3]], &device), Tensor::from_data([[2, 3, 4]], &device));
//! let first: f32 = trainer.step(1e-3, batch.clone())?.loss.into_scalar();
//! let second: f32 = trainer.step(1e-3, batch)?.loss.into_scalar();
//! assert!(second < first);
//! # Ok::<(), burn_recurrent::Error>(())
//! ```
//!
//! A module of your own takes the same trainer through [`Task`]. [`CrossEntropy`] and [`ClippedAdamW`] also work alone.

mod activations;
mod all_reduce;
mod average;
mod batch;
mod carried;
mod evaluation;
mod gradients;
mod inputs;
mod language_model;
mod loss;
mod muon;
mod optimizer;
mod optimizer_file;
mod optimizers;
mod pattern;
mod ranks;
mod reading;
#[cfg(feature = "gpu")]
mod replay;
mod schedule;
mod stored;
mod task;
mod ties;
mod total;
mod trainer;
mod tuning;
mod update;
mod validation;
mod weights;

pub use activations::Activations;
pub(crate) use all_reduce::sharded_values;
pub use batch::Batch;
pub use evaluation::EvaluationConfig;
pub use inputs::{Input, Inputs};
pub(crate) use language_model::share_of_products;
pub(crate) use loss::CHUNK_TOKENS;
pub use loss::CrossEntropy;
pub use muon::MuonConfig;
pub use optimizer::{ClippedAdamW, ClippedAdamWConfig};
pub use ranks::Ranks;
pub(crate) use reading::{Figures, Reading};
pub use schedule::{Decay, Schedule};
pub(crate) use stored::{Array, Stored};
pub use task::Task;
pub(crate) use trainer::restore_adapters;
pub use trainer::{Step, Trainer, TrainerConfig};
pub(crate) use tuning::Method;
pub use tuning::Tuning;
pub use validation::{Validation, validate};
