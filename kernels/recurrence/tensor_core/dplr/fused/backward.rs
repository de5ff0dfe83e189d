//! Takes each chunk's gradients as the backward scan comes to it, so that those of the states and of
//! the corrections never leave the cube.

use cubecl::prelude::*;

use super::Saved;
use crate::kernels::{
    chunked::{
        geometry::{Geometry, Walk},
        state::{self, Ends},
        vector_decay::{
            gradients::{
                CORRECTION_GRAD, CORRECTIONS, Grads, OUTPUT_GRAD, STATE, STATE_GRAD, TILES_END, VALUES,
            },
            scan::{chain, decay, read},
            vectors::{A, B, K, LOG_DECAYS, R, Vectors, log_decay_sums, scale_vectors},
        },
    },
    tile::{Fragment, Launch, Matrix, Region, Rows, Space, TILE, Triangle, VECTOR, Words, plain, transposed},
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
    fn fetch_for_scan(&self, space: &Space, geometry: &Geometry, walk: Walk, step: u32) {
        if step < walk.chunks {
            let chunk = walk.chunk(step);
            let (item, region) = (geometry.item(chunk.index, walk.head), chunk.region(walk.head, 0u32));
            space.fetch_vectors(&self.decays, item, DECAYS, 1u32);
            self.vectors.fetch(space, region, ARRIVING_LOG_DECAYS);
            self.output_grad.fetch(space, region, OUTPUT_GRAD);
            self.saved.inverses.fetch(space, Region::tile(item), INVERSE);
            space.commit_copies();
        }
    }

    fn fetch_for_gradients(&self, space: &Space, item: u32, region: Region) {
        self.saved.corrections.fetch(space, Region::tile(item), CORRECTIONS);
        self.values.fetch(space, region, VALUES);
        self.saved.states.fetch(space, Region::tile(item), STATE);
    }
}

/// What a writer gets from the gradients of the end state and of the output.
#[cube]
fn written_grad(space: &Space, #[comptime] writer: u32) -> Fragment {
    let mut scores = space.product(plain(writer * TILE), transposed(R * TILE), 1u32);
    read(space, &mut scores, writer * TILE, STATE_GRAD, OUTPUT_GRAD, 1u32, Triangle::Upper)
}

/// Takes the state's gradient through a chunk. It leaves the corrections' gradient, and returns the values'.
#[cube]
fn step_back(space: &Space, state: &mut Sequence<Fragment>) -> Fragment {
    let unchained = written_grad(space, B);
    let mut value_grad = written_grad(space, K);
    state::start_outer(space, state, R * TILE, OUTPUT_GRAD);
    let mut scores = space.product(plain(K * TILE), transposed(A * TILE), 1u32);
    state::settle(space, state);
    scores.keep(Triangle::StrictUpper);
    let scores = scores.operand();

    chain(space, &unchained, plain(INVERSE), SPARE, CORRECTION_GRAD);
    space.start_adding_registers(&mut value_grad, &scores, plain(CORRECTION_GRAD));
    state::start_outer(space, state, A * TILE, CORRECTION_GRAD);
    space.settle(&mut value_grad);
    state::settle(space, state);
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
    let space = Space::open(launch, BYTES);
    let walk = geometry.walk(0u32, true);
    let mut state = ends.begin(&space, &geometry, walk, 1u32);
    inputs.fetch_for_scan(&space, &geometry, walk, 0u32);
    let has_output = geometry.summarising == 0;

    for step in 0..walk.chunks {
        let chunk = walk.chunk(step);
        let region = chunk.region(walk.head, 0u32);
        space.await_copies(2u32);
        let log_decays = inputs.vectors.w.take(&space, region, ARRIVING_LOG_DECAYS);
        space.rendezvous();
        if has_output {
            inputs.fetch_for_gradients(&space, geometry.item(chunk.index, walk.head), region);
        }
        space.commit_copies();
        space.put_split(LOG_DECAYS, &log_decays);
        decay(&space, &mut state, DECAYS);
        state::put(&space, STATE_GRAD, &state);
        space.await_copies(2u32);
        space.barrier();
        scale_vectors(&space, &log_decay_sums(&space).exp(&space, 1i32));
        space.await_copies(1u32);
        space.barrier();

        let result = step_back(&space, &mut state);
        if has_output {
            value_grad.emit(&space, region, &result, SPARE);
            space.await_copies(0u32);
            space.barrier();

            // The gradients need every register.
            space.put_exact(SPARE, state.index(0usize));
            let mut grads = Grads::new(&space);
            grads.add_block(&space, Rows::new(0.0f32), CARRIED);
            let mut w = grads.begin_log_decays(&space);
            inputs.fetch_for_scan(&space, &geometry, walk, step + 1);
            grads.write(&space, &mut w, CARRIED, &mut vector_grads, region);
            state.index_mut(0usize).assign(&space.exact(SPARE, 0u32));
        } else {
            space.rendezvous();
            inputs.fetch_for_scan(&space, &geometry, walk, step + 1);
        }
    }
    ends.finish(&space, &geometry, walk, &state, 0.0f32);
}
