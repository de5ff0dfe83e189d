//! What the launches of one forward or one backward share.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;

use super::{
    gates,
    rotary::RotaryLaunch,
    scan::{self, Layout},
};
use crate::{
    common::{
        Spec,
        gpu::{cube::required, dense::contiguous},
        tile::arguments::{Grid, buffer, matrix, readable, tiles},
    },
    recurrence::{
        Description, Form, Role,
        tensor_core::common::{
            launcher::{Direction, Launcher, Scan},
            plan::Plan,
        },
    },
};

#[derive(Debug)]
pub struct Settings {
    pub plan: Plan,
    /// Of the forward scan.
    pub layout: Layout,
    pub scale: f32,
    /// 0 when queries and keys are not normalised.
    pub epsilon: f32,
}

impl Settings {
    /// Checks what the scans need of the device. See [`Layout::turned_blocks`].
    pub fn new(plan: Plan, turned_blocks: u32) -> Result<Self, String> {
        let (delta, options) =
            (plan.problem.description().form == Form::Delta, plan.problem.operation.options());
        let (scale, epsilon) = (options.scale as f32, options.l2_norm_epsilon.unwrap_or(0.0) as f32);
        let layout = |stages| Layout {
            delta,
            key_blocks: plan.key_blocks as u32,
            turned_blocks,
            stages,
            interval_chunks: plan.schedule.rules.interval_chunks as u32,
            backwards: false,
            is_summary: false,
        };
        let layout = layout(plan.stages(|stages| layout(stages).bytes()));
        plan.check_scan_smem(layout.bytes())?;
        let gates = Spec::new([plan.problem.sequences.tokens(), plan.problem.value_heads], DType::F32);
        plan.check_floats("the gates", &gates, 1)?;
        plan.check_floats("the gates' vectors", &plan.vectors(gates::vectors(delta) as usize), 1)?;
        Ok(Self { plan, layout, scale, epsilon })
    }

    /// What every forward saves first: the gates, the states and the transitions of a [`Pass`].
    pub fn saved(&self) -> Vec<Spec> {
        let plan = &self.plan;
        vec![plan.vectors(gates::vectors(self.layout.delta) as usize), plan.states(), plan.transitions()]
    }
}

/// An op's inputs or their gradients, under the delta rule's names.
pub struct Tensors {
    pub q: CubeTensor,
    pub k: CubeTensor,
    pub v: CubeTensor,
    /// The log-decay of each token, or Mamba2's rate for each head.
    pub decay: CubeTensor,
    pub strength: CubeTensor,
    pub skip: Option<CubeTensor>,
    pub start: Option<CubeTensor>,
}

impl Tensors {
    /// Those of the fields, in their order.
    fn roles(description: &Description) -> [Role; 7] {
        [
            Role::Query,
            Role::Key,
            Role::Value,
            description.decay_role(),
            Role::Strength,
            Role::Skip,
            Role::State,
        ]
    }

    pub fn from_inputs(inputs: Vec<Option<CubeTensor>>, description: &Description) -> Self {
        let [q, k, v, decay, strength, skip, start] = description.by_role(inputs, Self::roles(description));
        let [q, k, v] = [q, k, v].map(required).map(readable);
        let [decay, strength] = [decay, strength].map(required).map(contiguous);
        Self { q, k, v, decay, strength, skip: skip.map(contiguous), start }
    }

    pub fn into_input_order(self, description: &Description) -> Vec<Option<CubeTensor>> {
        let [q, k, v, decay, strength] = [self.q, self.k, self.v, self.decay, self.strength].map(Some);
        description
            .in_input_order(Self::roles(description), [q, k, v, decay, strength, self.skip, self.start])
    }
}

/// One forward or one backward.
pub struct Pass<'a> {
    pub settings: &'a Settings,
    pub on: Launcher<'a>,
    pub inputs: Tensors,
    pub gates: CubeTensor,
    /// The start state of each interval.
    pub states: CubeTensor,
    pub transitions: CubeTensor,
    pub inverses: CubeTensor,
    pub errors: CubeTensor,
    /// The tensors of Mamba-3's [`Rotary`](super::rotary::Rotary).
    pub rotary: Option<[CubeTensor; 3]>,
}

/// The gradients that a backward starts from, and the first that it writes.
pub struct EndGrads {
    pub output: CubeTensor,
    pub end: Option<CubeTensor>,
    pub start: Option<CubeTensor>,
    pub v: CubeTensor,
}

impl EndGrads {
    pub fn new(on: &Launcher, plan: &Plan, inputs: &Tensors, [output, end]: [Option<CubeTensor>; 2]) -> Self {
        Self {
            output: output.map_or_else(|| on.zeros(&plan.problem.output()), readable),
            end: end.map(contiguous),
            start: inputs.start.as_ref().map(|_| on.empty(&plan.problem.state())),
            v: on.grad_of(&inputs.v),
        }
    }
}

impl Pass<'_> {
    pub fn scan_inputs(&self, values: &CubeTensor) -> scan::InputsLaunch {
        let Tensors { q, k, skip, .. } = &self.inputs;
        scan::InputsLaunch::new(
            matrix(q),
            matrix(k),
            matrix(values),
            buffer(&self.gates),
            tiles(&self.inverses),
            self.settings.scale,
            buffer(&skip.clone().unwrap_or_else(|| self.on.unused())),
            skip.is_some().into(),
            self.rotary_inputs().into(),
        )
    }

    pub fn rotary_inputs(&self) -> Option<RotaryLaunch> {
        let [rates, vectors, biases] = self.rotary.as_ref()?;
        Some(RotaryLaunch::new(
            tiles(rates),
            buffer(vectors),
            buffer(biases),
            self.settings.layout.turned_blocks,
        ))
    }

    /// Runs the forward scan, and returns the output and the final state.
    pub fn scan_forward(&self, save: bool) -> [CubeTensor; 2] {
        let Self { settings: Settings { plan, layout, .. }, on, inputs, .. } = self;
        let (output, end) = (on.per_token(&plan.problem.output()), on.empty(&plan.problem.state()));
        let start = inputs.start.clone().map(contiguous);
        on.scan(
            Direction::Forward,
            layout.bytes(),
            1,
            [start.as_ref(), Some(&end)],
            &self.transitions,
            |scan| {
                let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
                // SAFETY: as in `launch_backward`, and the saved buffers are only touched when they are real.
                unsafe {
                    scan::forward::launch_unchecked(
                        on.client(),
                        count,
                        dim,
                        launch,
                        geometry,
                        ends,
                        self.scan_inputs(&inputs.v),
                        save.into(),
                        matrix(&output),
                        tiles(&self.states),
                        tiles(&self.errors),
                        Layout { is_summary, ..*layout },
                    );
                }
            },
        );
        [output, end]
    }

    /// Runs the backward scan, and returns the gradient of each interval's end state.
    pub fn scan_backward(&self, grads: &EndGrads) -> CubeTensor {
        let state_grads = self.on.empty(&self.settings.plan.states());
        let (bytes, ends) = (self.settings.layout.bytes(), [grads.end.as_ref(), grads.start.as_ref()]);
        self.on.scan(Direction::Backward, bytes, 1, ends, &self.transitions, |scan| {
            self.launch_backward(scan, grads, &state_grads);
        });
        state_grads
    }

    /// A summary leaves `state_grads` alone.
    pub fn launch_backward(&self, scan: Scan, grads: &EndGrads, state_grads: &CubeTensor) {
        let Scan { grid: Grid { count, dim, launch }, geometry, ends, is_summary } = scan;
        // SAFETY: every buffer has the size that the geometry implies, the plan has checked that
        // the indices fit, and accesses past a chunk's tokens or a head's size are masked.
        unsafe {
            scan::backward::launch_unchecked(
                self.on.client(),
                count,
                dim,
                launch,
                geometry,
                ends,
                self.scan_inputs(&grads.output),
                matrix(&grads.v),
                tiles(state_grads),
                Layout { backwards: true, is_summary, ..self.settings.layout },
            );
        }
    }
}
