//! The gradients of one block of a chunk's queries and keys: first what passes through the states at
//! the ends of its interval, summed over a group's heads, and then what [`pairs`](super::pairs) found.

use cubecl::prelude::*;

use super::{
    interval::{Cursor, DECAY_BYTES, Decays},
    pairs::{Inputs, overlap_tile},
    partials,
};
use crate::{
    common::tile::{Fragment, Launch, Matrix, Rows, SharedMemory, TILE, VECTOR, plain, transposed},
    recurrence::tensor_core::{
        common::{
            geometry::{Chunk, Geometry, Place},
            plan::LINEAR_INTERVAL,
        },
        scalar_decay::gates::{Gates, READ, STRENGTH, UNTIL_END},
    },
};

const STAGES: u32 = 3;
const STAGE_BYTES: u32 = 4 * TILE;
const GATES: u32 = STAGES * STAGE_BYTES;
const GATE_BYTES: u32 = (STRENGTH + 1) * VECTOR + DECAY_BYTES;
pub const BYTES: u32 = GATES + STAGES * GATE_BYTES;

/// What the scans and [`pairs`](super::pairs) left.
#[derive(CubeType, CubeLaunch)]
pub struct Saved {
    pub states: Matrix,
    pub state_grads: Matrix,
    pub overlap_grads: Matrix,
}

#[derive(CubeType)]
struct Task {
    chunk: Chunk,
    place: Place,
    key_head: u32,
    key_block: u32,
    loads: Cursor,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Stage {
    values: u32,
    output_grad: u32,
    state: u32,
    state_grad: u32,
    gates: Gates,
    decays: Decays,
}

#[cube]
fn stage(slot: u32) -> Stage {
    let (first, gates) =
        (slot * STAGE_BYTES, Gates { address: GATES + slot * GATE_BYTES, delta: comptime![false] });
    Stage {
        values: first,
        output_grad: first + TILE,
        state: first + 2 * TILE,
        state_grad: first + 3 * TILE,
        gates,
        decays: Decays { address: gates.vector(STRENGTH + 1) },
    }
}

#[cube]
impl Task {
    /// Starts to load the next step, if there is one.
    fn fetch(&self, smem: &SharedMemory, geometry: &Geometry, inputs: &Inputs, saved: &Saved) {
        let step = self.loads.next(geometry);
        if step.exists {
            let stage = stage(step.slot);
            let tokens = self.chunk.region(step.head, step.block);
            let state = geometry.state_tile(
                geometry.item(self.place.interval, step.head),
                self.key_block,
                step.block,
            );
            inputs.values.fetch(smem, tokens, stage.values);
            inputs.output_grad.fetch(smem, tokens, stage.output_grad);
            saved.states.fetch(smem, state, stage.state);
            saved.state_grads.fetch(smem, state, stage.state_grad);
            stage.gates.fetch(
                smem,
                &inputs.gates,
                geometry.item(self.chunk.index, step.head),
                READ,
                STRENGTH,
            );
            stage.decays.fetch(smem, geometry, &inputs.gates, self.chunk.index, self.place, step.head);
        }
        smem.commit_copies();
    }

    /// Adds the overlaps with the keys of this chunk and those before it, and with the queries of
    /// this chunk and those after it.
    fn add_overlaps(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        inputs: &Inputs,
        saved: &Saved,
        query_grad: &mut Fragment,
        key_grad: &mut Fragment,
    ) {
        comptime![assert!(2 * (LINEAR_INTERVAL + 1) * TILE <= GATES)];
        let (own, writers, readers) = (self.chunk.index, self.place.before + 1, self.place.after + 1);
        smem.rendezvous();
        for distance in 0..writers {
            let (writer, tiles) = (geometry.chunk(own - distance), 2 * distance * TILE);
            saved.overlap_grads.fetch(
                smem,
                overlap_tile(geometry, writer.index, self.key_head, distance),
                tiles,
            );
            inputs.k.fetch(smem, writer.region(self.key_head, self.key_block), tiles + TILE);
        }
        for distance in 0..readers {
            let (reader, tiles) = (geometry.chunk(own + distance), 2 * (writers + distance) * TILE);
            saved.overlap_grads.fetch(smem, overlap_tile(geometry, own, self.key_head, distance), tiles);
            inputs.q.fetch(smem, reader.region(self.key_head, self.key_block), tiles + TILE);
        }
        smem.commit_copies();
        smem.await_copies(0u32);
        smem.barrier();
        for i in 0..writers {
            smem.add_product(query_grad, transposed(2 * i * TILE), plain((2 * i + 1) * TILE));
        }
        for i in writers..writers + readers {
            smem.add_product(key_grad, plain(2 * i * TILE), plain((2 * i + 1) * TILE));
        }
        smem.rendezvous();
    }
}

#[cube(launch_unchecked)]
pub fn keys(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    saved: Saved,
    mut q_grad: Matrix,
    mut k_grad: Matrix,
    partials: &mut [f32],
) {
    let smem = SharedMemory::open(launch, BYTES);
    let (chunk, key_head, key_block) = geometry.key_task(CUBE_POS as u32);
    let (place, region) = (geometry.place(chunk.index), chunk.region(key_head, key_block));
    let (task, length) = (
        Task { chunk, place, key_head, key_block, loads: Cursor::new(key_head, STAGES) },
        place.before + 1 + place.after,
    );

    let last = stage(comptime![STAGES - 1].runtime());
    inputs.q.fetch(&smem, region, last.values);
    inputs.k.fetch(&smem, region, last.output_grad);
    for _ in 0..comptime![STAGES - 1] {
        task.fetch(&smem, &geometry, &inputs, &saved);
    }
    smem.await_copies(comptime![STAGES - 2]);
    smem.rendezvous();
    let (queries, keys) = (smem.get(last.values), smem.get(last.output_grad));

    let mut query_grad = smem.filled(0.0f32);
    let mut key_grad = smem.filled(0.0f32);
    let mut read = Rows::new(0.0f32);
    let mut written = Rows::new(0.0f32);
    let mut carried = Rows::new(0.0f32);
    let cursor = Cursor::new(key_head, STAGES);
    for _ in 0..Cursor::steps(&geometry) {
        let step = cursor.next(&geometry);
        let stage = stage(step.slot);
        smem.await_copies(comptime![STAGES - 2]);
        smem.barrier();
        let mut from_start = smem.start_product(plain(stage.output_grad), plain(stage.state), 1u32);
        let mut from_end = smem.start_product(plain(stage.values), plain(stage.state_grad), 1u32);
        task.fetch(&smem, &geometry, &inputs, &saved);
        let (gates, decays) = (stage.gates, stage.decays);
        let since_start = gates.rows(&smem, READ) * Rows::new(decays.across(&smem, 0u32, place.before));
        let until_end =
            gates.rows(&smem, UNTIL_END) * Rows::new(decays.across(&smem, place.before + 1, length));
        smem.settle(&mut from_start);
        smem.settle(&mut from_end);
        read += from_start.row_dots(&queries) * since_start;
        query_grad.add_scaled(&from_start, since_start);
        written += from_end.row_dots(&keys) * until_end;
        key_grad.add_scaled(&from_end, until_end * gates.rows(&smem, STRENGTH));

        // The interval's chunks all have both states, so they take turns at what passes between those.
        let has_turn = (step.member % LINEAR_INTERVAL).min(length - 1) == place.before;
        if has_turn {
            let whole_decay = Rows::new(decays.across(&smem, 0u32, length));
            carried += smem.get(stage.state).row_dots(&smem.get(stage.state_grad)) * whole_decay;
        }
        if step.ends_head {
            let first = partials::of_key_block(&geometry, geometry.item(chunk.index, step.head), key_block);
            smem.emit_row_sums(read, partials, first + partials::READ);
            smem.emit_row_sums(written, partials, first + partials::WRITTEN);
            if has_turn {
                let item = geometry.item(place.interval, step.head);
                smem.emit_row_sums(carried, partials, partials::carried(&geometry, item) + key_block);
            }
            read = Rows::new(0.0f32);
            written = Rows::new(0.0f32);
            carried = Rows::new(0.0f32);
        }
    }
    task.add_overlaps(&smem, &geometry, &inputs, &saved, &mut query_grad, &mut key_grad);
    q_grad.emit(&smem, region, &query_grad, 0u32);
    k_grad.emit(&smem, region, &key_grad, TILE);
}
