//! What the launches of one forward or one backward share.

use burn_cubecl::tensor::CubeTensor;

use super::scan::{self, Layout};
use crate::{
    common::{
        gpu::{cube::required, dense::contiguous},
        tile::arguments::{Grid, buffer, matrix, readable, tiles},
    },
    recurrence::{
        Description, Role,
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

/// Either op's inputs or their gradients, under the delta rule's names.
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
}

/// The gradients that a backward starts from, and the first that it writes.
pub struct EndGrads {
    pub output: CubeTensor,
    pub end: Option<CubeTensor>,
    pub start: Option<CubeTensor>,
    pub v: CubeTensor,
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
        )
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
