//! Prepares each chunk as the forward scan comes to it.

use cubecl::prelude::*;

use super::Saved;
use crate::kernels::{
    chunked::{
        geometry::{Geometry, Walk},
        state::{self, Ends},
        vector_decay::{
            scan::{chain, decay, read},
            vectors::{A, B, K, LOG_DECAYS, R, VECTORS_END, Vectors, log_decay_sums, scale_vectors},
        },
    },
    tile::{
        Format, Fragment, Launch, Matrix, Region, SYSTEM_BYTES, Space, TILE, Triangle, VECTOR, emit_rows,
        plain, transposed,
    },
};

const STATE: u32 = VECTORS_END;
const VALUES: u32 = STATE + TILE;
/// The scaled `b` moves here, so that all of the next chunk can load during the inversion.
const KEPT_B: u32 = VALUES + TILE;
const INVERSE: u32 = KEPT_B + TILE;
const CORRECTIONS: u32 = INVERSE + TILE;
const ARRIVING_LOG_DECAYS: u32 = CORRECTIONS + TILE;
const DECAYS: u32 = ARRIVING_LOG_DECAYS + 2 * TILE;
pub const BYTES: u32 = DECAYS + VECTOR;
/// The decays and the state's operand are used up before the inversion.
const SPARE: u32 = LOG_DECAYS;
const _: () = assert!(SPARE + SYSTEM_BYTES <= VALUES);

#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub vectors: Vectors,
    pub values: Matrix,
}

#[cube]
impl Inputs {
    /// Starts three groups of copies, in the order in which a step needs them, if the walk has that step.
    fn fetch(&self, space: &Space, walk: Walk, step: u32) {
        if step < walk.chunks {
            let chunk = walk.chunk(step);
            self.vectors.fetch(space, chunk.region(walk.head, 0u32), ARRIVING_LOG_DECAYS);
            self.values.fetch(space, chunk.region(walk.head, walk.value_block), VALUES);
            space.commit_copies();
        }
    }
}

/// What a reader gets from the start state, and from the values.
#[cube]
fn read_values(space: &Space, #[comptime] reader: u32, #[comptime] triangle: Triangle) -> Fragment {
    let mut scores = space.product(plain(reader * TILE), transposed(K * TILE), 1u32);
    read(space, &mut scores, reader * TILE, STATE, VALUES, 1u32, triangle)
}

/// Writes the output and the final state. If `save` is 1, it fills `saved` and `saved_decays`.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn fused_forward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    save: u32,
    mut output: Matrix,
    mut saved: Saved,
    saved_decays: &mut [f32],
) {
    let space = Space::open(launch, BYTES);
    let walk = geometry.walk(0u32, false);
    let mut state = ends.begin(&space, &geometry, walk, 1u32);
    inputs.fetch(&space, walk, 0u32);
    let has_output = geometry.summarising == 0;

    for step in 0..walk.chunks {
        let chunk = walk.chunk(step);
        let (item, region) = (geometry.item(chunk.index, walk.head), chunk.region(walk.head, 0u32));
        state::put(&space, STATE, &state);
        space.await_copies(2u32);
        space.put_split(LOG_DECAYS, &inputs.vectors.w.take(&space, region, ARRIVING_LOG_DECAYS));
        space.await_copies(1u32);
        space.barrier();
        if save == 1 {
            saved.states.store(&space, Region::tile(item), STATE);
        }
        let decays = log_decay_sums(&space).exp(&space, 1i32);
        space.set_last_row(DECAYS, &decays);
        scale_vectors(&space, &decays);
        space.put(KEPT_B, &space.get(B * TILE));
        space.await_copies(0u32);
        space.barrier();

        let corrections = read_values(&space, A, Triangle::StrictLower);
        let mut result = space.filled(0.0f32);
        let mut scores = result.operand();
        if has_output {
            result.assign(&read_values(&space, R, Triangle::Lower));
            let mut overlaps = space.product(plain(R * TILE), transposed(B * TILE), 1u32);
            overlaps.keep(Triangle::Lower);
            scores.set(&overlaps, Format::Bf16);
        }
        state::start_outer(&space, &mut state, K * TILE, VALUES);
        let mut overlaps = space.product(plain(B * TILE), transposed(A * TILE), 1u32);
        state::settle(&space, &mut state);
        space.rendezvous();
        inputs.fetch(&space, walk, step + 1);

        overlaps.keep(Triangle::StrictUpper);
        space.invert(&overlaps, SPARE, INVERSE);
        chain(&space, &corrections, transposed(INVERSE), SPARE, CORRECTIONS);
        space.start_adding_registers(&mut result, &scores, plain(CORRECTIONS));
        state::start_outer(&space, &mut state, KEPT_B, CORRECTIONS);
        if save == 1 {
            saved.inverses.store(&space, Region::tile(item), INVERSE);
            saved.corrections.store(&space, Region::tile(item), CORRECTIONS);
            emit_rows(space.rows(DECAYS), saved_decays, item);
        }
        space.settle(&mut result);
        state::settle(&space, &mut state);
        if has_output {
            output.emit(&space, region, &result, SPARE);
        }
        decay(&space, &mut state, DECAYS);
    }
    ends.finish(&space, &geometry, walk, &state, 0.0f32);
}
