//! What only Hopper has: TMA, clusters, barriers that count bytes, and the widest `wgmma`.

mod barrier;
pub mod broadcast;
#[cfg(feature = "cuda")]
pub mod load_pipeline;
#[cfg(feature = "cuda")]
pub mod octet;
#[cfg(feature = "cuda")]
pub mod store_staging;
#[cfg(feature = "cuda")]
pub mod warpgroups;
#[cfg(feature = "cuda")]
pub mod wide;
