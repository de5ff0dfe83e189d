//! The vectors that each block of keys adds to the gates' gradients, and their sum.

use cubecl::prelude::*;

use crate::{
    common::tile::{Launch, Rows, SharedMemory, emit_rows},
    recurrence::tensor_core::{
        common::geometry::Geometry,
        scalar_decay::{
            step::crossing,
            warp_item::{DecayTerms, WRITE_BYTES, WarpItem, read_vector, write_gate},
        },
    },
};

/// The fields of [`DecayTerms`], and then the gradient of `beta`.
const UP_TO: u32 = 0;
const AFTER: u32 = 1;
const OWN: u32 = 2;
const ALL: u32 = 3;
const STRENGTH: u32 = 4;
pub const VECTORS: u32 = 5;

/// Where the vectors of one chunk, value head and key block go. Its methods take this thread's
/// parts of what each token adds to the loss.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Share {
    first: u32,
}

#[cube]
impl Share {
    pub fn new(geometry: &Geometry, item: u32, key_block: u32) -> Share {
        Share { first: (item * geometry.key_blocks + key_block) * VECTORS }
    }

    /// By reading the start state.
    pub fn emit_read(&self, smem: &SharedMemory, partials: &mut [f32], read: Rows) {
        smem.emit_row_sums(read, partials, self.first + UP_TO);
    }

    /// By writing to the end state, for each unit of its strength. `paired` is the complete sum of
    /// what it adds likewise by writing to the chunk's tokens.
    pub fn emit_written(
        &self,
        smem: &SharedMemory,
        partials: &mut [f32],
        written: Rows,
        paired: Rows,
        strength: Rows,
    ) {
        let written = smem.sum_rows(written);
        emit_rows(written * strength, partials, self.first + AFTER);
        emit_rows(written + paired, partials, self.first + STRENGTH);
    }

    /// By pairs, which fill the tile `pairs`.
    pub fn emit_pairs(&self, smem: &SharedMemory, partials: &mut [f32], pairs: u32) {
        smem.emit_row_sums(crossing(smem, pairs), partials, self.first + OWN);
    }

    /// Only the sum of these counts: it passes from the start state to the end state.
    pub fn emit_carried(&self, smem: &SharedMemory, partials: &mut [f32], carried: Rows) {
        smem.emit_row_sums(carried, partials, self.first + ALL);
    }
}

/// Turns the shares into the gates' gradients.
#[cube(launch_unchecked)]
pub fn sum(
    launch: Launch,
    geometry: Geometry,
    partials: &[f32],
    decay_grad: &mut [f32],
    strength_grad: &mut [f32],
) {
    let smem = SharedMemory::open(launch, WRITE_BYTES);
    let item = WarpItem::new(&geometry);
    let mut sums = Array::<Rows>::new(VECTORS as usize);
    #[unroll]
    for vector in 0..VECTORS {
        sums[vector as usize] = Rows::new(0.0f32);
    }
    for block in 0..geometry.key_blocks {
        let first = Share::new(&geometry, item.index, block).first;
        #[unroll]
        for vector in 0..VECTORS {
            sums[vector as usize] += read_vector(partials, first + vector);
        }
    }
    let terms = DecayTerms {
        up_to: sums[UP_TO as usize],
        after: sums[AFTER as usize],
        own: sums[OWN as usize],
        all: sums[ALL as usize],
    };
    write_gate(&smem, &geometry, strength_grad, sums[STRENGTH as usize]);
    write_gate(&smem, &geometry, decay_grad, terms.sum(&smem));
}
