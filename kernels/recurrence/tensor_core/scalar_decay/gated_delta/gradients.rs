//! The gradients of a chunk's queries, keys and gates, once both scans have left their states.
//!
//! A cube takes one key head, and adds up its value heads in a fixed order. In each matrix of
//! tokens by tokens here, the row writes to the state and the column reads from it.

use cubecl::prelude::*;

use super::partials::Share;
use crate::kernels::{
    chunked::{
        geometry::{Chunk, Geometry},
        scalar_decay::gates::{Gates, KEY_NORM, QUERY_NORM, STRENGTH},
    },
    tile::{Fragment, Launch, Matrix, Region, Rows, Space, TILE, Triangle, VECTOR, Words, plain, transposed},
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
    fn fetch(&self, space: &Space, geometry: &Geometry, task: Task, member: u32, block: u32) {
        if member < geometry.group {
            let (head, step) =
                (geometry.value_head(task.key_head, member), member * geometry.value_blocks + block);
            let (item, stage) = (geometry.item(task.chunk.index, head), stage(step));
            let (tokens, state) =
                (task.chunk.region(head, block), geometry.state_tile(item, task.key_block, block));
            self.output_grad.fetch(space, tokens, stage.output_grad);
            self.errors.fetch(space, geometry.value_tile(item, block), stage.errors);
            self.value_grad.fetch(space, tokens, stage.value_grad);
            self.states.fetch(space, state, stage.state);
            self.state_grads.fetch(space, state, stage.state_grad);
            stage.gates.fetch(space, &self.gates, item, STRENGTH, KEY_NORM);
        } else if self.normalised == 1 && task.key_block + 1 < geometry.key_blocks {
            // The next pass cannot load until this one ends, but its first tiles can wait in the cache.
            let next = task.key_block + 1;
            let item = geometry.item(task.chunk.index, geometry.value_head(task.key_head, 0u32));
            self.q.anticipate(space, task.chunk.region(task.key_head, next));
            self.k.anticipate(space, task.chunk.region(task.key_head, next));
            self.states.anticipate(space, geometry.state_tile(item, next, 0u32));
            self.state_grads.anticipate(space, geometry.state_tile(item, next, 0u32));
        }
        space.commit_copies();
    }

    /// Adds what passes through the chunk's start and end states, for one block of values. The
    /// products for `by_query` and `by_key` run while those terms are added.
    fn add_block(
        &self,
        space: &Space,
        stage: Stage,
        query_grad: &mut Fragment,
        key_grad: &mut Fragment,
        by_query: &mut Fragment,
        by_key: &mut Fragment,
    ) -> StateTerms {
        let gates = stage.gates;
        let mut term = space.start_product(plain(stage.output_grad), plain(stage.state), 1u32);
        let carried = space.get(stage.state).row_dots(&space.get(stage.state_grad))
            * Rows::new(gates.whole_decay(space));
        let (since_start, key_norm) = (gates.decay_since_start(space), gates.rows(space, KEY_NORM));
        let factor = since_start * gates.rows(space, QUERY_NORM) * Rows::new(self.scale);
        space.settle(&mut term);
        space.start_adding(by_query, transposed(stage.errors), transposed(stage.output_grad));
        let mut read = term.row_dots(&space.get(QUERIES)) * factor;
        query_grad.add_scaled(&term, factor);

        let factor = -since_start * key_norm;
        let term = space.product(plain(stage.value_grad), plain(stage.state), 1u32);
        space.start_adding(by_key, transposed(stage.errors), transposed(stage.value_grad));
        read += term.row_dots(&space.get(KEYS)) * factor;
        key_grad.add_scaled(&term, factor);

        let mut term = space.start_product(transposed(stage.errors), plain(stage.state_grad), 1u32);
        let (factor, strength) = (gates.decay_until_end(space) * key_norm, gates.rows(space, STRENGTH));
        space.settle(&mut term);
        space.settle(by_query);
        space.settle(by_key);
        let written = term.row_dots(&space.get(KEYS)) * factor;
        key_grad.add_scaled(&term, factor * strength);
        StateTerms { read, written, carried }
    }

    /// Adds one value head's share to the gradients, and to the gates'.
    #[allow(clippy::too_many_arguments)]
    fn add_head(
        &self,
        space: &Space,
        geometry: &Geometry,
        task: Task,
        member: u32,
        query_grad: &mut Fragment,
        key_grad: &mut Fragment,
        partials: &mut [f32],
    ) {
        // The gradients of the writer's overlap with the reader's query, and with the reader's key.
        let mut by_query = space.filled(0.0f32);
        let mut by_key = space.filled(0.0f32);
        let mut read = Rows::new(0.0f32);
        let mut written = Rows::new(0.0f32);
        let mut carried = Rows::new(0.0f32);
        let first_step = member * geometry.value_blocks;
        for block in 0..geometry.value_blocks {
            space.await_copies(0u32);
            space.barrier();
            let is_last = block + 1 == geometry.value_blocks;
            self.fetch(
                space,
                geometry,
                task,
                select(is_last, member + 1, member),
                select(is_last, 0u32, block + 1),
            );
            let stage = stage(first_step + block);
            let terms = self.add_block(space, stage, query_grad, key_grad, &mut by_query, &mut by_key);
            read += terms.read;
            written += terms.written;
            carried += terms.carried;
        }

        let stage = stage(first_step + geometry.value_blocks - 1);
        let gates = stage.gates;
        let item = geometry.item(task.chunk.index, geometry.value_head(task.key_head, member));
        let (share, strength) = (Share::new(geometry, item, task.key_block), gates.rows(space, STRENGTH));

        share.emit_read(space, partials, read);
        share.emit_carried(space, partials, carried);

        let decays = gates.pair_decays(space, gates.rows(space, KEY_NORM)).expand(space, true);
        by_query.multiply(&decays);
        by_key.multiply(&decays);
        by_query.scale(self.scale);
        gates.scale_columns(space, &mut by_query, QUERY_NORM);
        by_key.scale(-1.0f32);
        by_key.keep(Triangle::StrictUpper);
        gates.scale_columns(space, &mut by_key, KEY_NORM);

        // The stage has been read, so its tiles can take these operands, each as soon as it is
        // done with: there are registers for five fragments, and no more.
        let (pairs_tile, by_query_tile, by_key_tile) = (stage.output_grad, stage.errors, stage.state);
        space.rendezvous();
        // What each pair of tokens adds to the loss, for each unit of the writer's strength.
        let mut pairs = space.product(plain(KEYS), transposed(QUERIES), 1u32);
        pairs.multiply(&by_query);
        space.put(by_query_tile, &by_query.times_rows(strength));
        pairs.add_elementwise(&space.product(plain(KEYS), transposed(KEYS), 1u32), &by_key, 1.0f32);
        space.put(by_key_tile, &by_key.times_rows(strength));
        share.emit_written(space, partials, written, space.sum_rows(pairs.row_sums()), strength);
        space.put(pairs_tile, &pairs.times_rows(strength));
        space.barrier();

        space.start_adding(query_grad, transposed(by_query_tile), plain(KEYS));
        space.start_adding(key_grad, plain(by_query_tile), plain(QUERIES));
        share.emit_pairs(space, partials, pairs_tile);
        space.settle(query_grad);
        space.settle(key_grad);
        space.add_product(key_grad, plain(by_key_tile), plain(KEYS));
        space.add_product(key_grad, transposed(by_key_tile), plain(KEYS));
    }
}

/// Adds a multiple of each row, in the tile after the gradient's, to a finished gradient.
#[cube]
fn project(space: &Space, grad: &mut Matrix, region: Region, factors: Rows, tiles: u32) {
    let mut projected = space.get(tiles);
    projected.add_scaled(&space.get(tiles + TILE), factors);
    grad.emit(space, region, &projected, tiles);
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
    let space = Space::open(launch, BYTES);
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
        inputs.q.fetch(&space, region, QUERIES);
        inputs.k.fetch(&space, region, KEYS);
        inputs.fetch(&space, &geometry, task, 0u32, 0u32);
        let mut query_grad = space.filled(0.0f32);
        let mut key_grad = space.filled(0.0f32);
        for member in 0..geometry.group {
            inputs.add_head(&space, &geometry, task, member, &mut query_grad, &mut key_grad, partials);
        }

        space.rendezvous();
        if is_normalised {
            if pass == passes - 1 && pass > 0 {
                fetch_to_project(&space, &inputs, &q_grad, &k_grad, chunk.region(key_head, 0u32));
            }
            along_query += query_grad.row_dots(&space.get(QUERIES));
            along_key += key_grad.row_dots(&space.get(KEYS));
            if pass == passes - 1 {
                let gates = stage(0u32).gates;
                let (query_norm, key_norm) = (gates.rows(&space, QUERY_NORM), gates.rows(&space, KEY_NORM));
                along_query = -space.sum_rows(along_query) * query_norm * query_norm;
                along_key = -space.sum_rows(along_key) * key_norm * key_norm;
                query_grad.add_scaled(&space.get(QUERIES), along_query);
                key_grad.add_scaled(&space.get(KEYS), along_key);
            }
        }
        q_grad.emit(&space, region, &query_grad, QUERIES);
        k_grad.emit(&space, region, &key_grad, KEYS);
    }
    for block in 0..passes - 1 {
        let region = chunk.region(key_head, block);
        if block > 0 {
            fetch_to_project(&space, &inputs, &q_grad, &k_grad, region);
        }
        space.await_copies(0u32);
        space.rendezvous();
        project(&space, &mut q_grad, region, along_query, FIRST_STAGE);
        project(&space, &mut k_grad, region, along_key, FIRST_STAGE + 2 * TILE);
    }
}

#[cube]
fn fetch_to_project(space: &Space, inputs: &Inputs, q_grad: &Matrix, k_grad: &Matrix, region: Region) {
    q_grad.fetch(space, region, FIRST_STAGE);
    inputs.q.fetch(space, region, FIRST_STAGE + TILE);
    k_grad.fetch(space, region, FIRST_STAGE + 2 * TILE);
    inputs.k.fetch(space, region, FIRST_STAGE + 3 * TILE);
    space.commit_copies();
}
