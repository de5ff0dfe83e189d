//! Cuts long sequences into segments that are swept side by side, when whole ones would leave most of
//! the device idle.
//!
//! A segment takes a state `M` to `T M + Z`. The columns of a state are independent, so one sweep finds
//! both: it starts from `[0 | I]` with zeros for the extra values, and ends with the summary `[Z | T]`.
//! The summaries give each segment's start state in turn, and a second sweep does the usual work.

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use cubecl::prelude::*;

use super::{Packed, Recurrence, Sweep, layout::*, state::LANES};
use crate::{
    common::{
        Sequences, Spec,
        gpu::{
            baseline::Launch,
            chunks::{Chunking, Chunks},
            cube::{check_fits, empty, is_nvidia},
        },
    },
    recurrence::Problem,
};

/// Cutting about triples the work. It pays only if summarising whole sequences would launch at most this many
/// cubes for each core, and the longest sequence has at least [`FEWEST_SEGMENTS`].
const IDLE_CUBES: usize = 2;
const FEWEST_SEGMENTS: usize = 4;
/// The target number of cubes for each core, after cutting.
const BUSY_CUBES: usize = 32;
const SHORTEST_SEGMENT: usize = 4 * CHUNK;
/// One unit for each row of the largest state.
const JOINING_UNITS: usize = 256;

#[derive(Debug)]
pub struct Segments {
    /// Maps each sequence to its segments, by treating a segment as a chunk.
    owners: Chunking,
    /// The segments as sequences. Their chunks are those of the whole sequences.
    chunking: Chunking,
    summaries: Spec,
}

impl Segments {
    /// `None` if cutting would gain nothing, or would need more than a buffer holds.
    pub fn plan(problem: &Problem, device: &CubeDevice) -> Option<Self> {
        let Problem { sequences, value_heads, key_size, value_size, .. } = problem;
        let quads = value_size.div_ceil(4) + key_size.div_ceil(4);
        let longest = sequences.longest();
        let (work, cores) = (sequences.tokens() * value_heads * quads.div_ceil(LANES), cores(device));
        let length = (work / (BUSY_CUBES * cores)).max(SHORTEST_SEGMENT).next_multiple_of(CHUNK);
        if work > IDLE_CUBES * cores * longest || longest.div_ceil(length) < FEWEST_SEGMENTS {
            return None;
        }
        let spans = sequences.spans().flat_map(|span| {
            let starts = (span.start..span.end.max(span.start + 1)).step_by(length);
            starts.map(move |start| start..span.end.min(start + length))
        });
        let segments = Sequences::packed(sequences.batch, sequences.time, spans.collect());
        let summaries = Spec::new([segments.count(), *value_heads, *key_size, 4 * quads], DType::F32);
        check_fits(device, "the summaries", &summaries, 1).ok()?;
        let owners = Chunking::new(sequences, length, device).ok()?;
        Some(Self { owners, chunking: Chunking::new(&segments, CHUNK, device).ok()?, summaries })
    }

    /// Computes the sweep `whole`, with its segments in parallel.
    pub(super) fn sweep(&self, plan: &Recurrence, packed: &Packed, whole: Sweep) {
        let Problem { sequences, value_heads, key_size, .. } = &plan.problem;
        let (chunks, summaries) =
            (&self.chunking.upload(whole.inputs), &empty(whole.inputs, &self.summaries));
        plan.sweep(
            packed,
            Sweep { chunks, states: summaries, has_state: false, outputs: None, trace: None, ..whole },
        );

        let shape = [self.owners.count(), *value_heads, *key_size, plan.padded_values()];
        let starts = &empty(summaries, &Spec::new(shape, DType::F32));
        let cubes = sequences.count() * value_heads * plan.padded_values() / 4;
        let launch = Launch::new(starts, cubes, JOINING_UNITS, JOINING_UNITS * QUAD_BYTES);
        assert!(*key_size <= JOINING_UNITS);
        // SAFETY: `owners` numbers the segments, for each of which `summaries` and `starts` have a state.
        unsafe {
            join_segments::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                self.owners.upload(starts).bind(&launch),
                launch.bind(summaries),
                launch.bind(whole.states),
                launch.bind(starts),
                plan.sizes(packed.backward),
                whole.has_state.into(),
                packed.backward.into(),
            );
        }
        plan.sweep(packed, Sweep { chunks, states: starts, has_state: true, ..whole });
    }
}

/// wgpu does not say how many cores a device has, and guessing too many would slow it down.
fn cores(device: &CubeDevice) -> usize {
    let client = device.client();
    let guess = if is_nvidia(&client) { 64 } else { 16 };
    client.properties().hardware.num_streaming_multiprocessors.map_or(guess, |count| count as usize)
}

/// Fills `starts` with the state that enters each segment. `states` holds each sequence's start state
/// if `has_state` is set, and receives the final one. A cube takes one quad of columns.
#[cube(launch_unchecked)]
fn join_segments(
    owners: &Chunks,
    summaries: &[Quad],
    states: &mut [Quad],
    starts: &mut [Quad],
    sizes: &Sizes,
    has_state: u32,
    backward: u32,
) {
    let (task, quad) = (CUBE_POS / sizes.value_quads, CUBE_POS % sizes.value_quads);
    let (sequence, head) = (task / sizes.heads, task % sizes.heads);
    if sequence >= owners.sequences {
        terminate!();
    }
    let span = owners.span(sequence);
    let count = owners.chunks_in(&span);
    let row = UNIT_POS as usize;
    let is_live = row < sizes.key_size;
    let key_quads = sizes.key_size.div_ceil(4);
    let own = (task * sizes.key_size + row) * sizes.value_quads + quad;

    let mut entering = Shared::<[Quad]>::new_slice(JOINING_UNITS);
    let mut state = Quad::new(0.0f32);
    if is_live && has_state != 0 {
        state = states[own];
    }
    for step in 0..count {
        entering[row] = state;
        sync_cube();
        if is_live {
            let segment = span.first_chunk + select(backward != 0, count - 1 - step, step);
            let segment_row = (segment * sizes.heads + head) * sizes.key_size + row;
            starts[segment_row * sizes.value_quads + quad] = state;
            let summary = segment_row * (sizes.value_quads + key_quads);
            state = summaries[summary + quad];
            for key_quad in 0..key_quads {
                let transition = summaries[summary + sizes.value_quads + key_quad];
                #[unroll]
                for i in 0..4usize {
                    state = add_scaled(state, transition.extract(i), entering[4 * key_quad + i]);
                }
            }
        }
        sync_cube();
    }
    if is_live {
        states[own] = state;
    }
}
