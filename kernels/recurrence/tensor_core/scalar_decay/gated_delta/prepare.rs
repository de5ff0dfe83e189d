//! What the delta rule can work out for a chunk without knowing the state.

use cubecl::prelude::*;

use crate::kernels::{
    chunked::{
        geometry::Geometry,
        scalar_decay::gates::{self, FINE, Gates, KEY_NORM, QUERY_NORM, READ, RECALL, STRENGTH, UNTIL_END},
    },
    tile::{
        Launch, Matrix, Region, Rows, SIDE, SYSTEM_BYTES, Space, TILE, VECTOR, emit_rows, plain, transposed,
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
    let space = Space::open(launch, comptime![bytes(key_blocks)]);
    let item = CUBE_POS as u32;
    let chunk = geometry.chunk(item / geometry.heads);
    let key_head = geometry.key_head(item % geometry.heads);
    let (keys, queries) = (0u32.runtime(), comptime![key_blocks * TILE].runtime());
    let gates = Gates { address: comptime![gates_address(key_blocks)].runtime(), delta: comptime![true] };

    k.fetch_blocks(&space, chunk.region(key_head, 0u32), keys, key_blocks);
    q.fetch_blocks(&space, chunk.region(key_head, 0u32), queries, key_blocks);
    space.commit_copies();
    let first_vector = item * comptime![gates::vectors(true)];
    if UNIT_POS_X < SIDE {
        let mut gathered = Array::<f32>::new(comptime![GATHERED as usize]);
        #[unroll]
        for i in 0..GATHERED {
            gathered[i as usize] = gate_vectors[((first_vector + STRENGTH + i) * SIDE + UNIT_POS_X) as usize];
        }
        #[unroll]
        for i in 0..GATHERED {
            space.set_float(gates.vector(STRENGTH + i) + UNIT_POS_X * 4, gathered[i as usize]);
        }
    }
    space.await_copies(0u32);
    space.barrier();

    let query_norm = norm(&space, queries, epsilon, key_blocks);
    let key_norm = norm(&space, keys, epsilon, key_blocks);
    let since_start = gates.decay_since_start(&space);
    emit_rows(query_norm, gate_vectors, first_vector + QUERY_NORM);
    emit_rows(key_norm, gate_vectors, first_vector + KEY_NORM);
    emit_rows(since_start * query_norm * Rows::new(scale), gate_vectors, first_vector + READ);
    emit_rows(-since_start * key_norm, gate_vectors, first_vector + RECALL);
    emit_rows(gates.decay_until_end(&space) * key_norm, gate_vectors, first_vector + UNTIL_END);
    space.set_rows(gates.vector(KEY_NORM), key_norm);
    space.rendezvous();

    let weights = gates.pair_weights(&space, -gates.rows(&space, STRENGTH), KEY_NORM);
    let mut overlaps = space.start_product(plain(keys), transposed(keys), key_blocks);
    let weights = weights.expand(&space, false);
    space.settle(&mut overlaps);
    overlaps.multiply(&weights);
    space.invert(&overlaps, queries, keys);
    inverses.store(&space, Region::tile(item), keys);
}

/// The factor that normalises each row of `blocks` consecutive tiles.
#[cube]
fn norm(space: &Space, tiles: u32, epsilon: f32, #[comptime] blocks: u32) -> Rows {
    let mut squares = Rows::new(0.0f32);
    #[unroll]
    for block in 0..blocks {
        let tile = space.get(tiles + block * TILE);
        squares += tile.row_dots(&tile);
    }
    let factor = (space.sum_rows(squares) + Rows::new(epsilon)).inverse_sqrt();
    select(epsilon > 0.0f32, factor, Rows::new(1.0f32))
}
