//! Every test of the crate, in one binary because each binary links all of Burn.
//! `docs/testing.md` says what is proved and which variables narrow a run.

mod blocks;
mod device;
mod fixtures;
mod models;
mod ops;
mod products;
mod support;
