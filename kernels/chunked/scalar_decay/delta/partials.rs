//! The vectors that each block of keys adds to the gates' gradients, and their sum.

use cubecl::prelude::*;

use crate::kernels::chunked::{
    geometry::Geometry,
    scalar_decay::warp_item::{DecayTerms, WarpItem, sum_vectors},
    tile::{Launch, Rows, Space, emit_rows},
};

/// The fields of [`DecayTerms`], and then the gradient of `beta`.
const UP_TO: u32 = 0;
const AFTER: u32 = 1;
const OWN: u32 = 2;
const ALL: u32 = 3;
const STRENGTH: u32 = 4;
pub const VECTORS: u32 = 5;

/// What each token adds to the loss.
#[derive(CubeType)]
pub struct Terms {
    /// By reading the start state.
    pub read: Rows,
    /// By writing to the end state, for each unit of its strength.
    pub written: Rows,
    /// By writing to the chunk's later tokens, for each unit of its strength.
    pub paired: Rows,
    /// See [`crossing`](crate::kernels::chunked::scalar_decay::step::crossing).
    pub crossed: Rows,
    /// Only the sum counts: it passes from the start state to the end state.
    pub carried: Rows,
}

/// Where the vectors of one chunk, value head and key block go.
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

    pub fn emit(&self, partials: &mut [f32], terms: Terms, strength: Rows) {
        emit_rows(terms.read, partials, self.first + UP_TO);
        emit_rows(terms.written * strength, partials, self.first + AFTER);
        emit_rows(terms.crossed, partials, self.first + OWN);
        emit_rows(terms.carried, partials, self.first + ALL);
        emit_rows(terms.paired + terms.written, partials, self.first + STRENGTH);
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
