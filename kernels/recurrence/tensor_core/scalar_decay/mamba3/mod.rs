//! Mamba-3, whose queries and keys for each head never reach memory. `docs/kernels.md` has the equations.

mod edges;
mod gradients;
mod partials;
mod prepare;

use std::sync::Arc;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
pub use edges::{Edge, EdgeTokens};

use super::{
    pass::{EndGrads, Pass, Settings, Tensors},
    rotary::{self, BIASES, KEY_BIAS, QUERY_BIAS},
    warp_item::WRITE_BYTES,
};
use crate::{
    common::{
        Kernel, Planned, Spec,
        gpu::{
            column_sums, column_sums_in_order,
            cube::{required, unpack},
            dense::contiguous,
        },
        tile::{
            PAIRS, PairFloatsLaunch, SIDE, TILE,
            arguments::{Grid, buffer, matrix, readable, tiles},
        },
    },
    recurrence::{
        Problem,
        tensor_core::common::{launcher::Launcher, plan::Plan},
    },
};

/// `problem` is the linear recurrence, with a key head for each group, and `angles` is a head's number of them.
///
/// The inputs are `x, B, C, g, dt, own, earlier, rates, b_bias, c_bias, skip, state, angles`, of which the last
/// three may be absent. `own` is `λ dt`, `earlier` is `(1 − λ) dt`, and `rates` is `π tanh(theta)`. The state already
/// has what the first token writes of the token before it. The results are the output, the state and the angles,
/// which are zeros for an empty sequence.
pub fn plan(problem: &Problem, angles: usize, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
    let turned_blocks = (angles as u32).div_ceil(PAIRS);
    let kernel =
        Mamba3 { settings: Settings::new(Plan::new(problem, device, emulate)?, turned_blocks)?, angles };
    let plan = &kernel.settings.plan;
    plan.check_smem(plan.key_items() * plan.key_blocks, gradients::bytes(turned_blocks))?;
    plan.check_floats("the angles' vectors", &kernel.rotary()[1], 1)?;
    plan.check_floats("the gates' partial gradients", &kernel.partials(), 1)?;
    plan.check_floats("the biases' partial gradients", &kernel.bias_shares(), 1)?;
    plan.check_floats("the rates' partial gradients", &kernel.rate_shares(), 1)?;
    Ok(Arc::new(kernel))
}

#[derive(Debug)]
struct Mamba3 {
    settings: Settings,
    angles: usize,
}

/// The inputs that the scans do not take, or their gradients.
struct Extras {
    steps: CubeTensor,
    earlier: CubeTensor,
    rates: CubeTensor,
    key_biases: CubeTensor,
    query_biases: CubeTensor,
    angles: Option<CubeTensor>,
}

fn sorted(inputs: Vec<Option<CubeTensor>>) -> (Tensors, Extras) {
    let [x, b, c, g, dt, own, earlier, rates, b_bias, c_bias, skip, start, angles] = unpack(inputs);
    let [v, k, q] = [x, b, c].map(required).map(readable);
    let [decay, steps, strength, earlier, rates, key_biases, query_biases] =
        [g, dt, own, earlier, rates, b_bias, c_bias].map(required).map(contiguous);
    let [skip, angles] = [skip, angles].map(|input| input.map(contiguous));
    (
        Tensors { q, k, v, decay, strength, skip, start },
        Extras { steps, earlier, rates, key_biases, query_biases, angles },
    )
}

fn floats(dims: impl Into<burn::tensor::Shape>) -> Spec {
    Spec::new(dims, DType::F32)
}

impl Mamba3 {
    fn turned_blocks(&self) -> u32 {
        self.settings.layout.turned_blocks
    }

    /// Those of [`Pass::rotary`].
    fn rotary(&self) -> [Spec; 3] {
        let (plan, turned_blocks) = (&self.settings.plan, self.turned_blocks());
        [
            plan.tile_buffer(plan.schedule.chunks * turned_blocks as usize),
            plan.vectors(rotary::vectors(turned_blocks) as usize),
            plan.vector_buffer(plan.problem.value_heads * plan.key_blocks * BIASES as usize),
        ]
    }

    fn state_angles(&self) -> Spec {
        let problem = &self.settings.plan.problem;
        floats([problem.sequences.count(), problem.value_heads, self.angles])
    }

    fn partials(&self) -> Spec {
        let plan = &self.settings.plan;
        plan.vectors(plan.key_blocks * plan.value_blocks * partials::VECTORS as usize)
    }

    fn bias_shares(&self) -> Spec {
        let Plan { problem, schedule, value_blocks, .. } = &self.settings.plan;
        floats([
            schedule.chunks.max(1) * value_blocks,
            BIASES as usize,
            problem.value_heads * problem.key_size,
        ])
    }

    fn rate_shares(&self) -> Spec {
        let Problem { sequences, key_heads, .. } = &self.settings.plan.problem;
        floats([*key_heads, sequences.tokens(), self.angles])
    }

    /// A tensor whose rows have the angles of this many heads.
    fn pair_floats(&self, on: &Launcher, tensor: Option<&CubeTensor>, heads: usize) -> PairFloatsLaunch {
        let size = if tensor.is_some() { self.angles } else { 0 };
        PairFloatsLaunch::new(buffer(tensor.unwrap_or(&on.unused())), heads as u32, size as u32)
    }

    /// `saved` is in the order of [`saved`](Kernel::saved).
    fn pass<'a>(&'a self, on: Launcher<'a>, inputs: Tensors, saved: Vec<CubeTensor>) -> Pass<'a> {
        let [gates, states, transitions, rates, vectors, biases] = unpack(saved);
        let (inverses, errors, rotary) = (on.unused(), on.unused(), Some([rates, vectors, biases]));
        Pass { settings: &self.settings, on, inputs, gates, states, transitions, inverses, errors, rotary }
    }

    /// Fills the gates and the rotary tensors of `saved`, and returns the final angles.
    fn prepare(&self, on: &Launcher, inputs: &Tensors, extras: &Extras, saved: &[CubeTensor]) -> CubeTensor {
        let (plan, turned_blocks) = (&self.settings.plan, self.turned_blocks());
        let [gates, _, _, rate_tiles, vectors, biases] = unpack(saved.iter().collect());
        let (heads, rates) = (plan.problem.value_heads, || self.pair_floats(on, Some(&extras.rates), 1));
        let totals = on.empty(&plan.vectors(turned_blocks.div_ceil(SIDE / PAIRS) as usize));
        let end = match plan.problem.sequences.has_empty() {
            true => on.zeros(&self.state_angles()),
            false => on.empty(&self.state_angles()),
        };
        let [log_decays, steps, own, earlier] =
            [&inputs.decay, &extras.steps, &inputs.strength, &extras.earlier].map(buffer);
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that the indices fit,
        // and accesses past a sequence's tokens, a head's size or its angles are masked.
        unsafe {
            let Grid { count, dim, launch } = on.warp_grid(0);
            prepare::gather::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                prepare::GatesLaunch::new(log_decays, steps, own, earlier),
                rates(),
                buffer(gates),
                buffer(vectors),
                buffer(&totals),
                turned_blocks,
            );
            let Grid { count, dim, launch } = on.warp_grid(0);
            prepare::advance::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                buffer(&totals),
                self.pair_floats(on, extras.angles.as_ref(), heads),
                self.pair_floats(on, Some(&end), heads),
                buffer(vectors),
                turned_blocks,
            );
            let Grid { count, dim, launch } = on.grid(plan.schedule.chunks * turned_blocks as usize, TILE);
            prepare::split_rates::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                rates(),
                tiles(rate_tiles),
                turned_blocks,
            );
            let Grid { count, dim, launch } = on.grid(heads * plan.key_blocks, 0);
            prepare::pad_biases::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                buffer(&extras.query_biases),
                buffer(&extras.key_biases),
                buffer(biases),
                plan.problem.key_size as u32,
            );
        }
        end
    }

    /// See [`gradients::end_angle_grads`].
    fn end_angle_grads(
        &self,
        pass: &Pass,
        state_grad: Option<&CubeTensor>,
        angle_grads: Option<CubeTensor>,
    ) -> Option<CubeTensor> {
        let Some(state_grad) = state_grad else { return angle_grads };
        let (on, problem) = (&pass.on, &self.settings.plan.problem);
        // A final state seldom has a gradient, so it is computed again rather than kept.
        let ([_, state], sums) = (pass.scan_forward(false), on.empty(&self.state_angles()));
        let Grid { count, dim, launch } = on.grid(problem.sequences.count() * problem.value_heads, 0);
        // SAFETY: there is a cube for each matrix of the state, and a head has no more angles than a cube has threads.
        unsafe {
            gradients::end_angle_grads::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                self.pair_floats(on, angle_grads.as_ref(), problem.value_heads),
                buffer(&state),
                buffer(state_grad),
                self.pair_floats(on, Some(&sums), problem.value_heads),
                problem.value_size as u32,
                problem.key_size as u32,
            );
        }
        Some(sums)
    }

    /// A buffer with rows for each chunk. Those that only fill a capacity are never written.
    fn chunk_shares(&self, on: &Launcher, spec: &Spec) -> CubeTensor {
        if self.settings.plan.problem.sequences.is_packed() { on.zeros(spec) } else { on.empty(spec) }
    }

    /// Adds up one plane of [`chunk_shares`](Self::chunk_shares), in an order that no capacity changes.
    fn sum_chunks(&self, shares: &CubeTensor, plane: u32, shape: &[usize]) -> CubeTensor {
        let usual_rows = self.settings.plan.problem.sequences.tokens().div_ceil(SIDE as usize);
        let planes = plane as usize..plane as usize + 1;
        column_sums_in_order(shares, shares.meta.shape().dims(), usual_rows, planes, shape)
    }

    /// Returns the gradients of `g`, `dt`, `own` and `earlier`, and that of `D`.
    fn gate_grads(&self, pass: &Pass, partials: &CubeTensor) -> ([CubeTensor; 4], CubeTensor) {
        let (on, plan) = (&pass.on, &self.settings.plan);
        let heads = plan.problem.value_heads;
        let grads = [(); 4].map(|()| on.grad_of(&pass.inputs.decay));
        let skip_shares = self.chunk_shares(on, &floats([plan.schedule.chunks.max(1), 1, heads]));
        let [log_decays, steps, own, earlier] = grads.each_ref().map(buffer);
        let Grid { count, dim, launch } = on.warp_grid(WRITE_BYTES);
        // SAFETY: as in `prepare`.
        unsafe {
            partials::sum::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                buffer(partials),
                buffer(&pass.gates),
                partials::GradsLaunch::new(log_decays, steps, own, earlier),
                buffer(&skip_shares),
                self.turned_blocks(),
            );
        }
        (grads, self.sum_chunks(&skip_shares, 0, &[heads]))
    }
}

impl Kernel<CubeTensor> for Mamba3 {
    fn saved(&self) -> Vec<Spec> {
        self.settings.saved().into_iter().chain(self.rotary()).collect()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        const STATES: usize = 1;
        let (inputs, extras) = sorted(inputs);
        let on = Launcher::new(&self.settings.plan, &inputs.q);
        let buffer_for = |(index, spec)| if save || index != STATES { on.empty(&spec) } else { on.unused() };
        let saved = Vec::from_iter(self.saved().into_iter().enumerate().map(buffer_for));
        let angles = self.prepare(&on, &inputs, &extras, &saved);
        let [output, end] = self.pass(on, inputs, saved.clone()).scan_forward(save);
        [output, end, angles].into_iter().chain(saved.into_iter().filter(|_| save)).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let ((inputs, extras), plan) = (sorted(inputs), &self.settings.plan);
        let Problem { ref sequences, key_heads: groups, value_heads: heads, key_size, .. } = plan.problem;
        let (on, [output, end, angles]) = (Launcher::new(plan, &inputs.q), unpack(output_grads));
        let grads = EndGrads::new(&on, plan, &inputs, [output, end]);
        let pass = self.pass(on, inputs, saved);
        let Pass { on, inputs, .. } = &pass;
        let end_angles = self.end_angle_grads(&pass, grads.end.as_ref(), angles.map(contiguous));
        let state_grads = pass.scan_backward(&grads);

        let [c, b] = [&inputs.q, &inputs.k].map(|input| on.grad_of(input));
        let (rate_shares, bias_shares) =
            (on.per_token(&self.rate_shares()), self.chunk_shares(on, &self.bias_shares()));
        let (partials, angles) =
            (on.empty(&self.partials()), extras.angles.map(|_| on.zeros(&self.state_angles())));
        let [own_c, own_b, values, output_grad] =
            [&inputs.q, &inputs.k, &inputs.v, &grads.output].map(matrix);
        let Grid { count, dim, launch } =
            on.grid(plan.key_items() * plan.key_blocks, gradients::bytes(self.turned_blocks()));
        // SAFETY: as in `prepare`.
        unsafe {
            gradients::gradients::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                gradients::InputsLaunch::new(
                    own_c,
                    own_b,
                    values,
                    output_grad,
                    tiles(&pass.states),
                    tiles(&state_grads),
                    buffer(&pass.gates),
                    pass.rotary_inputs().expect("a pass of Mamba-3 has them"),
                    self.pair_floats(on, end_angles.as_ref(), heads),
                ),
                gradients::GradsLaunch::new(
                    matrix(&c),
                    matrix(&b),
                    self.pair_floats(on, Some(&rate_shares), 1),
                    sequences.tokens() as u32,
                    self.pair_floats(on, angles.as_ref(), heads),
                    buffer(&bias_shares),
                    key_size as u32,
                    buffer(&partials),
                ),
            );
        }
        drop(state_grads);
        let ([g, dt, own, earlier], skip) = self.gate_grads(&pass, &partials);
        let [b_bias, c_bias] =
            [KEY_BIAS, QUERY_BIAS].map(|bias| self.sum_chunks(&bias_shares, bias, &[heads, key_size]));
        let rates = column_sums(
            &rate_shares,
            [groups, 1, sequences.tokens() * self.angles],
            0..1,
            &[sequences.batch, sequences.time, self.angles],
        );
        let required = [grads.v, b, c, g, dt, own, earlier, rates, b_bias, c_bias, skip].map(Some);
        required.into_iter().chain([grads.start, angles]).collect()
    }
}
