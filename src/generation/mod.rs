//! Lets a language model go on from prompts, a token at a time. `docs/generation.md` has the details.
//!
//! ```
//! use burn::tensor::Device;
//! use burn_recurrent::{
//!     data::Tokenizer,
//!     generation::{GenerationConfig, Prompt},
//!     models::{Architecture, LanguageModelConfig},
//! };
//!
//! let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 64, 1).init(&Device::flex());
//! let tokenizer = Tokenizer::bytes();
//! let prompt = tokenizer.encode("It was ")?;
//!
//! let config = GenerationConfig::new(20).with_tokenizer(&tokenizer).with_temperature(0.8).with_top_p(0.95);
//! let mut decoder = tokenizer.decoder().after(&prompt);
//! for token in config.start(&model, [Prompt::new(prompt).with_seed(7)])? {
//!     print!("{}", decoder.push(token?.id));
//! }
//! println!("{}", decoder.finish());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod generator;
#[cfg(feature = "gpu")]
mod gpu_rounds;
mod passes;
mod prefix_cache;
#[cfg(feature = "gpu")]
mod replay;
mod reply;
mod sampling;
mod sequence;
mod special_tokens;

pub use config::{GenerationConfig, Prompt};
pub use generator::{Finish, Generator, Token};
pub use prefix_cache::PrefixCache;
pub use reply::Reply;
pub use special_tokens::SpecialTokens;

const NAME: &str = "Generator";
