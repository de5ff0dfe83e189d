//! One decay for each head: the gated delta rule, and Mamba2's scan.
//!
//! Mamba2 is the delta rule without its correction. Its `C`, `B` and `x` are the queries, keys and
//! values, and `dt` is the strength of a write.

mod gates;
mod gradients;
mod prepare;
mod scan;

use burn::tensor::DType;
use burn_cubecl::{kernel::into_contiguous, tensor::CubeTensor};

use super::{
    launcher::{Direction, Grid, Launcher, Scan, buffer, matrix, readable, tiles},
    plan::Plan,
    tile::WARPS,
};
use crate::kernels::{
    Kernel, Operation, Spec,
    cube::{required, unpack},
};

#[derive(Debug)]
pub struct ScalarDecay {
    plan: Plan,
    layout: scan::Layout,
    scale: f32,
    /// 0 when queries and keys are not normalised.
    epsilon: f32,
}

/// Either op's inputs or their gradients, under the delta rule's names.
struct Tensors {
    q: CubeTensor,
    k: CubeTensor,
    v: CubeTensor,
    /// The log-decay of each token, or Mamba2's rate for each head.
    decay: CubeTensor,
    strength: CubeTensor,
    skip: Option<CubeTensor>,
    start: Option<CubeTensor>,
}

impl Tensors {
    fn from_inputs(inputs: Vec<Option<CubeTensor>>, delta: bool) -> Self {
        let [q, k, v, decay, strength, skip, start] = if delta {
            let [q, k, v, g, beta, start] = unpack(inputs);
            [q, k, v, g, beta, None, start]
        } else {
            let [x, dt, a, b, c, skip, start] = unpack(inputs);
            [c, b, x, a, dt, skip, start]
        };
        let [q, k, v] = [q, k, v].map(required).map(readable);
        let [decay, strength] = [decay, strength].map(required).map(into_contiguous);
        Self { q, k, v, decay, strength, skip: skip.map(into_contiguous), start }
    }

    fn into_input_order(self, delta: bool) -> Vec<Option<CubeTensor>> {
        let [q, k, v, decay, strength] = [self.q, self.k, self.v, self.decay, self.strength].map(Some);
        if delta {
            vec![q, k, v, decay, strength, self.start]
        } else {
            vec![v, strength, decay, k, q, self.skip, self.start]
        }
    }
}

impl ScalarDecay {
    pub fn new(plan: Plan) -> Result<Self, String> {
        let (delta, scale, epsilon) = match plan.problem.operation {
            Operation::GatedDelta { scale, l2_norm_epsilon } => {
                (true, scale as f32, l2_norm_epsilon.unwrap_or(0.0) as f32)
            }
            _ => (false, 1.0, 0.0),
        };
        let key_blocks = plan.key_blocks as u32;
        let layout = |stages| scan::Layout { delta, key_blocks, stages };
        let layout = layout(plan.stages(|stages| layout(stages).bytes()));
        let kernel = Self { plan, layout, scale, epsilon };
        let plan = &kernel.plan;
        plan.check_scan_space(layout.bytes())?;
        plan.check_space(plan.items(), if delta { prepare::bytes(key_blocks) } else { 0 })?;
        plan.check_space(kernel.gradient_cubes(), gradients::bytes(delta))?;
        plan.check_floats(
            "the gates",
            &Spec::new([plan.problem.sequences.tokens(), plan.problem.value_heads], DType::F32),
            1,
        )?;
        plan.check_floats("the gates' partial gradients", &kernel.partials(), 1)?;
        Ok(kernel)
    }

    fn is_normalised(&self) -> bool {
        self.epsilon > 0.0
    }

    fn gradient_cubes(&self) -> usize {
        let plan = &self.plan;
        plan.schedule.chunks * plan.problem.key_heads * if self.is_normalised() { 1 } else { plan.key_blocks }
    }

    fn partials(&self) -> Spec {
        self.plan.vectors(self.plan.key_blocks * gates::partial::VECTORS as usize)
    }

    /// The grid of a kernel that gives each item a warp.
    fn warp_grid(&self, on: &Launcher) -> Grid {
        on.grid(self.plan.items().div_ceil(WARPS as usize), 0)
    }

    fn scan_inputs(
        &self,
        on: &Launcher,
        inputs: &Tensors,
        values: &CubeTensor,
        gates: &CubeTensor,
        inverses: &CubeTensor,
    ) -> scan::InputsLaunch {
        let skip = inputs.skip.clone().unwrap_or_else(|| on.unused());
        scan::InputsLaunch::new(
            matrix(&inputs.q),
            matrix(&inputs.k),
            matrix(values),
            buffer(gates),
            tiles(inverses),
            self.scale,
            buffer(&skip),
            inputs.skip.is_some().into(),
            self.layout,
        )
    }

    /// Returns the gradients of `decay`, `strength` and `skip`.
    fn gate_grads(
        &self,
        on: &Launcher,
        inputs: &Tensors,
        partials: &CubeTensor,
    ) -> (CubeTensor, CubeTensor, Option<CubeTensor>) {
        let (plan, delta) = (&self.plan, self.layout.delta);
        let strength_grad = on.grad_of(&inputs.strength);
        let decay_grad = if delta {
            on.grad_of(&inputs.decay)
        } else {
            on.empty(&Spec::new([plan.items().max(1), 2], DType::F32))
        };
        let Grid { count, dim, launch } = self.warp_grid(on);
        // SAFETY: as in the forward.
        unsafe {
            gates::scatter::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                buffer(partials),
                buffer(&inputs.decay),
                buffer(&inputs.strength),
                buffer(&decay_grad),
                buffer(&strength_grad),
                delta,
            );
        }
        if delta {
            return (decay_grad, strength_grad, None);
        }
        let heads = plan.problem.value_heads;
        let [rate_grad, skip_grad] = [(); 2].map(|()| on.empty(&Spec::new([heads], DType::F32)));
        let Grid { count, dim, launch } = on.grid(heads, gates::SUM_BYTES);
        // SAFETY: there is a cube for each head, and a pair of shares for each item.
        unsafe {
            gates::sum_shares::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                buffer(&decay_grad),
                buffer(&rate_grad),
                buffer(&skip_grad),
            );
        }
        (rate_grad, strength_grad, Some(skip_grad))
    }
}

impl Kernel<CubeTensor> for ScalarDecay {
    /// Each chunk's gates and start state, the pieces' transitions, then the delta rule's inverses and errors.
    fn saved(&self) -> Vec<Spec> {
        let plan = &self.plan;
        let mut saved =
            vec![plan.vectors(gates::vectors(self.layout.delta) as usize), plan.states(), plan.transitions()];
        if self.layout.delta {
            saved.extend([plan.tiles(1), plan.tiles(plan.value_blocks)]);
        }
        saved
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let scan::Layout { delta, key_blocks, .. } = self.layout;
        let inputs = Tensors::from_inputs(inputs, delta);
        let start = inputs.start.clone().map(into_contiguous);
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &inputs.q));
        let specs = self.saved();
        let [gates, states, transitions, inverses, errors] =
            [(0, true), (1, save), (2, true), (3, delta), (4, delta && save)]
                .map(|(index, is_used)| if is_used { on.empty(&specs[index]) } else { on.unused() });
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));

        let Grid { count, dim, launch } = self.warp_grid(&on);
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that
        // the indices fit, and accesses past a chunk's tokens or a head's size are masked.
        unsafe {
            gates::gather::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                buffer(&inputs.decay),
                buffer(&inputs.strength),
                buffer(&gates),
                delta,
            );
        }
        if delta {
            let Grid { count, dim, launch } = on.grid(plan.items(), prepare::bytes(key_blocks));
            // SAFETY: as above.
            unsafe {
                prepare::prepare::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    on.geometry(),
                    matrix(&inputs.q),
                    matrix(&inputs.k),
                    self.epsilon,
                    buffer(&gates),
                    tiles(&inverses),
                    key_blocks,
                );
            }
        }
        on.scan(
            Direction::Forward,
            self.layout.bytes(),
            [start.as_ref(), Some(&end)],
            &transitions,
            |scan| {
                let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
                let (inputs, save) = (
                    self.scan_inputs(&on, &inputs, &inputs.v, &gates, &inverses),
                    u32::from(save && !is_summary),
                );
                // SAFETY: as above, and the saved buffers are only touched when they are real.
                unsafe {
                    scan::forward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        inputs,
                        save,
                        matrix(&output),
                        tiles(&states),
                        tiles(&errors),
                    );
                }
            },
        );
        let saved = [gates, states, transitions, inverses, errors].into_iter().take(if save {
            specs.len()
        } else {
            0
        });
        [output, end].into_iter().chain(saved).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        mut saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let delta = self.layout.delta;
        let inputs = Tensors::from_inputs(inputs, delta);
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &inputs.q));
        saved.resize_with(5, || on.unused());
        let [gates, states, transitions, inverses, errors] = unpack(saved);
        let [output_grad, end_grad] = unpack(output_grads);
        let output_grad = output_grad.map_or_else(|| on.zeros(&plan.problem.output()), readable);
        let end_grad = end_grad.map(into_contiguous);

        let (v, state_grads) = (on.grad_of(&inputs.v), on.empty(&plan.states()));
        let start = inputs.start.as_ref().map(|_| on.empty(&plan.problem.state()));
        on.scan(
            Direction::Backward,
            self.layout.bytes(),
            [end_grad.as_ref(), start.as_ref()],
            &transitions,
            |scan| {
                let Scan { grid: Grid { count, dim, launch }, geometry, ends, .. } = scan;
                let inputs = self.scan_inputs(&on, &inputs, &output_grad, &gates, &inverses);
                // SAFETY: as in the forward.
                unsafe {
                    scan::backward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        inputs,
                        matrix(&v),
                        tiles(&state_grads),
                    );
                }
            },
        );
        drop(inverses);

        let (q, k, partials) = (on.grad_of(&inputs.q), on.grad_of(&inputs.k), on.empty(&self.partials()));
        let Grid { count, dim, launch } = on.grid(self.gradient_cubes(), gradients::bytes(delta));
        let operands = gradients::InputsLaunch::new(
            matrix(&inputs.q),
            matrix(&inputs.k),
            if delta { tiles(&errors) } else { matrix(&inputs.v) },
            matrix(&output_grad),
            matrix(&v),
            tiles(&states),
            tiles(&state_grads),
            buffer(&gates),
            self.scale,
            self.is_normalised().into(),
            delta,
        );
        // SAFETY: as in the forward.
        unsafe {
            gradients::gradients::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                operands,
                matrix(&q),
                matrix(&k),
                buffer(&partials),
            );
        }
        let (decay, strength, skip) = self.gate_grads(&on, &inputs, &partials);
        Tensors { q, k, v, decay, strength, skip, start }.into_input_order(delta)
    }
}
