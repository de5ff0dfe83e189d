//! The gradients that pass between the tokens of an interval, without a saved state between them.
//!
//! A cube takes the writers of one chunk, in its rows, and the readers of that chunk or a later one.
//! A group's heads share their overlaps, so their gradients are added up before any product with a key.

use cubecl::prelude::*;

use super::{
    interval::{Cursor, DECAY_BYTES, Decays, Step},
    partials::{self, CROSSING, SKIP},
};
use crate::{
    common::tile::{
        Fragment, Launch, Matrix, Region, Rows, SharedMemory, TILE, VECTOR, Words, plain, transposed,
    },
    recurrence::tensor_core::{
        common::{
            geometry::{Chunk, Geometry, Place},
            plan::LINEAR_INTERVAL,
        },
        scalar_decay::{
            gates::{self, Gates, READ, STRENGTH, UNTIL_END},
            step::crossing,
        },
    },
};

const STAGES: u32 = 4;
/// What each pair of one chunk's tokens adds to the loss.
const PAIRS: u32 = STAGES * 2 * TILE;
const GATES: u32 = PAIRS + TILE;
const GATE_BYTES: u32 = gates::vectors(false) * VECTOR + DECAY_BYTES;
pub const BYTES: u32 = GATES + STAGES * GATE_BYTES;

/// What both gradient kernels read.
#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub q: Matrix,
    pub k: Matrix,
    pub values: Matrix,
    pub output_grad: Matrix,
    pub gates: Box<[Words]>,
}

/// The tile with the gradient of a chunk's keys' overlaps with the queries `distance` chunks on.
#[cube]
pub fn overlap_tile(geometry: &Geometry, writer: u32, key_head: u32, distance: u32) -> Region {
    Region::tile((writer * geometry.key_heads + key_head) * LINEAR_INTERVAL + distance)
}

#[derive(CubeType)]
struct Task {
    writer: Chunk,
    reader: Chunk,
    /// The writer's.
    place: Place,
    distance: u32,
    key_head: u32,
    loads: Cursor,
    steps: Cursor,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Stage {
    values: u32,
    output_grad: u32,
    /// The reader's [`READ`], and the writer's other vectors.
    gates: Gates,
    decays: Decays,
}

#[cube]
fn stage(slot: u32) -> Stage {
    let gates = Gates { address: GATES + slot * GATE_BYTES, delta: comptime![false] };
    let decays = Decays { address: gates.vector(comptime![gates::vectors(false)]) };
    Stage { values: slot * 2 * TILE, output_grad: (slot * 2 + 1) * TILE, gates, decays }
}

#[cube]
impl Task {
    /// Starts to load the next step, if there is one.
    fn fetch(&self, smem: &SharedMemory, geometry: &Geometry, inputs: &Inputs, #[comptime] within: bool) {
        let step = self.loads.next(geometry);
        if step.exists {
            let stage = stage(step.slot);
            inputs.values.fetch(smem, self.writer.region(step.head, step.block), stage.values);
            inputs.output_grad.fetch(smem, self.reader.region(step.head, step.block), stage.output_grad);
            let writer = geometry.item(self.writer.index, step.head);
            if within {
                stage.gates.fetch_all(smem, &inputs.gates, writer);
            } else {
                stage.gates.fetch(
                    smem,
                    &inputs.gates,
                    geometry.item(self.reader.index, step.head),
                    READ,
                    READ,
                );
                stage.gates.fetch(smem, &inputs.gates, writer, UNTIL_END, STRENGTH);
                stage.decays.fetch(smem, geometry, &inputs.gates, self.writer.index, self.place, step.head);
            }
        }
        smem.commit_copies();
    }

    /// Waits for the next step's loads.
    fn next_stage(&self, smem: &SharedMemory, geometry: &Geometry) -> (Step, Stage) {
        let step = self.steps.next(geometry);
        let stage = stage(step.slot);
        smem.await_copies(comptime![STAGES - 2]);
        smem.barrier();
        (step, stage)
    }

    /// Returns the overlaps of keys and queries and their transpose, and starts to load the first steps.
    fn open(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        inputs: &Inputs,
        #[comptime] within: bool,
    ) -> (Fragment, Fragment) {
        let last = stage(comptime![STAGES - 1].runtime());
        let (keys, queries) = (last.values, last.output_grad);
        let mut by_writer = smem.filled(0.0f32);
        let mut by_reader = smem.filled(0.0f32);
        for _ in 0..comptime![STAGES - 1] {
            self.fetch(smem, geometry, inputs, within);
        }
        for block in 0..geometry.key_blocks {
            inputs.k.fetch(smem, self.writer.region(self.key_head, block), keys);
            inputs.q.fetch(smem, self.reader.region(self.key_head, block), queries);
            smem.commit_copies();
            smem.await_copies(0u32);
            smem.barrier();
            smem.add_product(&mut by_writer, plain(keys), transposed(queries));
            if comptime![!within] {
                smem.add_product(&mut by_reader, plain(queries), transposed(keys));
            }
            smem.rendezvous();
        }
        (by_writer, by_reader)
    }

    /// The gradient of the overlaps within one chunk.
    fn within(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        inputs: &Inputs,
        has_skip: bool,
        partials: &mut [f32],
    ) -> Fragment {
        let (overlaps, _) = self.open(smem, geometry, inputs, true);
        let mut grad = smem.filled(0.0f32);
        let mut written = Rows::new(0.0f32);
        let mut crossed = Rows::new(0.0f32);
        let mut skipped = Rows::new(0.0f32);
        for _ in 0..Cursor::steps(geometry) {
            let (step, stage) = self.next_stage(smem, geometry);
            let decays = stage.gates.pair_decays(smem, Rows::new(1.0f32));
            let strength = stage.gates.rows(smem, STRENGTH);
            let mut pairs = smem.start_product(plain(stage.values), transposed(stage.output_grad), 1u32);
            let decays = decays.expand(smem, true);
            self.fetch(smem, geometry, inputs, true);
            smem.settle(&mut pairs);
            if has_skip {
                skipped += pairs.diagonal();
            }
            pairs.multiply(&decays);
            written += pairs.row_dots(&overlaps);
            pairs.scale_rows(strength);
            grad.add(&pairs);
            pairs.multiply(&overlaps);
            smem.put(PAIRS, &pairs);
            smem.barrier();
            crossed += crossing(smem, PAIRS);
            if step.ends_head {
                let first = partials::first(geometry, geometry.item(self.writer.index, step.head));
                smem.emit_row_sums(written, partials, first + self.place.before);
                smem.emit_row_sums(crossed, partials, first + CROSSING);
                smem.emit_row_sums(skipped, partials, first + SKIP);
                written = Rows::new(0.0f32);
                crossed = Rows::new(0.0f32);
                skipped = Rows::new(0.0f32);
            }
        }
        grad
    }

    /// The gradient of the overlaps between two chunks, whose decays are a row's times a column's.
    /// A second product, transposed, is cheaper than adding up columns across the warps.
    fn between(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        inputs: &Inputs,
        partials: &mut [f32],
    ) -> Fragment {
        let (writer_overlaps, reader_overlaps) = self.open(smem, geometry, inputs, false);
        let (writer, reader) = (self.place.before, self.place.before + self.distance);
        let mut grad = smem.filled(0.0f32);
        let mut written = Rows::new(0.0f32);
        let mut read = Rows::new(0.0f32);
        for _ in 0..Cursor::steps(geometry) {
            let (step, stage) = self.next_stage(smem, geometry);
            let mut by_writer = smem.start_product(plain(stage.values), transposed(stage.output_grad), 1u32);
            let mut by_reader = smem.start_product(plain(stage.output_grad), transposed(stage.values), 1u32);
            self.fetch(smem, geometry, inputs, false);
            let (gates, gap) = (stage.gates, Rows::new(stage.decays.across(smem, writer + 1, reader)));
            let mut kept = smem.columns(gates.vector(STRENGTH));
            kept.multiply(&smem.columns(gates.vector(UNTIL_END)));
            smem.settle(&mut by_writer);
            smem.settle(&mut by_reader);
            by_reader.scale_columns(&kept);
            read += by_reader.row_dots(&reader_overlaps) * gates.rows(smem, READ) * gap;
            let until_reader = gates.rows(smem, UNTIL_END) * gap;
            gates.scale_columns(smem, &mut by_writer, READ);
            written += by_writer.row_dots(&writer_overlaps) * until_reader;
            grad.add_scaled(&by_writer, until_reader * gates.rows(smem, STRENGTH));
            if step.ends_head {
                let writer_first = partials::first(geometry, geometry.item(self.writer.index, step.head));
                let reader_first = partials::first(geometry, geometry.item(self.reader.index, step.head));
                smem.emit_row_sums(written, partials, writer_first + reader);
                smem.emit_row_sums(read, partials, reader_first + writer);
                written = Rows::new(0.0f32);
                read = Rows::new(0.0f32);
            }
        }
        grad
    }
}

#[cube(launch_unchecked)]
pub fn pairs(
    launch: Launch,
    geometry: Geometry,
    inputs: Inputs,
    has_skip: u32,
    mut overlap_grads: Matrix,
    partials: &mut [f32],
) {
    let smem = SharedMemory::open(launch, BYTES);
    let (head_of_chunk, distance) = (CUBE_POS as u32 / LINEAR_INTERVAL, CUBE_POS as u32 % LINEAR_INTERVAL);
    let (writer, key_head) = (head_of_chunk / geometry.key_heads, head_of_chunk % geometry.key_heads);
    let place = geometry.place(writer);
    if distance <= place.after {
        let task = Task {
            writer: geometry.own_chunk(writer),
            reader: geometry.chunk(writer + distance),
            place,
            distance,
            key_head,
            loads: Cursor::new(key_head, STAGES),
            steps: Cursor::new(key_head, STAGES),
        };
        let mut grad = smem.filled(0.0f32);
        if distance == 0 {
            grad.assign(&task.within(&smem, &geometry, &inputs, has_skip == 1, partials));
        } else {
            grad.assign(&task.between(&smem, &geometry, &inputs, partials));
        }
        smem.rendezvous();
        overlap_grads.emit(&smem, overlap_tile(&geometry, writer, key_head, distance), &grad, PAIRS);
    }
}
