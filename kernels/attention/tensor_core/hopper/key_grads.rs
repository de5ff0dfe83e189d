//! The gradients of the keys and of the values, in one walk over the query heads that share them.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::{
    layout::Layout,
    walk::{Met, Walk, rounded, tiles_of},
};
use crate::{
    attention::{Blocks, Sizes},
    common::tile::{
        Columns, Launch, Matrix, Rows, SharedMemory, TILE, VECTOR, WideSum, await_signal, signal,
    },
};

/// The queries' summaries. The warpgroup that refills the slots puts a meeting's in shared memory before it asks for
/// that meeting's tensors, so they are there once those are.
#[derive(CubeType, CubeLaunch)]
pub struct Summaries {
    values: Box<[f32]>,
}

#[cube]
fn summary_vector(meeting: u32, field: u32, #[comptime] layout: Layout) -> u32 {
    comptime![layout.summaries()] + (meeting % comptime![layout.summary_stages()] * 2 + field) * VECTOR
}

#[cube]
impl Summaries {
    /// For the meeting that comes `ahead` after this one. That warpgroup has a thread for each field of each query.
    fn read(&self, walk: &Walk, sizes: &Sizes, round: u32, run: u32, #[comptime] ahead: u32) -> f32 {
        let (later_round, later_run) = walk.later(round, run, ahead);
        let mut value = 0.0f32;
        if walk.warpgroup == 1 && later_round < walk.rounds {
            let row = sizes.query_row(walk.met(later_round, later_run), UNIT_POS_X / 2);
            value = self.values[2 * row + (UNIT_POS_X % 2) as usize];
        }
        value
    }
}

/// Puts what [`Summaries::read`] gave as terms to add: to a score in base 2, and to a weight's gradient.
#[cube]
fn put_summary(smem: &SharedMemory, walk: &Walk, meeting: u32, value: f32, #[comptime] layout: Layout) {
    if walk.warpgroup == 1 && meeting < walk.rounds * walk.runs {
        let field = UNIT_POS_X % 2;
        let term = value * select(field == 0, -LOG2_E, -1.0f32);
        smem.set_float(summary_vector(meeting, field, layout) + UNIT_POS_X / 2 * 4, term);
    }
    smem.warp_barrier();
}

#[cube]
fn terms(smem: &SharedMemory, meeting: u32, field: u32, #[comptime] layout: Layout) -> Columns {
    smem.columns(summary_vector(meeting, field, layout))
}

/// Waits for a meeting's queries and for the gradient of their output.
#[cube]
fn await_both(smem: &SharedMemory, walk: &Walk, round: u32, run: u32) -> (u32, u32) {
    let (step, tokens) = (walk.step(round, run), walk.met(round, run));
    let (queries, output_grads) = (walk.await_met(step), walk.await_met(step + 1));
    walk.clear_tail(smem, queries, tokens);
    walk.clear_tail(smem, output_grads, tokens);
    (queries, output_grads)
}

#[derive(CubeType, CubeLaunch)]
pub struct Own {
    k: Matrix,
    v: Matrix,
    k_grad: Matrix,
    v_grad: Matrix,
}

/// For small heads: each warpgroup finds both gradients of a block of its own. It starts a meeting's products before
/// the last one's have ended.
#[cube]
fn side_by_side(
    smem: &SharedMemory,
    walk: &Walk,
    sizes: &Sizes,
    summaries: &Summaries,
    own: &mut Own,
    #[comptime] layout: Layout,
) {
    let (parts, ahead) = comptime![(layout.parts, layout.slots / 2)];
    let (scores, weight_grads) = (WideSum::new(0u32), WideSum::new(1u32));
    let (value_sum, key_sum) = (WideSum::new(2u32), WideSum::new(3u32));
    walk.fetch_own(smem, &own.k, 0u32, 0u32);
    walk.fetch_own(smem, &own.v, 1u32, 0u32);
    value_sum.clear(parts);
    key_sum.clear(parts);
    walk.await_own(smem);
    for round in 0..walk.rounds {
        for run in 0..walk.runs {
            let (meeting, (queries, output_grads)) =
                (round * walk.runs + run, await_both(smem, walk, round, run));
            scores.start_overlaps(smem, walk.own_tiles(0u32), queries, parts, 1u32);
            value_sum.settle(1u32);
            weight_grads.start_overlaps(smem, walk.own_tiles(1u32), output_grads, parts, 1u32);
            walk.release_previous(smem, round, run);
            let (summary, offsets) =
                (summaries.read(walk, sizes, round, run, ahead), terms(smem, meeting, 0u32, layout));
            scores.settle(1u32);
            let mut weights = tiles_of(&scores, 1u32);
            weights.index_mut(0usize).exp2_by_columns(smem, sizes.scale * LOG2_E, &offsets);
            walk.mask(&mut weights, walk.met(round, run), 0.0f32);
            let means = terms(smem, meeting, 1u32, layout);
            value_sum.start_weighing(smem, &rounded(&weights), output_grads, parts);
            weight_grads.settle(1u32);
            let mut grads = tiles_of(&weight_grads, 1u32);
            grads.index_mut(0usize).add_columns(&means);
            grads.index_mut(0usize).multiply(weights.index(0usize));
            key_sum.start_weighing(smem, &rounded(&grads), queries, parts);
            put_summary(smem, walk, meeting + ahead, summary, layout);
        }
    }
    key_sum.settle(0u32);
    walk.emit(smem, &mut own.v_grad, 0u32, &value_sum, Rows::new(1.0f32), walk.own_tiles(0u32));
    walk.emit(smem, &mut own.k_grad, 0u32, &key_sum, Rows::new(sizes.scale), walk.own_tiles(1u32));
}

/// For large heads: the first warpgroup finds the weights and the values' gradient. It hands the weights to the second,
/// which finds their gradients and the keys'.
#[cube]
fn in_roles(
    smem: &SharedMemory,
    walk: &Walk,
    sizes: &Sizes,
    summaries: &Summaries,
    own: &mut Own,
    #[comptime] layout: Layout,
) {
    let (parts, ahead) = comptime![(layout.parts, layout.slots / 2)];
    let (overlaps, sum, role) = (WideSum::new(0u32), WideSum::new(1u32), walk.warpgroup);
    if role == 0 {
        walk.fetch_own(smem, &own.k, 0u32, 0u32);
    } else {
        walk.fetch_own(smem, &own.v, 1u32, 0u32);
    }
    sum.clear(parts);
    walk.await_own(smem);
    for round in 0..walk.rounds {
        for run in 0..walk.runs {
            let (meeting, (queries, output_grads)) =
                (round * walk.runs + run, await_both(smem, walk, round, run));
            overlaps.start_overlaps(
                smem,
                walk.own_tiles(role),
                select(role == 0, queries, output_grads),
                parts,
                1u32,
            );
            let (summary, own_terms) =
                (summaries.read(walk, sizes, round, run, ahead), terms(smem, meeting, role, layout));
            // The first warpgroup gets to a meeting only once the second has left the one two before.
            let address = comptime![layout.spare()] + meeting % 2 * comptime![2 * TILE];
            overlaps.settle(0u32);
            let mut weights = tiles_of(&overlaps, 1u32);
            if role == 0 {
                weights.index_mut(0usize).exp2_by_columns(smem, sizes.scale * LOG2_E, &own_terms);
                walk.mask(&mut weights, walk.met(round, run), 0.0f32);
                weights.index(0usize).stash(smem, address);
                signal(meeting % 2);
            } else {
                weights.index_mut(0usize).add_columns(&own_terms);
                await_signal(meeting % 2);
                weights.index_mut(0usize).multiply_stashed(smem, address);
            }
            sum.start_weighing(smem, &rounded(&weights), select(role == 0, output_grads, queries), parts);
            put_summary(smem, walk, meeting + ahead, summary, layout);
            sum.settle(0u32);
            walk.release(smem, round, run, 0u32);
            walk.release(smem, round, run, 1u32);
        }
    }
    if role == 0 {
        walk.emit(smem, &mut own.v_grad, 0u32, &sum, Rows::new(1.0f32), walk.own_tiles(0u32));
    } else {
        walk.emit(smem, &mut own.k_grad, 0u32, &sum, Rows::new(sizes.scale), walk.own_tiles(1u32));
    }
}

/// `met` has the queries, and then the output's gradient.
#[cube(launch_unchecked)]
pub fn differentiate_keys(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    met: Met,
    summaries: Summaries,
    mut own: Own,
    #[comptime] layout: Layout,
) {
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let walk = Walk::new(&smem, &blocks, &sizes, &met, sizes.group, layout);
    #[unroll]
    for meeting in 0..comptime![layout.slots / 2] {
        put_summary(&smem, &walk, meeting, summaries.read(&walk, &sizes, 0u32, 0u32, meeting), layout);
    }
    walk.begin(&smem);
    if comptime![layout.own_blocks == 1] {
        in_roles(&smem, &walk, &sizes, &summaries, &mut own, layout);
    } else {
        side_by_side(&smem, &walk, &sizes, &summaries, &mut own, layout);
    }
}
