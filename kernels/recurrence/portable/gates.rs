//! Packs an op's per-head scalars into gates, and turns the gates' gradients into those of the scalars.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::{Recurrence, layout::*};
use crate::common::{
    Spec,
    gpu::{
        baseline::{Launch, element},
        chunks::{Chunks, Uploaded},
        cube::empty,
        dense::contiguous,
        rows::decay,
    },
};

const UNITS: usize = 256;

/// The strength is `[batch, time, heads]`. The log-decay either has that shape too, or is the strength times
/// a rate for each head.
pub struct Gates {
    strength: CubeTensor,
    log_decay_or_rate: CubeTensor,
    skip: Option<CubeTensor>,
}

pub struct GateGrads {
    pub strength: CubeTensor,
    pub log_decay_or_rate: CubeTensor,
    pub skip: Option<CubeTensor>,
}

impl Gates {
    pub fn new(strength: CubeTensor, log_decay_or_rate: CubeTensor, skip: Option<CubeTensor>) -> Self {
        let [strength, log_decay_or_rate] = [strength, log_decay_or_rate].map(contiguous);
        Self { strength, log_decay_or_rate, skip: skip.map(contiguous) }
    }

    fn has_rate(&self) -> bool {
        self.log_decay_or_rate.meta.num_dims() == 1
    }

    /// The buffer of gates, with room for the shares of their gradients if `backward`.
    pub fn pack(&self, plan: &Recurrence, backward: bool) -> CubeTensor {
        let (gates, count) =
            (empty(&self.strength, &plan.gates(backward)), self.strength.meta.num_elements());
        let launch = Launch::new(&gates, count.div_ceil(UNITS), UNITS, 0);
        // SAFETY: there are `count` gates, and the inputs are contiguous with the shapes above.
        unsafe {
            pack_gates::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&self.strength),
                launch.bind(&self.log_decay_or_rate),
                launch.bind_optional(self.skip.as_ref()),
                launch.bind(&gates),
                plan.sizes(backward),
                count,
                self.skip.is_some().into(),
                self.has_rate(),
            );
        }
        gates
    }

    /// Adds up the shares in `gates`. The values and the output's gradient are padded to quads.
    pub fn grads(
        &self,
        plan: &Recurrence,
        chunks: &Uploaded,
        gates: &CubeTensor,
        [values, output_grad]: [&CubeTensor; 2],
    ) -> GateGrads {
        let (heads, per_token) =
            (plan.problem.value_heads, Spec::new(self.strength.meta.shape().clone(), DType::F32));
        let partials = [plan.chunking.count(), 2, heads];
        let decay_spec = if self.has_rate() { Spec::new(partials, DType::F32) } else { per_token.clone() };
        let (strength, decay) = (empty(gates, &per_token), empty(gates, &decay_spec));
        let launch = Launch::new(gates, plan.chunking.count() * heads, CHUNK, 2 * CHUNK * size_of::<f32>());
        // SAFETY: chunks lie within the tokens, and the buffers have the shapes that `Sizes` indexes.
        unsafe {
            unpack_gate_grads::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                chunks.bind(&launch),
                launch.bind(gates),
                launch.bind(&self.log_decay_or_rate),
                launch.bind(values),
                launch.bind(output_grad),
                launch.bind(&strength),
                launch.bind(&decay),
                plan.sizes(true),
                self.skip.is_some().into(),
                self.has_rate(),
                element(values.dtype),
            );
        }
        let per_head = |plane| plan.chunking.column_sums(&decay, 1, [2, heads], plane..plane + 1, &[heads]);
        GateGrads {
            strength: chunks.clear_padding(strength),
            skip: self.skip.as_ref().map(|_| per_head(1)),
            log_decay_or_rate: if self.has_rate() { per_head(0) } else { chunks.clear_padding(decay) },
        }
    }
}

#[cube(launch_unchecked)]
fn pack_gates(
    strengths: &[f32],
    log_decays_or_rates: &[f32],
    skips: &[f32],
    gates: &mut [Quad],
    sizes: &Sizes,
    count: usize,
    has_skip: u32,
    #[comptime] has_rate: bool,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let head = index % sizes.heads;
        let strength = strengths[index];
        let log_decay =
            if has_rate { strength * log_decays_or_rates[head] } else { log_decays_or_rates[index] };
        let mut gate = Quad::new(0.0f32);
        gate.insert(GATE_DECAY, decay(log_decay));
        gate.insert(GATE_STRENGTH, strength);
        if has_skip != 0 {
            gate.insert(GATE_SKIP, skips[head]);
        }
        gates[index * sizes.gate_pitch] = gate;
    }
}

/// A cube takes one chunk of one head. With a rate, `decay_grads` is `[chunk, 2, head]`: the chunk's
/// shares of the gradients of the rate and of the skip.
#[cube(launch_unchecked)]
fn unpack_gate_grads<E: Float>(
    chunks: &Chunks,
    gates: &[Quad],
    rates: &[f32],
    values: &[Vector<E, Const<4>>],
    output_grads: &[Vector<E, Const<4>>],
    strength_grads: &mut [f32],
    decay_grads: &mut [f32],
    sizes: &Sizes,
    has_skip: u32,
    #[comptime] has_rate: bool,
    #[define(E)] _dtype: ElemType,
) {
    let (index, head) = (CUBE_POS / sizes.heads, CUBE_POS % sizes.heads);
    if index >= chunks.count {
        terminate!();
    }
    let chunk = chunks.chunk(index);
    let unit = UNIT_POS as usize;
    let token = chunk.start + unit;
    let mut rate_grad = 0.0f32;
    if token < chunk.end {
        let gate = sizes.gate(token, head);
        let mut grads = Quad::new(0.0f32);
        for share in 1..sizes.gate_pitch {
            grads += gates[gate + share];
        }
        let mut strength_grad = grads.extract(GATE_STRENGTH);
        if has_rate {
            strength_grad += rates[head] * grads.extract(GATE_DECAY);
            rate_grad = gates[gate].extract(GATE_STRENGTH) * grads.extract(GATE_DECAY);
        } else {
            decay_grads[token * sizes.heads + head] = grads.extract(GATE_DECAY);
        }
        strength_grads[token * sizes.heads + head] = strength_grad;
    }

    if has_rate {
        let mut skip_grad = Quad::new(0.0f32);
        if has_skip != 0 {
            for i in range_stepped(unit, (chunk.end - chunk.start) * sizes.value_quads, CHUNK) {
                let at = sizes.value(chunk.start + i / sizes.value_quads, head, i % sizes.value_quads);
                skip_grad += Quad::cast_from(values[at]) * Quad::cast_from(output_grads[at]);
            }
        }
        let mut shares = Shared::<[f32]>::new_slice(2 * CHUNK);
        shares[unit] = rate_grad;
        shares[CHUNK + unit] = skip_grad.vector_sum();
        sync_cube();
        if unit < 2 {
            let mut sum = 0.0f32;
            for other in 0..CHUNK {
                sum += shares[unit * CHUNK + other];
            }
            decay_grads[(index * 2 + unit) * sizes.heads + head] = sum;
        }
    }
}
