use super::{
    gated::Gated,
    rule::{Recurrence, Step},
};
use crate::{common::cpu::float::Float, recurrence::Description};

/// `M = exp(g) M + strength k ⊗ x`, read with `q`.
#[derive(Debug)]
pub struct GatedLinear;

impl<F: Float> Recurrence<F, 5> for GatedLinear {
    type Pass = Gated<F>;
    const DESCRIPTION: Description = Description::GATED_LINEAR;

    #[inline(always)]
    fn step(&self, [q, k, x, g, strength]: [&[F]; 5], step: Step<&mut [F]>) {
        (step.decay[0], step.strength[0]) = (g[0].exp_flushed(), strength[0]);
        step.query.copy_from_slice(q);
        step.key.copy_from_slice(k);
        step.value.copy_from_slice(x);
    }

    #[inline(always)]
    fn step_backward(&self, _: [&[F]; 5], grad: Step<&[F]>, [dq, dk, dx, dg, dstrength]: [&mut [F]; 5]) {
        (dg[0], dstrength[0]) = (grad.decay[0], grad.strength[0]);
        dq.copy_from_slice(grad.query);
        dk.copy_from_slice(grad.key);
        dx.copy_from_slice(grad.value);
    }
}
