//! A cube's own tokens, which are the rows of every tile, and its meetings with the other side's.

use cubecl::prelude::*;

use crate::{
    attention::{Block, Blocks, Side, Sizes, Tokens},
    common::tile::{
        Band, Fragment, Matrix, Packed, Region, Rows, Run, SIDE, SharedMemory, TILE, own_rows, plain,
        transposed,
    },
};

// A tensor's tiles are a slot of the shared memory.
pub const EARLY: u32 = 0;
pub const LATE: u32 = 1;
pub const OWN: u32 = 2;

#[derive(CubeType)]
pub struct Task {
    block: Block,
    pub own: Tokens,
    group: u32,
    pub meetings: u32,
    #[cube(comptime)]
    pub side: Side,
    /// Which of the cube's heads this warpgroup has.
    pub member: u32,
    #[cube(comptime)]
    parts: u32,
    #[cube(comptime)]
    members: u32,
}

#[cube]
pub fn region(tokens: Tokens, block: u32) -> Region {
    Region { first_row: tokens.first, rows: tokens.count, head: tokens.head, block }
}

/// The met tokens that one of a cube's own sees, or is seen by.
#[cube]
fn run(position: u32, met: Tokens, #[comptime] side: Side) -> Run {
    if comptime![side == Side::Queries] {
        Run::new(0u32, ((position + 1).max(met.position) - met.position).min(met.count))
    } else {
        Run::new((position.max(met.position) - met.position).min(met.count), met.count)
    }
}

/// The pairs of a tile in which the query sees the key. Its rows are the `own` tokens, which are of this side.
#[cube]
pub fn band(own: Tokens, met: Tokens, #[comptime] side: Side) -> Band {
    let (upper, lower) = own_rows();
    Band::new(run(own.position + upper, met, side), run(own.position + lower, met, side))
}

#[cube]
impl Task {
    /// A cube takes one block of `members` neighbouring heads, with a warpgroup for each. They must meet the
    /// same tokens.
    pub fn new(
        smem: &SharedMemory,
        blocks: &Blocks,
        sizes: &Sizes,
        #[comptime] side: Side,
        #[comptime] parts: u32,
        #[comptime] members: u32,
    ) -> Task {
        let (cubes, group) = (sizes.heads(side) / members, sizes.group);
        let member = if comptime![members > 1] { smem.warpgroup() } else { 0u32.runtime() };
        let block = blocks.block(CUBE_POS as u32 / cubes);
        let (own, meetings) =
            (block.own(CUBE_POS as u32 % cubes * members + member, side), block.meetings(group, side));
        Task { block, own, group, meetings, side, member, parts, members }
    }

    /// The first tile of a slot.
    pub fn tiles(&self, slot: u32) -> u32 {
        slot * comptime![self.parts * TILE]
    }

    pub fn met(&self, meeting: u32) -> Tokens {
        self.block.met(meeting, self.own.head, self.group, self.side)
    }

    pub fn fetch_own(&self, smem: &SharedMemory, matrix: &Matrix, slot: u32) {
        matrix.fetch_blocks(smem, region(self.own, 0u32), self.tiles(slot), self.parts);
    }

    /// Starts to copy a meeting's tokens, if there is such a meeting. The members share the work.
    pub fn fetch(&self, smem: &SharedMemory, matrix: &Matrix, meeting: u32, slot: u32) {
        if meeting < self.meetings {
            let met = self.met(meeting);
            #[unroll]
            for round in 0..comptime![self.parts.div_ceil(self.members)] {
                let part = comptime![round * self.members] + self.member;
                if comptime![(round + 1) * self.members <= self.parts] || part < self.parts {
                    matrix.fetch(smem, region(met, part), self.tiles(slot) + part * TILE);
                }
            }
        }
        smem.commit_copies();
    }

    /// Starts the dot products of the cube's own tokens with the met ones. Copies that start before they are
    /// settled take no time from the tensor cores.
    pub fn start_overlaps(&self, smem: &SharedMemory, own: u32, met: u32) -> Fragment {
        smem.start_product(plain(self.tiles(own)), transposed(self.tiles(met)), self.parts)
    }

    pub fn band(&self, met: Tokens) -> Band {
        band(self.own, met, self.side)
    }

    /// Rounds weights to an operand, with zeros wherever a query does not see a key.
    pub fn masked(&self, met: Tokens, weights: &mut Fragment) -> Packed {
        let (queries, keys) = if comptime![self.side == Side::Queries] {
            (self.own.position, met.position)
        } else {
            (met.position, self.own.position)
        };
        if keys + SIDE > queries + 1 || met.count < SIDE {
            weights.fill_outside(self.band(met), 0.0f32);
        }
        weights.operand()
    }

    pub fn zeros(&self, smem: &SharedMemory) -> Sequence<Fragment> {
        let mut sums = Sequence::<Fragment>::new();
        #[unroll]
        for _ in 0..self.parts {
            sums.push(smem.filled(0.0f32));
        }
        sums
    }

    /// Adds the met tokens in a slot, each times its column of `weights`.
    pub fn add_met(&self, smem: &SharedMemory, sums: &mut Sequence<Fragment>, weights: &Packed, slot: u32) {
        #[unroll]
        for part in 0..sums.len() {
            let tile = self.tiles(slot) + comptime![part as u32 * TILE];
            smem.start_adding_registers(sums.index_mut(part), weights, plain(tile));
        }
        #[unroll]
        for part in 0..sums.len() {
            smem.settle(sums.index_mut(part));
        }
    }

    /// Writes the sums as these tokens, by way of a slot.
    pub fn emit(
        &self,
        smem: &SharedMemory,
        result: &mut Matrix,
        tokens: Tokens,
        sums: &Sequence<Fragment>,
        factors: Rows,
        slot: u32,
    ) {
        arrive(smem);
        #[unroll]
        for part in 0..sums.len() {
            let (block, scaled) = (comptime![part as u32].runtime(), sums.index(part).times_rows(factors));
            result.emit(smem, region(tokens, block), &scaled, self.tiles(slot) + block * TILE);
        }
    }
}

/// Waits for every copy, and for every thread to be done with the tiles that the next one replaces.
#[cube]
pub fn arrive(smem: &SharedMemory) {
    smem.await_copies(0u32);
    smem.barrier();
}
