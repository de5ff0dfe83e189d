//! The gradients of the keys and of the values in one walk, which reads the queries and the output's gradient
//! once for both, and finds the weights once.
//!
//! The first warpgroup finds the weights and adds up the values' gradient. It hands the weights to the second,
//! which finds their gradients and adds up the keys'.

use cubecl::prelude::*;

use super::task::{Task, arrive};
use crate::{
    attention::{Blocks, Side, Sizes, Tokens},
    common::tile::{Launch, Matrix, Rows, SharedMemory, TILE, VECTOR},
};

pub const WARPGROUPS: u32 = 2;
/// The slots are the keys, the values, and then for each of two stages the queries and the output's gradient.
const FIRST_STAGE: u32 = 2;
const SLOTS: u32 = FIRST_STAGE + 4;
/// A tile in f32.
const WEIGHTS_BYTES: u32 = 2 * TILE;

pub fn bytes(parts: u32) -> u32 {
    SLOTS * parts * TILE + WEIGHTS_BYTES + 4 * VECTOR
}

#[derive(CubeType, CubeLaunch)]
pub struct Operands {
    q: Matrix,
    k: Matrix,
    v: Matrix,
    y_grad: Matrix,
}

#[cube]
impl Operands {
    /// Each warpgroup copies the tensor that it multiplies first.
    fn fetch(&self, smem: &SharedMemory, task: &Task, meeting: u32, role: u32) {
        if role == 0 {
            task.fetch(smem, &self.q, meeting, stage(meeting));
        } else {
            task.fetch(smem, &self.y_grad, meeting, stage(meeting) + 1);
        }
    }
}

#[cube]
fn stage(meeting: u32) -> u32 {
    FIRST_STAGE + meeting % 2 * 2
}

/// The address of one field of the summaries of a meeting's queries, negated.
#[cube]
fn summary_vector(task: &Task, meeting: u32, field: u32) -> u32 {
    task.tiles(SLOTS) + WEIGHTS_BYTES + (meeting % 2 * 2 + field) * VECTOR
}

/// A warpgroup has a thread for each field of each query. Past the last meeting it reads that one again.
#[cube]
fn read_summary(task: &Task, sizes: &Sizes, summaries: &[f32], meeting: u32) -> f32 {
    let met = task.met(meeting.min(task.meetings - 1));
    summaries[2 * sizes.query_row(met, UNIT_POS_X / 2) + (UNIT_POS_X % 2) as usize]
}

#[cube]
fn put_summary(smem: &SharedMemory, task: &Task, meeting: u32, summary: f32) {
    smem.set_float(summary_vector(task, meeting, UNIT_POS_X % 2) + UNIT_POS_X / 2 * 4, -summary);
}

/// `grads` has the values' gradient, and the keys' from row `key_tokens` on.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn differentiate_both(
    launch: Launch,
    blocks: Blocks,
    sizes: Sizes,
    operands: Operands,
    summaries: &[f32],
    mut grads: Matrix,
    key_tokens: u32,
    #[comptime] parts: u32,
) {
    let smem = SharedMemory::open(launch, comptime![bytes(parts)]);
    let task = Task::new(&smem, &blocks, &sizes, comptime![Side::Keys], parts, 1u32);
    let (role, weights_address) = (smem.warpgroup(), task.tiles(SLOTS));
    if role == 0 {
        task.fetch_own(&smem, &operands.k, 0u32);
    } else {
        task.fetch_own(&smem, &operands.v, 1u32);
    }
    operands.fetch(&smem, &task, 0u32, role);
    if role == 1 && task.meetings > 0 {
        put_summary(&smem, &task, 0u32, read_summary(&task, &sizes, summaries, 0u32));
    }
    let mut sums = task.zeros(&smem);
    for meeting in 0..task.meetings {
        arrive(&smem);
        // The scores, or the weights' gradients.
        let mut terms = task.start_overlaps(&smem, role, stage(meeting) + role);
        let (met, summary) = (task.met(meeting), read_summary(&task, &sizes, summaries, meeting + 1));
        operands.fetch(&smem, &task, meeting + 1, role);
        smem.settle(&mut terms);
        terms.scale(select(role == 0, sizes.scale, 1.0f32));
        terms.add_columns(&smem.columns(summary_vector(&task, meeting, role)));
        if role == 0 {
            terms.assign(&terms.exp(&smem, 1i32));
            terms.stash(&smem, weights_address);
        } else {
            put_summary(&smem, &task, meeting + 1, summary);
        }
        smem.rendezvous();
        if role == 1 {
            terms.multiply_stashed(&smem, weights_address);
        }
        let weights = task.masked(met, &mut terms);
        task.add_met(&smem, &mut sums, &weights, stage(meeting) + 1 - role);
    }
    let own = task.own;
    let tokens = Tokens {
        first: own.first + role * key_tokens,
        count: own.count,
        head: own.head,
        position: own.position,
    };
    task.emit(&smem, &mut grads, tokens, &sums, Rows::new(select(role == 0, 1.0f32, sizes.scale)), role);
}
