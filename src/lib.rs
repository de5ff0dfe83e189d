//! RWKV-7, the gated delta net and Mamba2 as Burn modules, with their own forward and backward
//! kernels.
#![warn(missing_docs)]
#![cfg_attr(
    not(feature = "training"),
    allow(dead_code, unused_imports, reason = "the lower levels have parts that only training uses")
)]

pub mod blocks;
pub mod check;
#[cfg(feature = "training")]
#[path = "../checkpoints/mod.rs"]
pub mod checkpoints;
#[cfg(feature = "training")]
pub mod data;
pub mod device;
mod documents;
#[cfg(feature = "training")]
mod durable;
mod error;
#[cfg(feature = "training")]
pub mod generation;
#[cfg(feature = "training")]
mod hub;
#[path = "../models/mod.rs"]
pub mod models;
pub mod ops;
#[cfg(feature = "training")]
pub mod run;
#[cfg(feature = "training")]
pub mod tasks;
#[cfg(feature = "training")]
pub mod terminal;
#[cfg(feature = "training")]
pub mod train;

pub use documents::Documents;
pub use error::Error;

/// Makes the README's example a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
