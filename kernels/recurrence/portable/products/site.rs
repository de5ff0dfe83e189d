//! Where one chunk's matrices lie in the buffers.

use cubecl::prelude::*;

use super::{scratch::*, view::View};
use crate::{common::gpu::chunks::Chunks, recurrence::portable::layout::*};

#[derive(CubeType)]
pub struct Site {
    pub index: usize,
    /// The first token.
    pub start: usize,
    pub length: usize,
}

#[cube]
impl Site {
    pub fn new(chunks: &Chunks, index: usize) -> Self {
        let chunk = chunks.chunk(index);
        Site { index, start: chunk.start, length: chunk.end - chunk.start }
    }

    /// `[token, key]`, from `first_quad` on.
    pub fn keys(&self, sizes: &Sizes, key_head: usize, slot: usize, first_quad: usize) -> View {
        let slot_quads = sizes.padded_keys / 4;
        let head_quads = (KEY + 1) * slot_quads;
        View {
            start: (self.start * sizes.key_heads + key_head) * head_quads + slot * slot_quads + first_quad,
            pitch: sizes.key_heads * head_quads,
            rows: self.length,
            quads: sizes.key_size.div_ceil(4) - first_quad,
        }
    }

    /// `[token, value]`, from `first_quad` on, in a buffer whose tokens begin at `offset`.
    pub fn values(&self, sizes: &Sizes, offset: usize, head: usize, first_quad: usize) -> View {
        View {
            start: offset + sizes.value(self.start, head, first_quad),
            pitch: sizes.heads * sizes.value_quads,
            rows: self.length,
            quads: sizes.value_quads - first_quad,
        }
    }

    /// `[key, value]` in a trace, from `first_row` and `first_quad` on.
    pub fn state(&self, sizes: &Sizes, head: usize, first_row: usize, first_quad: usize) -> View {
        View {
            start: sizes.saved_state(self.index, head, first_row, first_quad),
            pitch: sizes.value_quads,
            rows: sizes.key_size - first_row,
            quads: sizes.value_quads - first_quad,
        }
    }

    /// `[token that reads, token that wrote]` in the scratch.
    pub fn square(&self, sizes: &Sizes, places: &Places, key_head: usize, read: usize) -> View {
        let square = (self.index * sizes.key_heads + key_head) * places.reads + read;
        View {
            start: places.first_square + square * SQUARE,
            pitch: PLANE.runtime(),
            rows: self.length,
            quads: self.length.div_ceil(4),
        }
    }
}
