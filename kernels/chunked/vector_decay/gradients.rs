//! The gradients of one block of a chunk's key-sized vectors, once both scans have left their states.

use cubecl::prelude::*;

use super::{
    blocks,
    steep::Steep,
    vectors::{
        A, B, K, LOG_DECAYS, R, VECTORS_END, Vectors, decays_before, decays_through, log_decay_sums,
        scale_vectors,
    },
};
use crate::kernels::chunked::{
    geometry::{Chunk, Geometry},
    tile::{Fragment, Launch, Matrix, Rows, Space, TILE, Triangle, VECTOR, plain, transposed},
};

/// What `b` and `k` write, then the gradients of what `r` and `a` read.
pub const CORRECTIONS: u32 = VECTORS_END;
pub const VALUES: u32 = CORRECTIONS + TILE;
pub const OUTPUT_GRAD: u32 = VALUES + TILE;
pub const CORRECTION_GRAD: u32 = OUTPUT_GRAD + TILE;
pub const STATE: u32 = CORRECTION_GRAD + TILE;
pub const STATE_GRAD: u32 = STATE + TILE;
pub const CARRIED: u32 = STATE_GRAD + TILE;
pub const BYTES: u32 = CARRIED + VECTOR;

#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub vectors: Vectors,
    pub values: Matrix,
    pub corrections: Matrix,
    pub output_grad: Matrix,
    /// With one block of keys, this may be where the gradient of `a` goes.
    pub correction_grads: Matrix,
    pub states: Matrix,
    pub state_grads: Matrix,
    pub steep: Steep,
}

#[cube]
impl Inputs {
    /// Starts to load the tiles of a block of values.
    pub fn fetch(
        &self,
        space: &Space,
        geometry: &Geometry,
        chunk: Chunk,
        head: u32,
        key_block: u32,
        block: u32,
    ) {
        let item = geometry.item(chunk.index, head);
        let (region, state) = (chunk.region(head, block), geometry.state_tile(item, key_block, block));
        self.values.fetch(space, region, VALUES);
        self.corrections.fetch(space, geometry.value_tile(item, block), CORRECTIONS);
        self.output_grad.fetch(space, region, OUTPUT_GRAD);
        self.correction_grads.fetch(space, region, CORRECTION_GRAD);
        self.states.fetch(space, state, STATE);
        self.state_grads.fetch(space, state, STATE_GRAD);
        space.commit_copies();
    }
}

/// Starts to add what a reader gets through its scores against `b` and `k`, and leaves those scores'
/// gradients in the two `tiles`, for the writers. `read_grad` is the gradient of what it reads.
#[cube]
fn start_reader(
    space: &Space,
    grad: &mut Fragment,
    read_grad: u32,
    tiles: u32,
    #[comptime] triangle: Triangle,
) {
    #[unroll]
    for writer in 0..2u32 {
        let mut scores = space.product(plain(read_grad), transposed(CORRECTIONS + writer * TILE), 1u32);
        space.settle(grad);
        scores.keep(triangle);
        let scores = scores.operand();
        space.put_packed(tiles + writer * TILE, &scores);
        space.start_adding_registers(grad, &scores, plain((B + writer) * TILE));
    }
}

/// Adds what the writers get through the `tiles` that [`start_reader`] left for `reader`.
#[cube]
fn add_writers(space: &Space, b: &mut Fragment, k: &mut Fragment, tiles: u32, #[comptime] reader: u32) {
    space.start_adding(b, transposed(tiles), plain(reader * TILE));
    space.add_product(k, transposed(tiles + TILE), plain(reader * TILE));
    space.settle(b);
}

/// Takes every chunk that is not steep. See [`blocks`] for `is_narrow`.
#[cube(launch_unchecked)]
pub fn gradients(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    mut grads: Vectors,
    #[comptime] is_narrow: bool,
) {
    let space = Space::open(launch, BYTES);
    let (item, key_block) = (CUBE_POS as u32 / geometry.key_blocks, CUBE_POS as u32 % geometry.key_blocks);
    if inputs.steep.flag(item) != 0 {
        terminate!();
    }
    let (chunk, head) = (geometry.chunk(item / geometry.heads), item % geometry.heads);
    let region = chunk.region(head, key_block);
    inputs.vectors.fetch(&space, region);
    inputs.fetch(&space, &geometry, chunk, head, key_block, 0u32);
    space.await_copies(2u32);
    space.put_split(LOG_DECAYS, &inputs.vectors.w.take(&space, region, LOG_DECAYS));
    space.await_copies(1u32);
    space.barrier();
    scale_vectors(&space, &log_decay_sums(&space).exp(&space, 1i32));

    let mut r = space.filled(0.0f32);
    let mut a = space.filled(0.0f32);
    let mut b = space.filled(0.0f32);
    let mut k = space.filled(0.0f32);
    // Each key's part of the loss through the end state, which every token's decay scales.
    let mut carried = Rows::new(0.0f32);
    let value_blocks = blocks(geometry.value_blocks, is_narrow);
    for block in 0..value_blocks {
        space.await_copies(0u32);
        space.barrier();
        space.start_adding(&mut r, plain(OUTPUT_GRAD), transposed(STATE));
        space.start_adding(&mut a, plain(CORRECTION_GRAD), transposed(STATE));
        space.start_adding(&mut b, plain(CORRECTIONS), transposed(STATE_GRAD));
        space.start_adding(&mut k, plain(VALUES), transposed(STATE_GRAD));
        let mut end_state = space.product(transposed(B * TILE), plain(CORRECTIONS), 2u32);
        space.settle(&mut r);
        space.settle(&mut a);
        space.settle(&mut b);
        space.settle(&mut k);
        end_state.add(&space.get(STATE));
        carried += space.sum_rows(end_state.row_dots(&space.get(STATE_GRAD)));
        // Storing it here keeps the compiler from holding three tiles in registers until the end.
        space.set_rows(CARRIED, carried);
        space.rendezvous();

        // A warp overwrites only its own rows of a left operand, and only once it has used them.
        start_reader(&space, &mut r, OUTPUT_GRAD, STATE, Triangle::Lower);
        start_reader(&space, &mut a, CORRECTION_GRAD, OUTPUT_GRAD, Triangle::StrictLower);
        space.barrier();
        add_writers(&space, &mut b, &mut k, STATE, R);
        space.settle(&mut r);
        space.settle(&mut a);
        add_writers(&space, &mut b, &mut k, OUTPUT_GRAD, A);
        if block + 1 < value_blocks {
            space.rendezvous();
            inputs.fetch(&space, &geometry, chunk, head, key_block, block + 1);
        }
    }

    // A token's log-decay scales the readers from it on, and divides the writers from it on. Its
    // own `a` reads too early to see it.
    let mut w = space.filled(0.0f32);
    w.add_elementwise(&a, &space.get(A * TILE), -1.0f32);
    let mut terms = w.times_rows(Rows::new(-1.0f32));
    terms.add_elementwise(&r, &space.get(R * TILE), 1.0f32);
    terms.add_elementwise(&b, &space.get(B * TILE), -1.0f32);
    terms.add_elementwise(&k, &space.get(K * TILE), -1.0f32);
    space.put_split(CORRECTIONS, &terms);
    space.barrier();
    w.add_columns(&space.columns(CARRIED));
    space.add_running_sum(&mut w, CORRECTIONS, 2u32, Triangle::Upper);
    grads.w.write(region, &w);

    a.multiply(&decays_before(&space));
    grads.a.emit(&space, region, &a, A * TILE);
    let decays = decays_through(&space);
    r.multiply(&decays);
    grads.r.emit(&space, region, &r, R * TILE);
    let growth = decays.reciprocal();
    b.multiply(&growth);
    grads.b.emit(&space, region, &b, B * TILE);
    k.multiply(&growth);
    grads.k.emit(&space, region, &k, K * TILE);
}
