use super::{
    gated::Gated,
    rule::{Recurrence, Step},
};
use crate::{
    common::cpu::float::{Float, add_scaled, dot, set_scaled},
    recurrence::Description,
};

/// `M = exp(dt A) M + B ⊗ dt x`, read with `C`, plus `D x`.
#[derive(Debug)]
pub struct Ssd;

impl<F: Float> Recurrence<F, 6> for Ssd {
    type Pass = Gated<F>;
    const DESCRIPTION: Description = Description::SSD;

    #[inline(always)]
    fn step(&self, [x, dt, a, b, c, skip]: [&[F]; 6], step: Step<&mut [F]>) {
        (step.decay[0], step.strength[0]) = ((dt[0] * a[0]).exp_flushed(), dt[0]);
        step.query.copy_from_slice(c);
        step.key.copy_from_slice(b);
        step.value.copy_from_slice(x);
        set_scaled(step.output, skip[0], x);
    }

    #[inline(always)]
    fn step_backward(&self, inputs: [&[F]; 6], grad: Step<&[F]>, input_grads: [&mut [F]; 6]) {
        let ([x, dt, a, _, _, skip], [dx, ddt, da, db, dc, dskip]) = (inputs, input_grads);
        ddt[0] = a[0] * grad.decay[0] + grad.strength[0];
        da[0] = dt[0] * grad.decay[0];
        dskip[0] = dot(grad.output, x);
        dx.copy_from_slice(grad.value);
        add_scaled(dx, skip[0], grad.output);
        db.copy_from_slice(grad.key);
        dc.copy_from_slice(grad.query);
    }
}
