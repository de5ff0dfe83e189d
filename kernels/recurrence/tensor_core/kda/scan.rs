//! The two kernels that walk a sequence's chunks: forwards with the state, and backwards with its gradient.
//!
//! A fragment's rows are values, so each result is the next product's left operand as it lies in the registers.
//! Two whole chunks would leave an SM room for one cube only. So a step has two halves with operands of their
//! own, and each half's operands load while the other half is computed.

use cubecl::prelude::*;

use super::prepared::{
    DECAYED, DECAYS, INVERSE, KEYS, QUERIES, READ, RECALL, SCORES, STRENGTH, Tiles, WRITERS, decayed_tile,
    fetch_gates, gate_bytes, pair_tile,
};
use crate::{
    common::tile::{Columns, Fragment, Launch, Matrix, SharedMemory, TILE, VECTOR, Words, plain, transposed},
    recurrence::tensor_core::common::{
        geometry::{Geometry, Walk},
        state::{self, Ends},
    },
};

/// In the backward, the output's gradient.
const VALUES: u32 = 0;
const INVERSE_TILE: u32 = TILE;
const SCORES_TILE: u32 = 2 * TILE;
/// Through which each warp saves its own rows.
const STAGING: u32 = 3 * TILE;
/// The output or the values' gradient, transposed back.
const RESULT: u32 = 4 * TILE;
const DECAYED_TILES: u32 = 5 * TILE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub key_blocks: u32,
    /// Whether the scan only finds what each segment does to a state.
    pub is_summary: bool,
}

impl Layout {
    fn decayed(self, vector: u32) -> u32 {
        DECAYED_TILES + vector * self.key_blocks * TILE
    }

    /// Both halves read the gates, so this step's lie beside the next one's.
    pub fn bytes(self) -> u32 {
        self.decayed(DECAYED) + 2 * gate_bytes(self.key_blocks)
    }
}

#[cube]
fn decayed(#[comptime] vector: u32, #[comptime] block: u32, #[comptime] layout: Layout) -> u32 {
    comptime![layout.decayed(vector) + block * TILE].runtime()
}

#[cube]
fn gates_address(step: u32, #[comptime] layout: Layout) -> u32 {
    comptime![layout.decayed(DECAYED)] + step % 2 * comptime![gate_bytes(layout.key_blocks)]
}

#[cube]
fn gate(smem: &SharedMemory, step: u32, vector: u32, #[comptime] layout: Layout) -> Columns {
    smem.columns(gates_address(step, layout) + vector * VECTOR)
}

/// What every scan reads. A backward's `values` are the output's gradient.
#[derive(CubeType, CubeLaunch)]
pub struct Inputs {
    pub values: Matrix,
    pub gates: Box<[Words]>,
    pub tiles: Tiles,
    #[cube(comptime)]
    pub layout: Layout,
}

#[cube]
impl Inputs {
    fn fetch_decayed(&self, smem: &SharedMemory, geometry: &Geometry, item: u32, #[comptime] vector: u32) {
        let layout = comptime![self.layout];
        #[unroll]
        for block in 0..layout.key_blocks {
            let region = decayed_tile(geometry, item, vector, block);
            self.tiles.decayed.fetch(smem, region, decayed(vector, block, layout));
        }
    }

    /// Starts to load the operands of a step's first or second half, if the walk has that step.
    fn fetch(
        &self,
        smem: &SharedMemory,
        geometry: &Geometry,
        walk: Walk,
        step: u32,
        #[comptime] is_first: bool,
    ) {
        let layout = comptime![self.layout];
        let has_queries = comptime![walk.backwards || !layout.is_summary];
        if step < walk.chunks {
            let chunk = walk.chunk(step);
            let item = geometry.item(chunk.index, walk.head);
            // The forward reads the state and then writes it. The backward retraces that.
            if comptime![is_first != walk.backwards] {
                self.fetch_decayed(smem, geometry, item, KEYS);
                if has_queries {
                    self.fetch_decayed(smem, geometry, item, QUERIES);
                }
            } else {
                self.fetch_decayed(smem, geometry, item, WRITERS);
                if has_queries {
                    self.tiles.pairs.fetch(smem, pair_tile(item, SCORES), SCORES_TILE);
                }
            }
            if is_first {
                fetch_gates(smem, &self.gates, item, gates_address(step, layout), layout.key_blocks);
                self.values.fetch(smem, chunk.region(walk.head, walk.value_block), VALUES);
            } else {
                self.tiles.pairs.fetch(smem, pair_tile(item, INVERSE), INVERSE_TILE);
            }
        }
        smem.commit_copies();
    }

    /// Returns the state at the walk's start, and makes the first half's operands ready.
    fn open(&self, smem: &SharedMemory, geometry: &Geometry, ends: &Ends, walk: Walk) -> Sequence<Fragment> {
        let layout = comptime![self.layout];
        let state = if comptime![layout.is_summary] {
            ends.first(smem, geometry, walk, layout.key_blocks)
        } else {
            ends.begin(smem, geometry, walk, layout.key_blocks)
        };
        self.fetch(smem, geometry, walk, 0u32, true);
        self.fetch(smem, geometry, walk, 0u32, false);
        end_half(smem);
        state
    }
}

/// One barrier frees a half's operands, whose products must be settled, and readies those of the other half.
#[cube]
fn end_half(smem: &SharedMemory) {
    smem.await_copies(0u32);
    smem.barrier();
}

/// Writes the output and the final state. If `save` is 1, it keeps each chunk's start state and errors.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn forward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    save: u32,
    mut output: Matrix,
    mut saved_states: Matrix,
    mut saved_errors: Matrix,
) {
    let layout = comptime![inputs.layout];
    let has_output = comptime![!layout.is_summary];
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let walk = geometry.walk(0u32, false);
    let mut state = inputs.open(&smem, &geometry, &ends, walk);

    for step in 0..walk.chunks {
        let chunk = walk.chunk(step);
        let item = geometry.item(chunk.index, walk.head);

        let mut recalled = smem.filled(0.0f32);
        let mut read = smem.filled(0.0f32);
        #[unroll]
        for block in 0..layout.key_blocks {
            let (part, is_later) = (state.index_mut(comptime![block as usize]), comptime![block > 0]);
            let operand = part.operand();
            smem.start_registers(&mut recalled, &operand, transposed(decayed(KEYS, block, layout)), is_later);
            if has_output {
                smem.start_registers(
                    &mut read,
                    &operand,
                    transposed(decayed(QUERIES, block, layout)),
                    is_later,
                );
                if save == 1 {
                    smem.put_packed(STAGING, &operand);
                    saved_states.store(&smem, geometry.state_tile(item, block, walk.value_block), STAGING);
                }
            }
            part.scale_columns(&gate(&smem, step, DECAYS + block, layout));
            smem.settle(&mut recalled);
            if has_output {
                smem.settle(&mut read);
            }
        }
        // What each token writes, before its strength: the value, less what the key already recalls.
        let mut errors = smem.get_transposed(VALUES);
        errors.add_scaled_columns(&recalled, &gate(&smem, step, RECALL, layout));
        // The inverse has a diagonal of ones, so what the operand lacks can go straight into the product's sum.
        let against_start = errors.take_operand();
        end_half(&smem);

        smem.start_adding_registers(&mut errors, &against_start, plain(INVERSE_TILE));
        inputs.fetch(&smem, &geometry, walk, step + 1, true);
        if has_output {
            read.scale_columns(&gate(&smem, step, READ, layout));
        }
        let strength = gate(&smem, step, STRENGTH, layout);
        smem.settle(&mut errors);
        let (seen, written) = (errors.operand(), errors.times_columns(&strength).operand());
        state::start_writing(&smem, &mut state, &written, decayed(WRITERS, 0u32, layout));
        if has_output {
            smem.start_adding_registers(&mut read, &seen, transposed(SCORES_TILE));
            if save == 1 {
                smem.put_packed(STAGING, &seen);
                saved_errors.store(&smem, geometry.value_tile(item, walk.value_block), STAGING);
            }
            smem.settle(&mut read);
            output.put_transposed(&smem, RESULT, &read);
        }
        state::settle(&smem, &mut state);
        end_half(&smem);

        inputs.fetch(&smem, &geometry, walk, step + 1, false);
        if has_output {
            output.store(&smem, chunk.region(walk.head, walk.value_block), RESULT);
        }
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}

/// Writes the gradients of the values, of the start state, and of the state at each chunk's end.
#[cube(launch_unchecked)]
pub fn backward(
    launch: Launch,
    geometry: Geometry,
    mut ends: Ends,
    inputs: Inputs,
    mut value_grad: Matrix,
    mut state_grads: Matrix,
) {
    let layout = comptime![inputs.layout];
    let has_output = comptime![!layout.is_summary];
    let smem = SharedMemory::open(launch, comptime![layout.bytes()]);
    let walk = geometry.walk(0u32, true);
    let mut state = inputs.open(&smem, &geometry, &ends, walk);

    for step in 0..walk.chunks {
        let chunk = walk.chunk(step);
        let item = geometry.item(chunk.index, walk.head);

        let mut error_grad = smem.filled(0.0f32);
        #[unroll]
        for block in 0..layout.key_blocks {
            let (part, is_later) = (state.index_mut(comptime![block as usize]), comptime![block > 0]);
            let operand = part.operand();
            smem.start_registers(
                &mut error_grad,
                &operand,
                transposed(decayed(WRITERS, block, layout)),
                is_later,
            );
            if has_output {
                smem.put_packed(STAGING, &operand);
                state_grads.store(&smem, geometry.state_tile(item, block, walk.value_block), STAGING);
            }
            part.scale_columns(&gate(&smem, step, DECAYS + block, layout));
            smem.settle(&mut error_grad);
        }
        error_grad.scale_columns(&gate(&smem, step, STRENGTH, layout));
        smem.start_adding(&mut error_grad, transposed(VALUES), plain(SCORES_TILE));
        let from_queries =
            smem.get_transposed(VALUES).times_columns(&gate(&smem, step, READ, layout)).operand();
        smem.settle(&mut error_grad);
        let from_errors = error_grad.operand();
        end_half(&smem);

        let mut grad = smem.filled(0.0f32);
        smem.start_registers(&mut grad, &from_errors, transposed(INVERSE_TILE), false);
        state::start_writing(&smem, &mut state, &from_queries, decayed(QUERIES, 0u32, layout));
        inputs.fetch(&smem, &geometry, walk, step + 1, true);
        let recall = gate(&smem, step, RECALL, layout);
        smem.settle(&mut grad);
        state::settle(&smem, &mut state);
        let from_keys = grad.times_columns(&recall).operand();
        state::start_writing(&smem, &mut state, &from_keys, decayed(KEYS, 0u32, layout));
        if has_output {
            value_grad.put_transposed(&smem, RESULT, &grad);
        }
        state::settle(&smem, &mut state);
        end_half(&smem);

        inputs.fetch(&smem, &geometry, walk, step + 1, false);
        if has_output {
            value_grad.store(&smem, chunk.region(walk.head, walk.value_block), RESULT);
        }
    }
    ends.finish(&smem, &geometry, walk, &state, 0.0f32);
}
