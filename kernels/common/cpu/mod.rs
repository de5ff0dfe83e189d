//! Tools for native CPU code, vectorised with the instructions found at run time and threaded with rayon.

pub mod dense;
pub mod float;
pub mod matrix;
pub mod memory;
pub mod product;
pub mod tensor;
