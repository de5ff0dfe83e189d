//! RWKV-7, the gated delta net and Mamba2 as Burn modules, with their own forward and backward
//! kernels.
#![warn(missing_docs)]

pub mod blocks;
pub mod check;
#[path = "../checkpoints/mod.rs"]
pub mod checkpoints;
#[path = "../data/mod.rs"]
pub mod data;
pub mod device;
mod documents;
mod durable;
mod error;
pub mod generation;
#[path = "../kernels/mod.rs"]
mod kernels;
#[path = "../models/mod.rs"]
pub mod models;
pub mod ops;
pub mod run;
mod source;
pub mod train;

pub use documents::Documents;
pub use error::Error;

/// Makes the README's example a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
