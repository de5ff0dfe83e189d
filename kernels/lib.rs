//! The kernels of `burn-recurrent`, in a folder for each op and then for each path.
//!
//! This crate is an internal part of `burn-recurrent`, which is the one to depend on. Kernels see a
//! backend's tensors, never modules or autodiff, and trust the shapes that they are given. An op
//! imports only [`common`] and [`matmul`].

pub mod adamw;
pub mod attention;
pub mod common;
pub mod conv;
pub mod cross_entropy;
pub mod elementwise;
pub mod embedding;
pub mod gradients;
pub mod matmul;
pub mod orthogonal;
pub mod recurrence;
pub mod rnn;
pub mod rotary;
#[cfg(feature = "gpu")]
pub mod sampling;
