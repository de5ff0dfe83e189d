//! Starts a backward from given gradients, and sums gradients over batches and ranks.

#[cfg(feature = "gpu")]
pub mod accumulate;
#[cfg(feature = "gpu")]
pub mod buckets;
mod redirect;
mod seed;

pub use redirect::Redirect;
pub use seed::Seed;
