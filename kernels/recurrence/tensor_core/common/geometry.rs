//! Which tokens and heads a cube works on.

use cubecl::prelude::*;

use super::schedule::{CHUNK_ENTRY, PIECE_ENTRY, PLACE_ENTRY};
use crate::kernels::tile::{Region, SIDE};

/// The chunks of every sequence, numbered in order, and the heads. A chunk never crosses a boundary.
#[derive(CubeType, CubeLaunch)]
pub struct Geometry {
    /// See [`Schedule::table`](super::schedule::Schedule::table). Unused unless sequences are packed.
    pub table: Box<[u32]>,
    /// The length of every sequence, or 0 if they are packed.
    pub time: u32,
    pub chunks: u32,
    pub pieces: u32,
    pub piece_chunks: u32,
    pub stretch_chunks: u32,
    pub heads: u32,
    pub key_heads: u32,
    /// The value heads that share a key head.
    pub group: u32,
    /// Value head `h` reads key head `h / run % key_heads`.
    pub run: u32,
    /// From one value head of a group to the next.
    pub member_step: u32,
    pub key_blocks: u32,
    pub value_blocks: u32,
    /// 1 in the launch of a scan that only summarises pieces.
    pub summarising: u32,
    /// A scan's cubes for each piece and head: the value blocks, then any of the transition. A cube of
    /// several teams takes all the value blocks.
    pub walked_blocks: u32,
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

/// Where a chunk lies in its stretch.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Place {
    pub stretch: u32,
    /// The stretch's chunks before this one.
    pub before: u32,
    pub after: u32,
}

/// A team that walks one piece of a sequence, with one block of one head's values.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Walk {
    /// Which matrix of a start or final state.
    pub state: u32,
    /// Numbers the pairs of a piece and a head.
    pub summary: u32,
    pub head: u32,
    pub key_head: u32,
    pub value_block: u32,
    pub chunks: u32,
    first_chunk: u32,
    first_token: u32,
    tokens: u32,
    /// The pieces that come before this one in the walk's direction, or 0 when summarising.
    pub pieces_to_join: u32,
    pub is_first: bool,
    pub is_last: bool,
    #[cube(comptime)]
    pub backwards: bool,
}

#[cube]
impl Walk {
    /// The chunk of a step.
    pub fn chunk(&self, step: u32) -> Chunk {
        let offset = if self.backwards { self.chunks - 1 - step } else { step };
        Chunk {
            index: self.first_chunk + offset,
            first_token: self.first_token + offset * SIDE,
            tokens: (self.tokens - offset * SIDE).min(SIDE),
        }
    }

    /// The stretch of the piece's first chunk.
    pub fn first_stretch(&self, geometry: &Geometry) -> u32 {
        let mut stretch = 0u32;
        if self.chunks > 0 {
            stretch = geometry.place(self.first_chunk).stretch;
        }
        stretch
    }

    pub fn summary_to_join(&self, geometry: &Geometry, step: u32) -> u32 {
        let distance = (self.pieces_to_join - step) * geometry.heads;
        if self.backwards { self.summary + distance } else { self.summary - distance }
    }
}

#[cube]
impl Geometry {
    pub fn walk(&self, team: u32, #[comptime] backwards: bool) -> Walk {
        let position = CUBE_POS as u32 / self.walked_blocks;
        let head = position % self.heads;
        let mut piece = position / self.heads;

        let row_chunks = self.time.max(1).div_ceil(SIDE);
        let row_pieces = row_chunks.div_ceil(self.piece_chunks);
        let mut sequence = piece / row_pieces;
        let mut before = piece % row_pieces;
        let mut after = row_pieces - 1 - before;
        let mut first_chunk = sequence * row_chunks + before * self.piece_chunks;
        let skipped = before * self.piece_chunks * SIDE;
        let mut first_token = sequence * self.time + skipped;
        let mut tokens = (self.time - skipped).min(self.piece_chunks * SIDE);
        if self.time == 0 {
            let entry = (piece * PIECE_ENTRY) as usize;
            first_chunk = self.table[entry];
            tokens = self.table[entry + 1];
            sequence = self.table[entry + 2];
            piece = self.table[entry + 3];
            before = self.table[entry + 4];
            after = self.table[entry + 5];
            first_token = self.table[entry + 6];
        }
        let (behind, ahead) =
            (select(backwards.runtime(), after, before), select(backwards.runtime(), before, after));
        let (is_summary, value_block) = (self.summarising == 1, CUBE_POS as u32 % self.walked_blocks);
        // Nothing reads the last piece's summary, or the first piece's transition.
        let is_unread = ahead == 0 || (behind == 0 && value_block >= self.value_blocks);
        Walk {
            state: sequence * self.heads + head,
            summary: piece * self.heads + head,
            head,
            key_head: self.key_head(head),
            value_block: value_block + team,
            chunks: select(is_summary && is_unread, 0u32, tokens.div_ceil(SIDE)),
            first_chunk,
            first_token,
            tokens,
            pieces_to_join: select(is_summary, 0u32, behind),
            is_first: behind == 0,
            is_last: ahead == 0,
            backwards,
        }
    }

    pub fn chunk(&self, index: u32) -> Chunk {
        let per_row = self.time.max(1).div_ceil(SIDE);
        let offset = index % per_row * SIDE;
        let mut first_token = index / per_row * self.time + offset;
        let mut tokens = (self.time - offset).min(SIDE);
        if self.time == 0 {
            let entry = self.chunk_entry(index);
            first_token = self.table[entry];
            tokens = self.table[entry + 1];
        }
        Chunk { index, first_token, tokens }
    }

    pub fn place(&self, chunk: u32) -> Place {
        let per_row = self.time.max(1).div_ceil(SIDE);
        let offset = chunk % per_row;
        let mut stretch =
            chunk / per_row * per_row.div_ceil(self.stretch_chunks) + offset / self.stretch_chunks;
        let mut before = offset % self.stretch_chunks;
        let mut after = (self.stretch_chunks - before).min(per_row - offset) - 1;
        if self.time == 0 && self.stretch_chunks > 1 {
            let entry = self.chunk_entry(self.chunks) + (chunk * PLACE_ENTRY) as usize;
            stretch = self.table[entry];
            before = self.table[entry + 1];
            after = self.table[entry + 2];
        }
        Place { stretch, before, after }
    }

    /// The chunk, key head and key block of a cube that takes one of each.
    pub fn key_task(&self, position: u32) -> (Chunk, u32, u32) {
        let head_of_chunk = position / self.key_blocks;
        (
            self.chunk(head_of_chunk / self.key_heads),
            head_of_chunk % self.key_heads,
            position % self.key_blocks,
        )
    }

    fn chunk_entry(&self, chunk: u32) -> usize {
        (self.pieces * PIECE_ENTRY + chunk * CHUNK_ENTRY) as usize
    }

    pub fn key_head(&self, head: u32) -> u32 {
        head / self.run % self.key_heads
    }

    /// The value head that is the `member`th to read `key_head`.
    pub fn value_head(&self, key_head: u32, member: u32) -> u32 {
        key_head * self.run + member * self.member_step
    }

    /// Numbers the pairs of a chunk, or of a stretch, and a value head, by which saved tensors are laid out.
    pub fn item(&self, chunk: u32, head: u32) -> u32 {
        chunk * self.heads + head
    }

    /// A saved tile of tokens by keys.
    pub fn key_tile(&self, item: u32, key_block: u32) -> Region {
        Region::tile(item * self.key_blocks + key_block)
    }

    /// A saved tile of tokens and values.
    pub fn value_tile(&self, item: u32, value_block: u32) -> Region {
        Region::tile(item * self.value_blocks + value_block)
    }

    /// A saved tile of keys and values.
    pub fn state_tile(&self, item: u32, key_block: u32, value_block: u32) -> Region {
        Region::tile((item * self.value_blocks + value_block) * self.key_blocks + key_block)
    }
}
