//! The gradients of a chunk's queries, keys and gates, once both scans have left their states.
//!
//! A cube takes one key head, and adds up its value heads in a fixed order. In each matrix of
//! tokens by tokens here, the row writes to the state and the column reads from it.

use cubecl::prelude::*;

use super::partials::Share;
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, Region, Rows, SharedMemory, TILE, Triangle, VECTOR, Words, plain,
        transposed,
    },
    recurrence::tensor_core::{
        common::geometry::{Chunk, Geometry},
        scalar_decay::gates::{Gates, KEY_NORM, QUERY_NORM, STRENGTH},
    },
};

const QUERIES: u32 = 0;
const KEYS: u32 = TILE;
const FIRST_STAGE: u32 = 2 * TILE;
const STAGE_BYTES: u32 = 5 * TILE;
const GATES: u32 = FIRST_STAGE + 2 * STAGE_BYTES;
/// Ada has no room for the vectors that can be worked out from these.
const GATE_BYTES: u32 = (KEY_NORM + 1 - STRENGTH) * VECTOR;
pub const BYTES: u32 = GATES + 2 * GATE_BYTES;

/// Where the tiles of one block of one head's values lie.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Stage {
    output_grad: u32,
    errors: u32,
    state: u32,
    state_grad: u32,
    value_grad: u32,
    gates: Gates,
}

#[cube]
fn stage(step: u32) -> Stage {
    let first = FIRST_STAGE + step % 2 * STAGE_BYTES;
    let address = comptime![GATES - STRENGTH * VECTOR] + step % 2 * GATE_BYTES;
    Stage {
        output_grad: first,
        errors: first + TILE,
        state: first + 2 * TILE,
        state_grad: first + 3 * TILE,
        value_grad: first + 4 * TILE,
        gates: Gates { address, delta: comptime![true] },
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub q: Matrix,
    pub k: Matrix,
    pub errors: Matrix,
    pub output_grad: Matrix,
    pub value_grad: Matrix,
    pub states: Matrix,
    pub state_grads: Matrix,
    pub gates: Box<[Words]>,
    pub scale: f32,
    /// 1 if queries and keys were normalised. A cube then takes every key block in turn, since the
    /// norm's gradient needs whole rows.
    pub normalised: u32,
}

/// One block of one key head in one chunk.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Task {
    chunk: Chunk,
    key_head: u32,
    key_block: u32,
}

/// This thread's parts of the gates' gradients that come from the states.
#[derive(CubeType)]
struct StateTerms {
    read: Rows,
    written: Rows,
    carried: Rows,
}

#[cube]
impl Inputs {
    /// Starts to load one block of the values of the group's `member`, if it has that member.
    fn fetch(&self, smem: &SharedMemory, geometry: &Geometry, task: Task, member: u32, block: u32) {
        if member < geometry.group {
            let (head, step) =
                (geometry.value_head(task.key_head, member), member * geometry.value_blocks + block);
            let (item, stage) = (geometry.item(task.chunk.index, head), stage(step));
            let (tokens, state) =
                (task.chunk.region(head, block), geometry.state_tile(item, task.key_block, block));
            self.output_grad.fetch(smem, tokens, stage.output_grad);
            self.errors.fetch(smem, geometry.value_tile(item, block), stage.errors);
            self.value_grad.fetch(smem, tokens, stage.value_grad);
            self.states.fetch(smem, state, stage.state);
            self.state_grads.fetch(smem, state, stage.state_grad);
            stage.gates.fetch(smem, &self.gates, item, STRENGTH, KEY_NORM);
        } else if self.normalised == 1 && task.key_block + 1 < geometry.key_blocks {
            // The next pass cannot load until this one ends, but its first tiles can wait in the cache.
            let next = task.key_block + 1;
            let item = geometry.item(task.chunk.index, geometry.value_head(task.key_head, 0u32));
            self.q.anticipate(smem, task.chunk.region(task.key_head, next));
            self.k.anticipate(smem, task.chunk.region(task.key_head, next));
            self.states.anticipate(smem, geometry.state_tile(item, next, 0u32));
            self.state_grads.anticipate(smem, geometry.state_tile(item, next, 0u32));
        }
        smem.commit_copies();
    }

    /// Adds what passes through the chunk's start and end states, for one block of values. The
    /// products for `by_query` and `by_key` run while those terms are added.
    fn add_block(
        &self,
        smem: &SharedMemory,
        stage: Stage,
        query_grad: &mut Fragment,
        key_grad: &mut Fragment,
        by_query: &mut Fragment,
        by_key: &mut Fragment,
    ) -> StateTerms {
        let gates = stage.gates;
        let mut term = smem.start_product(plain(stage.output_grad), plain(stage.state), 1u32);
        let carried =
            smem.get(stage.state).row_dots(&smem.get(stage.state_grad)) * Rows::new(gates.whole_decay(smem));
        let (since_start, key_norm) = (gates.decay_since_start(smem), gates.rows(smem, KEY_NORM));
        let factor = since_start * gates.rows(smem, QUERY_NORM) * Rows::new(self.scale);
        smem.settle(&mut term);
        smem.start_adding(by_query, transposed(stage.errors), transposed(stage.output_grad));
        let mut read = term.row_dots(&smem.get(QUERIES)) * factor;
        query_grad.add_scaled(&term, factor);

        let factor = -since_start * key_norm;
        let term = smem.product(plain(stage.value_grad), plain(stage.state), 1u32);
        smem.start_adding(by_key, transposed(stage.errors), transposed(stage.value_grad));
        read += term.row_dots(&smem.get(KEYS)) * factor;
        key_grad.add_scaled(&term, factor);

        let mut term = smem.start_product(transposed(stage.errors), plain(stage.state_grad), 1u32);
        let (factor, strength) = (gates.decay_until_end(smem) * key_norm, gates.rows(smem, STRENGTH));
        smem.settle(&mut term);
        smem.settle(by_query);
        smem.settle(by_key);
        let written = term.row_dots(&smem.get(KEYS)) * factor;
        key_grad.add_scaled(&term, factor * strength);
        StateTerms { read, written, carried }
    }

    /// Adds one value head's share to the gradients, and to the gates'.
    #[allow(clippy::too_many_arguments)]
    fn add_head(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        task: Task,
        member: u32,
        query_grad: &mut Fragment,
        key_grad: &mut Fragment,
        partials: &mut [f32],
    ) {
        // The gradients of the writer's overlap with the reader's query, and with the reader's key.
        let mut by_query = smem.filled(0.0f32);
        let mut by_key = smem.filled(0.0f32);
        let mut read = Rows::new(0.0f32);
        let mut written = Rows::new(0.0f32);
        let mut carried = Rows::new(0.0f32);
        let first_step = member * geometry.value_blocks;
        for block in 0..geometry.value_blocks {
            smem.await_copies(0u32);
            smem.barrier();
            let is_last = block + 1 == geometry.value_blocks;
            self.fetch(
                smem,
                geometry,
                task,
                select(is_last, member + 1, member),
                select(is_last, 0u32, block + 1),
            );
            let stage = stage(first_step + block);
            let terms = self.add_block(smem, stage, query_grad, key_grad, &mut by_query, &mut by_key);
            read += terms.read;
            written += terms.written;
            carried += terms.carried;
        }

        let stage = stage(first_step + geometry.value_blocks - 1);
        let gates = stage.gates;
        let item = geometry.item(task.chunk.index, geometry.value_head(task.key_head, member));
        let (share, strength) = (Share::new(geometry, item, task.key_block), gates.rows(smem, STRENGTH));

        share.emit_read(smem, partials, read);
        share.emit_carried(smem, partials, carried);

        let decays = gates.pair_decays(smem, gates.rows(smem, KEY_NORM)).expand(smem, true);
        by_query.multiply(&decays);
        by_key.multiply(&decays);
        by_query.scale(self.scale);
        gates.scale_columns(smem, &mut by_query, QUERY_NORM);
        by_key.scale(-1.0f32);
        by_key.keep(Triangle::StrictUpper);
        gates.scale_columns(smem, &mut by_key, KEY_NORM);

        // The stage has been read, so its tiles can take these operands, each as soon as it is
        // done with: there are registers for five fragments, and no more.
        let (pairs_tile, by_query_tile, by_key_tile) = (stage.output_grad, stage.errors, stage.state);
        smem.rendezvous();
        // What each pair of tokens adds to the loss, for each unit of the writer's strength.
        let mut pairs = smem.product(plain(KEYS), transposed(QUERIES), 1u32);
        pairs.multiply(&by_query);
        smem.put(by_query_tile, &by_query.times_rows(strength));
        pairs.add_elementwise(&smem.product(plain(KEYS), transposed(KEYS), 1u32), &by_key, 1.0f32);
        smem.put(by_key_tile, &by_key.times_rows(strength));
        share.emit_written(smem, partials, written, smem.sum_rows(pairs.row_sums()), strength);
        smem.put(pairs_tile, &pairs.times_rows(strength));
        smem.barrier();

        smem.start_adding(query_grad, transposed(by_query_tile), plain(KEYS));
        smem.start_adding(key_grad, plain(by_query_tile), plain(QUERIES));
        share.emit_pairs(smem, partials, pairs_tile);
        smem.settle(query_grad);
        smem.settle(key_grad);
        smem.add_product(key_grad, plain(by_key_tile), plain(KEYS));
        smem.add_product(key_grad, transposed(by_key_tile), plain(KEYS));
    }
}

/// Adds a multiple of each row, in the tile after the gradient's, to a finished gradient.
#[cube]
fn project(smem: &SharedMemory, grad: &mut Matrix, region: Region, factors: Rows, tiles: u32) {
    let mut projected = smem.get(tiles);
    projected.add_scaled(&smem.get(tiles + TILE), factors);
    grad.emit(smem, region, &projected, tiles);
}

#[cube(launch_unchecked)]
pub fn gradients(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    mut q_grad: Matrix,
    mut k_grad: Matrix,
    partials: &mut [f32],
) {
    let smem = SharedMemory::open(launch, BYTES);
    let is_normalised = inputs.normalised == 1;
    let passes = select(is_normalised, geometry.key_blocks, 1u32);
    let (chunk, key_head, first_block) = geometry.key_task(CUBE_POS as u32 * passes);

    // The norm takes from a gradient its part along the row, which is known after the last pass.
    // These hold each row's dot product with its gradient, and in the end the multiple to add.
    let mut along_query = Rows::new(0.0f32);
    let mut along_key = Rows::new(0.0f32);
    for pass in 0..passes {
        let task = Task { chunk, key_head, key_block: first_block + pass };
        let region = chunk.region(key_head, task.key_block);
        inputs.q.fetch(&smem, region, QUERIES);
        inputs.k.fetch(&smem, region, KEYS);
        inputs.fetch(&smem, &geometry, task, 0u32, 0u32);
        let mut query_grad = smem.filled(0.0f32);
        let mut key_grad = smem.filled(0.0f32);
        for member in 0..geometry.group {
            inputs.add_head(&smem, &geometry, task, member, &mut query_grad, &mut key_grad, partials);
        }

        smem.rendezvous();
        if is_normalised {
            if pass == passes - 1 && pass > 0 {
                fetch_to_project(&smem, &inputs, &q_grad, &k_grad, chunk.region(key_head, 0u32));
            }
            along_query += query_grad.row_dots(&smem.get(QUERIES));
            along_key += key_grad.row_dots(&smem.get(KEYS));
            if pass == passes - 1 {
                let gates = stage(0u32).gates;
                let (query_norm, key_norm) = (gates.rows(&smem, QUERY_NORM), gates.rows(&smem, KEY_NORM));
                along_query = -smem.sum_rows(along_query) * query_norm * query_norm;
                along_key = -smem.sum_rows(along_key) * key_norm * key_norm;
                query_grad.add_scaled(&smem.get(QUERIES), along_query);
                key_grad.add_scaled(&smem.get(KEYS), along_key);
            }
        }
        q_grad.emit(&smem, region, &query_grad, QUERIES);
        k_grad.emit(&smem, region, &key_grad, KEYS);
    }
    for block in 0..passes - 1 {
        let region = chunk.region(key_head, block);
        if block > 0 {
            fetch_to_project(&smem, &inputs, &q_grad, &k_grad, region);
        }
        smem.await_copies(0u32);
        smem.rendezvous();
        project(&smem, &mut q_grad, region, along_query, FIRST_STAGE);
        project(&smem, &mut k_grad, region, along_key, FIRST_STAGE + 2 * TILE);
    }
}

#[cube]
fn fetch_to_project(smem: &SharedMemory, inputs: &Inputs, q_grad: &Matrix, k_grad: &Matrix, region: Region) {
    q_grad.fetch(smem, region, FIRST_STAGE);
    inputs.q.fetch(smem, region, FIRST_STAGE + TILE);
    k_grad.fetch(smem, region, FIRST_STAGE + 2 * TILE);
    inputs.k.fetch(smem, region, FIRST_STAGE + 3 * TILE);
    smem.commit_copies();
}
