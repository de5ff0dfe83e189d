//! The blocks.

mod fixtures;
mod formulas;
mod gradients;
pub mod harness;
mod hazards;
mod refusals;
mod sequences;
mod start_values;

pub use fixtures::check_fixture;
