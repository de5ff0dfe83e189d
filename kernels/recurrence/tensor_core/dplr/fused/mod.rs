//! One kernel for each pass, for heads of one block and no steep chunks.
//!
//! Each scales the vectors itself, so none pass through memory. That is over a third less traffic,
//! but nothing runs in parallel over time.

pub mod backward;
pub mod forward;

use cubecl::prelude::*;

use crate::common::tile::Matrix;

/// The shared memory of the larger kernel.
pub const BYTES: u32 = backward::BYTES;
const _: () = assert!(forward::BYTES <= BYTES);

/// The tiles that the forward leaves for the backward, one of each for a chunk and head.
#[derive(CubeType, CubeLaunch)]
pub struct Saved {
    pub inverses: Matrix,
    pub states: Matrix,
    pub corrections: Matrix,
}
