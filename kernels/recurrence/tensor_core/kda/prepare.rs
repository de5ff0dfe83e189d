//! What a chunk can work out without knowing the state.

use cubecl::prelude::*;

use super::{
    pairs::{K, Keys, Pairs, Q, TILES_END, decays, scaled},
    prepared::{
        self, DECAYS, INVERSE, QUERY_NORM, READ, RECALL, SCORES, STRENGTH, Tiles, decayed_tile, pair_tile,
    },
};
use crate::{
    common::tile::{
        Launch, Rows, SharedMemory, TILE, Triangle, VECTOR, emit_rows, own_rows, pair, plain, transposed,
    },
    recurrence::tensor_core::common::{
        geometry::{Chunk, Geometry},
        level::{END, Level, PAIR_LEVELS, START},
    },
};

// The vectors with a level's decays. The keys are split in two parts, since the inverse magnifies the overlaps' errors.
const QUERIES: u32 = TILES_END;
const READERS: u32 = QUERIES + TILE;
const WRITERS: u32 = READERS + 2 * TILE;

const STRENGTHS: u32 = WRITERS + 2 * TILE;
const RECALLS: u32 = STRENGTHS + VECTOR;
const SPARE: u32 = RECALLS + VECTOR;
pub const BYTES: u32 = SPARE + VECTOR;

/// A token's `beta`, or 0 past the chunk's end.
#[cube]
fn beta_of(geometry: &Geometry, beta: &[f32], chunk: Chunk, head: u32, row: u32) -> f32 {
    let token = chunk.first_token + row.min(chunk.tokens - 1);
    select(row < chunk.tokens, beta[(token * geometry.heads + head) as usize], 0.0f32)
}

/// The factors that normalise rows with these sums of `squares`.
#[cube]
fn norms(squares: Rows, epsilon: f32) -> Rows {
    select(epsilon > 0.0f32, (squares + Rows::new(epsilon)).inverse_sqrt(), Rows::new(1.0f32))
}

/// Writes all that [`prepared`] describes. `epsilon` is 0 when queries and keys are taken as they are.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn prepare(
    launch: Launch,
    geometry: Geometry,
    keys: Keys,
    beta: &[f32],
    scale: f32,
    epsilon: f32,
    gates: &mut [f32],
    mut tiles: Tiles,
) {
    let smem = SharedMemory::open(launch, BYTES);
    let item = CUBE_POS as u32;
    let (chunk, head) = (geometry.own_chunk(item / geometry.heads), item % geometry.heads);
    let first_gate = item * (DECAYS + geometry.key_blocks);
    let (upper, lower) = own_rows();
    let beta =
        pair(beta_of(&geometry, beta, chunk, head, upper), beta_of(&geometry, beta, chunk, head, lower));

    // The overlaps above the diagonal, where rows write, and the scores below it, where they read.
    let mut products = smem.filled(0.0f32);
    let mut own_scores = Rows::new(0.0f32);
    let mut query_squares = Rows::new(0.0f32);
    let mut key_squares = Rows::new(0.0f32);
    for block in 0..geometry.key_blocks {
        let region = chunk.region(head, block);
        keys.fetch(&smem, region);
        if block + 1 < geometry.key_blocks {
            keys.anticipate(&smem, chunk.region(head, block + 1));
        }
        let first = keys.receive(&smem, region, SPARE);
        let (q, k) = (smem.get(Q), smem.get(K));
        own_scores += smem.sum_rows(q.row_dots(&k));
        query_squares += smem.sum_rows(q.row_dots(&q));
        key_squares += smem.sum_rows(k.row_dots(&k));

        let since_start = decays(&smem, Level::new(START));
        since_start.emit_last_row(gates, first_gate + DECAYS + block);
        let target = decayed_tile(&geometry, item, prepared::QUERIES, block);
        tiles.decayed.emit(&smem, target, &scaled(&smem, Q, &since_start), READERS);
        let target = decayed_tile(&geometry, item, prepared::KEYS, block);
        tiles.decayed.emit(&smem, target, &scaled(&smem, K, &since_start), READERS);
        let target = decayed_tile(&geometry, item, prepared::WRITERS, block);
        tiles.decayed.emit(&smem, target, &scaled(&smem, K, &decays(&smem, Level::new(END))), READERS);

        for index in first..PAIR_LEVELS {
            let pairs = Pairs::new(index, first);
            let sums = pairs.sums(&smem);
            smem.put_split(WRITERS, &scaled(&smem, K, &pairs.writer_decays(&smem, &sums)));
            let decays = pairs.reader_decays(&smem, &sums);
            smem.put(QUERIES, &scaled(&smem, Q, &decays));
            smem.put_split(READERS, &scaled(&smem, K, &decays));
            smem.barrier();
            products
                .add_band(&smem.product(plain(QUERIES), transposed(WRITERS), 1u32), pairs.below_diagonal());
            let mut overlaps = smem.filled(0.0f32);
            smem.add_split_product(&mut overlaps, plain(WRITERS), transposed(READERS));
            products.add_band(&overlaps, pairs.above_diagonal());
            smem.rendezvous();
        }
    }

    let (query_norm, key_norm) = (norms(query_squares, epsilon), norms(key_squares, epsilon));
    let (read, strength) = (query_norm * Rows::new(scale), key_norm * beta);
    emit_rows(read, gates, first_gate + READ);
    emit_rows(-key_norm, gates, first_gate + RECALL);
    emit_rows(strength, gates, first_gate + STRENGTH);
    emit_rows(query_norm, gates, first_gate + QUERY_NORM);
    smem.set_rows(STRENGTHS, strength);
    smem.set_rows(RECALLS, -key_norm);
    smem.rendezvous();

    let mut identity = smem.filled(1.0f32);
    identity.keep(Triangle::Diagonal);
    let mut scores = products.copy();
    scores.keep(Triangle::StrictLower);
    scores.add_scaled(&identity, own_scores);
    scores.scale_rows(read);
    scores.scale_columns(&smem.columns(STRENGTHS));
    tiles.pairs.emit(&smem, pair_tile(item, SCORES), &scores, WRITERS);

    let mut overlaps = products.times_rows(strength);
    overlaps.scale_columns(&smem.columns(RECALLS));
    overlaps.keep(Triangle::StrictUpper);
    smem.invert(&overlaps, Q, READERS);
    tiles.pairs.store(&smem, pair_tile(item, INVERSE), READERS);
}
