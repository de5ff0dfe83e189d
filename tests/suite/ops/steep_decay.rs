//! KDA, and RWKV-7 without a bound on its decay, where the chunked kernels choose a form for each chunk.

use burn_recurrent::{Documents, ops::Path};

use super::harness::{Case, Op, check};
use crate::support::Report;

test_op!(
    wkv7,
    Wkv7,
    steps_that_erase_among_steps_that_keep,
    strong_decay_everywhere,
    steep_chunks_among_others
);
test_op!(
    kda,
    Kda,
    steps_that_erase_among_steps_that_keep,
    strong_decay_everywhere,
    steep_chunks_among_others
);

/// Replaces the log-decays at `[batch, time, head, channel]`, and withdraws their bound.
fn with_log_decays(case: Case, label: &str, log_decay: impl Fn(&[usize], f64) -> f64) -> Case {
    let (case, name) = if case.op == Op::Kda { (case, "g") } else { (case.without_options(), "w") };
    let mut case = case.labelled(label);
    let old = case.inputs[name].clone();
    case.set(name, |at| log_decay(at, old.at(at)));
    case
}

fn two_chunks(op: Op) -> Case {
    Case::random(op, op.sizes(1, 100))
}

/// Scatters numbers over tokens and channels.
fn scattered(at: &[usize], period: usize) -> usize {
    (at[1] * at[1] + 7 * at[1] + 5 * at[2] + 3 * at[3]) % period
}

fn steps_that_erase_among_steps_that_keep(op: Op) {
    let steps = [-1e4, f64::NEG_INFINITY, -30.0, -3e38];
    let log_decay = |at: &[usize], _| steps.get(scattered(at, 53)).copied().unwrap_or(0.0);
    check([with_log_decays(two_chunks(op), "with erasing steps", log_decay)]);
}

/// The gradient of the log-decays is then far smaller than the terms that no decay has touched.
fn strong_decay_everywhere(op: Op) {
    let short = Case::random(op, op.sizes(8, 5));
    check([
        with_log_decays(two_chunks(op), "near -2", |_, w| w - 2.0),
        with_log_decays(two_chunks(op), "near -6", |_, w| w - 6.0),
        with_log_decays(short.clone(), "near -3", |_, w| w - 3.0),
        with_log_decays(short, "near -9", |_, w| w - 9.0),
    ]);
}

/// One channel makes a chunk steep. The others remember every pair of tokens, and the chunks and
/// pieces of either form before it.
fn steep_chunks_among_others(op: Op) {
    let documents = Documents::from_lengths(&[70, 0, 590, 3]).unwrap();
    let sizes = op.sizes(1, 663).with_heads(1, 1);
    let wide = op.sizes(1, 150).with_head_sizes(72, 96);
    check([Case::seeded(op, sizes, Some(documents), 0), Case::random(op, wide)].map(with_steep_chunks));
}

/// For at most two heads.
pub fn with_steep_chunks(case: Case) -> Case {
    let last = case.sizes.key_size - 1;
    let is_steep = |at: &[usize]| (at[1] + 64 * at[2]) % 150 == 10 && at[3] == last * (1 - at[2]);
    with_log_decays(case, "with steep chunks", |at, w| if is_steep(at) { -200.0 } else { 0.02 * w })
}

/// The gates decide which level is widened. At its bound some channels grow the most, beside others that
/// remember every pair.
#[test]
fn kda_at_the_bound_of_each_widened_level() {
    check([-1.875, -3.75, -6.0, -6.1].into_iter().flat_map(|bound| {
        let some = |at: &[usize], g| if at[3].is_multiple_of(2) { bound } else { 0.02 * g };
        [
            with_log_decays(two_chunks(Op::Kda), &format!("all at {bound}"), |_, _| bound),
            with_log_decays(two_chunks(Op::Kda), &format!("some at {bound}"), some),
        ]
    }));
}

/// A step of -30 leaves nothing of its own gradient beside the terms that cancel, and steps of -1.3 underflow.
#[test]
fn wkv7_with_a_broken_bound_is_right_or_nan() {
    let mut report = Report::default();
    for target in Op::Wkv7.kernels() {
        // The second count fills the device, and so takes the fused passes.
        for heads in [1, if target.path == Path::TensorCore { 64 } else { 8 }] {
            let case = Case::random(Op::Wkv7, Op::Wkv7.sizes(4, 67).with_heads(heads, heads));
            let one_step = |at: &[usize], w| if at[1] == 63 && at[3] == 1 { -30.0 } else { w };
            let cases = [
                with_log_decays(case.clone(), "one step", one_step),
                with_log_decays(case, "all steps", |_, _| -1.3125),
            ];
            for case in cases.map(|case| Case { min_log_decay: Some(-0.7), ..case }) {
                let Some(mut got) = report.attempt(&case, &target, || case.run(&target)) else { continue };
                let want = case.oracle(&target);
                if target.is_chunked() {
                    assert!(got["out.y"].values.iter().any(|value| value.is_nan()), "{case} on {target}");
                    assert!(got["grad.w"].at(&[0, 63, 0, 1]).is_nan(), "{case} on {target}");
                    for (name, got) in &mut got {
                        let pairs = got.values.iter_mut().zip(&want[name].values);
                        pairs.filter(|(got, _)| got.is_nan()).for_each(|(got, want)| *got = *want);
                    }
                }
                case.judge(&target, &got, &want, &mut report);
            }
        }
    }
}
