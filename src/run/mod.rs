//! Training runs that can be stopped, killed and resumed: the folder, the checkpoints, the metrics
//! and the progress bar around a loop of your own.
//!
//! ```
//! use burn::tensor::Device;
//! use burn_recurrent::{
//!     data::{Corpus, LoaderConfig, Tokenizer},
//!     models::{Architecture, LanguageModelConfig},
//!     run::{Ending, RunConfig},
//!     train::{Batch, Schedule, TrainerConfig},
//! };
//!
//! # let folder = tempfile::tempdir()?;
//! let device = Device::flex().autodiff();
//! let corpus = Corpus::from_texts("verse", &["Water, water, every where"], &Tokenizer::bytes())?;
//! let loader = LoaderConfig::new(2, 8).shuffled(&corpus)?;
//! let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 64, 1);
//! let config = RunConfig::new(model, TrainerConfig::recipe(Architecture::Mamba2), Schedule::new(1e-3, 4), [2, 8])
//!     .with_corpus("data", &corpus)
//!     .with_save_every(2);
//!
//! let (mut run, mut trainer) = config.start(&folder, &device)?; // or `resume`
//! while let Some(step) = run.next_step(&trainer)? {
//!     let batch = Batch::from_rows(&loader.read(step as u64 - 1, 0..2), &device);
//!     run.record(trainer.step(run.learning_rate(), batch)?)?;
//! }
//! assert_eq!(run.ending(), Some(Ending::Finished));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A module of your own takes the language model's place through [`TaskConfig`].

mod base;
mod comparison;
mod config;
mod curve;
mod error;
mod events;
mod folder;
mod footprint;
mod identity;
mod journal;
mod lost_task;
mod memory;
mod metrics;
mod opening;
mod parent;
mod preset;
mod progress;
mod saved;
mod saves;
mod saving;
mod signals;
mod snapshot;
mod steps;
mod task_config;
mod transition;

pub use comparison::plot_runs;
pub use config::RunConfig;
pub use error::RunError;
pub use footprint::{Fit, Footprint};
pub use lost_task::lost_task;
pub use memory::with_memory_advice;
pub use parent::{Lineage, Parent};
pub use preset::{Preset, Recipe};
pub use saved::SavedRun;
pub use steps::{Ending, Run};
pub use task_config::TaskConfig;

pub use crate::checkpoints::steps::BASE_FOLDER;
