//! Scans a whole sequence with the state in registers. The forward gives the outputs. The backward scans the
//! state's gradient, and gives the gradients of the values and the start state.

use cubecl::prelude::*;

use super::{layout::*, state::*};
use crate::common::gpu::chunks::Chunks;

/// `states` holds the start state if `has_state` is set, and receives the final one. In the backward,
/// `states` goes from the final state's gradient to the start state's, `inputs` is the output's gradient, and
/// `outputs` receives the values' gradient.
#[cube(launch_unchecked)]
pub fn sweep<E: Float>(
    chunks: &Chunks,
    keys: &[Quad],
    gates: &[Quad],
    inputs: &[Vector<E, Const<4>>],
    outputs: &mut [Vector<E, Const<4>>],
    states: &mut [Quad],
    trace: &mut [Quad],
    sizes: &Sizes,
    has_state: u32,
    has_trace: u32,
    #[comptime] config: Config,
    #[define(E)] _dtype: ElemType,
) {
    let stage = config.stage;
    let units = comptime!(config.units());
    let token_quads = comptime!(config.token_quads());
    let key_loads = comptime!((stage * token_quads).div_ceil(units));
    let rows = comptime!(4 * config.quads);

    let quads =
        if config.summarises { sizes.value_quads + sizes.key_size.div_ceil(4) } else { sizes.value_quads };
    let blocks = quads.div_ceil(LANES);
    let sequence = CUBE_POS / blocks / sizes.heads;
    if sequence >= chunks.sequences {
        terminate!();
    }
    let head = CUBE_POS / blocks % sizes.heads;
    let key_head = sizes.key_head(head);
    let unit = UNIT_POS as usize;
    let (part, lane) = place(config);
    let own_quad = CUBE_POS % blocks * LANES + lane;
    // Every unit must reach the barriers, so spare ones repeat the last quad.
    let is_live = own_quad < quads;
    let quad = own_quad.min(quads - 1);
    let span = chunks.span(sequence);

    let mut staged_inputs = Shared::<[Quad]>::new_slice(stage * LANES);
    let mut staged_gates = Shared::<[Quad]>::new_slice(stage);
    let mut shares = Shared::<[Quad]>::new_slice(stage * units);
    let mut partials = Shared::<[Quad]>::new_slice(comptime!(config.partial_quads()));
    let mut state =
        State { rows: Array::new(rows), keys: Shared::new_slice(stage * token_quads), part, config };
    let own_state = (sequence * sizes.heads + head) * sizes.key_size * quads + quad;
    if config.summarises {
        #[unroll]
        for i in 0..rows {
            let mut identity = Quad::new(0.0f32);
            let is_own = quad == sizes.value_quads + state.row(i) / 4;
            identity.insert(comptime!(i % 4), select(is_own, 1.0f32, 0.0f32));
            state.rows[i] = identity;
        }
    } else if has_state != 0 && is_live {
        #[unroll]
        for i in 0..rows {
            if state.row(i) < sizes.key_size {
                state.rows[i] = states[own_state + state.row(i) * quads];
            }
        }
    }

    // A load pipeline: each round loads one stage of tokens while it computes the previous one. Part `p`
    // loads the input of a stage's token `p`, and stores its output.
    let mut next_keys = Array::<Quad>::new(key_loads);
    let mut next_input = Quad::new(0.0f32);
    let mut next_gate = Quad::new(0.0f32);
    let stages = (span.end - span.start).div_ceil(stage);
    for round in 0..stages + 1 {
        let input = next_input;
        let gate = next_gate;
        #[unroll]
        for i in 0..key_loads {
            if unit + i * units < stage * token_quads {
                state.keys[unit + i * units] = next_keys[i];
            }
        }
        if part < stage {
            staged_inputs[part * LANES + lane] = input;
            if lane == 0 {
                staged_gates[part] = gate;
            }
        }
        sync_cube();

        if round < stages {
            let first = span.start + in_order(round, stages, config.backward) * stage;
            #[unroll]
            for i in 0..key_loads {
                let token = (first + (unit + i * units) / token_quads).min(span.end - 1);
                next_keys[i] = keys
                    [(token * sizes.key_heads + key_head) * token_quads + (unit + i * units) % token_quads];
            }
            let token = (first + part % stage).min(span.end - 1);
            if comptime!(!config.summarises) || quad < sizes.value_quads {
                next_input = Quad::cast_from(inputs[sizes.value(token, head, quad)]);
            }
            if comptime!(config.form.has_gates()) {
                next_gate = gates[sizes.gate(token, head)];
            }
        }

        if round > 0 {
            let elapsed = in_order(round - 1, stages, config.backward) * stage;
            let first = span.start + elapsed;
            let steps = (span.end - first).min(stage);
            let is_traced = comptime!(!config.summarises) && has_trace != 0 && is_live;
            let edge = if config.backward { elapsed + stage } else { elapsed };
            if is_traced && (round == 1 || edge % CHUNK == 0) {
                let chunk = span.first_chunk + elapsed / CHUNK;
                #[unroll]
                for i in 0..rows {
                    trace[sizes.saved_state(chunk, head, state.row(i), quad)] = state.rows[i];
                }
            }

            for count in 0..steps {
                let step = in_order(count, steps, config.backward);
                let staged = staged_inputs[step * LANES + lane];
                let (share, probe) = if config.backward {
                    state.backward(&mut partials, step, staged, staged_gates[step])
                } else {
                    state.forward(&mut partials, step, staged, staged_gates[step])
                };
                if comptime!(!config.summarises) {
                    shares[step * units + part * LANES + lane] = share;
                }
                if comptime!(config.form.has_probe()) && is_traced && part == step {
                    trace[sizes.first_probe + sizes.value(first + step, head, quad)] = probe;
                }
            }
            sync_cube();

            if comptime!(!config.summarises) && part < steps && is_live {
                let mut output = sum_parts(&shares, part * units + lane, config.parts);
                if comptime!(config.form.has_gates() && config.backward) {
                    output *= Quad::new(gate.extract(GATE_STRENGTH));
                }
                output = add_scaled(output, gate.extract(GATE_SKIP), input);
                outputs[sizes.value(first + part, head, quad)] = Vector::cast_from(output);
            }
        }
    }

    if is_live {
        #[unroll]
        for i in 0..rows {
            if state.row(i) < sizes.key_size {
                states[own_state + state.row(i) * quads] = state.rows[i];
            }
        }
    }
}

#[cube]
fn in_order(index: usize, count: usize, #[comptime] backward: bool) -> usize {
    if backward { count - 1 - index } else { index }
}
