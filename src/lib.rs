//! RWKV-7, the gated delta net and Mamba2 as Burn modules, with their own forward and backward
//! kernels.
#![warn(missing_docs)]

pub mod device;
mod documents;
mod error;
#[path = "../kernels/mod.rs"]
mod kernels;
pub mod ops;

pub use documents::Documents;
pub use error::Error;
