//! One description of a call for every block, and the means to run and judge it.

mod case;
mod check;
mod oracle;
mod run;
mod weights;

pub use case::{Case, every_kind};
pub use check::{block_targets, check, check_on, quick_targets, refused};
pub use oracle::Oracle;
pub use run::AnyBlock;
pub use weights::{leaves, randomised, set_weights, walk, weights};
