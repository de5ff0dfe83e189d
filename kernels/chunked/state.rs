//! A state, or its gradient, that a cube carries from chunk to chunk in registers.

use cubecl::prelude::*;

use super::{
    geometry::{Geometry, Walk},
    tile::{Fragment, Matrix, Space, TILE, plain, transposed},
};

/// Rounds each block of the state to an operand.
#[cube]
pub fn put(space: &Space, tiles: u32, state: &Sequence<Fragment>) {
    #[unroll]
    for block in 0..state.len() {
        space.put(tiles + comptime![block as u32 * TILE], state.index(block));
    }
}

/// Keeps what [`put`] wrote, for the kernel that computes a chunk's gradients.
#[cube]
pub fn save(
    space: &Space,
    geometry: &Geometry,
    walk: Walk,
    item: u32,
    tiles: u32,
    saved: &mut Matrix,
    #[comptime] key_blocks: u32,
) {
    #[unroll]
    for block in 0..key_blocks {
        saved.store(space, geometry.state_tile(item, block, walk.value_block), tiles + block * TILE);
    }
}

/// Adds `keysᵀ values`.
#[cube]
pub fn add_outer(space: &Space, state: &mut Sequence<Fragment>, keys: u32, values: u32) {
    #[unroll]
    for block in 0..state.len() {
        space.add_product(
            state.index_mut(block),
            transposed(keys + comptime![block as u32 * TILE]),
            plain(values),
        );
    }
}
