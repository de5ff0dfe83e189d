//! Prepares each chunk as the forward scan comes to it.

use cubecl::prelude::*;

use super::Saved;
use crate::{
    common::tile::{
        Format, Fragment, Launch, Matrix, Region, SYSTEM_BYTES, SharedMemory, TILE, Triangle, VECTOR,
        emit_rows, plain, transposed,
    },
    recurrence::tensor_core::{
        common::{
            geometry::{Geometry, Walk},
            state::{self, Ends},
        },
        dplr::{
            scan::{chain, decay, read},
            steep::checked_decays,
            vectors::{A, B, K, LOG_DECAYS, R, VECTORS_END, Vectors, log_decay_sums, scale_vectors},
        },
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
    fn fetch(&self, smem: &SharedMemory, walk: Walk, step: u32) {
        if step < walk.chunks {
            let chunk = walk.chunk(step);
            self.vectors.fetch(smem, chunk.region(walk.head, 0u32), ARRIVING_LOG_DECAYS);
            self.values.fetch(smem, chunk.region(walk.head, walk.value_block), VALUES);
            smem.commit_copies();
        }
    }
}

/// What a reader gets from the start state, and from the values.
#[cube]
fn read_values(smem: &SharedMemory, #[comptime] reader: u32, #[comptime] triangle: Triangle) -> Fragment {
    let mut scores = smem.product(plain(reader * TILE), transposed(K * TILE), 1u32);
    read(smem, &mut scores, reader * TILE, STATE, VALUES, 1u32, triangle)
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
    let smem = SharedMemory::open(launch, BYTES);
    let walk = geometry.walk(0u32, false);
    let mut state = ends.begin(&smem, &geometry, walk, 1u32);
    inputs.fetch(&smem, walk, 0u32);
    let has_output = geometry.summarising == 0;

    for step in 0..walk.chunks {
        let chunk = walk.chunk(step);
        let (item, region) = (geometry.item(chunk.index, walk.head), chunk.region(walk.head, 0u32));
        state::put(&smem, STATE, &state);
        smem.await_copies(2u32);
        let log_decays = inputs.vectors.w.take(&smem, region, ARRIVING_LOG_DECAYS);
        let least_step = log_decays.least();
        smem.put_split(LOG_DECAYS, &log_decays);
        smem.await_copies(1u32);
        smem.barrier();
        if save == 1 {
            saved.states.store(&smem, Region::tile(item), STATE);
        }
        let decays = checked_decays(&smem, &log_decay_sums(&smem), true, least_step);
        smem.set_last_row(DECAYS, &decays);
        scale_vectors(&smem, &decays);
        smem.put(KEPT_B, &smem.get(B * TILE));
        smem.await_copies(0u32);
        smem.barrier();

        let corrections = read_values(&smem, A, Triangle::StrictLower);
        let mut result = smem.filled(0.0f32);
        let mut scores = result.operand();
        if has_output {
            result.assign(&read_values(&smem, R, Triangle::Lower));
            let mut overlaps = smem.product(plain(R * TILE), transposed(B * TILE), 1u32);
            overlaps.keep(Triangle::Lower);
            scores.set(&overlaps, Format::Bf16);
        }
        state::start_outer(&smem, &mut state, K * TILE, VALUES);
        let mut overlaps = smem.product(plain(B * TILE), transposed(A * TILE), 1u32);
        state::settle(&smem, &mut state);
        smem.rendezvous();
        inputs.fetch(&smem, walk, step + 1);

        overlaps.keep(Triangle::StrictUpper);
        smem.invert(&overlaps, SPARE, INVERSE);
        chain(&smem, &corrections, transposed(INVERSE), SPARE, CORRECTIONS);
        smem.start_adding_registers(&mut result, &scores, plain(CORRECTIONS));
        state::start_outer(&smem, &mut state, KEPT_B, CORRECTIONS);
        if save == 1 {
            saved.inverses.store(&smem, Region::tile(item), INVERSE);
            saved.corrections.store(&smem, Region::tile(item), CORRECTIONS);
            emit_rows(smem.rows(DECAYS), saved_decays, item);
        }
        smem.settle(&mut result);
        state::settle(&smem, &mut state);
        if has_output {
            output.emit(&smem, region, &result, SPARE);
        }
        decay(&smem, &mut state, DECAYS);
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}
