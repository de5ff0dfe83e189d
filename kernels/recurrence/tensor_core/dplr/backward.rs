//! The backward's launches.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;

use super::{Prepared, VectorDecay, fused, gradients, scan, steep, vectors};
use crate::{
    common::{
        Spec,
        tile::arguments::{Grid, buffer, matrix, tiles},
    },
    recurrence::tensor_core::common::launcher::{Direction, Launcher, Scan},
};

/// The gradients of [`Backward::vectors`] and of the values.
type Grads = ([CubeTensor; 5], CubeTensor);

pub struct Backward<'a> {
    pub kernel: &'a VectorDecay,
    pub on: Launcher<'a>,
    /// `r`, `w`, `k`, `a` and `b`.
    pub vectors: [CubeTensor; 5],
    pub values: CubeTensor,
    pub states: CubeTensor,
    pub corrections: CubeTensor,
    pub transitions: CubeTensor,
    pub output_grad: CubeTensor,
    pub end_grad: Option<CubeTensor>,
    pub start_grad: Option<CubeTensor>,
}

/// The memory of a dense tensor, for elements of another dtype of the same size.
fn reused_as(tensor: &CubeTensor, dtype: DType) -> CubeTensor {
    let CubeTensor { client, device, meta, handle, .. } = tensor.clone();
    CubeTensor::new_contiguous(client, device, meta.shape().clone(), handle, dtype)
}

impl Backward<'_> {
    pub fn run(&self, prepared: Prepared) -> Grads {
        if self.kernel.is_fused { self.fused(&prepared) } else { self.in_stages(prepared) }
    }

    fn walk(&self, bytes: u32, launch: impl FnMut(Scan)) {
        let ends = [self.end_grad.as_ref(), self.start_grad.as_ref()];
        self.on.scan(Direction::Backward, bytes, 1, ends, &self.transitions, launch);
    }

    fn fused(&self, prepared: &Prepared) -> Grads {
        let on = &self.on;
        let vector_grads = self.vectors.each_ref().map(|vector| on.grad_of(vector));
        let value_grad = on.grad_of(&self.values);
        self.walk(fused::BYTES, |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, .. } = scan;
            let inputs = fused::backward::InputsLaunch::new(
                vectors(&self.vectors),
                matrix(&self.values),
                matrix(&self.output_grad),
                fused::SavedLaunch::new(
                    tiles(&prepared.inverses),
                    tiles(&self.states),
                    tiles(&self.corrections),
                ),
                buffer(&prepared.decays),
            );
            // SAFETY: as in the forward.
            unsafe {
                fused::backward::fused_backward::launch_unchecked(
                    on.client(),
                    count,
                    dim,
                    launch,
                    geometry,
                    ends,
                    inputs,
                    vectors(&vector_grads),
                    matrix(&value_grad),
                );
            }
        });
        (vector_grads, value_grad)
    }

    fn in_stages(&self, prepared: Prepared) -> Grads {
        let Self { kernel, on, values, vectors: [r, w, k, a, b], .. } = self;
        let (value_grad, state_grads) = (on.grad_of(values), on.empty(&kernel.plan.states()));
        // f16 would lack the range, and the engines that take f32 read no other activations.
        let dtype = if values.dtype == DType::F32 { DType::F32 } else { DType::BF16 };
        let correction_grads = on.per_token(&Spec::new(values.meta.shape().clone(), dtype));
        self.walk(kernel.layout.bytes(), |scan| {
            let Scan { grid: Grid { count, dim, launch }, geometry, ends, .. } = scan;
            let inputs = kernel.scan_inputs(&prepared, &self.output_grad);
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
                    matrix(&value_grad),
                    tiles(&state_grads),
                    matrix(&correction_grads),
                );
            }
        });
        // The gradients take the room of what only the scans read.
        drop((prepared.scaled, prepared.inverses, prepared.steep_scores));

        let can_overwrite = kernel.plan.key_blocks == 1 && a.meta.shape() == values.meta.shape();
        let a = if can_overwrite { reused_as(&correction_grads, a.dtype) } else { on.grad_of(a) };
        let grads = [on.grad_of(r), on.grad_of(w), on.grad_of(k), a, on.grad_of(b)];
        let inputs = || {
            gradients::InputsLaunch::new(
                vectors(&self.vectors),
                matrix(values),
                tiles(&self.corrections),
                matrix(&self.output_grad),
                matrix(&correction_grads),
                tiles(&self.states),
                tiles(&state_grads),
                kernel.steep(&prepared.steep_flags, &on.unused()),
            )
        };
        let cubes = kernel.plan.items() * kernel.plan.key_blocks;
        let Grid { count, dim, launch } = on.grid(cubes, gradients::BYTES);
        // SAFETY: as in the forward. Where an input shares memory with a gradient, each region belongs
        // to one cube, which has read it before it writes.
        unsafe {
            gradients::gradients::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                on.geometry(),
                inputs(),
                vectors(&grads),
                kernel.is_narrow(kernel.plan.value_blocks),
            );
        }
        if kernel.may_be_steep {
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
                    buffer(&prepared.decays),
                    vectors(&grads),
                );
            }
        }
        (grads, value_grad)
    }
}
