//! The gradients of the keys and the gates, for all chunks at once.
//!
//! Once both sweeps have saved their probes, each element of the state, and of its gradient, follows an
//! independent scalar recurrence. So a unit takes one row and one [`RUN`] of tokens, and loops over the
//! columns a quad at a time. It computes what its run adds to the state and to the gradient, combines that
//! with the chunk's other runs, and replays its tokens with both in registers. One cube handles all heads
//! that share a key head, so grouped heads need no partial results.

use cubecl::prelude::*;

use super::{layout::*, replay::*};
use crate::common::gpu::chunks::Chunks;

const RUNS: usize = CHUNK / RUN;
pub const UNITS: usize = RUNS * TILE;
/// The last run passes no state on, and the first passes no gradient back.
const CARRIES: usize = UNITS - TILE;
pub const SHARED_BYTES: usize = (STAGE_QUADS + 2 * CARRIES) * QUAD_BYTES + UNITS * size_of::<f32>();

/// Replaces `keys` with their gradients. This tile's partial gradients of the log-decay and the strength go
/// into `gates`, after each gate.
#[cube(launch_unchecked)]
pub fn key_grads<E: Float>(
    chunks: &Chunks,
    keys: &mut [f32],
    gates: &mut [Quad],
    values: &[Vector<E, Const<4>>],
    output_grads: &[Vector<E, Const<4>>],
    trace: &[Quad],
    grad_trace: &[Quad],
    sizes: &Sizes,
    #[comptime] form: Form,
    #[define(E)] _dtype: ElemType,
) {
    let slots = comptime!(slot_count(form));
    let tiles = sizes.padded_keys.div_ceil(TILE);
    let index = CUBE_POS / tiles / sizes.key_heads;
    if index >= chunks.count {
        terminate!();
    }
    let chunk = chunks.chunk(index);
    if chunk.start == chunk.end {
        terminate!();
    }
    let key_head = CUBE_POS / tiles % sizes.key_heads;
    let tile = CUBE_POS % tiles;
    let unit = UNIT_POS as usize;
    let (run, lane) = (unit / TILE, unit % TILE);
    let row = tile * TILE + lane;
    let first = chunk.start + run * RUN;
    let last_run = (chunk.end - 1 - chunk.start) / RUN;
    let is_live = run <= last_run && row < sizes.key_size;
    let key_pitch = sizes.key_heads * slots * sizes.padded_keys;
    let own_key = key_head * slots * sizes.padded_keys + row.min(sizes.padded_keys - 1);
    // Tokens past the end of the chunk load its last token, with keys that leave the state unchanged.
    let staged_token = (chunk.start + unit % PLANE / STAGE).min(chunk.end - 1);

    let mut carried_states = Shared::<[Quad]>::new_slice(CARRIES);
    let mut carried_grads = Shared::<[Quad]>::new_slice(CARRIES);
    let mut run_decays = Shared::<[f32]>::new_slice(UNITS);
    let mut totals = Run::zeros();

    for member in 0..sizes.heads / sizes.key_heads {
        let head = sizes.member(key_head, member);
        let mut replay = Replay {
            keys: Run::zeros(),
            grads: Run::zeros(),
            history: Array::new(RUN),
            staged: Shared::new_slice(STAGE_QUADS),
            run,
            form,
        };
        let mut run_decay = 1.0f32;
        #[unroll]
        for t in 0..RUN {
            let token = (first + t).min(chunk.end - 1);
            let is_real = first + t < chunk.end;
            #[unroll]
            for slot in 0..slots {
                let key = keys[token * key_pitch + own_key + slot * sizes.padded_keys];
                replay.keys.set(slot, t, select(is_real, key, 0.0f32));
            }
            let mut decay = replay.keys.get(DECAY, t);
            if comptime!(form.has_gates()) {
                let gate = gates[sizes.gate(token, head)];
                let key = replay.keys.get(KEY, t);
                replay.keys.set(PROBE, t, key);
                replay.keys.set(KEY, t, key * gate.extract(GATE_STRENGTH));
                decay = gate.extract(GATE_DECAY);
            }
            replay.keys.set(DECAY, t, select(is_real, decay, 1.0f32));
            run_decay *= replay.keys.get(DECAY, t);
        }
        run_decays[unit] = run_decay;

        // Each load is issued one round before its use, to hide its latency.
        let mut next_operand = Quad::new(0.0f32);
        let mut next_probe = Quad::new(0.0f32);
        let mut next_start = Quad::new(0.0f32);
        let mut next_end_grad = Quad::new(0.0f32);
        for round in 0..sizes.value_quads + 1 {
            let start = next_start;
            let end_grad = next_end_grad;
            let quad = (round + (STAGE - 1)) % STAGE;
            if quad == 0 {
                replay.staged[unit] = next_operand;
                replay.staged[UNITS + unit] = next_probe;
                sync_cube();
            }
            if round < sizes.value_quads {
                if round % STAGE == 0 {
                    let at =
                        sizes.value(staged_token, head, (round + unit % STAGE).min(sizes.value_quads - 1));
                    if unit >= PLANE {
                        next_operand = Quad::cast_from(output_grads[at]);
                        if comptime!(form.has_probe()) {
                            next_probe = grad_trace[sizes.first_probe + at];
                        }
                        // The delta rule's key reads the decayed state.
                        if comptime!(form == Form::Delta) {
                            next_probe *=
                                Quad::new(gates[sizes.gate(staged_token, head)].extract(GATE_DECAY));
                        }
                    } else if comptime!(form == Form::Delta) {
                        next_operand = trace[sizes.first_probe + at];
                    } else {
                        next_operand = Quad::cast_from(values[at]);
                        if comptime!(form.has_probe()) {
                            next_probe = trace[sizes.first_probe + at];
                        }
                    }
                }
                if is_live && run == 0 {
                    next_start = trace[sizes.saved_state(index, head, row, round)];
                }
                if is_live && run == last_run {
                    next_end_grad = grad_trace[sizes.saved_state(index, head, row, round)];
                }
            }

            if round > 0 {
                if is_live {
                    let state = replay.advance(start, quad);
                    if run < last_run {
                        carried_states[unit] = state;
                    }
                    if run > 0 {
                        carried_grads[unit - TILE] = replay.retreat(end_grad, start, quad, false);
                    }
                }
                sync_cube();
                if is_live {
                    let mut entered = Quad::new(0.0f32);
                    for earlier in range_stepped(lane, unit, TILE) {
                        entered = add_scaled(carried_states[earlier], run_decays[earlier], entered);
                    }
                    let mut grad = end_grad;
                    for back in 0..last_run - run {
                        let later = (last_run - back) * TILE + lane;
                        grad = add_scaled(carried_grads[later - TILE], run_decays[later], grad);
                    }
                    replay.complete(entered);
                    replay.retreat(grad, start + entered, quad, true);
                }
                sync_cube();
            }
        }

        #[unroll]
        for t in 0..RUN {
            replay.grads.set(DECAY, t, replay.grads.get(DECAY, t) * replay.keys.get(DECAY, t));
            #[unroll]
            for slot in 0..slots {
                if comptime!(form.has_gates() && slot == KEY) {
                    let strength =
                        gates[sizes.gate((first + t).min(chunk.end - 1), head)].extract(GATE_STRENGTH);
                    totals.add(KEY, t, fma(strength, replay.grads.get(KEY, t), replay.grads.get(PROBE, t)));
                } else {
                    totals.add(slot, t, replay.grads.get(slot, t));
                }
            }
        }
        if comptime!(form.has_gates()) {
            share_gate_grads(&mut replay, gates, sizes, first, chunk.end, head, tile);
        }
    }

    // Other units may still be reading the chunk's last token in place of their own.
    sync_storage();
    #[unroll]
    for t in 0..RUN {
        if is_live && first + t < chunk.end {
            #[unroll]
            for slot in 0..slots {
                keys[(first + t) * key_pitch + own_key + slot * sizes.padded_keys] = totals.get(slot, t);
            }
        }
    }
}

/// Sums each token's log-decay and strength gradients over the tile's rows, in shared memory. A quad holds
/// those of two tokens.
#[cube]
fn share_gate_grads(
    replay: &mut Replay,
    gates: &mut [Quad],
    sizes: &Sizes,
    first: usize,
    end: usize,
    head: usize,
    tile: usize,
) {
    let unit = UNIT_POS as usize;
    let lane = unit % TILE;
    #[unroll]
    for half in 0..2usize {
        #[unroll]
        for pair in 0..2usize {
            let mut grads = Quad::new(0.0f32);
            #[unroll]
            for i in 0..2usize {
                let t = comptime!(4 * half + 2 * pair + i);
                let key = replay.keys.get(PROBE, t);
                // The delta rule's probe reads the decayed state.
                grads.insert(2 * i, fma(key, replay.grads.get(PROBE, t), replay.grads.get(DECAY, t)));
                grads.insert(2 * i + 1, key * replay.grads.get(KEY, t));
            }
            replay.staged[2 * unit + pair] = grads;
        }
        sync_cube();
        let token = first + 4 * half + lane;
        if lane < 4 && token < end {
            let mut sum = Quad::new(0.0f32);
            for other in unit - lane..unit - lane + TILE {
                sum += replay.staged[2 * other + lane / 2];
            }
            let mut share = Quad::new(0.0f32);
            share
                .insert(GATE_DECAY, select(lane.is_multiple_of(2), sum.extract(0usize), sum.extract(2usize)));
            share.insert(
                GATE_STRENGTH,
                select(lane.is_multiple_of(2), sum.extract(1usize), sum.extract(3usize)),
            );
            gates[sizes.gate(token, head) + 1 + tile] = share;
        }
        sync_cube();
    }
}
