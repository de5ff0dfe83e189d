//! Which tokens and heads a cube works on.

use cubecl::prelude::*;

use super::schedule::{CHUNK_ENTRY, NO_SEQUENCE, PLACE_ENTRY, SEGMENT_ENTRY};
use crate::common::tile::{Region, SIDE};

/// The chunks of every sequence, numbered in order, and the heads. A chunk never crosses a boundary.
#[derive(CubeType, CubeLaunch)]
pub struct Geometry {
    /// See [`Schedule::table`](super::schedule::Schedule::table). Unused unless sequences are packed.
    pub table: Box<[u32]>,
    /// The length of every sequence, or 0 if they are packed.
    pub time: u32,
    pub chunks: u32,
    pub segments: u32,
    pub segment_chunks: u32,
    pub interval_chunks: u32,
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
    /// 1 in the launch of a scan that only summarises segments.
    pub summarising: u32,
    /// A scan's cubes for each segment and head: the value blocks, then any of the transition. A cube of
    /// several warpgroups takes all the value blocks.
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

/// Where a chunk lies in its interval.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Place {
    pub interval: u32,
    /// The interval's chunks before this one.
    pub before: u32,
    pub after: u32,
}

/// Where a chunk lies in its sequence.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Position {
    pub sequence: u32,
    /// The sequence's chunks before this one.
    pub before: u32,
    pub after: u32,
}

/// A warpgroup that walks one segment of a sequence, with one block of one head's values.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Walk {
    /// Which matrix of a start or final state.
    pub state: u32,
    /// Numbers the pairs of a head and a segment of a split sequence.
    pub summary: u32,
    pub head: u32,
    pub key_head: u32,
    pub value_block: u32,
    pub chunks: u32,
    first_chunk: u32,
    first_token: u32,
    tokens: u32,
    /// The segments that come before this one in the walk's direction, or 0 when summarising.
    pub segments_to_join: u32,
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

    /// The interval of the segment's first chunk.
    pub fn first_interval(&self, geometry: &Geometry) -> u32 {
        let mut interval = 0u32;
        if self.chunks > 0 {
            interval = geometry.place(self.first_chunk).interval;
        }
        interval
    }

    pub fn summary_to_join(&self, geometry: &Geometry, step: u32) -> u32 {
        let distance = (self.segments_to_join - step) * geometry.heads;
        if self.backwards { self.summary + distance } else { self.summary - distance }
    }
}

#[cube]
impl Geometry {
    /// Ends a cube that has nothing to do.
    pub fn walk(&self, warpgroup: u32, #[comptime] backwards: bool) -> Walk {
        let position = CUBE_POS as u32 / self.walked_blocks;
        let head = position % self.heads;
        let mut segment = position / self.heads;

        let row_chunks = self.time.max(1).div_ceil(SIDE);
        let row_segments = row_chunks.div_ceil(self.segment_chunks);
        let mut sequence = segment / row_segments;
        let mut before = segment % row_segments;
        let mut after = row_segments - 1 - before;
        let mut first_chunk = sequence * row_chunks + before * self.segment_chunks;
        let skipped = before * self.segment_chunks * SIDE;
        let mut first_token = sequence * self.time + skipped;
        let mut tokens = (self.time - skipped).min(self.segment_chunks * SIDE);
        if self.time == 0 {
            let entry = (segment * SEGMENT_ENTRY) as usize;
            first_chunk = self.table[entry];
            tokens = self.table[entry + 1];
            sequence = self.table[entry + 2];
            segment = self.table[entry + 3];
            before = self.table[entry + 4];
            after = self.table[entry + 5];
            first_token = self.table[entry + 6];
        }
        let (behind, ahead) =
            (select(backwards.runtime(), after, before), select(backwards.runtime(), before, after));
        let (is_summary, value_block) = (self.summarising == 1, CUBE_POS as u32 % self.walked_blocks);
        if sequence == NO_SEQUENCE || (is_summary && before + after == 0) {
            terminate!();
        }
        // Nothing reads the last segment's summary, or the first segment's transition.
        let is_unread = ahead == 0 || (behind == 0 && value_block >= self.value_blocks);
        Walk {
            state: sequence * self.heads + head,
            summary: segment * self.heads + head,
            head,
            key_head: self.key_head(head),
            value_block: value_block + warpgroup,
            chunks: select(is_summary && is_unread, 0u32, tokens.div_ceil(SIDE)),
            first_chunk,
            first_token,
            tokens,
            segments_to_join: select(is_summary, 0u32, behind),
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

    /// The chunk that a cube works on. It ends a cube whose chunk only fills a capacity.
    pub fn own_chunk(&self, index: u32) -> Chunk {
        let chunk = self.chunk(index);
        if chunk.tokens == 0 {
            terminate!();
        }
        chunk
    }

    pub fn place(&self, chunk: u32) -> Place {
        let per_row = self.time.max(1).div_ceil(SIDE);
        let offset = chunk % per_row;
        let mut interval =
            chunk / per_row * per_row.div_ceil(self.interval_chunks) + offset / self.interval_chunks;
        let mut before = offset % self.interval_chunks;
        let mut after = (self.interval_chunks - before).min(per_row - offset) - 1;
        if self.time == 0 && self.interval_chunks > 1 {
            let entry = self.chunk_entry(self.chunks) + (chunk * PLACE_ENTRY) as usize;
            interval = self.table[entry];
            before = self.table[entry + 1];
            after = self.table[entry + 2];
        }
        Place { interval, before, after }
    }

    pub fn position(&self, chunk: u32) -> Position {
        let per_row = self.time.max(1).div_ceil(SIDE);
        let mut sequence = chunk / per_row;
        let mut before = chunk % per_row;
        let mut after = per_row - 1 - before;
        if self.time == 0 {
            let entry = self.chunk_entry(chunk);
            sequence = self.table[entry + 2];
            before = self.table[entry + 3];
            after = self.table[entry + 4];
        }
        Position { sequence, before, after }
    }

    /// The chunk, key head and key block of a cube that takes one of each.
    pub fn key_task(&self, position: u32) -> (Chunk, u32, u32) {
        let head_of_chunk = position / self.key_blocks;
        (
            self.own_chunk(head_of_chunk / self.key_heads),
            head_of_chunk % self.key_heads,
            position % self.key_blocks,
        )
    }

    fn chunk_entry(&self, chunk: u32) -> usize {
        (self.segments * SEGMENT_ENTRY + chunk * CHUNK_ENTRY) as usize
    }

    pub fn key_head(&self, head: u32) -> u32 {
        head / self.run % self.key_heads
    }

    /// The value head that is the `member`th to read `key_head`.
    pub fn value_head(&self, key_head: u32, member: u32) -> u32 {
        key_head * self.run + member * self.member_step
    }

    /// Numbers the pairs of a chunk, or of an interval, and a value head, by which saved tensors are laid out.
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
