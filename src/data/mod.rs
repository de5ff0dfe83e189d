//! Training data: a [`Tokenizer`] turns files into a mapped [`Corpus`], and a [`Loader`] cuts that
//! into packed [`Rows`]. `docs/data.md` lists the formats and the limits.
//!
//! ```
//! use burn_recurrent::data::{CorpusConfig, LoaderConfig, Tokenizer};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (notes, cache) = (folder.path().join("notes.jsonl"), folder.path().join("cache"));
//! # std::fs::write(&notes, "{\"text\": \"It is a truth universally acknowledged.\"}\n".repeat(100))?;
//! let corpus = CorpusConfig::new([notes]).with_cache(cache).open(&Tokenizer::bytes())?;
//! let (training, held_out) = corpus.split()?;
//! assert_eq!([training.tokens(), held_out.tokens()], [3800, 200]);
//!
//! let loader = LoaderConfig::new(8, 64).with_seed(1).shuffled(&training)?;
//! for micro_batches in loader.prefetch(0, [0..4, 4..8]).take(10) {
//!     assert_eq!(micro_batches[1].dims(), [4, 64]);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod answers;
mod cache;
mod chat;
mod config;
mod corpus;
mod error;
mod formats;
mod layout;
mod loader;
mod marks;
mod notes;
mod objects;
mod pieces;
mod sources;
mod stream;
mod summary;
mod text;
mod tokenizer;
mod unpack;

pub(crate) use chat::Framing;
pub use chat::{ChatTemplate, Message};
pub use config::CorpusConfig;
pub use corpus::Corpus;
pub use error::DataError;
pub use loader::{Loader, LoaderConfig, Mixture, Prefetch, Rows};
pub(crate) use objects::read_objects;
pub use summary::{Share, Summary};
pub use text::read_text;
pub use tokenizer::{Decoder, Tokenizer};
