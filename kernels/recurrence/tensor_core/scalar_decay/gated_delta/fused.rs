//! The whole backward in one walk, for heads of two blocks by two. The state's gradient never
//! leaves the cube, which nearly halves the backward's traffic.
//!
//! A cube has two teams, and each has three parts to play:
//!
//! | Part | Team 0 | Team 1 |
//! |---|---|---|
//! | carries the state's gradient, for | value block 0 | value block 1 |
//! | weighs the pairs of a key and | a query | a key |
//! | finishes the gradients of | key block 0 | key block 1 |

use cubecl::prelude::*;

use super::partials::Share;
use crate::kernels::{
    chunked::{
        geometry::{Geometry, Walk},
        scalar_decay::{
            gates::{self, Gates, KEY_NORM, QUERY_NORM, READ, RECALL, STRENGTH, UNTIL_END},
            scan::Inputs,
            step::{self, Operands},
        },
        state::{self, Ends},
    },
    tile::{Fragment, Launch, Matrix, Region, Rows, Space, TILE, VECTOR, plain, transposed},
};

/// The blocks of keys, the blocks of values, and the teams.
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
/// Each team's weighted overlaps, and later what each of its pairs adds to the loss.
const SCORES: u32 = STATE_GRAD + BLOCKS * PAIR;
/// The gradient of each team's overlaps.
const OVERLAP_GRADS: u32 = SCORES + PAIR;
const INVERSE: u32 = OVERLAP_GRADS + PAIR;
const GATES: u32 = INVERSE + TILE;
const GATE_BYTES: u32 = gates::vectors(true) * VECTOR;
/// Each team's part of the dot products of the queries, and of the keys, with their gradients.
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
fn stage(step: u32, team: u32) -> Operands {
    let queries = step % 2 * comptime![2 * PAIR];
    Operands {
        queries,
        keys: queries + PAIR,
        values: OUTPUT_GRAD + team * TILE,
        inverse: INVERSE.runtime(),
        scores: SCORES.runtime(),
        gates: Gates { address: GATES + step % 2 * GATE_BYTES, delta: comptime![true] },
    }
}

/// Starts to load this team's part of what a step needs first, if the walk has that step.
#[cube]
fn fetch_keys(space: &Space, geometry: &Geometry, inputs: &Inputs, walk: Walk, step: u32) {
    if step < walk.chunks {
        let (chunk, team) = (walk.chunk(step), walk.value_block);
        let (at, region) = (stage(step, team), chunk.region(walk.key_head, team));
        inputs.q.fetch(space, region, at.queries + team * TILE);
        inputs.k.fetch(space, region, at.keys + team * TILE);
        if team == 0 {
            at.gates.fetch_all(space, &inputs.gates, geometry.item(chunk.index, walk.head));
        }
    }
    space.commit_copies();
}

/// Starts to load the rest.
#[cube]
fn fetch_values(space: &Space, geometry: &Geometry, inputs: &Inputs, saved: &Saved, walk: Walk, step: u32) {
    if step < walk.chunks {
        let (chunk, team) = (walk.chunk(step), walk.value_block);
        let item = geometry.item(chunk.index, walk.head);
        inputs.values.fetch(space, chunk.region(walk.head, team), OUTPUT_GRAD + team * TILE);
        if team == 1 {
            inputs.inverses.fetch(space, Region::tile(item), INVERSE);
        }
        #[unroll]
        for block in 0..BLOCKS {
            saved.states.fetch(
                space,
                geometry.state_tile(item, block, team),
                STATE + block * PAIR + team * TILE,
            );
        }
        saved.errors.fetch(space, geometry.value_tile(item, team), ERRORS + team * TILE);
    }
    space.commit_copies();
}

/// Asks the cache for what [`fetch_values`] will need, since that has little time to arrive.
#[cube]
fn anticipate_values(
    space: &Space,
    geometry: &Geometry,
    inputs: &Inputs,
    saved: &Saved,
    walk: Walk,
    step: u32,
) {
    if step < walk.chunks {
        let (chunk, team) = (walk.chunk(step), walk.value_block);
        let item = geometry.item(chunk.index, walk.head);
        inputs.values.anticipate(space, chunk.region(walk.head, team));
        inputs.inverses.anticipate(space, Region::tile(item));
        #[unroll]
        for block in 0..BLOCKS {
            saved.states.anticipate(space, geometry.state_tile(item, block, team));
        }
        saved.errors.anticipate(space, geometry.value_tile(item, team));
    }
}

/// Puts the overlaps of each key with this team's readers, and returns the weights that they include.
#[cube]
fn put_scores(space: &Space, at: Operands, team: u32, scale: f32) -> Fragment {
    // A key takes away what it recalls, and recalls before it writes.
    let (factor, norm) = (select(team == 0, scale, -1.0f32), select(team == 0, QUERY_NORM, KEY_NORM));
    let weights = at.gates.pair_weights(space, Rows::new(factor), norm);
    let mut scores = space.start_product(plain(at.keys), transposed(at.queries + team * PAIR), BLOCKS);
    let weights = weights.expand(space, team == 0);
    space.settle(&mut scores);
    scores.multiply(&weights);
    space.put(SCORES + team * TILE, &scores);
    weights
}

/// Takes from a gradient its part along each row, as the norm does. The teams' parts of the rows'
/// dot products with the gradient are the two vectors at `along`.
#[cube]
fn project(space: &Space, grad: &mut Fragment, rows: &Fragment, norm: Rows, along: u32) {
    grad.add_scaled(rows, -(space.rows(along) + space.rows(along + VECTOR)) * norm * norm);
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
    let space = Space::open(launch, BYTES);
    let team = space.team();
    let walk = geometry.walk(team, true);
    let own = team * TILE;
    let mut state = ends.begin(&space, &geometry, walk, BLOCKS);
    fetch_keys(&space, &geometry, &inputs, walk, 0u32);
    fetch_values(&space, &geometry, &inputs, &saved, walk, 0u32);
    space.await_copies(1u32);
    space.barrier();

    // Each row's sum is completed as soon as it can be. Otherwise the compiler puts off its
    // additions until the step's end, and spills their terms.
    for step in 0..walk.chunks {
        let (chunk, at) = (walk.chunk(step), stage(step, team));
        let (gates, region) = (at.gates, chunk.region(walk.head, team));
        let (queries, keys) = (at.queries + own, at.keys + own);
        let share = Share::new(&geometry, geometry.item(chunk.index, walk.head), team);

        let mut written_grad = space.filled(0.0f32);
        #[unroll]
        for block in 0..BLOCKS {
            let operand = state.index(comptime![block as usize]).operand();
            space.start_registers(
                &mut written_grad,
                &operand,
                transposed(at.keys + block * TILE),
                comptime![block > 0],
            );
            space.put_packed(STATE_GRAD + block * PAIR + own, &operand);
            if comptime![block == 0] {
                fetch_keys(&space, &geometry, &inputs, walk, step + 1);
            }
            space.settle(&mut written_grad);
        }
        gates.scale_columns(&space, &mut written_grad, UNTIL_END);
        let weights = put_scores(&space, at, team, inputs.scale);
        space.await_copies(1u32);
        space.barrier();

        let from_queries = step::read_grad(&space, at);
        step::start_written_grad(&space, at, &mut written_grad);
        anticipate_values(&space, &geometry, &inputs, &saved, walk, step + 1);
        let mut carried = Rows::new(0.0f32);
        #[unroll]
        for block in 0..BLOCKS {
            carried +=
                state.index(comptime![block as usize]).row_dots(&space.get(STATE + block * PAIR + own));
        }
        let whole_decay = gates.whole_decay(&space);
        share.emit_carried(&space, partials, carried * Rows::new(whole_decay));
        #[unroll]
        for block in 0..state.len() {
            state.index_mut(block).scale(whole_decay);
        }
        let value_grad = step::carry_back(&space, at, &mut state, &mut written_grad, &from_queries);
        space.put_transposed(VALUE_GRAD + own, &value_grad.operand());
        space.barrier();

        // The row writes and the column reads.
        grads.v.store_operand(&space, region, VALUE_GRAD + own, OVERLAP_GRADS + own);
        let strength = gates.rows(&space, STRENGTH);
        let read_grads = select(team == 0, OUTPUT_GRAD, VALUE_GRAD);
        let mut pairs = space.start_product(transposed(ERRORS), transposed(read_grads), BLOCKS);
        let mut overlap_grad = weights.times_rows(strength);
        state::settle(&space, &mut state);
        space.settle(&mut pairs);
        let (start_state, end_grad) = (plain(STATE + team * PAIR), plain(STATE_GRAD + team * PAIR));
        let mut query_grad = space.start_product(plain(OUTPUT_GRAD), start_state, BLOCKS);
        overlap_grad.multiply(&pairs);
        space.put(OVERLAP_GRADS + own, &overlap_grad);
        pairs.multiply(&space.get(SCORES + own));
        let paired = space.sum_rows(pairs.row_sums());
        space.put(SCORES + own, &pairs.times_rows(strength));
        let mut key_grad = space.start_product(plain(VALUE_GRAD), start_state, BLOCKS);
        space.settle(&mut query_grad);
        space.settle(&mut key_grad);

        let mut kept_grad = space.start_product(transposed(ERRORS), end_grad, BLOCKS);
        query_grad.scale_rows(gates.rows(&space, READ));
        let read = query_grad.row_dots(&space.get(queries));
        let key_rows = space.get(keys);
        key_grad.scale_rows(gates.rows(&space, RECALL));
        share.emit_read(&space, partials, read + key_grad.row_dots(&key_rows));
        space.settle(&mut kept_grad);
        let until_end = gates.rows(&space, UNTIL_END);
        share.emit_written(&space, partials, kept_grad.row_dots(&key_rows) * until_end, paired, strength);
        key_grad.add_scaled(&kept_grad, until_end * strength);
        space.barrier();

        space.start_adding(&mut query_grad, transposed(OVERLAP_GRADS), plain(keys));
        space.start_adding(&mut key_grad, plain(OVERLAP_GRADS), plain(queries));
        fetch_values(&space, &geometry, &inputs, &saved, walk, step + 1);
        space.settle(&mut query_grad);
        space.settle(&mut key_grad);
        space.start_adding(&mut key_grad, plain(OVERLAP_GRADS + TILE), plain(keys));
        share.emit_pairs(&space, partials, SCORES + own);
        space.settle(&mut key_grad);
        let (query_rows, key_rows) = (space.get(queries), space.get(keys));
        space.start_adding(&mut key_grad, transposed(OVERLAP_GRADS + TILE), plain(keys));
        space.set_rows(ALONG_QUERY + team * VECTOR, space.sum_rows(query_grad.row_dots(&query_rows)));
        space.settle(&mut key_grad);
        space.set_rows(ALONG_KEY + team * VECTOR, space.sum_rows(key_grad.row_dots(&key_rows)));
        let (query_norm, key_norm) = (gates.rows(&space, QUERY_NORM), gates.rows(&space, KEY_NORM));
        // This also readies the next step's queries and keys.
        space.await_copies(1u32);
        space.barrier();

        if normalised == 1 {
            project(&space, &mut query_grad, &query_rows, query_norm, ALONG_QUERY);
            project(&space, &mut key_grad, &key_rows, key_norm, ALONG_KEY);
        }
        grads.q.emit(&space, region, &query_grad, queries);
        grads.k.emit(&space, region, &key_grad, keys);
    }
    ends.finish(&space, &geometry, walk, &state, 0.0f32);
}
