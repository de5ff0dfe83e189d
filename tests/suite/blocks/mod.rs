//! The blocks.

mod fixtures;
mod gradients;
pub mod harness;
mod hazards;
mod refusals;
mod sequences;
mod start_values;
mod stretches;

pub use fixtures::check_fixture;
