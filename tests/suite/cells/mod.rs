//! The GRU and the Elman network: the op on every path, and the blocks around it.

mod blocks;
pub mod case;
mod conversions;
mod fixtures;
mod known_values;
mod parity;
mod refusals;
mod repeatability;

pub use fixtures::check_fixture;
