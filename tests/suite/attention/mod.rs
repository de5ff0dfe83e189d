//! Attention: the op, its cache, the block, and stacks that have it.

mod block;
mod cache;
pub mod harness;
mod parity;
mod properties;
mod refusals;
mod resources;
mod stack;
