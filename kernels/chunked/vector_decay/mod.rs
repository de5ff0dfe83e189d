//! A decay for each key channel, with a rank-one correction: RWKV-7's recurrence.

mod gradients;
mod prepare;
mod scan;

use burn::tensor::DType;
use burn_cubecl::{kernel::into_contiguous, tensor::CubeTensor};

use super::{
    launcher::{Direction, Grid, Launcher, Scan, buffer, floats, matrix, readable, tiles},
    plan::Plan,
};
use crate::kernels::{
    Kernel, Spec,
    cube::{required, unpack},
};

/// Writers grow by the inverse of a chunk's decay. At this bound that is e^64, which leaves f32 and
/// bf16 ten orders of magnitude on either side.
const LOWEST_BOUND: f64 = -1.0;

#[derive(Debug)]
pub struct VectorDecay {
    plan: Plan,
    layout: scan::Layout,
}

/// What [`prepare::prepare`] writes.
struct Prepared {
    scaled: CubeTensor,
    inverses: CubeTensor,
    decays: CubeTensor,
}

impl VectorDecay {
    pub fn new(plan: Plan, min_log_decay: Option<f64>) -> Result<Self, String> {
        if !min_log_decay.is_some_and(|bound| bound >= LOWEST_BOUND) {
            return Err(format!(
                "it needs a `min_log_decay` of {LOWEST_BOUND} or more, not {min_log_decay:?}"
            ));
        }
        let layout = |stages| scan::Layout { key_blocks: plan.key_blocks as u32, stages };
        let layout = layout(plan.stages(|stages| layout(stages).bytes()));
        plan.check_scan_space(layout.bytes())?;
        plan.check_space(plan.items() * plan.key_blocks, gradients::BYTES)?;
        let problem = &plan.problem;
        plan.check_floats(
            "`w`",
            &Spec::new([problem.sequences.tokens(), problem.key_heads, problem.key_size], DType::F32),
            2,
        )?;
        let kernel = Self { plan, layout };
        kernel.plan.check_tiles("the scaled vectors", &kernel.saved()[0])?;
        Ok(kernel)
    }

    fn scan_inputs(&self, prepared: &Prepared, values: &CubeTensor) -> scan::InputsLaunch {
        let Prepared { scaled, inverses, decays } = prepared;
        scan::InputsLaunch::new(tiles(scaled), tiles(inverses), buffer(decays), matrix(values), self.layout)
    }
}

impl Kernel<CubeTensor> for VectorDecay {
    /// The fields of [`Prepared`], each chunk's start state and corrections, and the pieces' transitions.
    fn saved(&self) -> Vec<Spec> {
        let plan = &self.plan;
        let scaled = plan.tiles(prepare::KEY_VECTORS as usize * plan.key_blocks);
        vec![
            scaled,
            plan.tiles(1),
            plan.vectors(plan.key_blocks),
            plan.states(),
            plan.tiles(plan.value_blocks),
            plan.transitions(),
        ]
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let [r, w, k, v, a, b, start] = unpack(inputs);
        let [r, k, v, a, b] = [r, k, v, a, b].map(required).map(readable);
        let (w, start) = (into_contiguous(required(w)), start.map(into_contiguous));
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &r));
        let [scaled, inverses, decays, states, corrections, transitions] = unpack(self.saved());
        let prepared =
            Prepared { scaled: on.empty(&scaled), inverses: on.empty(&inverses), decays: on.empty(&decays) };
        let [states, corrections] =
            [states, corrections].map(|spec| if save { on.empty(&spec) } else { on.unused() });
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));

        let Grid { count, dim, launch } = on.grid(plan.items(), prepare::BYTES);
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that
        // the indices fit, and accesses past a chunk's tokens or a head's size are masked.
        unsafe {
            prepare::prepare::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                matrix(&r),
                floats(&w),
                matrix(&k),
                matrix(&a),
                matrix(&b),
                tiles(&prepared.scaled),
                tiles(&prepared.inverses),
                buffer(&prepared.decays),
            );
        }
        let transitions = on.empty(&transitions);
        on.scan(
            Direction::Forward,
            self.layout.bytes(),
            [start.as_ref(), Some(&end)],
            &transitions,
            |scan| {
                let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
                let (inputs, save) = (self.scan_inputs(&prepared, &v), u32::from(save && !is_summary));
                // SAFETY: as above, and the saved buffers are only written when they are real.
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
            },
        );
        let mut results = vec![output, end];
        if save {
            results.extend([
                prepared.scaled,
                prepared.inverses,
                prepared.decays,
                states,
                corrections,
                transitions,
            ]);
        }
        results
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let [r, w, _, v, _, _, start] = unpack(inputs);
        let (r, w, v) = (required(r), into_contiguous(required(w)), readable(required(v)));
        let (plan, on) = (&self.plan, Launcher::new(&self.plan, &r));
        let [scaled, inverses, decays, states, corrections, transitions] = unpack(saved);
        let prepared = Prepared { scaled, inverses, decays };
        let [output_grad, end_grad] = unpack(output_grads);
        let output_grad = output_grad.map_or_else(|| on.zeros(&plan.problem.output()), readable);
        let end_grad = end_grad.map(into_contiguous);

        let (v_grad, start_grad) = (on.grad_of(&v), start.map(|_| on.empty(&plan.problem.state())));
        let (state_grads, correction_grads) =
            (on.empty(&plan.states()), on.empty(&plan.tiles(plan.value_blocks)));
        let ends = [end_grad.as_ref(), start_grad.as_ref()];
        on.scan(Direction::Backward, self.layout.bytes(), ends, &transitions, |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, .. } = scan;
            let inputs = self.scan_inputs(&prepared, &output_grad);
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
                    matrix(&v_grad),
                    tiles(&state_grads),
                    tiles(&correction_grads),
                );
            }
        });
        drop(prepared.inverses);

        let [r_grad, w_grad, k_grad, a_grad, b_grad] = [&r, &w, &r, &r, &r].map(|like| on.grad_of(like));
        let Grid { count, dim, launch } = on.grid(plan.items() * plan.key_blocks, gradients::BYTES);
        let inputs = gradients::InputsLaunch::new(
            tiles(&prepared.scaled),
            floats(&w),
            matrix(&v),
            tiles(&corrections),
            matrix(&output_grad),
            tiles(&correction_grads),
            tiles(&states),
            tiles(&state_grads),
        );
        let outputs = gradients::OutputsLaunch::new(
            matrix(&r_grad),
            floats(&w_grad),
            matrix(&k_grad),
            matrix(&a_grad),
            matrix(&b_grad),
        );
        // SAFETY: as in the forward.
        unsafe {
            gradients::gradients::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                inputs,
                outputs,
            )
        };
        [r_grad, w_grad, k_grad, v_grad, a_grad, b_grad].map(Some).into_iter().chain([start_grad]).collect()
    }
}
