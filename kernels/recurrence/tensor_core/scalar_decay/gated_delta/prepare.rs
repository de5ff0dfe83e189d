//! What the delta rule can work out for a chunk without knowing the state.

use cubecl::prelude::*;

use crate::{
    common::tile::{
        Launch, Matrix, Region, Rows, SIDE, SYSTEM_BYTES, SharedMemory, TILE, VECTOR, emit_rows, plain,
        transposed,
    },
    recurrence::tensor_core::{
        common::geometry::Geometry,
        scalar_decay::gates::{self, FINE, Gates, KEY_NORM, QUERY_NORM, READ, RECALL, STRENGTH, UNTIL_END},
    },
};

const GATHERED: u32 = FINE + 1 - STRENGTH;

/// The keys, then the queries or the system that replaces them.
fn gates_address(key_blocks: u32) -> u32 {
    key_blocks * TILE + SYSTEM_BYTES.max(key_blocks * TILE)
}

pub fn bytes(key_blocks: u32) -> u32 {
    gates_address(key_blocks) + gates::vectors(true) * VECTOR
}

/// Completes a chunk's gates, and writes the transpose of `T`, which turns the errors of the
/// chunk's start state into the errors that its tokens really see.
///
/// `epsilon` is 0 when queries and keys are taken as they are.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn prepare(
    launch: Launch,
    geometry: Geometry,
    q: Matrix,
    k: Matrix,
    scale: f32,
    epsilon: f32,
    gate_vectors: &mut [f32],
    mut inverses: Matrix,
    #[comptime] key_blocks: u32,
) {
    let smem = SharedMemory::open(launch, comptime![bytes(key_blocks)]);
    let item = CUBE_POS as u32;
    let chunk = geometry.own_chunk(item / geometry.heads);
    let key_head = geometry.key_head(item % geometry.heads);
    let (keys, queries) = (0u32.runtime(), comptime![key_blocks * TILE].runtime());
    let gates = Gates { address: comptime![gates_address(key_blocks)].runtime(), delta: comptime![true] };

    k.fetch_blocks(&smem, chunk.region(key_head, 0u32), keys, key_blocks);
    q.fetch_blocks(&smem, chunk.region(key_head, 0u32), queries, key_blocks);
    smem.commit_copies();
    let first_vector = item * comptime![gates::vectors(true)];
    if UNIT_POS_X < SIDE {
        let mut gathered = Array::<f32>::new(comptime![GATHERED as usize]);
        #[unroll]
        for i in 0..GATHERED {
            gathered[i as usize] = gate_vectors[((first_vector + STRENGTH + i) * SIDE + UNIT_POS_X) as usize];
        }
        #[unroll]
        for i in 0..GATHERED {
            smem.set_float(gates.vector(STRENGTH + i) + UNIT_POS_X * 4, gathered[i as usize]);
        }
    }
    smem.await_copies(0u32);
    smem.barrier();

    let query_norm = norm(&smem, queries, epsilon, key_blocks);
    let key_norm = norm(&smem, keys, epsilon, key_blocks);
    let since_start = gates.decay_since_start(&smem);
    emit_rows(query_norm, gate_vectors, first_vector + QUERY_NORM);
    emit_rows(key_norm, gate_vectors, first_vector + KEY_NORM);
    emit_rows(since_start * query_norm * Rows::new(scale), gate_vectors, first_vector + READ);
    emit_rows(-since_start * key_norm, gate_vectors, first_vector + RECALL);
    emit_rows(gates.decay_until_end(&smem) * key_norm, gate_vectors, first_vector + UNTIL_END);
    smem.set_rows(gates.vector(KEY_NORM), key_norm);
    smem.rendezvous();

    let weights = gates.pair_weights(&smem, -gates.rows(&smem, STRENGTH), KEY_NORM);
    let mut overlaps = smem.start_product(plain(keys), transposed(keys), key_blocks);
    let weights = weights.expand(&smem, false);
    smem.settle(&mut overlaps);
    overlaps.multiply(&weights);
    smem.invert(&overlaps, queries, keys);
    inverses.store(&smem, Region::tile(item), keys);
}

/// The factor that normalises each row of `blocks` consecutive tiles.
#[cube]
fn norm(smem: &SharedMemory, tiles: u32, epsilon: f32, #[comptime] blocks: u32) -> Rows {
    let mut squares = Rows::new(0.0f32);
    #[unroll]
    for block in 0..blocks {
        let tile = smem.get(tiles + block * TILE);
        squares += tile.row_dots(&tile);
    }
    let factor = (smem.sum_rows(squares) + Rows::new(epsilon)).inverse_sqrt();
    select(epsilon > 0.0f32, factor, Rows::new(1.0f32))
}
