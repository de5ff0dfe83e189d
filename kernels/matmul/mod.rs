//! A linear layer's three matrix products: the forward, and the gradients of the input and the weight.

#[cfg(feature = "gpu")]
pub mod accumulating;
#[cfg(feature = "gpu")]
pub mod cooperative;
pub mod cpu;
#[cfg(feature = "gpu")]
mod few_rows;
#[cfg(feature = "gpu")]
pub mod gpu;
mod half_rows;
#[cfg(feature = "cuda")]
pub mod hopper;
#[cfg(feature = "gpu")]
mod large_tiles;
#[cfg(feature = "cuda")]
mod mma;
#[cfg(feature = "gpu")]
mod portable;
#[cfg(feature = "gpu")]
mod tiling;
