//! The gradients of one block of a chunk's key-sized vectors, once both scans have left their states.

use cubecl::prelude::*;

use super::{
    blocks,
    steep::{Steep, checked_decays},
    vectors::{
        A, B, K, LOG_DECAYS, R, VECTORS_END, Vectors, decays_before, decays_through, log_decay_sums,
        scale_vectors,
    },
};
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, Region, Rows, SharedMemory, TILE, Triangle, VECTOR, plain, transposed,
    },
    recurrence::tensor_core::common::geometry::{Chunk, Geometry},
};

/// What `b` and `k` write, then the gradients of what `r` and `a` read.
pub const CORRECTIONS: u32 = VECTORS_END;
pub const VALUES: u32 = CORRECTIONS + TILE;
pub const OUTPUT_GRAD: u32 = VALUES + TILE;
pub const CORRECTION_GRAD: u32 = OUTPUT_GRAD + TILE;
pub const STATE: u32 = CORRECTION_GRAD + TILE;
pub const STATE_GRAD: u32 = STATE + TILE;
pub const TILES_END: u32 = STATE_GRAD + TILE;
pub const CARRIED: u32 = TILES_END;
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
        smem: &SharedMemory,
        geometry: &Geometry,
        chunk: Chunk,
        head: u32,
        key_block: u32,
        block: u32,
    ) {
        let item = geometry.item(chunk.index, head);
        let (region, state) = (chunk.region(head, block), geometry.state_tile(item, key_block, block));
        self.values.fetch(smem, region, VALUES);
        self.corrections.fetch(smem, geometry.value_tile(item, block), CORRECTIONS);
        self.output_grad.fetch(smem, region, OUTPUT_GRAD);
        self.correction_grads.fetch(smem, region, CORRECTION_GRAD);
        self.states.fetch(smem, state, STATE);
        self.state_grads.fetch(smem, state, STATE_GRAD);
        smem.commit_copies();
    }
}

/// Starts to add what a reader gets through its scores against `b` and `k`, and leaves those scores'
/// gradients in the two `tiles`, for the writers. `read_grad` is the gradient of what it reads.
#[cube]
fn start_reader(
    smem: &SharedMemory,
    grad: &mut Fragment,
    read_grad: u32,
    tiles: u32,
    #[comptime] triangle: Triangle,
) {
    #[unroll]
    for writer in 0..2u32 {
        let mut scores = smem.product(plain(read_grad), transposed(CORRECTIONS + writer * TILE), 1u32);
        smem.settle(grad);
        scores.keep(triangle);
        let scores = scores.operand();
        smem.put_packed(tiles + writer * TILE, &scores);
        smem.start_adding_registers(grad, &scores, plain((B + writer) * TILE));
    }
}

/// Adds what the writers get through the `tiles` that [`start_reader`] left for `reader`.
#[cube]
fn add_writers(smem: &SharedMemory, b: &mut Fragment, k: &mut Fragment, tiles: u32, #[comptime] reader: u32) {
    smem.start_adding(b, transposed(tiles), plain(reader * TILE));
    smem.add_product(k, transposed(tiles + TILE), plain(reader * TILE));
    smem.settle(b);
}

/// The gradients of the scaled vectors.
#[derive(CubeType)]
pub struct Grads {
    r: Fragment,
    a: Fragment,
    b: Fragment,
    k: Fragment,
}

#[cube]
impl Grads {
    pub fn new(smem: &SharedMemory) -> Grads {
        Grads {
            r: smem.filled(0.0f32),
            a: smem.filled(0.0f32),
            b: smem.filled(0.0f32),
            k: smem.filled(0.0f32),
        }
    }

    /// Adds a block of values, and overwrites its last four tiles.
    ///
    /// `carried` is each key's part of the loss through the end state, which every token's decay
    /// scales. With this block's added, it is returned and left in the vector at `address`.
    pub fn add_block(&mut self, smem: &SharedMemory, carried: Rows, address: u32) -> Rows {
        let mut end_state = smem.product(transposed(B * TILE), plain(CORRECTIONS), 2u32);
        smem.start_adding(&mut self.r, plain(OUTPUT_GRAD), transposed(STATE));
        smem.start_adding(&mut self.a, plain(CORRECTION_GRAD), transposed(STATE));
        end_state.add(&smem.get(STATE));
        let carried = carried + smem.sum_rows(end_state.row_dots(&smem.get(STATE_GRAD)));
        // Storing it here keeps the compiler from holding three tiles in registers until the end.
        smem.set_rows(address, carried);
        smem.start_adding(&mut self.b, plain(CORRECTIONS), transposed(STATE_GRAD));
        smem.add_product(&mut self.k, plain(VALUES), transposed(STATE_GRAD));
        smem.settle(&mut self.r);
        smem.settle(&mut self.a);
        smem.settle(&mut self.b);
        smem.rendezvous();

        // A warp overwrites only its own rows of a left operand, and only once it has used them.
        start_reader(smem, &mut self.r, OUTPUT_GRAD, STATE, Triangle::Lower);
        start_reader(smem, &mut self.a, CORRECTION_GRAD, OUTPUT_GRAD, Triangle::StrictLower);
        smem.barrier();
        add_writers(smem, &mut self.b, &mut self.k, STATE, R);
        smem.settle(&mut self.r);
        smem.settle(&mut self.a);
        add_writers(smem, &mut self.b, &mut self.k, OUTPUT_GRAD, A);
        carried
    }

    /// A token's log-decay scales the readers from it on, and divides the writers from it on. This
    /// puts those terms in place of the corrections and the values, and returns what its own `a`
    /// takes back, which reads too early. After it only those tiles and the decays are in use.
    pub fn begin_log_decays(&self, smem: &SharedMemory) -> Fragment {
        let mut w = smem.filled(0.0f32);
        w.add_elementwise(&self.a, &smem.get(A * TILE), -1.0f32);
        let mut terms = w.times_rows(Rows::new(-1.0f32));
        terms.add_elementwise(&self.r, &smem.get(R * TILE), 1.0f32);
        terms.add_elementwise(&self.b, &smem.get(B * TILE), -1.0f32);
        terms.add_elementwise(&self.k, &smem.get(K * TILE), -1.0f32);
        smem.put_split(CORRECTIONS, &terms);
        smem.barrier();
        w
    }

    /// Completes `w` with the vector at `carried`, and writes the gradients of the inputs.
    pub fn write(
        &mut self,
        smem: &SharedMemory,
        w: &mut Fragment,
        carried: u32,
        target: &mut Vectors,
        region: Region,
    ) {
        w.add_columns(&smem.columns(carried));
        smem.add_running_sum(w, CORRECTIONS, 2u32, Triangle::Upper);
        target.w.write(region, &*w);
        smem.rendezvous();

        self.a.multiply(&decays_before(smem));
        target.a.emit(smem, region, &self.a, CORRECTIONS);
        let decays = decays_through(smem);
        self.r.multiply(&decays);
        target.r.emit(smem, region, &self.r, VALUES);
        let growth = decays.reciprocal();
        self.b.multiply(&growth);
        target.b.emit(smem, region, &self.b, CORRECTIONS);
        self.k.multiply(&growth);
        target.k.emit(smem, region, &self.k, VALUES);
    }
}

/// Takes every chunk that is not steep. See [`blocks`] for `is_narrow`.
#[cube(launch_unchecked)]
pub fn gradients(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    mut target: Vectors,
    #[comptime] is_narrow: bool,
) {
    let smem = SharedMemory::open(launch, BYTES);
    let (item, key_block) = (CUBE_POS as u32 / geometry.key_blocks, CUBE_POS as u32 % geometry.key_blocks);
    if inputs.steep.flag(item) != 0 {
        terminate!();
    }
    let (chunk, head) = (geometry.own_chunk(item / geometry.heads), item % geometry.heads);
    let region = chunk.region(head, key_block);
    inputs.vectors.fetch(&smem, region, LOG_DECAYS);
    inputs.fetch(&smem, &geometry, chunk, head, key_block, 0u32);
    smem.await_copies(2u32);
    let log_decays = inputs.vectors.w.take(&smem, region, LOG_DECAYS);
    let least_step = log_decays.least();
    smem.put_split(LOG_DECAYS, &log_decays);
    smem.await_copies(1u32);
    smem.barrier();
    scale_vectors(
        &smem,
        &checked_decays(&smem, &log_decay_sums(&smem), inputs.steep.is_possible == 0, least_step),
    );

    let mut grads = Grads::new(&smem);
    let mut carried = Rows::new(0.0f32);
    let value_blocks = blocks(geometry.value_blocks, is_narrow);
    for block in 0..value_blocks {
        smem.await_copies(0u32);
        smem.barrier();
        carried = grads.add_block(&smem, carried, CARRIED);
        if block + 1 < value_blocks {
            smem.rendezvous();
            inputs.fetch(&smem, &geometry, chunk, head, key_block, block + 1);
        }
    }
    let mut w = grads.begin_log_decays(&smem);
    grads.write(&smem, &mut w, CARRIED, &mut target, region);
}
