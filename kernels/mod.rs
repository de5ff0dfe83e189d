//! The native implementations of the ops. They see backend tensors, never modules or autodiff.

#[cfg(feature = "gpu")]
pub mod chunked;
pub mod cpu;
#[cfg(feature = "gpu")]
pub mod cube;
mod kernel;
#[cfg(feature = "gpu")]
pub mod matmul;
#[cfg(feature = "gpu")]
pub mod portable;
#[cfg(feature = "gpu")]
pub mod probe;
mod problem;
mod sequences;
#[cfg(feature = "gpu")]
mod tile;
mod warning;

pub use kernel::{Kernel, Planned, Spec};
pub use problem::{HeadMapping, Operation, Problem};
pub use sequences::Sequences;
pub use warning::warn_once;
