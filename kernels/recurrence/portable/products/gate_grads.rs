//! Adds up the gates' partial gradients.

use cubecl::prelude::*;

use super::{scratch::*, site::Site};
use crate::{common::gpu::chunks::Chunks, recurrence::portable::layout::*};

pub const SHARED_BYTES: usize = 2 * CHUNK * size_of::<f32>();

/// Writes the gradients of the log-decay and the strength into `gates`, after each gate. A cube takes one
/// chunk of one head.
///
/// A token's decay scales what it and later tokens read of the entering state, what earlier tokens
/// leave in the exiting state, and what crosses the whole chunk.
#[cube(launch_unchecked)]
pub fn join_gate_grads(chunks: &Chunks, scratch: &[f32], gates: &mut [Quad], sizes: &Sizes, places: &Places) {
    let (index, head) = (CUBE_POS / sizes.heads, CUBE_POS % sizes.heads);
    if index >= chunks.count {
        terminate!();
    }
    let site = Site::new(chunks, index);
    let token = UNIT_POS as usize;
    let first = 4 * places.planes(sizes, site.index, head);
    let own = first + token;

    let mut entered = 0.0f32;
    let mut exited = 0.0f32;
    let mut crossed = 0.0f32;
    for tile in 0..places.key_tiles {
        entered += scratch[own + 4 * places.tile_plane(tile, ENTERED)];
        exited += scratch[own + 4 * places.tile_plane(tile, EXITED)];
        crossed += scratch[own + 4 * places.tile_plane(tile, CROSSED)];
    }
    entered *= scratch[own + ENTERING * CHUNK];
    exited *= scratch[own + EXITING * CHUNK];
    crossed *= scratch[first + (ENTERING * CHUNK + CHUNK - 1)];
    let mut for_earlier = Shared::<[f32]>::new_slice(CHUNK);
    let mut for_later = Shared::<[f32]>::new_slice(CHUNK);
    for_earlier[token] = crossed + entered;
    for_later[token] = fma(scratch[own + STRENGTHS * CHUNK], exited, crossed);
    sync_cube();

    if token < site.length {
        let mut decay_grad = 0.0f32;
        let mut strength_grad = exited;
        for other in 0..CHUNK {
            decay_grad += select(other < token, for_later[other], for_earlier[other]);
        }
        for read in 0..places.reads {
            decay_grad += scratch[own + 4 * places.read_plane(read, PAIRS_DECAY)];
            strength_grad += scratch[own + 4 * places.read_plane(read, PAIRS_STRENGTH)];
        }
        let mut grads = Quad::new(0.0f32);
        grads.insert(GATE_DECAY, decay_grad);
        grads.insert(GATE_STRENGTH, strength_grad);
        gates[sizes.gate(site.start + token, head) + 1] = grads;
    }
}
