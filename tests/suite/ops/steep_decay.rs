//! RWKV-7 without a bound on its decay, where the chunked kernels choose a form for each chunk.

use burn_recurrent::{Documents, ops::Path};

use super::harness::{Case, Op, check};
use crate::support::Report;

/// Replaces the log-decays at `[batch, time, head, channel]`, and withdraws their bound.
fn with_log_decays(case: Case, label: &str, log_decay: impl Fn(&[usize], f64) -> f64) -> Case {
    let mut case = case.without_options().labelled(label);
    let old = case.inputs["w"].clone();
    case.set("w", |at| log_decay(at, old.at(at)));
    case
}

fn two_chunks() -> Case {
    Case::random(Op::Wkv7, Op::Wkv7.sizes(1, 100))
}

/// Scatters numbers over tokens and channels.
fn scattered(at: &[usize], period: usize) -> usize {
    (at[1] * at[1] + 7 * at[1] + 5 * at[2] + 3 * at[3]) % period
}

#[test]
fn wkv7_with_steps_that_erase_among_steps_that_keep() {
    let steps = [-1e4, f64::NEG_INFINITY, -30.0, -3e38];
    let log_decay = |at: &[usize], _| steps.get(scattered(at, 53)).copied().unwrap_or(0.0);
    check([with_log_decays(two_chunks(), "with erasing steps", log_decay)]);
}

/// The gradient of `w` is then far smaller than the terms that no decay has touched.
#[test]
fn wkv7_with_strong_decay_everywhere() {
    let short = Case::random(Op::Wkv7, Op::Wkv7.sizes(8, 5));
    check([
        with_log_decays(two_chunks(), "near -2", |_, w| w - 2.0),
        with_log_decays(two_chunks(), "near -6", |_, w| w - 6.0),
        with_log_decays(short.clone(), "near -3", |_, w| w - 3.0),
        with_log_decays(short, "near -9", |_, w| w - 9.0),
    ]);
}

/// One channel makes a chunk steep. The others remember every pair of tokens, and the chunks and
/// pieces of either form before it.
#[test]
fn wkv7_with_steep_chunks_among_others() {
    let documents = Documents::from_lengths(&[70, 0, 590, 3]).unwrap();
    let sizes = Op::Wkv7.sizes(1, 663).with_heads(1, 1);
    let wide = Op::Wkv7.sizes(1, 150).with_head_sizes(72, 96);
    check([Case::seeded(Op::Wkv7, sizes, Some(documents), 0), Case::random(Op::Wkv7, wide)].map(|case| {
        let last = case.sizes.key_size - 1;
        let is_steep = |at: &[usize]| (at[1] + 64 * at[2]) % 150 == 10 && at[3] == last * (1 - at[2]);
        with_log_decays(case, "with steep chunks", |at, w| if is_steep(at) { -200.0 } else { 0.02 * w })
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
