//! Adds up the gradients that a group's value heads give to their key head.

use cubecl::prelude::*;

use crate::{
    common::tile::{Launch, Matrix, SharedMemory, TILE},
    recurrence::tensor_core::common::geometry::Geometry,
};

pub const BYTES: u32 = 2 * TILE;

/// A cube takes one block of one key head in one chunk, and its members in a fixed order.
#[cube(launch_unchecked)]
pub fn sum(launch: Launch, geometry: Geometry, shares: Matrix, mut grad: Matrix) {
    let smem = SharedMemory::open(launch, BYTES);
    let (chunk, key_head, block) = geometry.key_task(CUBE_POS as u32);
    shares.fetch(&smem, chunk.region(geometry.value_head(key_head, 0u32), block), 0u32);
    smem.commit_copies();
    let mut sum = smem.filled(0.0f32);
    for member in 0..geometry.group {
        let next = member + 1;
        if next < geometry.group {
            shares.fetch(&smem, chunk.region(geometry.value_head(key_head, next), block), next % 2 * TILE);
        }
        smem.commit_copies();
        smem.await_copies(1u32);
        smem.rendezvous();
        sum.add(&smem.get(member % 2 * TILE));
        smem.rendezvous();
    }
    grad.emit(&smem, chunk.region(key_head, block), &sum, 0u32);
}
