//! The gradients of a chunk's queries, keys, log-decays and strengths.

use cubecl::prelude::*;

use super::{
    pairs::{K, Keys, Pairs, Q, TILES_END, decays, scaled},
    prepared::{DECAYS, QUERY_NORM, READ, RECALL, STRENGTH, fetch_gates, gate_bytes},
};
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, Rows, SharedMemory, TILE, Triangle, VECTOR, Words, lane, own_rows, plain,
        transposed,
    },
    recurrence::tensor_core::common::{
        geometry::{Chunk, Geometry},
        level::{END, Level, PAIR_LEVELS, START},
    },
};

/// Two tiles: the queries and the keys, with a level's decays as readers.
const READERS: u32 = TILES_END;
/// The keys with their strengths, and a level's decays as writers.
const WRITERS: u32 = READERS + 2 * TILE;
/// Two tiles: a level's part of the [`PAIR_GRADS`], and then the terms of the log-decays' gradient.
const PARTS: u32 = WRITERS + TILE;
/// Two tiles whose rows read: the gradients of the scores, and of the overlaps.
const PAIR_GRADS: u32 = PARTS + 2 * TILE;

// The value-sized tiles take the place of the levels'.
const OUTPUT_GRAD: u32 = READERS;
const VALUE_GRAD: u32 = OUTPUT_GRAD + TILE;
const ERRORS: u32 = VALUE_GRAD + TILE;
const STATE: u32 = ERRORS + TILE;
const STATE_GRAD: u32 = STATE + TILE;
const _: () = assert!(STATE_GRAD < PAIR_GRADS);

/// The gradient of each token's score against itself.
const OWN: u32 = PAIR_GRADS + 2 * TILE;
/// Each channel's part of the loss through what is left of the start state.
const CARRIED: u32 = OWN + VECTOR;
const SPARE: u32 = CARRIED + VECTOR;
const GATES: u32 = SPARE + VECTOR;

pub fn bytes(key_blocks: u32) -> u32 {
    GATES + gate_bytes(key_blocks)
}

#[cube]
fn gate(smem: &SharedMemory, vector: u32) -> Rows {
    smem.rows(GATES + vector * VECTOR)
}

/// What the scans have read and written. The rows of the last three are values.
#[derive(CubeType, CubeLaunch)]
pub struct Scanned {
    pub output_grad: Matrix,
    pub value_grad: Matrix,
    pub errors: Matrix,
    pub states: Matrix,
    pub state_grads: Matrix,
}

#[cube]
impl Scanned {
    fn fetch(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        chunk: Chunk,
        head: u32,
        key_block: u32,
        block: u32,
    ) {
        let item = geometry.item(chunk.index, head);
        self.output_grad.fetch(smem, chunk.region(head, block), OUTPUT_GRAD);
        self.value_grad.fetch(smem, chunk.region(head, block), VALUE_GRAD);
        self.errors.fetch(smem, geometry.value_tile(item, block), ERRORS);
        self.states.fetch(smem, geometry.state_tile(item, key_block, block), STATE);
        self.state_grads.fetch(smem, geometry.state_tile(item, key_block, block), STATE_GRAD);
        smem.commit_copies();
    }

    fn anticipate(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        chunk: Chunk,
        head: u32,
        key_block: u32,
        block: u32,
    ) {
        let item = geometry.item(chunk.index, head);
        if key_block == 0 {
            self.output_grad.anticipate(smem, chunk.region(head, block));
            self.value_grad.anticipate(smem, chunk.region(head, block));
            self.errors.anticipate(smem, geometry.value_tile(item, block));
        }
        self.states.anticipate(smem, geometry.state_tile(item, key_block, block));
        self.state_grads.anticipate(smem, geometry.state_tile(item, key_block, block));
    }

    /// Adds up, over the values, the gradients of the decayed vectors before their gates, and fills [`CARRIED`].
    /// With the first block of keys, it also fills [`PAIR_GRADS`] and [`OWN`].
    #[allow(clippy::too_many_arguments)]
    fn sum_values(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        chunk: Chunk,
        head: u32,
        key_block: u32,
        queries: &mut Fragment,
        keys: &mut Fragment,
        writers: &mut Fragment,
    ) {
        let mut scores = smem.filled(0.0f32);
        let mut overlaps = smem.filled(0.0f32);
        let mut carried = Rows::new(0.0f32);
        for block in 0..geometry.value_blocks {
            self.fetch(smem, geometry, chunk, head, key_block, block);
            if block + 1 < geometry.value_blocks {
                self.anticipate(smem, geometry, chunk, head, key_block, block + 1);
            }
            smem.await_copies(0u32);
            smem.barrier();
            smem.start_adding(queries, plain(OUTPUT_GRAD), plain(STATE));
            smem.start_adding(keys, plain(VALUE_GRAD), plain(STATE));
            smem.start_adding(writers, transposed(ERRORS), plain(STATE_GRAD));
            carried += smem.sum_rows(smem.get_transposed(STATE).row_dots(&smem.get_transposed(STATE_GRAD)));
            smem.settle(queries);
            smem.settle(keys);
            smem.settle(writers);
            if key_block == 0 {
                smem.start_adding(&mut scores, plain(OUTPUT_GRAD), plain(ERRORS));
                smem.start_adding(&mut overlaps, plain(VALUE_GRAD), plain(ERRORS));
                smem.settle(&mut scores);
                smem.settle(&mut overlaps);
            }
            smem.rendezvous();
        }
        smem.set_rows(CARRIED, carried * gate(smem, DECAYS + key_block));
        if key_block == 0 {
            scores.scale_rows(gate(smem, READ));
            smem.put(PAIR_GRADS, &scores);
            smem.put(PAIR_GRADS + TILE, &overlaps.times_rows(gate(smem, RECALL)));
            scores.keep(Triangle::Diagonal);
            smem.set_rows(OWN, smem.sum_rows(scores.row_sums()));
        }
    }
}

/// Adds the gradient of the keys as writers, before their strengths, to `k`. Returns each row's part of the
/// loss for a strength of 1.
#[cube]
fn add_written(smem: &SharedMemory, k: &mut Fragment, writers: &Fragment) -> Rows {
    k.add_scaled(writers, gate(smem, STRENGTH));
    smem.sum_rows(writers.row_dots(&smem.get(K)))
}

/// Takes the results of [`Scanned::sum_values`] back through their gates and decays, and adds what each token
/// reads of its own write. It leaves the terms of the log-decays' gradient in [`PARTS`]: those of [`START`], then
/// those of [`END`]. Returns as [`add_written`] does.
#[cube]
fn meet_states(smem: &SharedMemory, q: &mut Fragment, k: &mut Fragment, writers: &mut Fragment) -> Rows {
    let since_start = decays(smem, Level::new(START));
    q.scale_rows(gate(smem, READ));
    q.multiply(&since_start);
    k.scale_rows(gate(smem, RECALL));
    k.multiply(&since_start);
    let mut terms = scaled(smem, Q, &*q);
    terms.add_elementwise(&smem.get(K), &*k, 1.0f32);
    smem.put(PARTS, &terms);

    let (own, strength) = (smem.rows(OWN), gate(smem, STRENGTH));
    writers.multiply(&decays(smem, Level::new(END)));
    smem.put(PARTS + TILE, &scaled(smem, K, &*writers).times_rows(strength));
    writers.add_scaled(&smem.get(Q), own);
    q.add_scaled(&smem.get(K), own * strength);
    add_written(smem, k, &*writers)
}

/// Adds one level's pairs to the gradients. Returns as [`add_written`] does.
#[cube]
fn add_pairs(
    smem: &SharedMemory,
    pairs: Pairs,
    q: &mut Fragment,
    k: &mut Fragment,
    g: &mut Fragment,
) -> Rows {
    let (sums, band) = (pairs.sums(smem), pairs.below_diagonal());
    smem.put(WRITERS, &scaled(smem, K, &pairs.writer_decays(smem, &sums)).times_rows(gate(smem, STRENGTH)));
    let decays = pairs.reader_decays(smem, &sums);
    smem.put(READERS, &scaled(smem, Q, &decays));
    smem.put(READERS + TILE, &scaled(smem, K, &decays));
    smem.put_packed(PARTS, &smem.get(PAIR_GRADS).band_operand(band));
    smem.put_packed(PARTS + TILE, &smem.get(PAIR_GRADS + TILE).band_operand(band));
    smem.barrier();

    // In a widened level these terms cancel in pairs. They use the products' own operands, so the pairs agree to f32.
    let mut writers = smem.product(transposed(PARTS), plain(READERS), 2u32);
    let mut terms = scaled(smem, WRITERS, &writers);
    writers.multiply(&pairs.writer_decays(smem, &sums));
    let written = add_written(smem, k, &writers);

    let decays = pairs.reader_decays(smem, &sums);
    let queries = smem.product(plain(PARTS), plain(WRITERS), 1u32);
    terms.add_elementwise(&smem.get(READERS), &queries, -1.0f32);
    q.add_elementwise(&queries, &decays, 1.0f32);
    let keys = smem.product(plain(PARTS + TILE), plain(WRITERS), 1u32);
    terms.add_elementwise(&smem.get(READERS + TILE), &keys, -1.0f32);
    k.add_elementwise(&keys, &decays, 1.0f32);
    smem.rendezvous();

    smem.put_split(PARTS, &terms.times_rows(-pairs.signs()));
    smem.barrier();
    pairs.level.add_by_step(smem, 0u32, g, PARTS, 2u32);
    smem.rendezvous();
    written
}

/// Takes a gradient back through the norm of the vectors in `tile`. `along` is each row's dot product with its vector.
#[cube]
fn project(smem: &SharedMemory, grad: &mut Fragment, tile: u32, along: Rows, norm: u32) {
    let norm = gate(smem, norm);
    grad.add_scaled(&smem.get(tile), -along * norm * norm);
}

/// A cube takes all the blocks of one chunk and head, since a norm's gradient and a strength's span them.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn gradients(
    launch: Launch,
    geometry: Geometry,
    keys: Keys,
    scanned: Scanned,
    gates: &[Words],
    is_normalised: u32,
    mut grads: Keys,
    beta_grad: &mut [f32],
    #[comptime] key_blocks: u32,
) {
    let smem = SharedMemory::open(launch, comptime![bytes(key_blocks)]);
    let item = CUBE_POS as u32;
    let (chunk, head) = (geometry.own_chunk(item / geometry.heads), item % geometry.heads);
    let last = geometry.key_blocks - 1;
    fetch_gates(&smem, gates, item, GATES, key_blocks);

    let mut written = Rows::new(0.0f32);
    let mut along_q = Rows::new(0.0f32);
    let mut along_k = Rows::new(0.0f32);
    for block in 0..geometry.key_blocks {
        let region = chunk.region(head, block);
        keys.fetch(&smem, region);
        let mut q = smem.filled(0.0f32);
        let mut k = smem.filled(0.0f32);
        let mut writers = smem.filled(0.0f32);
        scanned.sum_values(&smem, &geometry, chunk, head, block, &mut q, &mut k, &mut writers);
        if block < last {
            keys.anticipate(&smem, chunk.region(head, block + 1));
            scanned.anticipate(&smem, &geometry, chunk, head, block + 1, 0u32);
        }
        let first = keys.receive(&smem, region, SPARE);
        written += meet_states(&smem, &mut q, &mut k, &mut writers);
        smem.barrier();

        let mut g = smem.filled(0.0f32);
        g.add_columns(&smem.columns(CARRIED));
        Level::new(START).add_by_step(&smem, 0u32, &mut g, PARTS, 1u32);
        Level::new(END).add_by_step(&smem, 0u32, &mut g, PARTS + TILE, 1u32);
        smem.rendezvous();
        for index in first..PAIR_LEVELS {
            written += add_pairs(&smem, Pairs::new(index, first), &mut q, &mut k, &mut g);
        }
        grads.g.write(region, &g);

        if is_normalised == 1 {
            along_q += smem.sum_rows(q.row_dots(&smem.get(Q)));
            along_k += smem.sum_rows(k.row_dots(&smem.get(K)));
            if block == last {
                project(&smem, &mut q, Q, along_q, QUERY_NORM);
                project(&smem, &mut k, K, along_k, RECALL);
            }
        }
        grads.q.emit(&smem, region, &q, READERS);
        grads.k.emit(&smem, region, &k, READERS);
    }

    // The earlier blocks were written before the dot products were whole. Each thread reads back what it stored.
    for block in 0..last * is_normalised {
        let region = chunk.region(head, block);
        smem.rendezvous();
        keys.q.fetch(&smem, region, Q);
        keys.k.fetch(&smem, region, K);
        grads.q.fetch(&smem, region, READERS);
        grads.k.fetch(&smem, region, WRITERS);
        smem.commit_copies();
        smem.await_copies(0u32);
        smem.rendezvous();
        let mut q = smem.get(READERS);
        project(&smem, &mut q, Q, along_q, QUERY_NORM);
        grads.q.emit(&smem, region, &q, READERS);
        let mut k = smem.get(WRITERS);
        project(&smem, &mut k, K, along_k, RECALL);
        grads.k.emit(&smem, region, &k, WRITERS);
    }

    // The first two of a row's four threads take one of its two rows each.
    let (upper, lower) = own_rows();
    let (is_upper, grad) = (lane().is_multiple_of(4), -written * gate(&smem, RECALL));
    let row = select(is_upper, upper, lower);
    if lane() % 4 < 2 && row < chunk.tokens {
        let index = (chunk.first_token + row) * geometry.heads + head;
        beta_grad[index as usize] = select(is_upper, grad.extract(0usize), grad.extract(1usize));
    }
}
