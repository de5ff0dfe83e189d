//! Which tokens and heads a cube works on.

use cubecl::prelude::*;

use super::tile::{Region, SIDE};
use crate::kernels::Sequences;

/// The chunks of every sequence, numbered in order, and the heads. A chunk never crosses a boundary.
#[derive(CubeType, CubeLaunch)]
pub struct Geometry {
    /// See [`table`]. Unused when each row is one sequence.
    pub table: Box<[u32]>,
    /// The length of every sequence, or 0 if they are packed.
    pub time: u32,
    pub sequences: u32,
    pub chunks: u32,
    pub heads: u32,
    pub key_heads: u32,
    /// Value head `h` reads key head `h / run % key_heads`.
    pub run: u32,
    pub key_blocks: u32,
    pub value_blocks: u32,
}

/// Each sequence's first chunk and then the number of chunks, followed by each chunk's first token
/// and length.
pub fn table(sequences: &Sequences) -> Vec<u32> {
    let (mut firsts, mut chunks) = (vec![0], Vec::new());
    for span in sequences.spans() {
        for start in span.clone().step_by(SIDE as usize) {
            chunks.extend([start as u32, SIDE.min((span.end - start) as u32)]);
        }
        firsts.push(chunks.len() as u32 / 2);
    }
    [firsts, chunks].concat()
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Chunk {
    pub index: u32,
    pub first_token: u32,
    pub tokens: u32,
}

#[cube]
impl Chunk {
    pub fn region(&self, head: u32, block: u32) -> Region {
        Region { first_row: self.first_token, rows: self.tokens, head, block }
    }
}

/// A cube that walks one sequence's chunks, with one block of one head's values.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Walk {
    /// Which matrix of a start or final state.
    pub state: u32,
    pub head: u32,
    pub value_block: u32,
    pub chunks: u32,
    first_chunk: u32,
    #[cube(comptime)]
    backwards: bool,
}

#[cube]
impl Walk {
    /// The chunk of a step.
    pub fn chunk(&self, step: u32) -> u32 {
        if self.backwards { self.first_chunk + self.chunks - 1 - step } else { self.first_chunk + step }
    }
}

#[cube]
impl Geometry {
    pub fn walk(&self, #[comptime] backwards: bool) -> Walk {
        let state = CUBE_POS as u32 / self.value_blocks;
        let sequence = state / self.heads;
        let mut chunks = self.time.div_ceil(SIDE);
        let mut first_chunk = sequence * chunks;
        if self.time == 0 {
            first_chunk = self.table[sequence as usize];
            chunks = self.table[sequence as usize + 1] - first_chunk;
        }
        Walk {
            state,
            head: state % self.heads,
            value_block: CUBE_POS as u32 % self.value_blocks,
            chunks,
            first_chunk,
            backwards,
        }
    }

    pub fn chunk(&self, index: u32) -> Chunk {
        let per_row = self.time.max(1).div_ceil(SIDE);
        let offset = index % per_row * SIDE;
        let mut first_token = index / per_row * self.time + offset;
        let mut tokens = (self.time - offset).min(SIDE);
        if self.time == 0 {
            let entry = (self.sequences + 1 + 2 * index) as usize;
            first_token = self.table[entry];
            tokens = self.table[entry + 1];
        }
        Chunk { index, first_token, tokens }
    }

    pub fn key_head(&self, head: u32) -> u32 {
        head / self.run % self.key_heads
    }

    /// The value head that is the `member`th to read `key_head`.
    pub fn value_head(&self, key_head: u32, member: u32) -> u32 {
        (member / self.run * self.key_heads + key_head) * self.run + member % self.run
    }

    /// Numbers the pairs of a chunk and a value head, by which saved tensors are laid out.
    pub fn item(&self, chunk: u32, head: u32) -> u32 {
        chunk * self.heads + head
    }

    /// A saved tile of tokens by keys.
    pub fn key_tile(&self, item: u32, key_block: u32) -> Region {
        Region::tile(item * self.key_blocks + key_block)
    }

    /// A saved tile of tokens by values.
    pub fn value_tile(&self, item: u32, value_block: u32) -> Region {
        Region::tile(item * self.value_blocks + value_block)
    }

    /// A saved tile of keys by values.
    pub fn state_tile(&self, item: u32, key_block: u32, value_block: u32) -> Region {
        Region::tile((item * self.value_blocks + value_block) * self.key_blocks + key_block)
    }
}
