//! A decay for each key channel, with a rank-one correction: RWKV-7's recurrence.

mod gradients;
mod prepare;
mod scan;
mod steep;
mod vectors;

use burn::tensor::DType;
use burn_cubecl::{kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use self::{
    steep::SteepLaunch,
    vectors::{ScaledLaunch, VectorsLaunch},
};
use super::{
    launcher::{Direction, Grid, Launcher, Scan, buffer, floats, matrix, readable, tiles},
    plan::{GRANULE, Plan},
    tile::SIDE,
};
use crate::kernels::{
    Kernel, Spec,
    cube::{required, unpack},
};

#[derive(Debug)]
pub struct VectorDecay {
    plan: Plan,
    layout: scan::Layout,
    /// Whether no declared bound rules out [`steep`] chunks.
    may_be_steep: bool,
}

/// What the scans read of [`prepare::Outputs`].
struct Prepared {
    readers: CubeTensor,
    b: CubeTensor,
    k: CubeTensor,
    inverses: CubeTensor,
    decays: CubeTensor,
    steep_flags: CubeTensor,
    steep_scores: CubeTensor,
}

impl Prepared {
    const TENSORS: usize = 7;

    fn new(tensors: Vec<CubeTensor>) -> Self {
        let [readers, b, k, inverses, decays, steep_flags, steep_scores] = unpack(tensors);
        Self { readers, b, k, inverses, decays, steep_flags, steep_scores }
    }

    fn into_tensors(self) -> [CubeTensor; Self::TENSORS] {
        [self.readers, self.b, self.k, self.inverses, self.decays, self.steep_flags, self.steep_scores]
    }

    fn scaled(&self) -> ScaledLaunch {
        ScaledLaunch::new(tiles(&self.readers), tiles(&self.b), tiles(&self.k))
    }
}

/// A head's `count` of blocks. If it `is_narrow`, the compiler sees that to be 1 and drops the loop,
/// which saves registers at RWKV-7's usual head size.
#[cube]
fn blocks(count: u32, #[comptime] is_narrow: bool) -> u32 {
    if is_narrow { 1u32.runtime() } else { count }
}

fn vectors([r, w, k, a, b]: [&CubeTensor; 5]) -> VectorsLaunch {
    VectorsLaunch::new(matrix(r), floats(w), matrix(k), matrix(a), matrix(b))
}

/// The memory of a dense tensor, for elements of another dtype of the same size.
fn reused_as(tensor: &CubeTensor, dtype: DType) -> CubeTensor {
    let CubeTensor { client, device, meta, handle, .. } = tensor.clone();
    CubeTensor::new_contiguous(client, device, meta.shape().clone(), handle, dtype)
}

impl VectorDecay {
    pub fn new(plan: Plan, min_log_decay: Option<f64>) -> Result<Self, String> {
        let may_be_steep =
            min_log_decay.is_none_or(|bound| bound * f64::from(SIDE) < steep::LEAST_SUM.into());
        let layout = |stages| scan::Layout { key_blocks: plan.key_blocks as u32, stages };
        let layout = layout(plan.stages(|stages| layout(stages).bytes()));
        plan.check_scan_space(layout.bytes())?;
        plan.check_space(plan.items() * plan.key_blocks, steep::gradients::BYTES)?;
        let problem = &plan.problem;
        plan.check_floats(
            "`w`",
            &Spec::new([problem.sequences.tokens(), problem.key_heads, problem.key_size], DType::F32),
            2,
        )?;
        let kernel = Self { plan, layout, may_be_steep };
        let [readers, .., steep_scores] = kernel.prepared();
        kernel.plan.check_tiles("the scaled vectors", &readers)?;
        kernel.plan.check_tiles("the scores", &steep_scores)?;
        Ok(kernel)
    }

    /// The fields of [`Prepared`].
    fn prepared(&self) -> [Spec; Prepared::TENSORS] {
        let plan = &self.plan;
        let if_steep = |spec: Spec| if self.may_be_steep { spec } else { Spec::new([GRANULE], spec.dtype) };
        [
            plan.tiles(2 * plan.key_blocks),
            plan.tiles(plan.key_blocks),
            plan.tiles(plan.key_blocks),
            plan.tiles(1),
            plan.vectors(plan.key_blocks),
            if_steep(Spec::new([plan.items().max(1)], DType::F32)),
            if_steep(plan.tiles(steep::SCORES as usize)),
        ]
    }

    /// See [`blocks`]. The emulation would gain nothing but another kernel to compile.
    fn is_narrow(&self, blocks: usize) -> bool {
        blocks == 1 && self.plan.engine.is_hardware()
    }

    fn steep(&self, flags: &CubeTensor, scores: &CubeTensor) -> SteepLaunch {
        SteepLaunch::new(self.may_be_steep.into(), buffer(flags), buffer(scores))
    }

    fn prepare(&self, on: &Launcher, inputs: [&CubeTensor; 5]) -> Prepared {
        let prepared = Prepared::new(self.prepared().iter().map(|spec| on.empty(spec)).collect());
        let outputs = || {
            let steep = self.steep(&prepared.steep_flags, &prepared.steep_scores);
            prepare::OutputsLaunch::new(
                prepared.scaled(),
                tiles(&prepared.inverses),
                buffer(&prepared.decays),
                steep,
            )
        };
        let Grid { count, dim, launch } = on.grid(self.plan.items(), prepare::BYTES);
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that
        // the indices fit, and accesses past a chunk's tokens or a head's size are masked.
        unsafe {
            prepare::prepare::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                vectors(inputs),
                outputs(),
                self.is_narrow(self.plan.key_blocks),
            );
        }
        if self.may_be_steep {
            let Grid { count, dim, launch } = on.grid(self.plan.items(), steep::prepare::BYTES);
            // SAFETY: as above.
            unsafe {
                steep::prepare::prepare_steep::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    on.geometry(),
                    vectors(inputs),
                    outputs(),
                );
            }
        }
        prepared
    }

    fn scan_inputs(&self, prepared: &Prepared, values: &CubeTensor) -> scan::InputsLaunch {
        scan::InputsLaunch::new(
            prepared.scaled(),
            tiles(&prepared.inverses),
            buffer(&prepared.decays),
            self.steep(&prepared.steep_flags, &prepared.steep_scores),
            matrix(values),
            self.layout,
        )
    }

    fn gradients(
        &self,
        on: &Launcher,
        inputs: impl Fn() -> gradients::InputsLaunch,
        decays: &CubeTensor,
        grads: [&CubeTensor; 5],
    ) {
        let cubes = self.plan.items() * self.plan.key_blocks;
        let Grid { count, dim, launch } = on.grid(cubes, gradients::BYTES);
        // SAFETY: as in `prepare`. Where an input shares memory with a gradient, each region belongs
        // to one cube, which has read it before it writes.
        unsafe {
            gradients::gradients::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                inputs(),
                vectors(grads),
                self.is_narrow(self.plan.value_blocks),
            );
        }
        if self.may_be_steep {
            let Grid { count, dim, launch } = on.grid(cubes, steep::gradients::BYTES);
            // SAFETY: as above.
            unsafe {
                steep::gradients::gradients_steep::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    on.geometry(),
                    inputs(),
                    buffer(decays),
                    vectors(grads),
                );
            }
        }
    }
}

impl Kernel<CubeTensor> for VectorDecay {
    /// The fields of [`Prepared`], each chunk's start state and corrections, and the pieces' transitions.
    fn saved(&self) -> Vec<Spec> {
        let plan = &self.plan;
        self.prepared()
            .into_iter()
            .chain([plan.states(), plan.tiles(plan.value_blocks), plan.transitions()])
            .collect()
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let [r, w, k, v, a, b, start] = unpack(inputs);
        let [r, k, v, a, b] = [r, k, v, a, b].map(required).map(readable);
        let (w, start) = (into_contiguous(required(w)), start.map(into_contiguous));
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &r));
        let prepared = self.prepare(&on, [&r, &w, &k, &a, &b]);

        let [states, corrections, transitions] = unpack(self.saved().split_off(Prepared::TENSORS));
        let [states, corrections] =
            [states, corrections].map(|spec| if save { on.empty(&spec) } else { on.unused() });
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));
        let transitions = on.empty(&transitions);
        let ends = [start.as_ref(), Some(&end)];
        on.scan(Direction::Forward, self.layout.bytes(), ends, &transitions, |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
            let (inputs, save) = (self.scan_inputs(&prepared, &v), u32::from(save && !is_summary));
            // SAFETY: as in `prepare`, and the saved buffers are only written when they are real.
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
                    tiles(&corrections),
                );
            }
        });
        let mut results = vec![output, end];
        if save {
            results.extend(prepared.into_tensors().into_iter().chain([states, corrections, transitions]));
        }
        results
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        mut saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [r, w, k, v, a, b, start] = unpack(inputs);
        let [r, k, v, a, b] = [r, k, v, a, b].map(required).map(readable);
        let w = into_contiguous(required(w));
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &r));
        let [states, corrections, transitions] = unpack(saved.split_off(Prepared::TENSORS));
        let prepared = Prepared::new(saved);
        let [output_grad, end_grad] = unpack(output_grads);
        let output_grad = output_grad.map_or_else(|| on.zeros(&plan.problem.output()), readable);
        let end_grad = end_grad.map(into_contiguous);

        let (v_grad, start_grad) = (on.grad_of(&v), start.map(|_| on.empty(&plan.problem.state())));
        let state_grads = on.empty(&plan.states());
        let correction_grads = on.per_token(&Spec::new(v.meta.shape().clone(), states.dtype));
        let ends = [end_grad.as_ref(), start_grad.as_ref()];
        on.scan(Direction::Backward, self.layout.bytes(), ends, &transitions, |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, .. } = scan;
            let inputs = self.scan_inputs(&prepared, &output_grad);
            // SAFETY: as in `prepare`.
            unsafe {
                scan::backward::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    geometry,
                    ends,
                    inputs,
                    matrix(&v_grad),
                    tiles(&state_grads),
                    matrix(&correction_grads),
                );
            }
        });
        // The gradients take the room of what only the scans read.
        drop((prepared.readers, prepared.b, prepared.k, prepared.inverses, prepared.steep_scores));

        let [r_grad, w_grad, k_grad, b_grad] = [&r, &w, &k, &b].map(|input| on.grad_of(input));
        let can_overwrite = plan.key_blocks == 1 && a.meta.shape() == v.meta.shape();
        let a_grad = if can_overwrite { reused_as(&correction_grads, a.dtype) } else { on.grad_of(&a) };
        let inputs = || {
            gradients::InputsLaunch::new(
                vectors([&r, &w, &k, &a, &b]),
                matrix(&v),
                tiles(&corrections),
                matrix(&output_grad),
                matrix(&correction_grads),
                tiles(&states),
                tiles(&state_grads),
                self.steep(&prepared.steep_flags, &on.unused()),
            )
        };
        self.gradients(&on, inputs, &prepared.decays, [&r_grad, &w_grad, &k_grad, &a_grad, &b_grad]);
        [r_grad, w_grad, k_grad, v_grad, a_grad, b_grad].map(Some).into_iter().chain([start_grad]).collect()
    }
}
