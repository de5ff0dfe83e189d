//! The decoding step: one token for each sequence. It reads and writes the state once, in the op's own
//! layout.
//!
//! It takes two launches, since an op's inputs and results are more buffers than WebGPU's baseline binds.

mod kernels;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use self::kernels::{GATED_CUBES, GATES, GATHER_UNITS, HeadsLaunch};
use super::{
    layout::slot_count,
    required,
    roles::{Preparation, Roles},
};
use crate::{
    common::{
        SingleStep, Spec,
        gpu::{
            baseline::{Launch, element},
            cube::{check_fits, empty},
            dense::contiguous,
            rows::Rows,
            strip::{SHARES, STRIP, UNITS},
        },
        is_single_step,
    },
    recurrence::{HeadMapping, Problem},
};

#[derive(Debug)]
pub struct Step {
    problem: Problem,
    roles: Roles,
}

impl Step {
    /// `None` unless this is a single step, within the device's limits.
    pub fn plan(problem: &Problem, device: &CubeDevice) -> Option<Self> {
        let step = is_single_step(&problem.sequences)
            .then(|| Self { problem: problem.clone(), roles: Roles::of(problem.operation) })?;
        check_fits(device, "the operands", &step.operands(), 1).is_ok().then_some(step)
    }

    /// For each head of each sequence: the slots of the keys, the value, and the gates.
    fn operands(&self) -> Spec {
        let Problem { sequences, value_heads, key_size, value_size, .. } = &self.problem;
        let pitch = slot_count(self.roles.form) * key_size + value_size + GATES;
        Spec::new([sequences.count() * value_heads, pitch], DType::F32)
    }

    fn heads(&self) -> HeadsLaunch {
        let Problem { key_heads, value_heads, key_size, value_size, head_mapping, .. } = self.problem;
        let key_head_step = if head_mapping == HeadMapping::Cyclic { 1 } else { value_heads / key_heads };
        let [count, pitch] = self.operands().shape.dims();
        HeadsLaunch::new(count, pitch, value_heads, key_heads, key_head_step, key_size, value_size)
    }

    fn gather(&self, inputs: &[Option<CubeTensor>]) -> CubeTensor {
        let (operands, Roles { keys, value, gates, .. }) =
            (empty(&required(inputs, 0), &self.operands()), &self.roles);
        let cubes = operands.meta.shape()[0] * if gates.is_some() { GATED_CUBES } else { 1 };
        let launch = Launch::new(&operands, cubes, GATHER_UNITS, GATHER_UNITS * size_of::<f32>());
        let rows = |input| Rows::of(required(inputs, input));
        let Some(gates) = gates else {
            // SAFETY: the inputs have the problem's shapes, and the operands those that `Heads` indexes.
            unsafe {
                kernels::gather_low_rank::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    rows(keys[0].0).bind(&launch),
                    rows(keys[1].0).bind(&launch),
                    rows(keys[2].0).bind(&launch),
                    rows(keys[3].0).bind(&launch),
                    rows(keys[4].0).bind(&launch),
                    rows(*value).bind(&launch),
                    launch.bind(&operands),
                    self.heads(),
                    element(self.problem.dtype),
                );
            }
            return operands;
        };
        let (scale, epsilon) = match keys[0].1 {
            Preparation::Scale(scale) => (scale, None),
            Preparation::Normalize { scale, epsilon } => (scale, Some(epsilon)),
            Preparation::Exp => unreachable!("a query is no logarithm"),
        };
        let skip = gates.skip.filter(|&skip| inputs[skip].is_some());
        let has_rate = required(inputs, gates.log_decay_or_rate).meta.num_dims() == 1;
        // SAFETY: as above. Without a skip, the buffer in its place is not read.
        unsafe {
            kernels::gather_gated::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                rows(keys[0].0).bind(&launch),
                rows(keys[1].0).bind(&launch),
                rows(*value).bind(&launch),
                rows(gates.strength).bind(&launch),
                rows(gates.log_decay_or_rate).bind(&launch),
                rows(skip.unwrap_or(gates.strength)).bind(&launch),
                launch.bind(&operands),
                self.heads(),
                scale,
                epsilon.unwrap_or(0.0),
                skip.is_some().into(),
                epsilon.is_some(),
                has_rate,
                self.roles.form,
                element(self.problem.dtype),
            );
        }
        operands
    }
}

impl SingleStep<CubeTensor> for Step {
    const NAME: &str = "recurrence";

    fn step(&self, mut inputs: Vec<Option<CubeTensor>>) -> Vec<CubeTensor> {
        let Problem { key_size, value_size, dtype, .. } = self.problem;
        let (start, operands) = (inputs.pop().flatten().map(contiguous), self.gather(&inputs));
        let [output, end] = [self.problem.output(), self.problem.state()].map(|spec| empty(&operands, &spec));
        let (row_step, column_step) =
            if self.roles.is_state_transposed { (1, key_size) } else { (value_size, 1) };
        let cubes = operands.meta.shape()[0] * value_size.div_ceil(STRIP);
        let launch = Launch::new(&operands, cubes, UNITS, 2 * SHARES * size_of::<f32>());
        // SAFETY: all four tensors are contiguous, with the shapes that `Heads` indexes.
        unsafe {
            kernels::advance_state::launch_unchecked(
                &launch.client,
                launch.grid(),
                launch.dim(),
                launch.bind(&operands),
                launch.bind_optional(start.as_ref()),
                launch.bind(&end),
                launch.bind(&output),
                self.heads(),
                row_step,
                column_step,
                start.is_some().into(),
                self.roles.form,
                element(dtype),
            );
        }
        vec![output, end]
    }
}
