//! One description of a call for every op, and the means to run and judge it.

mod case;
mod check;
pub mod chunked_form;
mod chunked_mamba3;
mod difficulty;
mod draw;
mod op;
mod run;

pub use case::Case;
pub use check::{check, check_on};
pub use difficulty::Difficulty;
pub use op::{Op, Role, Sizes};
pub use run::Tensors;
