//! What several ops share.

pub(crate) mod cpu;
#[cfg(feature = "gpu")]
pub mod gpu;
mod kernel;
mod sequences;
mod single_step;
pub mod split;
#[cfg(feature = "gpu")]
pub(crate) mod tile;
mod warning;

pub use kernel::{Kernel, Planned, Spec, present, wide_dtype};
pub use sequences::{Capacity, Sequences};
pub use single_step::{SingleStep, forward_only, is_single_step, stepping, with_single_step};
pub use warning::warn_once;
