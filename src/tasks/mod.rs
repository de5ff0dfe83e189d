//! Scores a model on multiple-choice and last-word tasks, with the prompts and the metrics of lm-evaluation-harness.
//!
//! ```
//! use burn::tensor::Device;
//! use burn_recurrent::{
//!     data::Tokenizer,
//!     models::{Architecture, LanguageModelConfig},
//!     tasks::Questions,
//! };
//!
//! # let folder = tempfile::tempdir()?;
//! # let piqa = folder.path().join("piqa.jsonl");
//! # std::fs::write(&piqa, r#"{"goal": "To cut bread", "sol1": "use a knife", "sol2": "use a cup", "label": 0}"#)?;
//! let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 64, 1).init(&Device::flex());
//! let scores = Questions::open(piqa, &Tokenizer::bytes())?.score(&model)?;
//! assert_eq!(scores.answers[0].log_likelihoods.len(), 2);
//! println!("{:.3} ± {:.3}", scores.accuracy.mean, scores.accuracy.standard_error);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod layout;
mod likelihood;
mod questions;
mod scores;

pub use layout::Layout;
pub use questions::Questions;
pub use scores::{Answer, Estimate, Scores};
