//! The vectors that each block of keys adds to the gates' gradients, and their sum.

use cubecl::prelude::*;

use crate::kernels::chunked::{
    geometry::Geometry,
    scalar_decay::{
        step::crossing,
        warp_item::{DecayTerms, WarpItem, sum_vectors},
    },
    tile::{Launch, Rows, Space},
};

/// The fields of [`DecayTerms`], and then the gradient of `beta`.
const UP_TO: u32 = 0;
const AFTER: u32 = 1;
const OWN: u32 = 2;
const ALL: u32 = 3;
const STRENGTH: u32 = 4;
pub const VECTORS: u32 = 5;

/// Where the vectors of one chunk, value head and key block go. Each method takes this thread's
/// part of each row's sum.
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

    /// What each token reads from the start state, and what it writes to the end state.
    pub fn emit_through_states(&self, space: &Space, partials: &mut [f32], read: Rows, written: Rows) {
        space.emit_row_sums(read, partials, self.first + UP_TO);
        space.emit_row_sums(written, partials, self.first + AFTER);
    }

    /// What passes from the start state to the end state.
    pub fn emit_carried(&self, space: &Space, partials: &mut [f32], carried: Rows) {
        space.emit_row_sums(carried, partials, self.first + ALL);
    }

    pub fn emit_strength_grad(&self, space: &Space, partials: &mut [f32], grad: Rows) {
        space.emit_row_sums(grad, partials, self.first + STRENGTH);
    }

    /// What the pairs of tokens in the tile `pairs` add to the loss.
    pub fn emit_pairs(&self, space: &Space, partials: &mut [f32], pairs: u32) {
        space.emit_row_sums(crossing(space, pairs), partials, self.first + OWN);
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
    let space = Space::open(launch, 0u32);
    let item = WarpItem::new(&geometry);
    let (first, blocks) = (Share::new(&geometry, item.index, 0u32).first, geometry.key_blocks);
    let terms = DecayTerms {
        up_to: sum_vectors(partials, first + UP_TO, VECTORS, blocks),
        after: sum_vectors(partials, first + AFTER, VECTORS, blocks),
        own: sum_vectors(partials, first + OWN, VECTORS, blocks),
        all: sum_vectors(partials, first + ALL, VECTORS, blocks),
    };
    item.write(strength_grad, sum_vectors(partials, first + STRENGTH, VECTORS, blocks));
    item.write(decay_grad, terms.sum(&space));
}
