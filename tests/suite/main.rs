//! Every test of the crate, in one binary because each binary links all of Burn.
//! `docs/testing.md` says what is proved and which variables narrow a run.
#![allow(clippy::duplicate_mod, reason = "the examples are modules here, and they share files")]

mod attention;
mod blocks;
mod cells;
mod checkpoints;
mod classify;
mod composition;
mod cooperative;
mod cross_compilation;
mod custom_block;
mod data;
mod device;
mod fixtures;
mod generation;
mod models;
mod ops;
mod parts;
mod products;
mod run;
mod support;
mod tasks;
