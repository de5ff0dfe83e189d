//! Work on the gates of one chunk and head, which is small enough for a warp.

use cubecl::prelude::*;

use crate::{
    common::tile::{Rows, SIDE, SharedMemory, THREADS, VECTOR, WARPS, lane, pair, warp},
    recurrence::tensor_core::common::geometry::Geometry,
};

/// One chunk of one head, held by one warp, with a token of each half in each lane.
#[derive(CubeType)]
pub struct WarpItem {
    pub index: u32,
    /// False for a warp that only pads its cube, or whose chunk only fills a capacity. It writes nothing.
    pub is_own: bool,
    pub chunk: u32,
    pub head: u32,
    pub first_token: u32,
    pub tokens: u32,
    heads: u32,
}

#[cube]
impl WarpItem {
    pub fn new(geometry: &Geometry) -> WarpItem {
        WarpItem::of_warp(geometry, warp())
    }

    fn of_warp(geometry: &Geometry, warp: u32) -> WarpItem {
        let position = CUBE_POS as u32 * WARPS + warp;
        let index = position.min(geometry.chunks * geometry.heads - 1);
        let chunk = geometry.chunk(index / geometry.heads);
        WarpItem {
            index,
            is_own: position == index && chunk.tokens > 0,
            chunk: chunk.index,
            head: index % geometry.heads,
            first_token: chunk.first_token,
            tokens: chunk.tokens,
            heads: geometry.heads,
        }
    }

    pub fn token_index(&self, token: u32) -> usize {
        ((self.first_token + token) * self.heads + self.head) as usize
    }

    /// Reads a `[tokens, heads]` gate, as zeros past the chunk's end.
    pub fn read(&self, gate: &[f32]) -> Rows {
        self.read_from(gate, 0u32, self.tokens)
    }

    /// Reads the gate of the token after each, which is zero after the sequence's last.
    pub fn read_next(&self, gate: &[f32], sequence_goes_on: bool) -> Rows {
        self.read_from(gate, 1u32, self.tokens + select(sequence_goes_on, 1u32, 0u32))
    }

    fn read_from(&self, gate: &[f32], first: u32, end: u32) -> Rows {
        let mut values = Rows::new(0.0f32);
        #[unroll]
        for half in 0..2u32 {
            let token = first + half * 32 + lane();
            if token < end {
                values.insert(comptime![half as usize], gate[self.token_index(token)]);
            }
        }
        values
    }

    pub fn write_vector(&self, vectors: &mut [f32], index: u32, values: Rows) {
        if self.is_own {
            vectors[(index * SIDE + lane()) as usize] = values.extract(0usize);
            vectors[(index * SIDE + 32 + lane()) as usize] = values.extract(1usize);
        }
    }
}

/// The shared memory that [`write_gate`] needs.
pub const WRITE_BYTES: u32 = WARPS * VECTOR;

/// Writes each warp's values to a `[tokens, heads]` gate. They pass through the shared memory, so that
/// neighbouring threads write neighbouring heads.
#[cube]
pub fn write_gate(smem: &SharedMemory, geometry: &Geometry, gate: &mut [f32], values: Rows) {
    smem.set_float((lane() * WARPS + warp()) * 4, values.extract(0usize));
    smem.set_float(((32 + lane()) * WARPS + warp()) * 4, values.extract(1usize));
    smem.rendezvous();
    let item = WarpItem::of_warp(geometry, UNIT_POS_X % WARPS);
    #[unroll]
    for half in 0..2u32 {
        let token = half * 32 + UNIT_POS_X / WARPS;
        if item.is_own && token < item.tokens {
            gate[item.token_index(token)] = smem.float((half * THREADS + UNIT_POS_X) * 4);
        }
    }
    smem.rendezvous();
}

#[cube]
pub fn read_vector(vectors: &[f32], index: u32) -> Rows {
    pair(vectors[(index * SIDE + lane()) as usize], vectors[(index * SIDE + 32 + lane()) as usize])
}

/// The sum of `count` vectors that lie `step` apart.
#[cube]
pub fn sum_vectors(vectors: &[f32], first: u32, step: u32, count: u32) -> Rows {
    let mut sum = Rows::new(0.0f32);
    for i in 0..count {
        sum += read_vector(vectors, first + i * step);
    }
    sum
}

/// The inclusive running sum of a warp's 64 values, from the first or from the last.
#[cube]
pub fn running_sum(smem: &SharedMemory, values: Rows, #[comptime] from_last: bool) -> Rows {
    let mut sums = values;
    #[unroll]
    for step in 0..5u32 {
        let distance = comptime![1u32 << step];
        let source = if from_last { lane() + distance } else { lane() - distance };
        sums += select(source < 32, smem.shuffle(sums, source % 32), Rows::new(0.0f32));
    }
    if from_last {
        sums += pair(smem.shuffle(sums, 0u32).extract(1usize), 0.0f32);
    } else {
        sums += pair(0.0f32, smem.shuffle(sums, 31u32).extract(0usize));
    }
    sums
}

/// The value before each of a warp's 64, with `first` before them all.
#[cube]
pub fn previous(smem: &SharedMemory, values: Rows, first: f32) -> Rows {
    let shuffled = smem.shuffle(values, (lane() + 31) % 32);
    let (lower, upper) = (shuffled.extract(0usize), shuffled.extract(1usize));
    pair(select(lane() == 0, first, lower), select(lane() == 0, lower, upper))
}

#[cube]
pub fn total(smem: &SharedMemory, values: Rows) -> f32 {
    smem.sum_lanes(Rows::new(values.extract(0usize) + values.extract(1usize)), 32u32).extract(0usize)
}

/// The terms of a chunk's log-decays' gradients. Each is added only to the tokens that it belongs
/// to, so nothing cancels, and a strong decay's tiny gradient stays tiny.
#[derive(CubeType)]
pub struct DecayTerms {
    /// Belongs to its token and to all before it.
    pub up_to: Rows,
    /// Belongs to all tokens after its own.
    pub after: Rows,
    pub own: Rows,
    /// Its sum belongs to every token.
    pub all: Rows,
}

#[cube]
impl DecayTerms {
    pub fn sum(&self, smem: &SharedMemory) -> Rows {
        running_sum(smem, self.up_to, true)
            + running_sum(smem, previous(smem, self.after, 0.0f32), false)
            + self.own
            + Rows::new(total(smem, self.all))
    }
}
