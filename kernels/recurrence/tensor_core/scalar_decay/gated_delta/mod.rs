//! The launches that only the gated delta rule has.

mod fused;
mod gradients;
mod groups;
mod partials;
mod prepare;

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
    recurrence::{
        Problem,
        tensor_core::common::{
            launcher::{Direction, Scan},
            plan::Plan,
        },
    },
};

const WARPGROUPS: usize = fused::BLOCKS as usize;

fn is_fused(plan: &Plan) -> bool {
    [plan.key_blocks, plan.value_blocks] == [WARPGROUPS; 2]
        && plan.engine.shares_tiles()
        && plan.has_smem(fused::BYTES)
}

fn is_normalised(settings: &Settings) -> bool {
    settings.epsilon > 0.0
}

fn gradient_cubes(settings: &Settings) -> usize {
    settings.plan.key_items() * if is_normalised(settings) { 1 } else { settings.plan.key_blocks }
}

fn partials(plan: &Plan) -> Spec {
    plan.vectors(plan.key_blocks * partials::VECTORS as usize)
}

/// What each value head adds to the gradient of its queries, or of its keys.
fn shares(problem: &Problem) -> Spec {
    let Problem { sequences, value_heads, key_size, dtype, .. } = problem;
    Spec::new([sequences.batch, sequences.time, *value_heads, *key_size], *dtype)
}

pub fn check(settings: &Settings) -> Result<(), String> {
    let plan = &settings.plan;
    plan.check_smem(plan.items(), prepare::bytes(settings.layout.key_blocks))?;
    plan.check_floats("the gates' partial gradients", &partials(plan), 1)?;
    if is_fused(plan) {
        plan.check_smem(plan.walks(WARPGROUPS), fused::BYTES)?;
        plan.check_smem(plan.key_items() * plan.key_blocks, groups::BYTES)?;
        plan.check_tiles("the keys' gradients", &shares(&plan.problem))
    } else {
        plan.check_smem(gradient_cubes(settings), gradients::BYTES)
    }
}

pub fn prepare(pass: &Pass) {
    let Pass { settings: Settings { plan, layout, scale, epsilon }, on, inputs, .. } = pass;
    let Grid { count, dim, launch } = on.grid(plan.items(), prepare::bytes(layout.key_blocks));
    // SAFETY: every buffer has the size that the geometry implies, the plan has checked that the
    // indices fit, and accesses past a chunk's tokens or a head's size are masked.
    unsafe {
        prepare::prepare::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            matrix(&inputs.q),
            matrix(&inputs.k),
            *scale,
            *epsilon,
            buffer(&pass.gates),
            tiles(&pass.inverses),
            layout.key_blocks,
        );
    }
}

pub fn backward(pass: &Pass, grads: EndGrads) -> Tensors {
    let Pass { settings: Settings { plan, .. }, on, inputs, .. } = pass;
    let partials = on.empty(&partials(plan));
    let [q, k] = if is_fused(plan) {
        in_one_walk(pass, &grads, &partials)
    } else {
        in_two_stages(pass, &grads, &partials)
    };
    let [decay, strength] = [&inputs.decay, &inputs.strength].map(|gate| on.grad_of(gate));
    let Grid { count, dim, launch } = on.warp_grid(WRITE_BYTES);
    // SAFETY: as in `prepare`.
    unsafe {
        partials::sum::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            buffer(&partials),
            buffer(&decay),
            buffer(&strength),
        );
    }
    Tensors { q, k, v: grads.v, decay, strength, skip: None, start: grads.start }
}

/// Returns the gradients of the queries and of the keys.
fn in_one_walk(pass: &Pass, grads: &EndGrads, partials: &CubeTensor) -> [CubeTensor; 2] {
    let Pass { settings: settings @ Settings { plan, .. }, on, .. } = pass;
    let is_grouped = plan.problem.key_heads != plan.problem.value_heads;
    let spec = shares(&plan.problem);
    let [q, k] = [(); 2].map(|()| if is_grouped { on.empty(&spec) } else { on.per_token(&spec) });
    let ends = [grads.end.as_ref(), grads.start.as_ref()];
    on.scan(Direction::Backward, fused::BYTES, WARPGROUPS, ends, &pass.transitions, |scan| {
        if scan.is_summary {
            return pass.launch_backward(scan, grads, &on.unused());
        }
        let Scan { grid: Grid { count, dim, launch }, geometry, ends, .. } = scan;
        // SAFETY: as in `prepare`.
        unsafe {
            fused::fused::launch_unchecked(
                on.client(),
                count,
                dim,
                launch,
                geometry,
                ends,
                pass.scan_inputs(&grads.output),
                fused::SavedLaunch::new(tiles(&pass.states), tiles(&pass.errors)),
                is_normalised(settings).into(),
                fused::GradsLaunch::new(matrix(&q), matrix(&k), matrix(&grads.v)),
                buffer(partials),
            );
        }
    });
    [q, k].map(|shares| if is_grouped { sum_groups(pass, &shares) } else { shares })
}

fn sum_groups(pass: &Pass, shares: &CubeTensor) -> CubeTensor {
    let Pass { settings: Settings { plan, .. }, on, inputs, .. } = pass;
    let grad = on.grad_of(&inputs.k);
    let Grid { count, dim, launch } = on.grid(plan.key_items() * plan.key_blocks, groups::BYTES);
    // SAFETY: as in `prepare`.
    unsafe {
        groups::sum::launch_unchecked(
            on.client(),
            count,
            dim,
            launch,
            on.geometry(),
            matrix(shares),
            matrix(&grad),
        );
    }
    grad
}

/// Returns the gradients of the queries and of the keys.
fn in_two_stages(pass: &Pass, grads: &EndGrads, partials: &CubeTensor) -> [CubeTensor; 2] {
    let Pass { settings, on, inputs, .. } = pass;
    let state_grads = pass.scan_backward(grads);
    let [q, k] = [&inputs.q, &inputs.k].map(|input| on.grad_of(input));
    let Grid { count, dim, launch } = on.grid(gradient_cubes(settings), gradients::BYTES);
    let operands = gradients::InputsLaunch::new(
        matrix(&inputs.q),
        matrix(&inputs.k),
        tiles(&pass.errors),
        matrix(&grads.output),
        matrix(&grads.v),
        tiles(&pass.states),
        tiles(&state_grads),
        buffer(&pass.gates),
        settings.scale,
        is_normalised(settings).into(),
    );
    // SAFETY: as in `prepare`.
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
            buffer(partials),
        );
    }
    [q, k]
}
