//! The three recurrences on any GPU. Each op's inputs are first packed into one layout, so that all ops share
//! the kernels. See `docs/portable.md`.

mod gates;
mod key_grads;
mod layout;
mod products;
mod replay;
mod roles;
mod segments;
mod state;
mod step;
mod sweep;

use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

pub use self::step::Step;
use self::{
    gates::Gates,
    layout::{CHUNK, Form, SizesLaunch, TILE},
    products::Products,
    roles::{Preparation, Roles},
    segments::Segments,
    state::{Config, LANES},
};
use crate::{
    common::{
        Kernel, Planned, Spec,
        gpu::{
            baseline::{Launch, element},
            check_dtype,
            chunks::{Chunking, Uploaded},
            cube::{check_fits, empty, shuffle_width},
            dense::zeros,
            rows::{Map, Rows, Slots},
        },
        with_single_step,
    },
    recurrence::{HeadMapping, Problem},
};

pub fn plan(problem: &Problem, device: &CubeDevice) -> Planned<CubeTensor> {
    problem.description().form.check_is_portable()?;
    check_dtype(problem.dtype, device)?;
    check_fits(device, "the output", &problem.output(), 1)?;
    check_fits(device, "the state", &problem.state(), 1)?;
    Ok(with_single_step(Arc::new(Recurrence::plan(problem, device)?), Step::plan(problem, device)))
}

#[derive(Debug)]
pub struct Recurrence {
    problem: Problem,
    roles: Roles,
    config: Config,
    chunking: Chunking,
    /// Whether chunks are computed as matrix [`products`]. The delta rule then still uses the sweep for its
    /// outputs and value gradients.
    has_products: bool,
    segments: Option<Segments>,
}

/// The buffers of one launch of the sweep.
#[derive(Clone, Copy)]
struct Sweep<'a> {
    chunks: &'a Uploaded<'a>,
    inputs: &'a CubeTensor,
    states: &'a CubeTensor,
    has_state: bool,
    /// If `None`, the sweep only writes the segments' summaries to `states`.
    outputs: Option<&'a CubeTensor>,
    trace: Option<&'a CubeTensor>,
}

/// What the kernels of one forward or backward read.
struct Packed<'a> {
    chunks: Uploaded<'a>,
    keys: CubeTensor,
    gate_inputs: Option<Gates>,
    gates: Option<CubeTensor>,
    backward: bool,
}

impl Recurrence {
    pub fn plan(problem: &Problem, device: &CubeDevice) -> Result<Self, String> {
        let roles = Roles::of(problem.operation);
        let config = Config::new(roles.form, problem.key_size, shuffle_width(&device.client()));
        let chunking = Chunking::new(&problem.sequences, CHUNK, device)?;
        let has_products = products::suit(roles.form, problem);
        let segments = if roles.form.has_probe() { Segments::plan(problem, device) } else { None };
        let mut plan = Self { problem: problem.clone(), roles, config, chunking, has_products, segments };
        // Many short documents can need more scratch than a buffer holds, and the replay needs none.
        let scratch = products::Layout::new(&plan, true).scratch();
        if plan.has_products && check_fits(device, "the scratch", &scratch, 1).is_err() {
            plan.has_products = false;
            problem.sequences.mark_read();
        }
        check_fits(device, "the packed keys", &plan.keys(), 1)?;
        check_fits(device, "the padded values", &plan.values(), 1)?;
        check_fits(device, "the saved states", &plan.trace(), 4)?;
        check_fits(device, "the padded state", &plan.states(), 1)?;
        if plan.roles.form.has_gates() {
            check_fits(device, "the packed gates", &plan.gates(true), 1)?;
        }
        Ok(plan)
    }

    fn padded_values(&self) -> usize {
        self.problem.value_size.next_multiple_of(4)
    }

    fn tiles(&self) -> usize {
        self.config.padded_keys().div_ceil(TILE)
    }

    fn keys(&self) -> Spec {
        let Problem { sequences, key_heads, .. } = &self.problem;
        Spec::new([sequences.tokens(), *key_heads, self.slot(0).pitch], DType::F32)
    }

    fn slot(&self, index: usize) -> Slots {
        let width = self.config.padded_keys();
        Slots { offset: index * width, pitch: layout::slot_count(self.roles.form) * width, width }
    }

    fn gates(&self, backward: bool) -> Spec {
        let shares = if self.has_products { 1 } else { self.tiles() };
        let pitch = if backward { 1 + shares } else { 1 };
        Spec::new([self.problem.sequences.tokens(), self.problem.value_heads, pitch, 4], DType::F32)
    }

    fn values(&self) -> Spec {
        let Problem { sequences, value_heads, dtype, .. } = &self.problem;
        Spec::new([sequences.batch, sequences.time, *value_heads, self.padded_values()], *dtype)
    }

    fn states(&self) -> Spec {
        let Problem { sequences, value_heads, key_size, .. } = &self.problem;
        Spec::new([sequences.count(), *value_heads, *key_size, self.padded_values()], DType::F32)
    }

    /// How many value-sized rows one head's saved states take in a trace.
    fn saved_rows(&self) -> usize {
        self.chunking.count() * self.config.padded_keys()
    }

    fn trace(&self) -> Spec {
        let probes = if self.roles.form.has_probe() { self.problem.sequences.tokens() } else { 0 };
        Spec::new([self.saved_rows() + probes, self.problem.value_heads, self.padded_values()], DType::F32)
    }

    /// The quad at which the probes start in a trace.
    fn first_probe(&self) -> usize {
        self.saved_rows() * self.problem.value_heads * self.padded_values() / 4
    }

    fn sizes(&self, backward: bool) -> SizesLaunch {
        let Problem { key_heads, value_heads, key_size, .. } = self.problem;
        let (key_head_step, member_step) = match self.problem.head_mapping {
            HeadMapping::Consecutive => (value_heads / key_heads, 1),
            HeadMapping::Cyclic => (1, key_heads),
        };
        let value_quads = self.padded_values() / 4;
        let (saved_row_step, saved_quad_step) =
            if self.has_products { (value_quads, 1) } else { (1, self.config.padded_keys()) };
        SizesLaunch::new(
            value_heads,
            key_heads,
            key_head_step,
            member_step,
            key_size,
            self.config.padded_keys(),
            value_quads,
            self.gates(backward).shape[2],
            saved_row_step,
            saved_quad_step,
            self.first_probe(),
        )
    }

    fn pack(&self, inputs: &[Option<CubeTensor>], backward: bool) -> Packed<'_> {
        let keys = empty(&required(inputs, 0), &self.keys());
        for (slot, &(input, preparation)) in self.roles.keys.iter().enumerate() {
            let map = match preparation {
                Preparation::Scale(scale) => Map::Scale(scale),
                Preparation::Exp => Map::Exp,
                Preparation::Normalize { scale, epsilon } => Map::Normalize { scale, epsilon },
            };
            Rows::of(required(inputs, input)).write(map, &keys, self.slot(slot));
        }
        let gate_inputs = self.roles.gates.map(|gates| {
            let skip = gates.skip.and_then(|skip| inputs[skip].clone());
            Gates::new(required(inputs, gates.strength), required(inputs, gates.log_decay_or_rate), skip)
        });
        let gates = gate_inputs.as_ref().map(|gates| gates.pack(self, backward));
        Packed { chunks: self.chunking.upload(&keys), keys, gate_inputs, gates, backward }
    }

    /// The gradient of the input that fills `slot`, once the keys hold their gradients.
    fn unpack(&self, packed: &Packed, slot: usize, input: CubeTensor) -> CubeTensor {
        let spec = Spec::new(input.meta.shape().clone(), input.dtype);
        let map = match self.roles.keys[slot].1 {
            Preparation::Scale(scale) => Map::Scale(scale),
            Preparation::Exp => Map::Copy,
            Preparation::Normalize { scale, epsilon } => {
                Map::NormalizeBackward { scale, epsilon, x: Rows::of(input).into() }
            }
        };
        let grads = Rows::within(&packed.keys, self.slot(slot), spec.shape.dims());
        packed.chunks.clear_padding(grads.collect(map, &spec))
    }

    /// In the forward, maps padded values and the start state to the output and the final state. In the
    /// backward, maps the gradients of the latter two to those of the former.
    fn scan(
        &self,
        packed: &Packed,
        inputs: &CubeTensor,
        state: Option<CubeTensor>,
        trace: Option<&CubeTensor>,
    ) -> [CubeTensor; 2] {
        let Problem { sequences, value_heads, key_size, value_size, .. } = &self.problem;
        let orient = |rows: Rows| if self.roles.is_state_transposed { rows.transposed() } else { rows };
        let (has_state, outputs) = (state.is_some(), empty(inputs, &self.values()));
        let states = match state {
            Some(state) => orient(Rows::of(state)).collect(Map::Copy, &self.states()),
            None => empty(inputs, &self.states()),
        };
        if self.has_products && self.roles.form == Form::Linear {
            let trace = trace.cloned().unwrap_or_else(|| empty(inputs, &self.trace()));
            Products::new(self, packed).linear([inputs, &outputs, &states, &trace], has_state);
        } else {
            let sweep = Sweep {
                chunks: &packed.chunks,
                inputs,
                states: &states,
                has_state,
                outputs: Some(&outputs),
                trace,
            };
            match &self.segments {
                Some(segments) => segments.sweep(self, packed, sweep),
                None => self.sweep(packed, sweep),
            }
        }
        let slots = Slots::dense(self.padded_values());
        let outputs = Rows::within(&outputs, slots, self.problem.output().shape.dims());
        let states = Rows::within(&states, slots, [sequences.count(), *value_heads, *key_size, *value_size]);
        let state_width = self.problem.state().shape[3];
        [packed.chunks.clear_padding(outputs.padded(*value_size)), orient(states).padded(state_width)]
    }

    fn sweep(&self, packed: &Packed, Sweep { chunks, inputs, states, has_state, outputs, trace }: Sweep) {
        let config = Config { backward: packed.backward, summarises: outputs.is_none(), ..self.config };
        let [sequences, heads, _, columns] = states.meta.shape().dims();
        let cubes = sequences * heads * columns.div_ceil(4 * LANES);
        let launch = Launch::new(inputs, cubes, config.units(), config.shared_bytes());
        // SAFETY: sequences lie within the tokens, and the buffers have the shapes that `Sizes` indexes.
        unsafe {
            sweep::sweep::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                chunks.bind(&launch),
                launch.bind(&packed.keys),
                launch.bind_optional(packed.gates.as_ref()),
                launch.bind(inputs),
                launch.bind_optional(outputs),
                launch.bind(states),
                launch.bind_optional(trace),
                self.sizes(packed.backward),
                has_state.into(),
                trace.is_some().into(),
                config,
                element(inputs.dtype),
            );
        }
    }

    fn key_grads(&self, packed: &Packed, [values, output_grad]: [&CubeTensor; 2], traces: [&CubeTensor; 2]) {
        if self.has_products {
            return Products::new(self, packed).key_grads([values, output_grad], traces);
        }
        let cubes = self.chunking.count() * self.problem.key_heads * self.tiles();
        let launch = Launch::new(values, cubes, key_grads::UNITS, key_grads::SHARED_BYTES);
        // SAFETY: chunks lie within the tokens, and the buffers have the shapes that `Sizes` indexes.
        unsafe {
            key_grads::key_grads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                packed.chunks.bind(&launch),
                launch.bind(&packed.keys),
                launch.bind_optional(packed.gates.as_ref()),
                launch.bind(values),
                launch.bind(output_grad),
                launch.bind(traces[0]),
                launch.bind(traces[1]),
                self.sizes(true),
                self.roles.form,
                element(values.dtype),
            );
        }
    }
}

fn required(inputs: &[Option<CubeTensor>], index: usize) -> CubeTensor {
    crate::common::gpu::cube::required(inputs[index].clone())
}

impl Kernel<CubeTensor> for Recurrence {
    fn saved(&self) -> Vec<Spec> {
        vec![self.trace()]
    }

    fn forward(&self, mut inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let (packed, state) = (self.pack(&inputs, false), inputs.pop().flatten());
        let values = Rows::of(required(&inputs, self.roles.value)).padded(self.padded_values());
        let trace = save.then(|| empty(&values, &self.trace()));
        self.scan(&packed, &values, state, trace.as_ref()).into_iter().chain(trace).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let (packed, value, state) = (self.pack(&inputs, true), self.roles.value, inputs.len() - 1);
        let [output_grad, final_grad] = <[_; 2]>::try_from(output_grads).expect("an op has two outputs");
        let output_grad = match output_grad {
            Some(grad) => Rows::of(grad).padded(self.padded_values()),
            None => zeros(&packed.keys, &self.values()),
        };
        let wants_keys = (0..state).any(|input| wanted[input] && input != value);
        let grad_trace = wants_keys.then(|| empty(&output_grad, &self.trace()));
        let mut grads = vec![None; inputs.len()];
        [grads[value], grads[state]] =
            self.scan(&packed, &output_grad, final_grad, grad_trace.as_ref()).map(Some);
        let Some(grad_trace) = grad_trace else { return grads };

        let values = Rows::of(required(&inputs, value)).padded(self.padded_values());
        self.key_grads(&packed, [&values, &output_grad], [&saved[0], &grad_trace]);
        drop((saved, grad_trace));
        for (slot, &(input, _)) in self.roles.keys.iter().enumerate() {
            grads[input] = wanted[input].then(|| self.unpack(&packed, slot, required(&inputs, input)));
        }
        if let (Some(roles), Some(inputs), Some(gates)) =
            (self.roles.gates, &packed.gate_inputs, &packed.gates)
        {
            let gate_grads = inputs.grads(self, &packed.chunks, gates, [&values, &output_grad]);
            grads[roles.strength] = Some(gate_grads.strength);
            grads[roles.log_decay_or_rate] = Some(gate_grads.log_decay_or_rate);
            if let Some(skip) = roles.skip {
                grads[skip] = gate_grads.skip;
            }
        }
        grads
    }
}
