//! The vectors that [`gradients`](super::gradients) leaves for each slice of an item, which is a block of keys and
//! a block of values, and the way from them to the gates' gradients.

use cubecl::prelude::*;

use crate::{
    common::tile::{Launch, SIDE, SharedMemory, lane},
    recurrence::tensor_core::{
        common::geometry::Geometry,
        scalar_decay::{
            gates::{self, STRENGTH},
            warp_item::{
                DecayTerms, WRITE_BYTES, WarpItem, previous, read_vector, sum_vectors, total, write_gate,
            },
        },
    },
};

/// What each token reads from the chunk's start state.
pub const READ: u32 = 0;
/// For each unit of strength, what each token writes to the chunk's end state, and to the later tokens before that.
pub const WRITTEN_BEYOND: u32 = 1;
pub const WRITTEN_WITHIN: u32 = 2;
/// What the pairs within the chunk add to each token's log-decay.
pub const CROSSING: u32 = 3;
/// Its sum passes from the start state to the end state.
pub const CARRIED: u32 = 4;
/// For each unit of strength, what each token reads of its own write.
pub const OWN: u32 = 5;
/// What the angles add to `dt`. Only turned blocks of keys have it.
pub const STEP: u32 = 6;
/// Its sum belongs to `D`. It is the same in every block of keys.
pub const SKIP: u32 = 7;
pub const VECTORS: u32 = 8;

#[cube]
pub fn first(geometry: &Geometry, item: u32, key_block: u32, value_block: u32) -> u32 {
    ((item * geometry.key_blocks + key_block) * geometry.value_blocks + value_block) * VECTORS
}

/// A number for each token and head.
#[derive(CubeType, CubeLaunch)]
pub struct Grads {
    pub log_decays: Box<[f32]>,
    pub steps: Box<[f32]>,
    pub own: Box<[f32]>,
    pub earlier: Box<[f32]>,
}

/// Writes the gates' gradients, and each item's share of that of `D`.
#[cube(launch_unchecked)]
pub fn sum(
    launch: Launch,
    geometry: Geometry,
    partials: &[f32],
    gate_vectors: &[f32],
    mut grads: Grads,
    skip_shares: &mut [f32],
    turned_blocks: u32,
) {
    let smem = SharedMemory::open(launch, WRITE_BYTES);
    let item = WarpItem::new(&geometry);
    let (own, slices) =
        (first(&geometry, item.index, 0u32, 0u32), geometry.key_blocks * geometry.value_blocks);

    let beyond = sum_vectors(partials, own + WRITTEN_BEYOND, VECTORS, slices);
    let terms = DecayTerms {
        up_to: sum_vectors(partials, own + READ, VECTORS, slices),
        after: beyond * read_vector(gate_vectors, item.index * comptime![gates::vectors(false)] + STRENGTH),
        own: sum_vectors(partials, own + CROSSING, VECTORS, slices),
        all: sum_vectors(partials, own + CARRIED, VECTORS, slices),
    };
    let written = beyond + sum_vectors(partials, own + WRITTEN_WITHIN, VECTORS, slices);
    let own_grad = written + sum_vectors(partials, own + OWN, VECTORS, slices);
    let step_grad = sum_vectors(partials, own + STEP, VECTORS, turned_blocks * geometry.value_blocks);
    let skipped = sum_vectors(partials, own + SKIP, VECTORS, geometry.value_blocks);

    // A chunk's last token writes only beyond it.
    let mut written_before = 0.0f32;
    if geometry.position(item.chunk).before > 0 {
        let earlier = first(&geometry, item.index - geometry.heads, 0u32, 0u32) + WRITTEN_BEYOND;
        for slice in 0..slices {
            written_before += partials[((earlier + slice * VECTORS + 1) * SIDE - 1) as usize];
        }
    }
    write_gate(&smem, &geometry, &mut grads.log_decays, terms.sum(&smem));
    write_gate(&smem, &geometry, &mut grads.steps, step_grad);
    write_gate(&smem, &geometry, &mut grads.own, own_grad);
    write_gate(&smem, &geometry, &mut grads.earlier, previous(&smem, written, written_before));
    let skip_share = total(&smem, skipped);
    if item.is_own && lane() == 0 {
        skip_shares[item.index as usize] = skip_share;
    }
}
