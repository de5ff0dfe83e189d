//! The buffer that the kernels of one forward or backward pass their small results through.
//!
//! It holds planes for each `[chunk, head]`, each a number for every token of the chunk, and then
//! squares for each `[chunk, key head, read]`, each a number for every pair of tokens.

use cubecl::prelude::*;

use super::super::layout::{CHUNK, Sizes};

pub const PLANE: usize = CHUNK / 4;
pub const SQUARE: usize = CHUNK * PLANE;

// The planes of factors. Tokens past the end of a chunk neither decay nor write.
pub const DECAYS: usize = 0;
pub const STRENGTHS: usize = 1;
pub const SKIPS: usize = 2;
/// What is left at each token of the state that entered the chunk.
pub const ENTERING: usize = 3;
/// What is left of each token's write when the chunk ends.
pub const EXITING: usize = 4;
/// The product of each four decays, in the first quarter of the plane.
pub const QUAD_DECAYS: usize = 5;
pub const FACTOR_PLANES: usize = 6;

// What each read adds to the gates' gradients, through pairs of tokens.
pub const PAIRS_DECAY: usize = 0;
pub const PAIRS_STRENGTH: usize = 1;
pub const READ_PLANES: usize = 2;

// What each tile of keys adds to them, through the states at the chunk's ends.
/// Each token's read of the entering state, before any decay, times that read's gradient.
pub const ENTERED: usize = 0;
/// Each token's write, before its strength and any decay, times the gradient of the exiting state.
pub const EXITED: usize = 1;
/// Terms of the sum of the entering state times that gradient.
pub const CROSSED: usize = 2;
pub const TILE_PLANES: usize = 3;

/// Finds things in the buffer, in quads.
#[derive(CubeLaunch, CubeType)]
pub struct Places {
    /// How often a token reads the state: with its query, and in the delta rule with its key too.
    pub reads: usize,
    pub key_tiles: usize,
    pub value_tiles: usize,
    pub head_planes: usize,
    pub first_square: usize,
}

#[cube]
impl Places {
    /// Where the planes of one head of a chunk start.
    pub fn planes(&self, sizes: &Sizes, chunk: usize, head: usize) -> usize {
        (chunk * sizes.heads + head) * self.head_planes * PLANE
    }

    pub fn read_plane(&self, read: usize, #[comptime] plane: usize) -> usize {
        (FACTOR_PLANES + read * READ_PLANES + plane) * PLANE
    }

    pub fn tile_plane(&self, tile: usize, #[comptime] plane: usize) -> usize {
        (FACTOR_PLANES + self.reads * READ_PLANES + tile * TILE_PLANES + plane) * PLANE
    }
}
