use std::cell::LazyCell;

use burn::tensor::DType;

use super::Case;
use crate::support::{Arrays, Random, Report, Target, Tolerance, targets};

/// The error of a weight with two elements is one draw of a wide distribution, so the yardstick is
/// the largest error over this many copies of the case that differ only in how they round.
const YARDSTICK_DRAWS: u64 = 4;

/// Every target that a block's path and precision can ask for.
pub fn block_targets() -> Vec<Target> {
    targets().into_iter().filter(|target| target.dtype != DType::F16).collect()
}

/// Leaves out wgpu, where a software driver takes seconds over each new set of Burn's fused kernels.
pub fn quick_targets() -> Vec<Target> {
    block_targets().into_iter().filter(|target| target.device_name != "wgpu").collect()
}

pub fn check(case: &Case, want: &Arrays, in_f64: Tolerance, report: &mut Report) -> Vec<Target> {
    check_on(block_targets(), case, want, in_f64, report)
}

/// Compares a case's results with `want` on each target that it suits, and returns those targets.
pub fn check_on(
    mut targets: Vec<Target>,
    case: &Case,
    want: &Arrays,
    in_f64: Tolerance,
    report: &mut Report,
) -> Vec<Target> {
    let draws =
        LazyCell::new(|| Vec::from_iter((0..YARDSTICK_DRAWS).map(|seed| rounded_and_exact(case, seed))));
    let yardstick = |name: &str| {
        let error = |[rounded, exact]: &[Arrays; 2]| {
            Tolerance::Rms(f64::INFINITY).check(&rounded[name], &exact[name])
        };
        draws.iter().map(|draw| error(draw).expect("the yardstick is finite")).fold(0.0, f64::max)
    };
    targets.retain(|target| case.suits(target));
    for target in &targets {
        let Some(got) = report.attempt(case, target, || case.run(target)) else { continue };
        report.compare(case, target, &got, want, |name| match target.dtype {
            DType::F64 => in_f64,
            DType::F32 => Tolerance::F32,
            // What no rounding reaches is still only f32.
            _ => fixed_bound(name).yardstick(yardstick(name), Tolerance::F32),
        });
    }
    targets
}

/// What an op would be held to for such a result. A gate's vectors have one cancelling sum for each head.
fn fixed_bound(result: &str) -> Tolerance {
    match result {
        "grad.step_bias" | "grad.log_decay_rate" => Tolerance::HALF_GATE_GRADIENT,
        _ if result.starts_with("out.") => Tolerance::HALF_OUTPUT,
        _ => Tolerance::HALF_GRADIENT,
    }
}

fn rounded_and_exact(case: &Case, seed: u64) -> [Arrays; 2] {
    let (mut case, mut random) = (case.clone(), Random::new(seed));
    for name in case.names().iter().filter(|_| seed > 0) {
        let array = case.array(name);
        *array = array.zip(&random.uniform(&array.shape, 0.996..1.004), |value, factor| value * factor);
    }
    [DType::BF16, DType::F64].map(|operands| case.oracle(operands))
}

/// Asserts an error whose message has each of these parts.
#[track_caller]
pub fn refused<T>(result: Result<T, impl std::fmt::Display>, parts: &[&str]) {
    let Err(error) = result else { panic!("there is no error about {parts:?}") };
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
