use std::iter::zip;

use super::{
    float::Float,
    recurrence::{Input, Recurrence, Step, Terms},
};

/// `M = diag(exp(w)) M + b ⊗ Mᵀa + k ⊗ v`, read with `r`.
#[derive(Debug)]
pub struct Wkv7;

impl<F: Float> Recurrence<F, 6> for Wkv7 {
    const INPUTS: [Input; 6] = [Input::Key, Input::Key, Input::Key, Input::Value, Input::Key, Input::Key];
    const TERMS: Terms = Terms::TwoWritesWithFeedback;

    fn step(&self, [r, w, k, v, a, b]: [&[F]; 6], step: Step<&mut [F]>) {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for (decay, w) in zip(step.decay, w) {
                    *decay = w.exp_flushed();
                }
            },
        );
        step.query.copy_from_slice(r);
        step.probe.copy_from_slice(a);
        step.key.copy_from_slice(b);
        step.second_key.copy_from_slice(k);
        step.second_value.copy_from_slice(v);
    }

    fn step_backward(&self, _: [&[F]; 6], step: Step<&[F]>, grad: Step<&[F]>, input_grads: [&mut [F]; 6]) {
        let [dr, dw, dk, dv, da, db] = input_grads;
        for (dw, (&decay, &grad)) in zip(dw, zip(step.decay, grad.decay)) {
            *dw = decay * grad;
        }
        dr.copy_from_slice(grad.query);
        da.copy_from_slice(grad.probe);
        db.copy_from_slice(grad.key);
        dk.copy_from_slice(grad.second_key);
        dv.copy_from_slice(grad.second_value);
    }
}
