use super::{
    gated::Gated,
    rule::{Recurrence, Step},
};
use crate::{
    common::cpu::float::{Float, add_scaled, dot, set_scaled},
    recurrence::Description,
};

/// `M = exp(g) M + k ⊗ (beta v − beta exp(g) Mᵀk)`, read with `scale q`.
#[derive(Debug)]
pub struct GatedDelta<F> {
    pub scale: F,
    pub l2_norm_epsilon: Option<F>,
}

impl<F: Float> GatedDelta<F> {
    /// What normalising multiplies `x` by.
    #[inline(always)]
    fn inverse_norm(&self, x: &[F]) -> F {
        let Some(epsilon) = self.l2_norm_epsilon else { return F::one() };
        (dot(x, x) + epsilon).sqrt().recip()
    }

    /// Turns the gradient of the normalised `x` into that of `x`.
    #[inline(always)]
    fn norm_backward(&self, x: &[F], grad: &mut [F]) {
        if self.l2_norm_epsilon.is_some() {
            let inverse = self.inverse_norm(x);
            add_scaled(grad, -dot(grad, x) * inverse * inverse, x);
            grad.iter_mut().for_each(|grad| *grad *= inverse);
        }
    }
}

impl<F: Float> Recurrence<F, 5> for GatedDelta<F> {
    type Pass = Gated<F>;
    const DESCRIPTION: Description = Description::GATED_DELTA;

    #[inline(always)]
    fn step(&self, [q, k, v, g, beta]: [&[F]; 5], step: Step<&mut [F]>) {
        (step.decay[0], step.strength[0]) = (g[0].exp_flushed(), beta[0]);
        set_scaled(step.query, self.scale * self.inverse_norm(q), q);
        set_scaled(step.key, self.inverse_norm(k), k);
        step.value.copy_from_slice(v);
    }

    #[inline(always)]
    fn step_backward(&self, inputs: [&[F]; 5], grad: Step<&[F]>, input_grads: [&mut [F]; 5]) {
        let ([q, k, ..], [dq, dk, dv, dg, dbeta]) = (inputs, input_grads);
        (dg[0], dbeta[0]) = (grad.decay[0], grad.strength[0]);
        dv.copy_from_slice(grad.value);
        set_scaled(dq, self.scale, grad.query);
        self.norm_backward(q, dq);
        dk.copy_from_slice(grad.key);
        self.norm_backward(k, dk);
    }
}
