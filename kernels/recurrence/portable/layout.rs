//! The buffers that the portable kernels share.
//!
//! Indices count [`Quad`]s, and rows are padded with zeros to whole quads.
//!
//! | Buffer | Layout |
//! |---|---|
//! | keys | `[token, key head, slot, key]`: the key-sized operands, which their gradients replace |
//! | gates | `[token, head, 1 + shares]`: `(decay, strength, skip, 0)`, then shares of their gradients |
//! | trace | `[chunk, head]`: the state on entering the chunk; then `[token, head, value]`: the probes |

use cubecl::prelude::*;

pub use crate::{
    common::gpu::quad::{QUAD_BYTES, Quad, add_scaled},
    recurrence::Form,
};

/// The tokens between saved states.
pub const CHUNK: usize = 64;
/// How many rows of the state one cube handles in the key gradients' kernel.
pub const TILE: usize = 32;

// The slots of the keys. The gated forms have the first two, and only `Form::LowRank` has the last two.
pub const QUERY: usize = 0;
pub const KEY: usize = 1;
pub const DECAY: usize = 2;
pub const PROBE: usize = 3;
pub const CORRECTION: usize = 4;

// The components of a gate.
pub const GATE_DECAY: usize = 0;
pub const GATE_STRENGTH: usize = 1;
pub const GATE_SKIP: usize = 2;

/// How many slots of the keys a form fills.
pub fn slot_count(form: Form) -> usize {
    match form {
        Form::Linear | Form::Delta => KEY + 1,
        Form::ChannelDelta => DECAY + 1,
        Form::LowRank => CORRECTION + 1,
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Sizes {
    pub heads: usize,
    pub key_heads: usize,
    /// Member `m` of key head `k`'s group is head `k * key_head_step + m * member_step`.
    pub key_head_step: usize,
    pub member_step: usize,
    pub key_size: usize,
    pub padded_keys: usize,
    pub value_quads: usize,
    pub gate_pitch: usize,
    /// The strides of a state in a trace. Products read it by rows, and replays by quads of columns.
    pub saved_row_step: usize,
    pub saved_quad_step: usize,
    /// Where the probes start in a trace.
    pub first_probe: usize,
}

#[cube]
impl Sizes {
    pub fn key_head(&self, head: usize) -> usize {
        head / self.key_head_step % self.key_heads
    }

    pub fn member(&self, key_head: usize, member: usize) -> usize {
        key_head * self.key_head_step + member * self.member_step
    }

    pub fn value(&self, token: usize, head: usize, quad: usize) -> usize {
        (token * self.heads + head) * self.value_quads + quad
    }

    pub fn gate(&self, token: usize, head: usize) -> usize {
        (token * self.heads + head) * self.gate_pitch
    }

    pub fn saved_state(&self, chunk: usize, head: usize, row: usize, quad: usize) -> usize {
        self.value(chunk, head, 0usize) * self.padded_keys
            + row * self.saved_row_step
            + quad * self.saved_quad_step
    }
}
