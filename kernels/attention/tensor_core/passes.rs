//! The forward, and each gradient by itself.
//!
//! At each meeting it reads two tensors of the other side: an early one for a product with its own tokens,
//! and a late one that it adds up. Each is copied while the other is in use.

use cubecl::prelude::*;

use super::task::{EARLY, LATE, OWN, Task, arrive};
use crate::{
    attention::{Blocks, Input, LEAST_SCORE, Side, Sizes},
    common::tile::{Fragment, Launch, Matrix, Rows, SIDE, SharedMemory, TILE, VECTOR, lane, own_rows, pair},
};

/// The shared memory of a cube that holds this many tensors of its own, each in `parts` tiles.
pub fn bytes(own_tensors: u32, parts: u32) -> u32 {
    (2 + own_tensors) * parts * TILE + 2 * VECTOR
}

/// What a gradient's cube finds, and how it uses its shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gradient {
    pub input: Input,
    /// Whether the cube has room for only three tensors.
    pub is_cramped: bool,
    /// The query heads that share the cube and its copies of the keys and the values. Other gradients have 1.
    pub members: u32,
}

impl Gradient {
    pub fn bytes(self, parts: u32) -> u32 {
        bytes(self.members * self.own_tensors(), parts)
    }

    /// Of each member. The values' gradient needs no values.
    fn own_tensors(self) -> u32 {
        if self.input == Input::Values || self.is_cramped { 1 } else { 2 }
    }

    /// Whether the cube's weighted tensor takes turns with the late one, and so is copied for each meeting.
    fn alternates(self) -> bool {
        self.input != Input::Values && self.is_cramped
    }
}

#[cube(launch_unchecked)]
pub fn attend(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mut y: Matrix,
    logsumexps: &mut [f32],
    #[comptime] parts: u32,
) {
    let smem = SharedMemory::open(launch, comptime![bytes(1, parts)]);
    let task = Task::new(&smem, &blocks, &sizes, comptime![Side::Queries], parts, 1u32);
    task.fetch_own(&smem, &q, OWN);
    task.fetch(&smem, &k, 0u32, EARLY);
    let mut sums = task.zeros(&smem);
    let mut largest = Rows::new(LEAST_SCORE);
    // Over this thread's columns alone, until the end.
    let mut totals = Rows::new(0.0f32);
    for meeting in 0..task.meetings {
        arrive(&smem);
        let mut scores = task.start_overlaps(&smem, OWN, EARLY);
        task.fetch(&smem, &v, meeting, LATE);
        let met = task.met(meeting);
        smem.settle(&mut scores);
        scores.scale(sizes.scale);
        if met.position + SIDE > task.own.position + 1 {
            scores.fill_outside(task.band(met), LEAST_SCORE);
        }
        let next = largest.max(smem.max_rows(scores.own_row_maxima()));
        let kept = smem.exp2_rows((largest - next) * Rows::new(std::f32::consts::LOG2_E));
        largest = next;
        scores.add_rows(-largest);
        let weights = scores.exp(&smem, 1i32);
        totals = totals * kept + weights.row_sums();
        #[unroll]
        for part in 0..sums.len() {
            sums.index_mut(part).scale_rows(kept);
        }
        arrive(&smem);
        task.fetch(&smem, &k, meeting + 1, EARLY);
        task.add_met(&smem, &mut sums, &weights.operand(), LATE);
    }

    totals = smem.sum_rows(totals);
    task.emit(&smem, &mut y, task.own, &sums, smem.recip_rows(totals), EARLY);
    let (upper, lower) = own_rows();
    if lane().is_multiple_of(4) && upper < task.own.count {
        logsumexps[sizes.query_row(task.own, upper)] = largest.extract(0usize) + totals.extract(0usize).ln();
    }
    if lane().is_multiple_of(4) && lower < task.own.count {
        logsumexps[sizes.query_row(task.own, lower)] = largest.extract(1usize) + totals.extract(1usize).ln();
    }
}

/// The tensors that a gradient's cube reads. A side's scored one is `q` or `k`, and its weighted one is the
/// gradient of `y` or `v`.
#[derive(CubeType, CubeLaunch)]
pub struct Operands {
    own_scored: Matrix,
    own_weighted: Matrix,
    /// The other side's scored tensor for the values' gradient, and otherwise its weighted one.
    early: Matrix,
    /// The other side's other tensor.
    late: Matrix,
}

/// Subtracts one field of each query's summary. A cube of keys has them at `vectors`, negated.
#[cube]
fn subtract_summary(
    smem: &SharedMemory,
    task: &Task,
    sizes: &Sizes,
    summaries: &[f32],
    vectors: u32,
    #[comptime] field: u32,
    fragment: &mut Fragment,
) {
    if comptime![task.side == Side::Queries] {
        let (upper, lower) = own_rows();
        let first = summaries[2 * sizes.query_row(task.own, upper) + field as usize];
        let second = summaries[2 * sizes.query_row(task.own, lower) + field as usize];
        fragment.add_rows(-pair(first, second));
    } else {
        fragment.add_columns(&smem.columns(vectors + field * VECTOR));
    }
}

#[cube(launch_unchecked)]
pub fn differentiate(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    operands: Operands,
    summaries: &[f32],
    mut grad: Matrix,
    #[comptime] gradient: Gradient,
    #[comptime] parts: u32,
) {
    let (input, alternates, own_tensors) =
        comptime![(gradient.input, gradient.alternates(), gradient.own_tensors())];
    let smem = SharedMemory::open(launch, comptime![gradient.bytes(parts)]);
    let task = Task::new(&smem, &blocks, &sizes, comptime![input.side()], parts, gradient.members);
    let (is_values, vectors) =
        (comptime![input == Input::Values], task.tiles(comptime![OWN + gradient.members * own_tensors]));
    let own = OWN + task.member * own_tensors;
    // Where the tensor lies that meets the early one.
    let partner = if alternates { LATE.runtime() } else { own + comptime![own_tensors - 1] };
    task.fetch_own(&smem, &operands.own_scored, own);
    if comptime![!is_values] {
        task.fetch_own(&smem, &operands.own_weighted, partner);
    }
    task.fetch(&smem, &operands.early, 0u32, EARLY);
    let mut sums = task.zeros(&smem);
    for meeting in 0..task.meetings {
        arrive(&smem);
        // The scores, or else the weights' gradients.
        let mut early = task.start_overlaps(&smem, partner, EARLY);
        let met = task.met(meeting);
        if comptime![!alternates] {
            task.fetch(&smem, &operands.late, meeting, LATE);
        }
        if comptime![input != Input::Queries] {
            // The warpgroup has a thread for each field of each query.
            let summary = summaries[2 * sizes.query_row(met, UNIT_POS_X / 2) + (UNIT_POS_X % 2) as usize];
            smem.set_float(vectors + UNIT_POS_X % 2 * VECTOR + UNIT_POS_X / 2 * 4, -summary);
        }
        smem.settle(&mut early);
        arrive(&smem);
        if alternates {
            task.fetch(&smem, &operands.late, meeting, LATE);
            arrive(&smem);
        }
        let mut scores =
            if comptime![is_values] { early.copy() } else { task.start_overlaps(&smem, own, LATE) };
        task.fetch(&smem, &operands.early, meeting + 1, EARLY);
        if comptime![!is_values] {
            smem.settle(&mut scores);
        }
        scores.scale(sizes.scale);
        subtract_summary(&smem, &task, &sizes, summaries, vectors, 0u32, &mut scores);
        let mut weights = scores.exp(&smem, 1i32);
        if comptime![!is_values] {
            subtract_summary(&smem, &task, &sizes, summaries, vectors, 1u32, &mut early);
            weights.multiply(&early);
        }
        task.add_met(&smem, &mut sums, &task.masked(met, &mut weights), LATE);
        if alternates {
            smem.rendezvous();
            task.fetch_own(&smem, &operands.own_weighted, partner);
            smem.commit_copies();
        }
    }
    let factors = Rows::new(select(is_values.runtime(), 1.0f32, sizes.scale));
    task.emit(&smem, &mut grad, task.own, &sums, factors, EARLY + task.member);
}
