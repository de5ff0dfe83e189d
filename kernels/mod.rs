//! The native implementations of the ops. They see backend tensors, never modules or autodiff.

pub mod attention;
#[cfg(feature = "cuda")]
pub mod cache;
pub mod cell;
#[cfg(feature = "gpu")]
pub mod chunked;
pub mod cpu;
#[cfg(feature = "gpu")]
pub mod cube;
#[cfg(feature = "gpu")]
mod dense;
pub mod formula;
mod kernel;
#[cfg(feature = "gpu")]
pub mod matmul;
#[cfg(feature = "gpu")]
pub mod portable;
#[cfg(feature = "gpu")]
pub mod probe;
mod problem;
mod sequences;
mod single_step;
pub mod split;
#[cfg(feature = "gpu")]
mod tile;
pub mod train;
mod warning;

pub use cell::Cell;
pub use kernel::{Kernel, Planned, Spec};
pub use problem::{HeadMapping, Operation, Problem};
pub use sequences::Sequences;
pub use single_step::{SingleStep, is_single_step, with_single_step};
pub use warning::warn_once;
