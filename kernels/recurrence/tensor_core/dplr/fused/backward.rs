//! Takes each chunk's gradients as the backward scan comes to it, so that those of the states and of
//! the corrections never leave the cube.

use cubecl::prelude::*;

use super::Saved;
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, Region, Rows, SharedMemory, TILE, Triangle, VECTOR, Words, plain,
        transposed,
    },
    recurrence::tensor_core::{
        common::{
            geometry::{Geometry, Walk},
            state::{self, Ends},
        },
        dplr::{
            gradients::{
                CORRECTION_GRAD, CORRECTIONS, Grads, OUTPUT_GRAD, STATE, STATE_GRAD, TILES_END, VALUES,
            },
            scan::{chain, decay, read},
            steep::checked_decays,
            vectors::{A, B, K, LOG_DECAYS, R, Vectors, log_decay_sums, scale_vectors},
        },
    },
};

/// The next chunk's log-decays arrive where this one's states were.
const ARRIVING_LOG_DECAYS: u32 = STATE;
/// The inverse gives way to its product.
const INVERSE: u32 = CORRECTION_GRAD;
const SPARE: u32 = TILES_END;
const CARRIED: u32 = SPARE + 2 * TILE;
const DECAYS: u32 = CARRIED + VECTOR;
pub const BYTES: u32 = DECAYS + VECTOR;

#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub vectors: Vectors,
    pub values: Matrix,
    pub output_grad: Matrix,
    pub saved: Saved,
    pub decays: Box<[Words]>,
}

#[cube]
impl Inputs {
    /// Starts three groups of copies, in the order in which a step needs them, if the walk has that step.
    fn fetch_for_scan(&self, smem: &SharedMemory, geometry: &Geometry, walk: Walk, step: u32) {
        if step < walk.chunks {
            let chunk = walk.chunk(step);
            let (item, region) = (geometry.item(chunk.index, walk.head), chunk.region(walk.head, 0u32));
            smem.fetch_vectors(&self.decays, item, DECAYS, 1u32);
            self.vectors.fetch(smem, region, ARRIVING_LOG_DECAYS);
            self.output_grad.fetch(smem, region, OUTPUT_GRAD);
            self.saved.inverses.fetch(smem, Region::tile(item), INVERSE);
            smem.commit_copies();
        }
    }

    fn fetch_for_gradients(&self, smem: &SharedMemory, item: u32, region: Region) {
        self.saved.corrections.fetch(smem, Region::tile(item), CORRECTIONS);
        self.values.fetch(smem, region, VALUES);
        self.saved.states.fetch(smem, Region::tile(item), STATE);
    }
}

/// What a writer gets from the gradients of the end state and of the output.
#[cube]
fn written_grad(smem: &SharedMemory, #[comptime] writer: u32) -> Fragment {
    let mut scores = smem.product(plain(writer * TILE), transposed(R * TILE), 1u32);
    read(smem, &mut scores, writer * TILE, STATE_GRAD, OUTPUT_GRAD, 1u32, Triangle::Upper)
}

/// Takes the state's gradient through a chunk. It leaves the corrections' gradient, and returns the values'.
#[cube]
fn step_back(smem: &SharedMemory, state: &mut Sequence<Fragment>) -> Fragment {
    let unchained = written_grad(smem, B);
    let mut value_grad = written_grad(smem, K);
    state::start_outer(smem, state, R * TILE, OUTPUT_GRAD);
    let mut scores = smem.product(plain(K * TILE), transposed(A * TILE), 1u32);
    state::settle(smem, state);
    scores.keep(Triangle::StrictUpper);
    let scores = scores.operand();

    chain(smem, &unchained, plain(INVERSE), SPARE, CORRECTION_GRAD);
    smem.start_adding_registers(&mut value_grad, &scores, plain(CORRECTION_GRAD));
    state::start_outer(smem, state, A * TILE, CORRECTION_GRAD);
    smem.settle(&mut value_grad);
    state::settle(smem, state);
    value_grad
}

/// Writes every gradient, unless the launch only summarises.
#[cube(launch_unchecked)]
pub fn fused_backward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    mut vector_grads: Vectors,
    mut value_grad: Matrix,
) {
    let smem = SharedMemory::open(launch, BYTES);
    let walk = geometry.walk(0u32, true);
    let mut state = ends.begin(&smem, &geometry, walk, 1u32);
    inputs.fetch_for_scan(&smem, &geometry, walk, 0u32);
    let has_output = geometry.summarising == 0;

    for step in 0..walk.chunks {
        let chunk = walk.chunk(step);
        let region = chunk.region(walk.head, 0u32);
        smem.await_copies(2u32);
        let log_decays = inputs.vectors.w.take(&smem, region, ARRIVING_LOG_DECAYS);
        smem.rendezvous();
        if has_output {
            inputs.fetch_for_gradients(&smem, geometry.item(chunk.index, walk.head), region);
        }
        smem.commit_copies();
        let least_step = log_decays.least();
        smem.put_split(LOG_DECAYS, &log_decays);
        decay(&smem, &mut state, DECAYS);
        state::put(&smem, STATE_GRAD, &state);
        smem.await_copies(2u32);
        smem.barrier();
        scale_vectors(&smem, &checked_decays(&smem, &log_decay_sums(&smem), true, least_step));
        smem.await_copies(1u32);
        smem.barrier();

        let result = step_back(&smem, &mut state);
        if has_output {
            value_grad.emit(&smem, region, &result, SPARE);
            smem.await_copies(0u32);
            smem.barrier();

            // The gradients need every register.
            smem.put_exact(SPARE, state.index(0usize));
            let mut grads = Grads::new(&smem);
            grads.add_block(&smem, Rows::new(0.0f32), CARRIED);
            let mut w = grads.begin_log_decays(&smem);
            inputs.fetch_for_scan(&smem, &geometry, walk, step + 1);
            grads.write(&smem, &mut w, CARRIED, &mut vector_grads, region);
            state.index_mut(0usize).assign(&smem.exact(SPARE, 0u32));
        } else {
            smem.rendezvous();
            inputs.fetch_for_scan(&smem, &geometry, walk, step + 1);
        }
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}
