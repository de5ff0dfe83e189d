//! The gradient of the queries. It also leaves their [summaries](crate::attention::Problem::summaries).

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::{
    layout::Layout,
    walk::{Met, Walk, rounded, tiles_of},
};
use crate::{
    attention::{Blocks, Sizes, Tokens},
    common::tile::{Launch, Matrix, Pair, Rows, SharedMemory, TILE, WideSum, lane, own_rows, pair, widened},
};

#[derive(CubeType, CubeLaunch)]
pub struct Own {
    q: Matrix,
    y: Matrix,
    y_grad: Matrix,
    logsumexps: Box<[f32]>,
}

#[cube]
impl Own {
    /// A query's logsumexp, and this thread's part of `y · y_grad`. Past the last query they are zeros.
    fn summary(&self, sizes: &Sizes, queries: Tokens, row: u32, #[comptime] parts: u32) -> Pair {
        let mut summary = Pair::new(0.0f32);
        if row < queries.count {
            let (token, mut sum) = (queries.first + row, 0.0f32);
            let y = token * self.y.row_stride + queries.head * self.y.head_stride + lane() % 4;
            let grad = token * self.y_grad.row_stride + queries.head * self.y_grad.head_stride + lane() % 4;
            #[unroll]
            for half in 0..2 * parts {
                let terms = widened(self.y.data[(y + 4 * half) as usize])
                    * widened(self.y_grad.data[(grad + 4 * half) as usize]);
                sum += terms.vector_sum();
            }
            summary = pair(self.logsumexps[sizes.query_row(queries, row)], sum);
        }
        summary
    }

    fn fetch(&self, smem: &SharedMemory, walk: &Walk, round: u32) {
        walk.fetch_own(smem, &self.q, 0u32, round);
        walk.fetch_own(smem, &self.y_grad, 1u32, round);
    }
}

/// `met` has the values, and then the keys.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn differentiate_queries(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    met: Met,
    rounds: u32,
    own: Own,
    summaries: &mut [Pair],
    mut q_grad: Matrix,
    #[comptime] layout: Layout,
) {
    let (parts, met_blocks, has_staging) =
        comptime![(layout.parts, layout.met_blocks, layout.spare_tiles > 0)];
    let (scores, weight_grads, sum) = (WideSum::new(0u32), WideSum::new(1u32), WideSum::new(2u32));
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let walk = Walk::new(&smem, &blocks, &sizes, &met, rounds, layout);
    own.fetch(&smem, &walk, 0u32);
    walk.begin(&smem);

    for round in 0..rounds {
        let (queries, (upper, lower)) = (walk.own(round), own_rows());
        let (first, second) =
            (own.summary(&sizes, queries, upper, parts), own.summary(&sizes, queries, lower, parts));
        let means = smem.sum_rows(pair(first.extract(1usize), second.extract(1usize)));
        if lane().is_multiple_of(4) && upper < queries.count {
            summaries[sizes.query_row(queries, upper)] = pair(first.extract(0usize), means.extract(0usize));
        }
        if lane().is_multiple_of(4) && lower < queries.count {
            summaries[sizes.query_row(queries, lower)] = pair(second.extract(0usize), means.extract(1usize));
        }
        let offsets = pair(first.extract(0usize), second.extract(0usize)) * Rows::new(-LOG2_E);
        sum.clear(parts);
        walk.await_own(&smem);

        for run in 0..walk.runs {
            let (step, tokens) = (walk.step(round, run), walk.met(round, run));
            let values = walk.await_met(step);
            weight_grads.start_overlaps(&smem, walk.own_tiles(1u32), values, parts, met_blocks);
            let keys = walk.await_met(step + 1);
            scores.start_overlaps(&smem, walk.own_tiles(0u32), keys, parts, met_blocks);
            weight_grads.settle(1u32);
            walk.release(&smem, round, run, 0u32);
            scores.settle(0u32);
            let mut grads = tiles_of(&scores, met_blocks);
            #[unroll]
            for block in 0..met_blocks {
                let (tile, mut factors) =
                    (grads.index_mut(comptime![block as usize]), weight_grads.block(block));
                tile.exp2_by_rows(&smem, sizes.scale * LOG2_E, offsets);
                factors.add_rows(-means);
                tile.multiply(&factors);
            }
            walk.mask(&mut grads, tokens, 0.0f32);
            let operands = rounded(&grads);
            walk.clear_tail(&smem, keys, tokens);
            sum.start_weighing(&smem, &operands, keys, parts);
            sum.settle(0u32);
            walk.release(&smem, round, run, 1u32);
        }

        let factors = Rows::new(sizes.scale);
        if has_staging {
            own.fetch(&smem, &walk, round + 1);
            walk.emit(
                &smem,
                &mut q_grad,
                round,
                &sum,
                factors,
                comptime![layout.spare()] + walk.warpgroup * TILE,
            );
        } else {
            walk.emit(&smem, &mut q_grad, round, &sum, factors, walk.own_tiles(0u32));
            own.fetch(&smem, &walk, round + 1);
        }
    }
}
