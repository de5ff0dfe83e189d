//! Walks a whole sequence with the state in registers: forwards for the outputs, and backwards with
//! the state's gradient for the gradients of the values and the start state.
//!
//! The columns of a state are independent. A cube takes [`LANES`] quads of them and divides the
//! rows among `parts` groups of units, which meet in shared memory to add up what they read.

use cubecl::prelude::*;

use super::layout::*;
use crate::kernels::portable::{baseline::MAX_SHARED_BYTES, chunks::Chunks};

pub const LANES: usize = 8;
const MAX_STAGE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub form: Form,
    pub backward: bool,
    parts: usize,
    /// The quads of each key that one unit reads.
    quads: usize,
    /// The tokens that are in shared memory together. It divides [`CHUNK`], and is at most `parts`.
    stage: usize,
}

impl Blueprint {
    pub fn new(form: Form, key_size: usize) -> Self {
        let parts = match key_size {
            ..=16 => 4,
            17..=128 => 8,
            _ => 16,
        };
        let quads = key_size.div_ceil(4 * parts);
        let mut blueprint = Self { form, backward: false, parts, quads, stage: parts.min(MAX_STAGE) };
        while blueprint.shared_bytes() > MAX_SHARED_BYTES {
            blueprint.stage /= 2;
        }
        blueprint
    }

    pub fn padded_keys(self) -> usize {
        4 * self.parts * self.quads
    }

    pub fn units(self) -> usize {
        self.parts * LANES
    }

    pub fn shared_bytes(self) -> usize {
        let per_token = self.token_quads() + LANES + 1 + self.units();
        (self.stage * per_token + self.exchange_quads()) * QUAD_BYTES
    }

    fn token_quads(self) -> usize {
        self.form.slots() * self.parts * self.quads
    }

    fn exchange_quads(self) -> usize {
        if self.form.has_probe() { 2 * self.units() } else { 1 }
    }
}

/// One unit's rows of a state, for one quad of columns, and the keys of the tokens on the stage.
#[derive(CubeType)]
struct State {
    rows: Array<Quad>,
    keys: Shared<[Quad]>,
    part: usize,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl State {
    /// Which row of the whole state `rows[i]` is. Parts interleave, so that their reads of shared
    /// memory fall in different banks.
    fn row(&self, #[comptime] i: usize) -> usize {
        4 * self.part + comptime!(i / 4 * 4 * self.blueprint.parts + i % 4)
    }

    fn key(&self, step: usize, #[comptime] slot: usize, #[comptime] quad: usize) -> Quad {
        let offset = comptime!((slot * self.blueprint.quads + quad) * self.blueprint.parts);
        self.keys[step * comptime!(self.blueprint.token_quads()) + self.part + offset]
    }

    /// This unit's share of `Mᵀkey`.
    fn read(&self, step: usize, #[comptime] slot: usize) -> Quad {
        let mut sum = Quad::new(0.0f32);
        #[unroll]
        for quad in 0..comptime!(self.blueprint.quads) {
            let key = self.key(step, slot, quad);
            #[unroll]
            for i in 0..4usize {
                sum = add_scaled(sum, key.extract(i), self.rows[4 * quad + i]);
            }
        }
        sum
    }

    /// `M += key ⊗ value`
    fn write(&mut self, step: usize, #[comptime] slot: usize, value: Quad) {
        #[unroll]
        for quad in 0..comptime!(self.blueprint.quads) {
            let key = self.key(step, slot, quad);
            #[unroll]
            for i in 0..4usize {
                self.rows[4 * quad + i] = add_scaled(self.rows[4 * quad + i], key.extract(i), value);
            }
        }
    }

    fn decay(&mut self, step: usize, gate: Quad) {
        #[unroll]
        for quad in 0..comptime!(self.blueprint.quads) {
            let decays = if comptime!(self.blueprint.form.has_gates()) {
                Quad::new(gate.extract(GATE_DECAY))
            } else {
                self.key(step, DECAY, quad)
            };
            #[unroll]
            for i in 0..4usize {
                self.rows[4 * quad + i] *= Quad::new(decays.extract(i));
            }
        }
    }

    /// Adds up every part's `share`. Tokens alternate between two halves, so one barrier is enough.
    fn total(&self, exchange: &mut Shared<[Quad]>, step: usize, share: Quad) -> Quad {
        let half = step % 2 * comptime!(self.blueprint.units());
        exchange[half + UNIT_POS as usize] = share;
        sync_cube();
        sum_parts(&*exchange, half, comptime!(self.blueprint.parts))
    }

    /// Applies a token. Returns this unit's share of the output, and the probe.
    fn forward(
        &mut self,
        exchange: &mut Shared<[Quad]>,
        step: usize,
        value: Quad,
        gate: Quad,
    ) -> (Quad, Quad) {
        let mut probe = value;
        if comptime!(self.blueprint.form == Form::LowRank) {
            probe = self.total(exchange, step, self.read(step, PROBE));
            self.decay(step, gate);
            self.write(step, CORRECTION, probe);
            self.write(step, KEY, value);
        } else {
            if comptime!(self.blueprint.form == Form::Delta) {
                let recalled = self.total(exchange, step, self.read(step, KEY));
                probe = add_scaled(value, -gate.extract(GATE_DECAY), recalled);
            }
            self.decay(step, gate);
            self.write(step, KEY, probe * Quad::new(gate.extract(GATE_STRENGTH)));
        }
        (self.read(step, QUERY), probe)
    }

    /// Takes the state's gradient back over a token. Returns this unit's share of the value's
    /// gradient, before the strength, and the gradient of what the probe read from the state.
    fn backward(
        &mut self,
        exchange: &mut Shared<[Quad]>,
        step: usize,
        grad: Quad,
        gate: Quad,
    ) -> (Quad, Quad) {
        self.write(step, QUERY, grad);
        let share = self.read(step, KEY);
        let mut probe = share;
        if comptime!(self.blueprint.form == Form::LowRank) {
            probe = self.total(exchange, step, self.read(step, CORRECTION));
            self.decay(step, gate);
            self.write(step, PROBE, probe);
        } else if comptime!(self.blueprint.form == Form::Delta) {
            let factor = -gate.extract(GATE_DECAY) * gate.extract(GATE_STRENGTH);
            probe = self.total(exchange, step, share) * Quad::new(factor);
            self.decay(step, gate);
            self.write(step, KEY, probe);
        } else {
            self.decay(step, gate);
        }
        (share, probe)
    }
}

#[cube]
fn sum_parts(shares: &Shared<[Quad]>, first: usize, #[comptime] parts: usize) -> Quad {
    let own = first + UNIT_POS as usize % LANES;
    let mut sum = shares[own];
    #[unroll]
    for part in 1..parts {
        sum += shares[own + part * LANES];
    }
    sum
}

/// `states` holds the start state if `has_state` is set, and receives the final one. Backwards,
/// these, `inputs` and `outputs` are the gradients of their opposites.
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
    #[comptime] blueprint: Blueprint,
    #[define(E)] _dtype: ElemType,
) {
    let stage = blueprint.stage;
    let units = comptime!(blueprint.units());
    let token_quads = comptime!(blueprint.token_quads());
    let key_loads = comptime!((stage * token_quads).div_ceil(units));
    let rows = comptime!(4 * blueprint.quads);

    let blocks = sizes.value_quads.div_ceil(LANES);
    let sequence = CUBE_POS / blocks / sizes.heads;
    if sequence >= chunks.sequences {
        terminate!();
    }
    let head = CUBE_POS / blocks % sizes.heads;
    let key_head = sizes.key_head(head);
    let unit = UNIT_POS as usize;
    let part = unit / LANES;
    let own_quad = CUBE_POS % blocks * LANES + unit % LANES;
    // Spare units shadow the last quad, since all must reach the barriers.
    let is_live = own_quad < sizes.value_quads;
    let quad = own_quad.min(sizes.value_quads - 1);
    let span = chunks.span(sequence);

    let mut staged_inputs = Shared::<[Quad]>::new_slice(stage * LANES);
    let mut staged_gates = Shared::<[Quad]>::new_slice(stage);
    let mut shares = Shared::<[Quad]>::new_slice(stage * units);
    let mut exchange = Shared::<[Quad]>::new_slice(comptime!(blueprint.exchange_quads()));
    let mut state =
        State { rows: Array::new(rows), keys: Shared::new_slice(stage * token_quads), part, blueprint };
    let own_state = (sequence * sizes.heads + head) * sizes.key_size * sizes.value_quads + quad;
    if has_state != 0 && is_live {
        #[unroll]
        for i in 0..rows {
            if state.row(i) < sizes.key_size {
                state.rows[i] = states[own_state + state.row(i) * sizes.value_quads];
            }
        }
    }

    // Each round requests one stage and works on the stage that the round before requested. Part
    // `p` loads the input of a stage's token `p`, and stores its output.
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
            staged_inputs[unit] = input;
            if unit % LANES == 0 {
                staged_gates[part] = gate;
            }
        }
        sync_cube();

        if round < stages {
            let first = span.start + in_order(round, stages, blueprint.backward) * stage;
            #[unroll]
            for i in 0..key_loads {
                let token = (first + (unit + i * units) / token_quads).min(span.end - 1);
                next_keys[i] = keys
                    [(token * sizes.key_heads + key_head) * token_quads + (unit + i * units) % token_quads];
            }
            let token = (first + part % stage).min(span.end - 1);
            next_input = Quad::cast_from(inputs[sizes.value(token, head, quad)]);
            if comptime!(blueprint.form.has_gates()) {
                next_gate = gates[sizes.gate(token, head)];
            }
        }

        if round > 0 {
            let elapsed = in_order(round - 1, stages, blueprint.backward) * stage;
            let first = span.start + elapsed;
            let steps = (span.end - first).min(stage);
            let is_traced = has_trace != 0 && is_live;
            let edge = if blueprint.backward { elapsed + stage } else { elapsed };
            if is_traced && (round == 1 || edge % CHUNK == 0) {
                let saved = sizes.saved_state(span.first_chunk + elapsed / CHUNK, head, quad);
                #[unroll]
                for i in 0..rows {
                    trace[saved + state.row(i)] = state.rows[i];
                }
            }

            for count in 0..steps {
                let step = in_order(count, steps, blueprint.backward);
                let staged = staged_inputs[step * LANES + unit % LANES];
                let (share, probe) = if blueprint.backward {
                    state.backward(&mut exchange, step, staged, staged_gates[step])
                } else {
                    state.forward(&mut exchange, step, staged, staged_gates[step])
                };
                shares[step * units + unit] = share;
                if comptime!(blueprint.form.has_probe()) {
                    if is_traced && part == step {
                        trace[sizes.first_probe + sizes.value(first + step, head, quad)] = probe;
                    }
                }
            }
            sync_cube();

            if part < steps && is_live {
                let mut output = sum_parts(&shares, part * units, blueprint.parts);
                if comptime!(blueprint.form.has_gates() && blueprint.backward) {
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
                states[own_state + state.row(i) * sizes.value_quads] = state.rows[i];
            }
        }
    }
}

#[cube]
fn in_order(index: usize, count: usize, #[comptime] backward: bool) -> usize {
    if backward { count - 1 - index } else { index }
}
