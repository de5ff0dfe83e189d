//! The forward. A meeting's softmax is taken while the values of the one before are added up.

use std::f32::consts::{LN_2, LOG2_E};

use cubecl::prelude::*;

use super::{
    layout::Layout,
    walk::{Met, Walk, rounded, tiles_of},
};
use crate::{
    attention::{Blocks, LEAST_SCORE, Sizes, Tokens},
    common::tile::{
        Format, Fragment, Launch, Matrix, Rows, SharedMemory, TILE, WideSum, lane, opaque, own_rows, pair,
    },
};

#[cube]
fn pinned(value: f32) -> f32 {
    f32::reinterpret(opaque(u32::reinterpret(value)))
}

/// Of the meetings so far, for this thread's rows.
#[derive(CubeType)]
struct Softmax {
    /// The score, scaled and in base 2.
    largest: RuntimeCell<Rows>,
    /// Over this thread's columns alone.
    totals: RuntimeCell<Rows>,
    /// What the last meeting left of the weights before it.
    kept: RuntimeCell<Rows>,
    log2_scale: f32,
}

#[cube]
impl Softmax {
    fn new(scale: f32) -> Softmax {
        Softmax {
            largest: RuntimeCell::<Rows>::new(Rows::new(LEAST_SCORE)),
            totals: RuntimeCell::<Rows>::new(Rows::new(0.0f32)),
            kept: RuntimeCell::<Rows>::new(Rows::new(0.0f32)),
            log2_scale: scale * LOG2_E,
        }
    }

    /// Takes in a meeting's settled scores, and returns its weights.
    fn add(
        &self,
        smem: &SharedMemory,
        walk: &Walk,
        met: Tokens,
        scores: &WideSum,
        #[comptime] blocks: u32,
    ) -> Sequence<Fragment> {
        let mut weights = tiles_of(scores, blocks);
        walk.mask(&mut weights, met, LEAST_SCORE);
        let mut own = Rows::new(LEAST_SCORE);
        #[unroll]
        for block in 0..weights.len() {
            own = own.max(weights.index(block).own_row_maxima());
        }
        // The scale is positive.
        let largest = self.largest.read().max(smem.max_rows(own) * Rows::new(self.log2_scale));
        let kept = smem.exp2_rows(self.largest.read() - largest);
        let mut totals = self.totals.read() * kept;
        #[unroll]
        for block in 0..weights.len() {
            let tile = weights.index_mut(block);
            tile.exp2_by_rows(smem, self.log2_scale, -largest);
            totals += tile.row_sums();
        }
        self.largest.store(largest);
        // Or the compiler would put off the exponentials until the weights are rounded.
        self.totals.store(pair(pinned(totals.extract(0usize)), pinned(totals.extract(1usize))));
        self.kept.store(kept);
        weights
    }
}

/// `met` has the keys, and then the values.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn attend(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    met: Met,
    rounds: u32,
    q: Matrix,
    mut y: Matrix,
    logsumexps: &mut [f32],
    #[comptime] layout: Layout,
) {
    let (parts, met_blocks) = comptime![(layout.parts, layout.met_blocks)];
    let (scores, output) = (WideSum::new(0u32), WideSum::new(1u32));
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let walk = Walk::new(&smem, &blocks, &sizes, &met, rounds, layout);
    let queries = walk.own_tiles(0u32);
    walk.fetch_own(&smem, &q, 0u32, 0u32);
    walk.begin(&smem);

    for round in 0..rounds {
        let (softmax, first) = (Softmax::new(sizes.scale), walk.step(round, 0u32));
        output.clear(parts);
        walk.await_own(&smem);
        scores.start_overlaps(&smem, queries, walk.await_met(first), parts, met_blocks);
        scores.settle(0u32);
        walk.release(&smem, round, 0u32, 0u32);
        let mut weights = rounded(&softmax.add(&smem, &walk, walk.met(round, 0u32), &scores, met_blocks));
        for run in 1..walk.runs {
            let step = first + 2 * run;
            let keys = walk.await_met(step);
            scores.start_overlaps(&smem, queries, keys, parts, met_blocks);
            output.scale_rows(softmax.kept.read(), parts);
            output.start_weighing(&smem, &weights, walk.await_met(step - 1), parts);
            scores.settle(1u32);
            let next = softmax.add(&smem, &walk, walk.met(round, run), &scores, met_blocks);
            // The branches in this keep `ptxas` from moving the wait below to before the exponentials.
            walk.release(&smem, round, run, 0u32);
            output.settle(0u32);
            walk.release(&smem, round, run - 1, 1u32);
            #[unroll]
            for block in 0..weights.len() {
                weights.index_mut(block).set(next.index(block), comptime![Format::Bf16]);
            }
        }
        walk.fetch_own(&smem, &q, 0u32, round + 1);
        let last = first + 2 * walk.runs - 1;
        let values = walk.await_met(last);
        walk.clear_tail(&smem, values, walk.met(round, walk.runs - 1));
        output.scale_rows(softmax.kept.read(), parts);
        output.start_weighing(&smem, &weights, values, parts);
        let totals = smem.sum_rows(softmax.totals.read());
        output.settle(0u32);
        walk.release(&smem, round, walk.runs - 1, 1u32);

        let staging = comptime![layout.spare()] + walk.warpgroup * TILE;
        walk.emit(&smem, &mut y, round, &output, smem.recip_rows(totals), staging);
        let (own, sums) = (walk.own(round), softmax.largest.read() * Rows::new(LN_2) + totals.ln());
        let (upper, lower) = own_rows();
        if lane().is_multiple_of(4) && upper < own.count {
            logsumexps[sizes.query_row(own, upper)] = sums.extract(0usize);
        }
        if lane().is_multiple_of(4) && lower < own.count {
            logsumexps[sizes.query_row(own, lower)] = sums.extract(1usize);
        }
    }
}
