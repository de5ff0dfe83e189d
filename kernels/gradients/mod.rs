//! Starts a backward from given gradients, and sums gradients over batches and ranks.

#[cfg(feature = "gpu")]
pub mod accumulate;
#[cfg(feature = "gpu")]
pub mod buckets;
mod seed;

pub use seed::Seed;
