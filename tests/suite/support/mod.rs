//! What the tests of ops, blocks and models share.

mod array;
mod compare;
mod fixture;
mod gradients;
mod layout;
mod process;
mod random;
mod report;
mod targets;

pub use array::{Array, Arrays};
pub use compare::Tolerance;
pub use fixture::Fixture;
pub use gradients::{backward, gradient, track};
pub use layout::Layout;
pub use process::{COMPILES_WGSL, Logs, in_fresh_process, in_fresh_process_with};
pub use random::Random;
pub use report::Report;
pub use targets::{GPUS, Target, devices, has_bf16_fragments, targets};
