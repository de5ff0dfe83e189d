//! The launches that only Mamba2 has. Its gradients treat an interval of chunks as one long chunk.

mod interval;
mod keys;
mod pairs;
mod partials;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;

use super::{
    pass::{EndGrads, Pass, Settings, Tensors},
    warp_item::WRITE_BYTES,
};
use crate::{
    common::{
        Spec,
        tile::arguments::{Grid, buffer, matrix, tiles},
    },
    recurrence::tensor_core::common::plan::{LINEAR_INTERVAL, Plan},
};

/// The cubes of [`pairs::pairs`], and the tiles that they can write.
fn chunk_pairs(plan: &Plan) -> usize {
    plan.key_items() * LINEAR_INTERVAL as usize
}

pub fn check(plan: &Plan) -> Result<(), String> {
    plan.check_smem(chunk_pairs(plan), pairs::BYTES)?;
    plan.check_smem(plan.key_items() * plan.key_blocks, keys::BYTES)?;
    plan.check_tiles("the overlaps' gradients", &plan.tile_buffer(chunk_pairs(plan)))?;
    plan.check_floats("the gates' partial gradients", &plan.vector_buffer(partials::vectors(plan)), 1)
}

pub fn backward(pass: &Pass, grads: EndGrads) -> Tensors {
    let Pass { settings: Settings { plan, .. }, on, inputs, .. } = pass;
    let state_grads = pass.scan_backward(&grads);
    let overlap_grads = on.empty(&plan.tile_buffer(chunk_pairs(plan)));
    let partials = on.empty(&plan.vector_buffer(partials::vectors(plan)));
    let operands = || {
        let [q, k, values, output_grad] = [&inputs.q, &inputs.k, &inputs.v, &grads.output].map(matrix);
        pairs::InputsLaunch::new(q, k, values, output_grad, buffer(&pass.gates))
    };

    let Grid { count, dim, launch } = on.grid(chunk_pairs(plan), pairs::BYTES);
    // SAFETY: every buffer has the size that the geometry implies, the plan has checked that the
    // indices fit, and accesses past a chunk's tokens or a head's size are masked.
    unsafe {
        pairs::pairs::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            operands(),
            inputs.skip.is_some().into(),
            tiles(&overlap_grads),
            buffer(&partials),
        );
    }
    let [q, k] = [&inputs.q, &inputs.k].map(|input| on.grad_of(input));
    let Grid { count, dim, launch } = on.grid(plan.key_items() * plan.key_blocks, keys::BYTES);
    // SAFETY: as above.
    unsafe {
        keys::keys::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            operands(),
            keys::SavedLaunch::new(tiles(&pass.states), tiles(&state_grads), tiles(&overlap_grads)),
            matrix(&q),
            matrix(&k),
            buffer(&partials),
        );
    }
    let [strength, decay, skip] = gate_grads(pass, &partials);
    Tensors { q, k, v: grads.v, decay, strength, skip: Some(skip), start: grads.start }
}

/// Returns the gradients of `dt`, `A` and `D`.
fn gate_grads(pass: &Pass, partials: &CubeTensor) -> [CubeTensor; 3] {
    let Pass { settings: Settings { plan, .. }, on, inputs, .. } = pass;
    let strength_grad = on.grad_of(&inputs.strength);
    let shares = on.empty(&Spec::new([plan.items().max(1), 2], DType::F32));
    let Grid { count, dim, launch } = on.warp_grid(WRITE_BYTES);
    // SAFETY: as in `backward`.
    unsafe {
        partials::sum::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            buffer(partials),
            buffer(&pass.gates),
            buffer(&inputs.decay),
            buffer(&shares),
            buffer(&strength_grad),
        );
    }
    let heads = plan.problem.value_heads;
    let [rate_grad, skip_grad] = [(); 2].map(|()| on.empty(&Spec::new([heads], DType::F32)));
    let Grid { count, dim, launch } = on.grid(heads, partials::SUM_BYTES);
    // SAFETY: there is a cube for each head, and a pair of shares for each item.
    unsafe {
        partials::sum_shares::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            buffer(&shares),
            buffer(&rate_grad),
            buffer(&skip_grad),
        );
    }
    [strength_grad, rate_grad, skip_grad]
}
