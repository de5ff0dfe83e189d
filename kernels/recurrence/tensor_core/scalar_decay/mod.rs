//! One decay for each head: the gated delta rule, and Mamba2's scan.
//!
//! Mamba2 is the delta rule without its correction. Its `C`, `B` and `x` are the queries, keys and
//! values, and `dt` is the strength of a write. The two share their scans.

mod gated_delta;
mod gates;
mod pass;
mod scan;
mod ssd;
mod step;
mod warp_item;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use pass::{EndGrads, Pass, Settings, Tensors};
use scan::Layout;

use super::common::{
    launcher::{Direction, Launcher, Scan},
    plan::{LINEAR_INTERVAL, Plan},
};
use crate::{
    common::{
        Kernel, Spec,
        gpu::{cube::unpack, dense::contiguous},
        tile::arguments::{Grid, buffer, matrix, readable, tiles},
    },
    recurrence::Form,
};

#[derive(Debug)]
pub struct ScalarDecay(Settings);

impl ScalarDecay {
    pub fn new(plan: Plan) -> Result<Self, String> {
        let (description, options) = (plan.problem.description(), plan.problem.operation.options());
        let delta = description.form == Form::Delta;
        let interval = if delta { 1 } else { LINEAR_INTERVAL as usize };
        if description.checkpoint_interval != interval || delta && description.has_rate() {
            return Err(format!("its kernels do not implement {description:?}"));
        }
        let (scale, epsilon) = (options.scale as f32, options.l2_norm_epsilon.unwrap_or(0.0) as f32);
        let (key_blocks, interval_chunks) =
            (plan.key_blocks as u32, plan.schedule.rules.interval_chunks as u32);
        let layout = |stages| Layout {
            delta,
            key_blocks,
            stages,
            interval_chunks,
            backwards: false,
            is_summary: false,
        };
        let layout = layout(plan.stages(|stages| layout(stages).bytes()));
        plan.check_scan_smem(layout.bytes())?;
        let gates = Spec::new([plan.problem.sequences.tokens(), plan.problem.value_heads], DType::F32);
        plan.check_floats("the gates", &gates, 1)?;
        plan.check_floats("the gates' vectors", &plan.vectors(gates::vectors(delta) as usize), 1)?;
        let settings = Settings { plan, layout, scale, epsilon };
        if delta { gated_delta::check(&settings) } else { ssd::check(&settings.plan) }?;
        Ok(Self(settings))
    }
}

impl Kernel<CubeTensor> for ScalarDecay {
    /// The tensors of a [`Pass`]. Only the delta rule has the last two.
    fn saved(&self) -> Vec<Spec> {
        let Settings { plan, layout, .. } = &self.0;
        let mut saved =
            vec![plan.vectors(gates::vectors(layout.delta) as usize), plan.states(), plan.transitions()];
        if layout.delta {
            saved.extend([plan.tiles(1), plan.tiles(plan.value_blocks)]);
        }
        saved
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let settings @ Settings { plan, layout, .. } = &self.0;
        let (delta, inputs) = (layout.delta, Tensors::from_inputs(inputs, plan.problem.description()));
        let start = inputs.start.clone().map(contiguous);
        let (on, specs) = (Launcher::new(plan, &inputs.q), self.saved());
        let [gates, states, transitions, inverses, errors] =
            [(0, true), (1, save), (2, true), (3, delta), (4, delta && save)]
                .map(|(index, is_used)| if is_used { on.empty(&specs[index]) } else { on.unused() });
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));
        let pass = Pass { settings, on, inputs, gates, states, transitions, inverses, errors };
        let Pass { on, inputs, .. } = &pass;

        let Grid { count, dim, launch } = on.warp_grid(0);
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
                buffer(&pass.gates),
                delta,
                plan.problem.description().has_rate(),
            );
        }
        if delta {
            gated_delta::prepare(&pass);
        }
        on.scan(
            Direction::Forward,
            layout.bytes(),
            1,
            [start.as_ref(), Some(&end)],
            &pass.transitions,
            |scan| {
                let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
                // SAFETY: as above, and the saved buffers are only touched when they are real.
                unsafe {
                    scan::forward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        pass.scan_inputs(&inputs.v),
                        save.into(),
                        matrix(&output),
                        tiles(&pass.states),
                        tiles(&pass.errors),
                        Layout { is_summary, ..*layout },
                    );
                }
            },
        );
        let saved = [pass.gates, pass.states, pass.transitions, pass.inverses, pass.errors];
        [output, end].into_iter().chain(saved.into_iter().take(if save { specs.len() } else { 0 })).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<CubeTensor>>,
        mut saved: Vec<CubeTensor>,
        output_grads: Vec<Option<CubeTensor>>,
        _wanted: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let settings @ Settings { plan, layout, .. } = &self.0;
        let inputs = Tensors::from_inputs(inputs, plan.problem.description());
        let on = Launcher::new(plan, &inputs.q);
        saved.resize_with(5, || on.unused());
        let [gates, states, transitions, inverses, errors] = unpack(saved);
        let [output, end] = unpack(output_grads);
        let grads = EndGrads {
            output: output.map_or_else(|| on.zeros(&plan.problem.output()), readable),
            end: end.map(contiguous),
            start: inputs.start.as_ref().map(|_| on.empty(&plan.problem.state())),
            v: on.grad_of(&inputs.v),
        };
        let pass = Pass { settings, on, inputs, gates, states, transitions, inverses, errors };
        let backward = if layout.delta { gated_delta::backward } else { ssd::backward };
        backward(&pass, grads).into_input_order(plan.problem.description())
    }
}
