//! The lookup of tokens in a table. Tokens arrive as f32, which holds every id of a vocabulary exactly.

pub mod cpu;
#[cfg(feature = "gpu")]
pub mod portable;
