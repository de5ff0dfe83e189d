use std::iter::zip;

use super::{
    low_rank::LowRank,
    rule::{Recurrence, Step},
};
use crate::{common::cpu::float::Float, recurrence::Description};

/// `M = diag(exp(w)) M + b ⊗ Mᵀa + k ⊗ v`, read with `r`.
#[derive(Debug)]
pub struct Wkv7;

impl<F: Float> Recurrence<F, 6> for Wkv7 {
    type Pass = LowRank<F>;
    const DESCRIPTION: Description = Description::WKV7;

    #[inline(always)]
    fn step(&self, [r, w, k, v, a, b]: [&[F]; 6], step: Step<&mut [F]>) {
        for (decay, w) in zip(step.decay, w) {
            *decay = w.exp_flushed();
        }
        step.query.copy_from_slice(r);
        step.probe.copy_from_slice(a);
        step.correction.copy_from_slice(b);
        step.key.copy_from_slice(k);
        step.value.copy_from_slice(v);
    }

    #[inline(always)]
    fn step_backward(&self, _: [&[F]; 6], grad: Step<&[F]>, input_grads: [&mut [F]; 6]) {
        let [dr, dw, dk, dv, da, db] = input_grads;
        dw.copy_from_slice(grad.decay);
        dr.copy_from_slice(grad.query);
        da.copy_from_slice(grad.probe);
        db.copy_from_slice(grad.correction);
        dk.copy_from_slice(grad.key);
        dv.copy_from_slice(grad.value);
    }
}
