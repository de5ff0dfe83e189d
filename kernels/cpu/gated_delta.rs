use super::{
    float::{Float, add_scaled, dot, set_scaled},
    recurrence::{Input, Recurrence, Step, Terms},
};

/// `M = exp(g) M + k ⊗ (beta v − beta exp(g) Mᵀk)`, read with `scale q`.
#[derive(Debug)]
pub struct GatedDelta<F> {
    pub scale: F,
    pub l2_norm_epsilon: Option<F>,
}

impl<F: Float> GatedDelta<F> {
    /// What normalising multiplies `x` by.
    fn inverse_norm(&self, x: &[F]) -> F {
        self.l2_norm_epsilon.map_or(F::one(), |epsilon| (dot(x, x) + epsilon).sqrt().recip())
    }

    /// Turns the gradient of the normalised `x` into that of `x`.
    fn norm_backward(&self, x: &[F], grad: &mut [F]) {
        if self.l2_norm_epsilon.is_some() {
            let inverse = self.inverse_norm(x);
            add_scaled(grad, -dot(grad, x) * inverse * inverse, x);
            grad.iter_mut().for_each(|grad| *grad *= inverse);
        }
    }
}

impl<F: Float> Recurrence<F, 5> for GatedDelta<F> {
    const INPUTS: [Input; 5] = [Input::Key, Input::Key, Input::Value, Input::Gate, Input::Gate];
    const TERMS: Terms = Terms::OneWriteWithFeedback;

    fn step(&self, [q, k, v, g, beta]: [&[F]; 5], step: Step<&mut [F]>) {
        let (decay, beta) = (g[0].exp_flushed(), beta[0]);
        step.decay.fill(decay);
        set_scaled(step.query, self.scale * self.inverse_norm(q), q);
        set_scaled(step.key, self.inverse_norm(k), k);
        set_scaled(step.probe, -beta * decay, step.key);
        set_scaled(step.value, beta, v);
    }

    fn step_backward(
        &self,
        inputs: [&[F]; 5],
        step: Step<&[F]>,
        grad: Step<&[F]>,
        input_grads: [&mut [F]; 5],
    ) {
        let ([q, k, v, _, beta], [dq, dk, dv, dg, dbeta]) = (inputs, input_grads);
        let (decay, beta) = (step.decay[0], beta[0]);
        let through_probe = -decay * dot(grad.probe, step.key);
        dg[0] = dot(grad.decay, step.decay) + beta * through_probe;
        dbeta[0] = dot(grad.value, v) + through_probe;
        set_scaled(dv, beta, grad.value);
        set_scaled(dq, self.scale, grad.query);
        self.norm_backward(q, dq);
        dk.copy_from_slice(grad.key);
        add_scaled(dk, -beta * decay, grad.probe);
        self.norm_backward(k, dk);
    }
}
