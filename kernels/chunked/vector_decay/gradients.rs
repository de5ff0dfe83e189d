//! The gradients of one block of a chunk's key-sized vectors, once both scans have left their states.

use cubecl::prelude::*;

use super::prepare::{A, B, K, KEY_VECTORS, R, log_decay_sums, scaled_tile};
use crate::kernels::chunked::{
    geometry::{Chunk, Geometry},
    tile::{Floats, Fragment, Launch, Matrix, Rows, Space, TILE, Triangle, VECTOR, plain, transposed},
};

const VALUES: u32 = KEY_VECTORS * TILE;
const CORRECTIONS: u32 = VALUES + TILE;
const OUTPUT_GRAD: u32 = CORRECTIONS + TILE;
const CORRECTION_GRAD: u32 = OUTPUT_GRAD + TILE;
const STATE: u32 = CORRECTION_GRAD + TILE;
const STATE_GRAD: u32 = STATE + TILE;
const LOG_DECAYS: u32 = STATE_GRAD + TILE;
const CARRIED: u32 = LOG_DECAYS + 2 * TILE;
pub const BYTES: u32 = CARRIED + VECTOR;

#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub scaled: Matrix,
    pub w: Floats,
    pub values: Matrix,
    pub corrections: Matrix,
    pub output_grad: Matrix,
    pub correction_grads: Matrix,
    pub states: Matrix,
    pub state_grads: Matrix,
}

#[derive(CubeType, CubeLaunch)]
pub struct Outputs {
    pub r: Matrix,
    pub w: Floats,
    pub k: Matrix,
    pub a: Matrix,
    pub b: Matrix,
}

/// Adds the part in `triangle` of `own otherᵀ`, times the scaled `vector` that goes with `other`.
#[cube]
fn add_pairs(
    space: &Space,
    grad: &mut Fragment,
    own: u32,
    other: u32,
    #[comptime] vector: u32,
    #[comptime] triangle: Triangle,
) {
    let mut scores = space.product(plain(own), transposed(other), 1u32);
    scores.keep(triangle);
    space.add_register_product(grad, &scores.operand(), plain(vector * TILE));
}

/// Adds the gradient of a vector that reads what the gradient `read_grad` belongs to.
#[cube]
fn add_reader(space: &Space, grad: &mut Fragment, read_grad: u32, #[comptime] triangle: Triangle) {
    space.add_product(grad, plain(read_grad), transposed(STATE));
    add_pairs(space, grad, read_grad, CORRECTIONS, B, triangle);
    add_pairs(space, grad, read_grad, VALUES, K, triangle);
}

/// Adds the gradient of a vector that writes `written`.
#[cube]
fn add_writer(space: &Space, grad: &mut Fragment, written: u32) {
    space.add_product(grad, plain(written), transposed(STATE_GRAD));
    add_pairs(space, grad, written, OUTPUT_GRAD, R, Triangle::Upper);
    add_pairs(space, grad, written, CORRECTION_GRAD, A, Triangle::StrictUpper);
}

#[cube(launch_unchecked)]
pub fn gradients(launch: Launch, geometry: Geometry, inputs: Inputs, mut outputs: Outputs) {
    let space = Space::open(launch, BYTES);
    let (item, key_block) = (CUBE_POS as u32 / geometry.key_blocks, CUBE_POS as u32 % geometry.key_blocks);
    let (chunk, head) = (geometry.chunk(item / geometry.heads), item % geometry.heads);
    let region = chunk.region(head, key_block);
    inputs.w.fetch(&space, region, LOG_DECAYS);
    space.commit_copies();
    #[unroll]
    for vector in 0..KEY_VECTORS {
        inputs.scaled.fetch(&space, scaled_tile(&geometry, item, vector, key_block), vector * TILE);
    }
    inputs.fetch(&space, &geometry, chunk, head, key_block, 0u32);
    space.await_copies(1u32);
    space.put_split(LOG_DECAYS, &inputs.w.take(&space, region, LOG_DECAYS));

    let mut r = space.filled(0.0f32);
    let mut a = space.filled(0.0f32);
    let mut b = space.filled(0.0f32);
    let mut k = space.filled(0.0f32);
    // Each key's part of the loss through the end state, which every token's decay scales.
    let mut carried = Rows::new(0.0f32);
    for block in 0..geometry.value_blocks {
        space.await_copies(0u32);
        space.barrier();
        add_reader(&space, &mut r, OUTPUT_GRAD, Triangle::Lower);
        add_reader(&space, &mut a, CORRECTION_GRAD, Triangle::StrictLower);
        add_writer(&space, &mut b, CORRECTIONS);
        add_writer(&space, &mut k, VALUES);
        let mut end_state = space.get(STATE);
        space.add_product(&mut end_state, transposed(B * TILE), plain(CORRECTIONS));
        space.add_product(&mut end_state, transposed(K * TILE), plain(VALUES));
        carried += end_state.row_dots(&space.get(STATE_GRAD));
        space.rendezvous();
        inputs.fetch(&space, &geometry, chunk, head, key_block, block + 1);
    }

    // A token's log-decay scales the readers from it on, and divides the writers from it on. Its
    // own `a` reads too early to see it.
    let mut w = space.filled(0.0f32);
    w.add_elementwise(&a, &space.get(A * TILE), -1.0f32);
    let mut terms = w.times_rows(Rows::new(-1.0f32));
    terms.add_elementwise(&r, &space.get(R * TILE), 1.0f32);
    terms.add_elementwise(&b, &space.get(B * TILE), -1.0f32);
    terms.add_elementwise(&k, &space.get(K * TILE), -1.0f32);
    space.put_split(VALUES, &terms);
    space.set_rows(CARRIED, space.sum_rows(carried));
    space.barrier();
    w.add_columns(&space.columns(CARRIED));
    space.add_running_sum(&mut w, VALUES, 2u32, Triangle::Upper);
    outputs.w.write(region, &w);

    a.multiply(&log_decay_sums(&space, LOG_DECAYS, Triangle::StrictLower).exp(&space, 1i32));
    outputs.a.emit(&space, region, &a, A * TILE);
    let sums = log_decay_sums(&space, LOG_DECAYS, Triangle::Lower);
    r.multiply(&sums.exp(&space, 1i32));
    outputs.r.emit(&space, region, &r, R * TILE);
    let growth = sums.exp(&space, -1i32);
    b.multiply(&growth);
    outputs.b.emit(&space, region, &b, B * TILE);
    k.multiply(&growth);
    outputs.k.emit(&space, region, &k, K * TILE);
}

#[cube]
impl Inputs {
    /// Starts to load the tiles of a block of values, if there is such a block.
    fn fetch(&self, space: &Space, geometry: &Geometry, chunk: Chunk, head: u32, key_block: u32, block: u32) {
        if block < geometry.value_blocks {
            let item = geometry.item(chunk.index, head);
            let (saved, state) =
                (geometry.value_tile(item, block), geometry.state_tile(item, key_block, block));
            self.values.fetch(space, chunk.region(head, block), VALUES);
            self.corrections.fetch(space, saved, CORRECTIONS);
            self.output_grad.fetch(space, chunk.region(head, block), OUTPUT_GRAD);
            self.correction_grads.fetch(space, saved, CORRECTION_GRAD);
            self.states.fetch(space, state, STATE);
            self.state_grads.fetch(space, state, STATE_GRAD);
        }
        space.commit_copies();
    }
}
