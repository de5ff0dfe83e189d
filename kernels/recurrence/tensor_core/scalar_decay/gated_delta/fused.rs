//! The whole backward in one walk, for heads of two blocks by two. The state's gradient never
//! leaves the cube, which nearly halves the backward's traffic.
//!
//! A cube has two warpgroups, and each has three parts to play:
//!
//! | Part | Warpgroup 0 | Warpgroup 1 |
//! |---|---|---|
//! | carries the state's gradient, for | value block 0 | value block 1 |
//! | weighs the pairs of a key and | a query | a key |
//! | finishes the gradients of | key block 0 | key block 1 |

use cubecl::prelude::*;

use super::partials::Share;
use crate::{
    common::tile::{Fragment, Launch, Matrix, Region, Rows, SharedMemory, TILE, VECTOR, plain, transposed},
    recurrence::tensor_core::{
        common::{
            geometry::{Geometry, Walk},
            state::{self, Ends},
        },
        scalar_decay::{
            gates::{self, Gates, KEY_NORM, QUERY_NORM, READ, RECALL, STRENGTH, UNTIL_END},
            scan::Inputs,
            step::{self, Operands},
        },
    },
};

/// The blocks of keys, the blocks of values, and the warpgroups.
pub const BLOCKS: u32 = 2;
const PAIR: u32 = BLOCKS * TILE;

/// Queries and keys are in use for a whole step, so they have two stages. Every other input is
/// refilled as soon as it has been read.
const OUTPUT_GRAD: u32 = 4 * PAIR;
const ERRORS: u32 = OUTPUT_GRAD + PAIR;
const VALUE_GRAD: u32 = ERRORS + PAIR;
/// A pair of value blocks for each key block.
const STATE: u32 = VALUE_GRAD + PAIR;
const STATE_GRAD: u32 = STATE + BLOCKS * PAIR;
/// Each warpgroup's weighted overlaps, and later what each of its pairs adds to the loss.
const SCORES: u32 = STATE_GRAD + BLOCKS * PAIR;
/// The gradient of each warpgroup's overlaps.
const OVERLAP_GRADS: u32 = SCORES + PAIR;
const INVERSE: u32 = OVERLAP_GRADS + PAIR;
const GATES: u32 = INVERSE + TILE;
const GATE_BYTES: u32 = gates::vectors(true) * VECTOR;
/// Each warpgroup's part of the dot products of the queries, and of the keys, with their gradients.
const ALONG_QUERY: u32 = GATES + 2 * GATE_BYTES;
const ALONG_KEY: u32 = ALONG_QUERY + BLOCKS * VECTOR;
pub const BYTES: u32 = ALONG_KEY + BLOCKS * VECTOR;

/// What the forward left.
#[derive(CubeType, CubeLaunch)]
pub struct Saved {
    pub states: Matrix,
    pub errors: Matrix,
}

/// The gradients of queries and keys have a head for each value head.
#[derive(CubeType, CubeLaunch)]
pub struct Grads {
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
}

#[cube]
fn stage(step: u32, warpgroup: u32) -> Operands {
    let queries = step % 2 * comptime![2 * PAIR];
    Operands {
        queries,
        keys: queries + PAIR,
        values: OUTPUT_GRAD + warpgroup * TILE,
        inverse: INVERSE.runtime(),
        scores: SCORES.runtime(),
        gates: Gates { address: GATES + step % 2 * GATE_BYTES, delta: comptime![true] },
    }
}

/// Starts to load this warpgroup's part of what a step needs first, if the walk has that step.
#[cube]
fn fetch_keys(smem: &SharedMemory, geometry: &Geometry, inputs: &Inputs, walk: Walk, step: u32) {
    if step < walk.chunks {
        let (chunk, warpgroup) = (walk.chunk(step), walk.value_block);
        let (at, region) = (stage(step, warpgroup), chunk.region(walk.key_head, warpgroup));
        inputs.q.fetch(smem, region, at.queries + warpgroup * TILE);
        inputs.k.fetch(smem, region, at.keys + warpgroup * TILE);
        if warpgroup == 0 {
            at.gates.fetch_all(smem, &inputs.gates, geometry.item(chunk.index, walk.head));
        }
    }
    smem.commit_copies();
}

/// Starts to load the rest.
#[cube]
fn fetch_values(
    smem: &SharedMemory,
    geometry: &Geometry,
    inputs: &Inputs,
    saved: &Saved,
    walk: Walk,
    step: u32,
) {
    if step < walk.chunks {
        let (chunk, warpgroup) = (walk.chunk(step), walk.value_block);
        let item = geometry.item(chunk.index, walk.head);
        inputs.values.fetch(smem, chunk.region(walk.head, warpgroup), OUTPUT_GRAD + warpgroup * TILE);
        if warpgroup == 1 {
            inputs.inverses.fetch(smem, Region::tile(item), INVERSE);
        }
        #[unroll]
        for block in 0..BLOCKS {
            saved.states.fetch(
                smem,
                geometry.state_tile(item, block, warpgroup),
                STATE + block * PAIR + warpgroup * TILE,
            );
        }
        saved.errors.fetch(smem, geometry.value_tile(item, warpgroup), ERRORS + warpgroup * TILE);
    }
    smem.commit_copies();
}

/// Asks the cache for what [`fetch_values`] will need, since that has little time to arrive.
#[cube]
fn anticipate_values(
    smem: &SharedMemory,
    geometry: &Geometry,
    inputs: &Inputs,
    saved: &Saved,
    walk: Walk,
    step: u32,
) {
    if step < walk.chunks {
        let (chunk, warpgroup) = (walk.chunk(step), walk.value_block);
        let item = geometry.item(chunk.index, walk.head);
        inputs.values.anticipate(smem, chunk.region(walk.head, warpgroup));
        inputs.inverses.anticipate(smem, Region::tile(item));
        #[unroll]
        for block in 0..BLOCKS {
            saved.states.anticipate(smem, geometry.state_tile(item, block, warpgroup));
        }
        saved.errors.anticipate(smem, geometry.value_tile(item, warpgroup));
    }
}

/// Puts the overlaps of each key with this warpgroup's readers, and returns the weights that they include.
#[cube]
fn put_scores(smem: &SharedMemory, at: Operands, warpgroup: u32, scale: f32) -> Fragment {
    // A key takes away what it recalls, and recalls before it writes.
    let (factor, norm) =
        (select(warpgroup == 0, scale, -1.0f32), select(warpgroup == 0, QUERY_NORM, KEY_NORM));
    let weights = at.gates.pair_weights(smem, Rows::new(factor), norm);
    let mut scores = smem.start_product(plain(at.keys), transposed(at.queries + warpgroup * PAIR), BLOCKS);
    let weights = weights.expand(smem, warpgroup == 0);
    smem.settle(&mut scores);
    scores.multiply(&weights);
    smem.put(SCORES + warpgroup * TILE, &scores);
    weights
}

/// Takes from a gradient its part along each row, as the norm does. The warpgroups' parts of the rows'
/// dot products with the gradient are the two vectors at `along`.
#[cube]
fn project(smem: &SharedMemory, grad: &mut Fragment, rows: &Fragment, norm: Rows, along: u32) {
    grad.add_scaled(rows, -(smem.rows(along) + smem.rows(along + VECTOR)) * norm * norm);
}

#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn fused(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    saved: Saved,
    normalised: u32,
    mut grads: Grads,
    partials: &mut [f32],
) {
    let smem = SharedMemory::open(launch, BYTES);
    let warpgroup = smem.warpgroup();
    let walk = geometry.walk(warpgroup, true);
    let own = warpgroup * TILE;
    let mut state = ends.begin(&smem, &geometry, walk, BLOCKS);
    fetch_keys(&smem, &geometry, &inputs, walk, 0u32);
    fetch_values(&smem, &geometry, &inputs, &saved, walk, 0u32);
    smem.await_copies(1u32);
    smem.barrier();

    // Each row's sum is completed as soon as it can be. Otherwise the compiler puts off its
    // additions until the step's end, and spills their terms.
    for step in 0..walk.chunks {
        let (chunk, at) = (walk.chunk(step), stage(step, warpgroup));
        let (gates, region) = (at.gates, chunk.region(walk.head, warpgroup));
        let (queries, keys) = (at.queries + own, at.keys + own);
        let share = Share::new(&geometry, geometry.item(chunk.index, walk.head), warpgroup);

        let mut written_grad = smem.filled(0.0f32);
        #[unroll]
        for block in 0..BLOCKS {
            let operand = state.index(comptime![block as usize]).operand();
            smem.start_registers(
                &mut written_grad,
                &operand,
                transposed(at.keys + block * TILE),
                comptime![block > 0],
            );
            smem.put_packed(STATE_GRAD + block * PAIR + own, &operand);
            if comptime![block == 0] {
                fetch_keys(&smem, &geometry, &inputs, walk, step + 1);
            }
            smem.settle(&mut written_grad);
        }
        gates.scale_columns(&smem, &mut written_grad, UNTIL_END);
        let weights = put_scores(&smem, at, warpgroup, inputs.scale);
        smem.await_copies(1u32);
        smem.barrier();

        let from_queries = step::read_grad(&smem, at);
        step::start_written_grad(&smem, at, &mut written_grad);
        anticipate_values(&smem, &geometry, &inputs, &saved, walk, step + 1);
        let mut carried = Rows::new(0.0f32);
        #[unroll]
        for block in 0..BLOCKS {
            carried += state.index(comptime![block as usize]).row_dots(&smem.get(STATE + block * PAIR + own));
        }
        let whole_decay = gates.whole_decay(&smem);
        share.emit_carried(&smem, partials, carried * Rows::new(whole_decay));
        #[unroll]
        for block in 0..state.len() {
            state.index_mut(block).scale(whole_decay);
        }
        let value_grad = step::carry_back(&smem, at, &mut state, &mut written_grad, &from_queries);
        smem.put_transposed(VALUE_GRAD + own, &value_grad.operand());
        smem.barrier();

        // The row writes and the column reads.
        grads.v.store_operand(&smem, region, VALUE_GRAD + own, OVERLAP_GRADS + own);
        let strength = gates.rows(&smem, STRENGTH);
        let read_grads = select(warpgroup == 0, OUTPUT_GRAD, VALUE_GRAD);
        let mut pairs = smem.start_product(transposed(ERRORS), transposed(read_grads), BLOCKS);
        let mut overlap_grad = weights.times_rows(strength);
        state::settle(&smem, &mut state);
        smem.settle(&mut pairs);
        let (start_state, end_grad) = (plain(STATE + warpgroup * PAIR), plain(STATE_GRAD + warpgroup * PAIR));
        let mut query_grad = smem.start_product(plain(OUTPUT_GRAD), start_state, BLOCKS);
        overlap_grad.multiply(&pairs);
        smem.put(OVERLAP_GRADS + own, &overlap_grad);
        pairs.multiply(&smem.get(SCORES + own));
        let paired = smem.sum_rows(pairs.row_sums());
        smem.put(SCORES + own, &pairs.times_rows(strength));
        let mut key_grad = smem.start_product(plain(VALUE_GRAD), start_state, BLOCKS);
        smem.settle(&mut query_grad);
        smem.settle(&mut key_grad);

        let mut kept_grad = smem.start_product(transposed(ERRORS), end_grad, BLOCKS);
        query_grad.scale_rows(gates.rows(&smem, READ));
        let read = query_grad.row_dots(&smem.get(queries));
        let key_rows = smem.get(keys);
        key_grad.scale_rows(gates.rows(&smem, RECALL));
        share.emit_read(&smem, partials, read + key_grad.row_dots(&key_rows));
        smem.settle(&mut kept_grad);
        let until_end = gates.rows(&smem, UNTIL_END);
        share.emit_written(&smem, partials, kept_grad.row_dots(&key_rows) * until_end, paired, strength);
        key_grad.add_scaled(&kept_grad, until_end * strength);
        smem.barrier();

        smem.start_adding(&mut query_grad, transposed(OVERLAP_GRADS), plain(keys));
        smem.start_adding(&mut key_grad, plain(OVERLAP_GRADS), plain(queries));
        fetch_values(&smem, &geometry, &inputs, &saved, walk, step + 1);
        smem.settle(&mut query_grad);
        smem.settle(&mut key_grad);
        smem.start_adding(&mut key_grad, plain(OVERLAP_GRADS + TILE), plain(keys));
        share.emit_pairs(&smem, partials, SCORES + own);
        smem.settle(&mut key_grad);
        let (query_rows, key_rows) = (smem.get(queries), smem.get(keys));
        smem.start_adding(&mut key_grad, transposed(OVERLAP_GRADS + TILE), plain(keys));
        smem.set_rows(ALONG_QUERY + warpgroup * VECTOR, smem.sum_rows(query_grad.row_dots(&query_rows)));
        smem.settle(&mut key_grad);
        smem.set_rows(ALONG_KEY + warpgroup * VECTOR, smem.sum_rows(key_grad.row_dots(&key_rows)));
        let (query_norm, key_norm) = (gates.rows(&smem, QUERY_NORM), gates.rows(&smem, KEY_NORM));
        // This also readies the next step's queries and keys.
        smem.await_copies(1u32);
        smem.barrier();

        if normalised == 1 {
            project(&smem, &mut query_grad, &query_rows, query_norm, ALONG_QUERY);
            project(&smem, &mut key_grad, &key_rows, key_norm, ALONG_KEY);
        }
        grads.q.emit(&smem, region, &query_grad, queries);
        grads.k.emit(&smem, region, &key_grad, keys);
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}
