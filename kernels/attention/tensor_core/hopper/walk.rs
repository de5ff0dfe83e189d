//! A cube's own tokens, and its meetings with the other side's.
//!
//! A meeting is two steps of a pipeline, one for each tensor that it reads. A warpgroup just for loading would cost
//! the others a third of their registers, so the second one refills each slot as it leaves it. It thus trails the first,
//! and one multiplies while the other takes exponentials.

use cubecl::prelude::*;

use super::layout::{Layout, WARPGROUPS};
use crate::{
    attention::{
        Blocks, Side, Sizes, Tokens,
        tensor_core::task::{band, region},
    },
    common::tile::{
        Fragment, LoadPipeline, Matrix, Packed, Rows, SIDE, SharedMemory, Source, TILE, WARPS, WideSum,
        address_of, lane, warp,
    },
};

/// The two tensors of a meeting, in the order that they arrive.
#[derive(CubeType, CubeLaunch)]
pub struct Met {
    pub early: Source,
    pub late: Source,
}

#[derive(CubeType)]
pub struct Walk {
    pub warpgroup: u32,
    own: Tokens,
    /// The other side's tokens that the first round meets.
    others: Tokens,
    /// From their head to the next round's.
    head_step: u32,
    /// A round has one query head.
    pub rounds: u32,
    /// The meetings of a round.
    pub runs: u32,
    /// As a value that the compiler knows its lanes agree on.
    warp: u32,
    pipeline: LoadPipeline,
    early: u64,
    late: u64,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl Walk {
    /// A cube of queries takes `rounds` neighbouring heads, which all share a key head unless none do, and a cube of keys takes one. Every thread must call this.
    pub fn new(
        smem: &SharedMemory,
        blocks: &Blocks,
        sizes: &Sizes,
        met: &Met,
        rounds: u32,
        #[comptime] layout: Layout,
    ) -> Walk {
        let (warpgroup, cubes) = (smem.warpgroup(), sizes.query_heads / rounds);
        let (block, head) = (blocks.block(CUBE_POS as u32 / cubes), CUBE_POS as u32 % cubes);
        let offset = block.offset + warpgroup * comptime![(layout.own_blocks - 1) * SIDE];
        let queries = Tokens {
            first: block.first_query,
            count: block.queries,
            head: head * rounds,
            position: block.past(),
        };
        let (own, others) = if comptime![layout.side == Side::Queries] {
            let seen = (block.past() + block.offset + comptime![layout.own_blocks * SIDE]).min(block.keys);
            (
                within(queries, offset, SIDE),
                Tokens {
                    first: block.first_key,
                    count: seen,
                    head: queries.head / sizes.group,
                    position: 0u32,
                },
            )
        } else {
            let keys = Tokens { first: block.first_key, count: block.keys, head, position: 0u32 };
            (within(keys, offset, SIDE), within(queries, block.first_reader(), block.queries))
        };
        let readers = comptime![WARPGROUPS * WARPS].runtime();
        Walk {
            warpgroup,
            own,
            others,
            rounds,
            runs: others.count.div_ceil(comptime![layout.met_tokens()]),
            head_step: u32::cast_from(comptime![layout.side == Side::Keys] || sizes.group == 1),
            warp: plane_shuffle(warp(), 0u32),
            pipeline: LoadPipeline::open(
                smem,
                comptime![layout.barriers()].runtime(),
                readers,
                1u32,
                layout.slots,
            ),
            early: address_of(&met.early),
            late: address_of(&met.late),
            layout,
        }
    }

    /// Starts the first copies.
    pub fn begin(&self, smem: &SharedMemory) {
        #[unroll]
        for step in 0..comptime![self.layout.slots] {
            self.refill(smem, 0u32, 0u32, step);
        }
    }

    /// This warpgroup's tokens, of which there may be none.
    pub fn own(&self, round: u32) -> Tokens {
        let own = self.own;
        Tokens { first: own.first, count: own.count, head: own.head + round, position: own.position }
    }

    pub fn met(&self, round: u32, run: u32) -> Tokens {
        let length = comptime![self.layout.met_tokens()];
        let met = within(self.others, run * length, length);
        Tokens {
            first: met.first,
            count: met.count,
            head: met.head + round * self.head_step,
            position: met.position,
        }
    }

    /// The round and the run of the meeting that comes `ahead` after this one. Past the last, the round is too.
    pub fn later(&self, round: u32, run: u32, #[comptime] ahead: u32) -> (u32, u32) {
        let mut later_round = select(self.runs == 0, self.rounds, round);
        let mut later_run = run;
        #[unroll]
        for _ in 0..ahead {
            let is_last = later_run + 1 == self.runs;
            later_round += u32::cast_from(is_last);
            later_run = select(is_last, 0u32, later_run + 1);
        }
        (later_round, later_run)
    }

    /// The first tile of one of this warpgroup's own tensors.
    pub fn own_tiles(&self, tensor: u32) -> u32 {
        self.warpgroup * comptime![(self.layout.own_blocks - 1) * self.layout.own_bytes()]
            + tensor * comptime![self.layout.parts * TILE]
    }

    /// Starts to copy one of those, if there is such a round. No product may still be reading it.
    pub fn fetch_own(&self, smem: &SharedMemory, matrix: &Matrix, tensor: u32, round: u32) {
        if round < self.rounds {
            let tokens = region(self.own(round), 0u32);
            matrix.fetch_blocks(smem, tokens, self.own_tiles(tensor), comptime![self.layout.parts]);
        }
        smem.commit_copies();
    }

    pub fn await_own(&self, smem: &SharedMemory) {
        smem.await_copies(0u32);
        smem.warpgroup_barrier();
    }

    /// Waits for a step's tensor, and returns its first tile.
    pub fn await_met(&self, step: u32) -> u32 {
        self.pipeline.await_full(step);
        self.slot(step)
    }

    /// Zeroes the rows of a slot that lie past the met tokens. They belong to another sequence, and
    /// a weight of zero would not cancel a NaN there.
    pub fn clear_tail(&self, smem: &SharedMemory, tiles: u32, met: Tokens) {
        if met.count < comptime![self.layout.met_tokens()] {
            smem.clear_rows(
                tiles,
                met.count,
                comptime![self.layout.parts],
                comptime![self.layout.met_blocks],
            );
            smem.warpgroup_barrier();
        }
    }

    /// Says that this warp's products have read one of a meeting's tensors.
    pub fn release(&self, smem: &SharedMemory, round: u32, run: u32, #[comptime] tensor: u32) {
        self.pipeline.release(self.step(round, run) + tensor);
        self.refill(smem, round, run, comptime![tensor + self.layout.slots]);
    }

    /// Likewise for both tensors of the meeting before this one, if there is any.
    pub fn release_previous(&self, smem: &SharedMemory, round: u32, run: u32) {
        let step = self.step(round, run);
        if step > 0 {
            self.pipeline.release(step - 2);
            self.pipeline.release(step - 1);
            self.refill(smem, round, run, comptime![self.layout.slots - 2]);
            self.refill(smem, round, run, comptime![self.layout.slots - 1]);
        }
    }

    /// The step of a meeting's first tensor.
    pub fn step(&self, round: u32, run: u32) -> u32 {
        2 * (round * self.runs + run)
    }

    /// Sets the pairs whose query does not see their key to `value`. There is a tile for each block of `met`.
    pub fn mask(&self, tiles: &mut Sequence<Fragment>, met: Tokens, value: f32) {
        let (side, length) = comptime![(self.layout.side, self.layout.met_tokens())];
        let is_partial = if comptime![side == Side::Queries] {
            met.position + length > self.own.position + 1
        } else {
            self.own.position + SIDE > met.position + 1 || met.count < length
        };
        if is_partial {
            #[unroll]
            for block in 0..tiles.len() {
                let tokens = within(met, comptime![block as u32 * SIDE].runtime(), SIDE);
                tiles.index_mut(block).fill_outside(band(self.own, tokens, side), value);
            }
        }
    }

    /// Writes a settled sum as the own tokens of a round, by way of a tile that no product is reading.
    pub fn emit(
        &self,
        smem: &SharedMemory,
        result: &mut Matrix,
        round: u32,
        sum: &WideSum,
        factors: Rows,
        tile: u32,
    ) {
        #[unroll]
        for part in 0..comptime![self.layout.parts] {
            let target = region(self.own(round), comptime![part].runtime());
            result.emit(smem, target, &sum.block(part).times_rows(factors), tile);
        }
    }

    fn slot(&self, step: u32) -> u32 {
        comptime![self.layout.first_slot()]
            + self.pipeline.stage(step) * comptime![self.layout.slot_tiles() * TILE]
    }

    /// Starts to copy the tensor that comes this many steps after a meeting's first. Each warp copies at most one tile.
    fn refill(&self, smem: &SharedMemory, round: u32, run: u32, #[comptime] steps: u32) {
        let (blocks, tiles) = comptime![(self.layout.met_blocks, self.layout.slot_tiles())];
        if self.warpgroup == 1 {
            let (step, warp) = (self.step(round, run) + steps, self.warp);
            let (later_round, later_run) = self.later(round, run, comptime![steps / 2]);
            let met = self.met(later_round, later_run);
            let source = if comptime![steps.is_multiple_of(2)] { self.early } else { self.late };
            let row = met.first + warp % blocks * SIDE;
            let column = (met.head * comptime![self.layout.parts] + warp / blocks) * SIDE;
            if later_round < self.rounds && lane() == 0 {
                self.pipeline.claim(step, u32::cast_from(warp < tiles) * TILE);
                if comptime![tiles == WARPS] || warp < tiles {
                    self.pipeline.fetch(
                        smem,
                        step,
                        source,
                        row,
                        column,
                        self.slot(step) + warp * TILE,
                        false,
                    );
                }
            }
            // A shuffle takes only the lanes that are there.
            smem.warp_barrier();
        }
    }
}

/// Up to `most` of some tokens, from `offset` on.
#[cube]
fn within(tokens: Tokens, offset: u32, most: u32) -> Tokens {
    Tokens {
        first: tokens.first + offset,
        count: (tokens.count.max(offset) - offset).min(most),
        head: tokens.head,
        position: tokens.position + offset,
    }
}

/// The first tiles of a settled sum.
#[cube]
pub fn tiles_of(sum: &WideSum, #[comptime] count: u32) -> Sequence<Fragment> {
    let mut tiles = Sequence::<Fragment>::new();
    #[unroll]
    for block in 0..count {
        tiles.push(sum.block(block));
    }
    tiles
}

#[cube]
pub fn rounded(tiles: &Sequence<Fragment>) -> Sequence<Packed> {
    let mut operands = Sequence::<Packed>::new();
    #[unroll]
    for block in 0..tiles.len() {
        operands.push(tiles.index(block).operand());
    }
    operands
}
