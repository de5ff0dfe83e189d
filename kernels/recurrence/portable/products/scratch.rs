//! The scratch buffer for intermediate results of one forward or backward.
//!
//! It holds planes for each `[chunk, head]`, and then squares for each `[chunk, key head, read]`. A plane has
//! one number for each token of the chunk, and a square one for each pair of tokens.

use cubecl::prelude::*;

use crate::recurrence::portable::layout::{CHUNK, Sizes};

pub const PLANE: usize = CHUNK / 4;
pub const SQUARE: usize = CHUNK * PLANE;

// The planes of factors. Tokens past the end of a chunk neither decay nor write.
pub const DECAYS: usize = 0;
pub const STRENGTHS: usize = 1;
pub const SKIPS: usize = 2;
/// The decay from the start of the chunk to each token.
pub const ENTERING: usize = 3;
/// The decay from each token to the end of the chunk.
pub const EXITING: usize = 4;
/// The product of each four decays, in the first quarter of the plane.
pub const QUAD_DECAYS: usize = 5;
pub const FACTOR_PLANES: usize = 6;

// For each read: partial gradients of the gates, from pairs of tokens within the chunk.
pub const PAIRS_DECAY: usize = 0;
pub const PAIRS_STRENGTH: usize = 1;
pub const READ_PLANES: usize = 2;

// For each tile of keys: partial gradients of the gates, through the states at the chunk's ends.
/// Each token's read of the entering state, before any decay, times that read's gradient.
pub const ENTERED: usize = 0;
/// Each token's write, before its strength and any decay, times the gradient of the exiting state.
pub const EXITED: usize = 1;
/// Terms of the sum of the entering state times that gradient.
pub const CROSSED: usize = 2;
pub const TILE_PLANES: usize = 3;

/// Offsets into the buffer, in quads.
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
