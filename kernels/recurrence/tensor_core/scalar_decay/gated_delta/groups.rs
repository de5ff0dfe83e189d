//! Adds up the gradients that a group's value heads give to their key head.

use cubecl::prelude::*;

use crate::kernels::{
    chunked::geometry::Geometry,
    tile::{Launch, Matrix, Space, TILE},
};

pub const BYTES: u32 = 2 * TILE;

/// A cube takes one block of one key head in one chunk, and its members in a fixed order.
#[cube(launch_unchecked)]
pub fn sum(launch: Launch, geometry: Geometry, shares: Matrix, mut grad: Matrix) {
    let space = Space::open(launch, BYTES);
    let (chunk, key_head, block) = geometry.key_task(CUBE_POS as u32);
    shares.fetch(&space, chunk.region(geometry.value_head(key_head, 0u32), block), 0u32);
    space.commit_copies();
    let mut sum = space.filled(0.0f32);
    for member in 0..geometry.group {
        let next = member + 1;
        if next < geometry.group {
            shares.fetch(&space, chunk.region(geometry.value_head(key_head, next), block), next % 2 * TILE);
        }
        space.commit_copies();
        space.await_copies(1u32);
        space.rendezvous();
        sum.add(&space.get(member % 2 * TILE));
        space.rendezvous();
    }
    grad.emit(&space, chunk.region(key_head, block), &sum, 0u32);
}
