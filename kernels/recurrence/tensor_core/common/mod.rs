//! What the chunked kernels of every recurrence share.

pub mod geometry;
pub mod launcher;
pub mod level;
pub mod plan;
pub mod schedule;
pub mod state;
