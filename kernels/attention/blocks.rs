//! Which tokens a cube works on, and which it meets.

use cubecl::prelude::*;

/// The tokens of a block, which is the side of both kinds of tile.
pub const BLOCK: u32 = 64;
/// A block's entry in the table holds the fields of a [`Block`].
pub(super) const ENTRY: u32 = 5;
/// Stands for a masked score. WGSL has no infinity, and this can be scaled by `log₂ e` without overflow.
pub const LEAST_SCORE: f32 = -1e38;

/// Whose tokens are cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Queries,
    Keys,
}

#[derive(CubeType, CubeLaunch)]
pub struct Blocks {
    table: Box<[u32]>,
    has_table: u32,
    /// Whether a sequence's last block goes first.
    is_reversed: u32,
    pub count: u32,
    /// The tokens of a block.
    length: u32,
    sequences: u32,
    time: u32,
    first_key: u32,
    keys: u32,
    key_pitch: u32,
}

/// A block, and where its sequence's queries and keys lie.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Block {
    pub first_query: u32,
    pub queries: u32,
    pub first_key: u32,
    pub keys: u32,
    /// Of the block's first token, within its side of the sequence.
    pub offset: u32,
}

/// Up to [`BLOCK`] neighbouring tokens of one head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Tokens {
    /// Within the tensor.
    pub first: u32,
    pub count: u32,
    pub head: u32,
    /// Of the first, within the sequence. A query sees the keys up to its own position.
    pub position: u32,
}

#[cube]
impl Blocks {
    /// Ends a cube whose block only fills a capacity.
    pub fn block(&self, index: u32) -> Block {
        let (sequence, number) = (index % self.sequences, index / self.sequences);
        let mut first_query = sequence * self.time;
        let mut queries = self.time;
        let mut first_key = self.first_key + sequence * self.key_pitch;
        let mut keys = self.keys;
        let mut offset =
            select(self.is_reversed == 1, self.count / self.sequences - 1 - number, number) * self.length;
        if self.has_table == 1 {
            let entry = (index * ENTRY) as usize;
            first_query = self.table[entry];
            queries = self.table[entry + 1];
            first_key = self.table[entry + 2];
            keys = self.table[entry + 3];
            offset = self.table[entry + 4];
        }
        if keys == 0 {
            terminate!();
        }
        Block { first_query, queries, first_key, keys, offset }
    }
}

#[cube]
impl Block {
    /// The block's own tokens.
    pub fn own(&self, head: u32, #[comptime] side: Side) -> Tokens {
        if comptime![side == Side::Queries] {
            self.queries_from(self.offset, head)
        } else {
            self.keys_from(self.offset, self.keys, head)
        }
    }

    /// How many runs of the other side's tokens the block meets, with `group` query heads for each key head.
    pub fn meetings(&self, group: u32, #[comptime] side: Side) -> u32 {
        if comptime![side == Side::Queries] {
            self.keys_seen().div_ceil(BLOCK)
        } else {
            group * self.runs_of_readers()
        }
    }

    /// The other side's tokens at one of those meetings of the block's `head`.
    pub fn met(&self, meeting: u32, head: u32, group: u32, #[comptime] side: Side) -> Tokens {
        if comptime![side == Side::Queries] {
            self.keys_from(meeting * BLOCK, self.keys_seen(), head / group)
        } else {
            let runs = self.runs_of_readers();
            self.queries_from(self.first_reader() + meeting % runs * BLOCK, head * group + meeting / runs)
        }
    }

    pub fn past(&self) -> u32 {
        self.keys - self.queries
    }

    fn queries_from(&self, start: u32, head: u32) -> Tokens {
        let count = (self.queries - start).min(BLOCK);
        Tokens { first: self.first_query + start, count, head, position: self.past() + start }
    }

    fn keys_from(&self, start: u32, end: u32, head: u32) -> Tokens {
        Tokens { first: self.first_key + start, count: (end - start).min(BLOCK), head, position: start }
    }

    /// By the last of a block of queries.
    fn keys_seen(&self) -> u32 {
        (self.past() + self.offset + BLOCK).min(self.keys)
    }

    /// The first query that sees any of a block of keys.
    pub fn first_reader(&self) -> u32 {
        self.offset.max(self.past()) - self.past()
    }

    fn runs_of_readers(&self) -> u32 {
        (self.queries - self.first_reader()).div_ceil(BLOCK)
    }
}

/// A problem's sizes.
#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    pub query_heads: u32,
    pub group: u32,
    pub size: u32,
    pub scale: f32,
}

#[cube]
impl Sizes {
    pub fn heads(&self, #[comptime] side: Side) -> u32 {
        if comptime![side == Side::Queries] { self.query_heads } else { self.query_heads / self.group }
    }

    /// The row of the logsumexps and the summaries for one of some queries, or for their last.
    pub fn query_row(&self, queries: Tokens, index: u32) -> usize {
        ((queries.first + index.min(queries.count - 1)) * self.query_heads + queries.head) as usize
    }
}
