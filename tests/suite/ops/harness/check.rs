//! Judges a target's results by those of the reference in f64.

use std::cell::LazyCell;

use burn::tensor::DType;
use burn_recurrent::ops::Path;

use super::{Case, chunked_form};
use crate::support::{Arrays, Report, Target, Tolerance};

/// Compares each case's results on the op's main kernels with the oracle's.
pub fn check(cases: impl IntoIterator<Item = Case>) {
    let mut report = Report::default();
    for case in cases {
        check_on(&case, &case.op.kernels(), &mut report);
    }
}

/// Compares a case's results with the oracle's, on those of `targets` that it suits.
pub fn check_on(case: &Case, targets: &[Target], report: &mut Report) {
    // Cases are exact in f32, so targets in f32 and f64 share an oracle.
    let mut oracles: Vec<(Option<DType>, Arrays)> = Vec::new();
    for target in targets.iter().filter(|target| case.suits(target)) {
        let Some(got) = report.attempt(case, target, || case.run(target)) else { continue };
        let rounding = target.is_half().then_some(target.dtype);
        let known = oracles.iter().position(|(dtype, _)| *dtype == rounding).unwrap_or_else(|| {
            oracles.push((rounding, case.oracle(target)));
            oracles.len() - 1
        });
        case.judge(target, &got, &oracles[known].1, report);
    }
}

impl Case {
    /// Burn's autodiff of the reference in f64, on the values that the target is given.
    pub fn oracle(&self, target: &Target) -> Arrays {
        self.rounded_for(target).run(&Target::oracle()).expect("the reference runs every case")
    }

    pub fn judge(&self, target: &Target, got: &Arrays, want: &Arrays, report: &mut Report) {
        let tolerance = self.tolerances(target, want);
        report.compare(self, target, got, want, tolerance);
    }

    /// The fixed bounds or, for a difficult case on tensor cores, the yardstick of the textbook chunked form.
    pub fn tolerances(&self, target: &Target, want: &Arrays) -> impl Fn(&str) -> Tolerance {
        let is_difficult = LazyCell::new(|| self.difficulty().is_some());
        let textbook = LazyCell::new(|| chunked_form::rounded(self, target));
        move |name: &str| {
            let usual = self.tolerance(name, target.dtype);
            // Each head's is one sum over all tokens, which may cancel. The benchmark's many heads
            // average that out, but with a few the textbook form itself misses the fixed bound.
            let is_few_sums = ["grad.A", "grad.angle_state"].contains(&name) && self.sizes.value_heads < 24;
            if target.path != Path::TensorCore || !(is_few_sums || *is_difficult) {
                return usual;
            }
            let error = Tolerance::Rms(f64::INFINITY).check(&textbook[name], &want[name]);
            error.map_or(usual, |error| usual.yardstick(error, usual))
        }
    }

    pub fn tolerance(&self, result: &str, dtype: DType) -> Tolerance {
        match (dtype, result) {
            (DType::F64, _) if self.gate_dtype.is_none() => Tolerance::F64,
            (DType::F64 | DType::F32, _) => Tolerance::F32,
            (_, "out.y" | "out.state") => Tolerance::HALF_OUTPUT,
            (
                _,
                "grad.w" | "grad.g" | "grad.beta" | "grad.dt" | "grad.A" | "grad.trap" | "grad.theta"
                | "grad.angle_state",
            ) => Tolerance::HALF_GATE_GRADIENT,
            _ => Tolerance::HALF_GRADIENT,
        }
    }
}
