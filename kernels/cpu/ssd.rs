use super::{
    float::{Float, add_scaled, dot, set_scaled},
    recurrence::{Input, Recurrence, Step, Terms},
};

/// `M = exp(dt A) M + B ⊗ dt x`, read with `C`, plus `D x`.
#[derive(Debug)]
pub struct Ssd;

impl<F: Float> Recurrence<F, 6> for Ssd {
    const INPUTS: [Input; 6] =
        [Input::Value, Input::Gate, Input::Parameter, Input::Key, Input::Key, Input::Parameter];
    const TERMS: Terms = Terms::OneWrite;
    const TRANSPOSED: bool = true;

    fn step(&self, [x, dt, a, b, c, skip]: [&[F]; 6], step: Step<&mut [F]>) {
        step.decay.fill((dt[0] * a[0]).exp_flushed());
        step.query.copy_from_slice(c);
        step.key.copy_from_slice(b);
        set_scaled(step.value, dt[0], x);
        set_scaled(step.output, skip[0], x);
    }

    fn step_backward(
        &self,
        inputs: [&[F]; 6],
        step: Step<&[F]>,
        grad: Step<&[F]>,
        input_grads: [&mut [F]; 6],
    ) {
        let ([x, dt, a, _, _, skip], [dx, ddt, da, db, dc, dskip]) = (inputs, input_grads);
        let log_decay_grad = dot(grad.decay, step.decay);
        ddt[0] = a[0] * log_decay_grad + dot(grad.value, x);
        da[0] = dt[0] * log_decay_grad;
        dskip[0] = dot(grad.output, x);
        set_scaled(dx, dt[0], grad.value);
        add_scaled(dx, skip[0], grad.output);
        db.copy_from_slice(grad.key);
        dc.copy_from_slice(grad.query);
    }
}
