//! One decay for each head: the gated delta rule, Mamba2's scan and Mamba-3.
//!
//! Mamba2 is the delta rule without its correction. Its `C`, `B` and `x` are the queries, keys and
//! values, and `dt` is the strength of a write. Mamba-3 turns those queries and keys. All three share their scans.

mod gated_delta;
mod gates;
pub mod mamba3;
mod pass;
mod rotary;
mod scan;
mod ssd;
mod step;
mod warp_item;

use burn_cubecl::tensor::CubeTensor;
use pass::{EndGrads, Pass, Settings, Tensors};

use super::common::{
    launcher::Launcher,
    plan::{LINEAR_INTERVAL, Plan},
};
use crate::{
    common::{
        Kernel, Spec,
        gpu::cube::unpack,
        tile::arguments::{Grid, buffer},
    },
    recurrence::Form,
};

/// The gated delta rule, or Mamba2's scan.
#[derive(Debug)]
pub struct ScalarDecay(Settings);

impl ScalarDecay {
    pub fn new(plan: Plan) -> Result<Self, String> {
        let description = plan.problem.description();
        let delta = description.form == Form::Delta;
        let interval = if delta { 1 } else { LINEAR_INTERVAL as usize };
        if description.checkpoint_interval != interval || delta == description.has_rate() {
            return Err(format!("its kernels do not implement {description:?}"));
        }
        let settings = Settings::new(plan, 0)?;
        if delta { gated_delta::check(&settings) } else { ssd::check(&settings.plan) }?;
        Ok(Self(settings))
    }
}

impl Kernel<CubeTensor> for ScalarDecay {
    /// The tensors of a [`Pass`]. Only the delta rule has the last two.
    fn saved(&self) -> Vec<Spec> {
        let Settings { plan, layout, .. } = &self.0;
        let mut saved = self.0.saved();
        if layout.delta {
            saved.extend([plan.tiles(1), plan.tiles(plan.value_blocks)]);
        }
        saved
    }

    fn forward(&self, inputs: Vec<Option<CubeTensor>>, save: bool) -> Vec<CubeTensor> {
        let settings @ Settings { plan, layout, .. } = &self.0;
        let (delta, inputs) = (layout.delta, Tensors::from_inputs(inputs, plan.problem.description()));
        let (on, specs) = (Launcher::new(plan, &inputs.q), self.saved());
        let [gates, states, transitions, inverses, errors] =
            [(0, true), (1, save), (2, true), (3, delta), (4, delta && save)]
                .map(|(index, is_used)| if is_used { on.empty(&specs[index]) } else { on.unused() });
        let pass = Pass { settings, on, inputs, gates, states, transitions, inverses, errors, rotary: None };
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
            );
        }
        if delta {
            gated_delta::prepare(&pass);
        }
        let [output, end] = pass.scan_forward(save);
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
        let grads = EndGrads::new(&on, plan, &inputs, unpack(output_grads));
        let pass = Pass { settings, on, inputs, gates, states, transitions, inverses, errors, rotary: None };
        let backward = if layout.delta { gated_delta::backward } else { ssd::backward };
        backward(&pass, grads).into_input_order(plan.problem.description())
    }
}
