//! Inputs on which other implementations have gone wrong, with results worked out by hand.
//!
//! Most have one head of one channel, so that the output is the state. GPUs get that channel in a
//! zero-padded head of 64.

use std::f64::consts::FRAC_PI_2;

use burn::tensor::DType;
use burn_recurrent::Documents;

use super::harness::{Case, Op, Sizes, check_on};
use crate::support::{Array, Arrays, Layout, Report, Target, Tolerance};

/// Each input's values repeat to fill its shape. The loss is the sum of `y`.
fn small(op: Op, time: usize, inputs: &[(&str, &[f64])]) -> Case {
    let key_size = match op {
        Op::CausalConv => 4,
        // An angle turns two channels.
        Op::Mamba3 => 2,
        _ => 1,
    };
    let sizes = Sizes { batch: 1, time, key_heads: 1, value_heads: 1, key_size, value_size: 1 };
    let mut case = Case::empty(op, sizes, None);
    case.cotangents.insert("y".into(), Array::full(&case.shape("y"), 1.0));
    with_all(case, inputs)
}

fn with_all(case: Case, inputs: &[(&str, &[f64])]) -> Case {
    inputs.iter().fold(case, |case, (name, values)| with(case, name, values))
}

fn with(mut case: Case, input: &str, values: &[f64]) -> Case {
    let mut values = values.iter().copied().cycle();
    case.set(input, |_| values.next().unwrap());
    case
}

fn within(case: Case, documents: Result<Documents, burn_recurrent::Error>) -> Case {
    Case { documents: Some(documents.unwrap()), ..case }
}

/// A step multiplies the state by `exp(g)`, then moves it a fraction `beta` towards `v`.
fn delta_rule(op: Op, g: f64, beta: f64, v: &[f64]) -> Case {
    let inputs: [(&str, &[f64]); 5] =
        [("q", &[1.0]), ("k", &[1.0]), ("v", v), ("g", &[g]), ("beta", &[beta])];
    small(op, v.len(), &inputs).labelled(format_args!("g {g} beta {beta}"))
}

fn delta(g: f64, beta: f64, v: &[f64]) -> Case {
    delta_rule(Op::GatedDelta, g, beta, v)
}

fn kda(g: f64, beta: f64, v: &[f64]) -> Case {
    delta_rule(Op::Kda, g, beta, v)
}

/// A step is `state = exp(log_decay) state + x`.
fn scan(log_decay: f64, x: &[f64]) -> Case {
    small(Op::Ssd, x.len(), &[("x", x), ("dt", &[1.0]), ("A", &[log_decay]), ("B", &[1.0]), ("C", &[1.0])])
}

/// The same step as [`scan`]'s.
fn wkv7(w: f64, v: &[f64]) -> Case {
    let inputs: [(&str, &[f64]); 6] =
        [("r", &[1.0]), ("w", &[w]), ("k", &[1.0]), ("v", v), ("a", &[0.0]), ("b", &[0.0])];
    Case { min_log_decay: Some(w), ..small(Op::Wkv7, v.len(), &inputs) }
}

/// Nothing turns, and the state's first channel is `exp(g) (state + (1 − λ) last_x) + λ x`, with `λ = σ(trap)`.
fn mamba3(g: f64, trap: f64, x: &[f64]) -> Case {
    let inputs: [(&str, &[f64]); 9] = [
        ("x", x),
        ("g", &[g]),
        ("dt", &[1.0]),
        ("trap", &[trap]),
        ("theta", &[0.0]),
        ("B", &[1.0, 0.0]),
        ("C", &[1.0, 0.0]),
        ("B_bias", &[0.0]),
        ("C_bias", &[0.0]),
    ];
    small(Op::Mamba3, x.len(), &inputs).labelled(format_args!("g {g} trap {trap}"))
}

/// Unit taps.
fn conv(x: &[f64]) -> Case {
    small(Op::CausalConv, x.len(), &[("x", x), ("weight", &[1.0])])
}

fn counting(count: u32) -> Vec<f64> {
    (1..=count).map(f64::from).collect()
}

const HALVING: f64 = -std::f64::consts::LN_2;

/// Holds the oracle to the `known` values, and every path to the oracle in those and all other results.
fn expect(case: Case, known: &[(&str, &[f64])]) {
    let mut report = Report::default();
    let known =
        known.iter().map(|&(name, values)| (name.into(), Array::new(&case.shape(name), values.into())));
    let oracle = case.oracle(&Target::oracle());
    let precision = Tolerance::Mixed { absolute: 1e-8, relative: 1e-6 };
    report.compare(&case, "the oracle", &oracle, &known.collect(), |_| precision);
    let (gpus, cpus): (Vec<_>, Vec<_>) = case.op.targets().into_iter().partition(Target::is_gpu);
    check_on(&case, &cpus, &mut report);
    check_on(&case.padded(64), &gpus, &mut report);
}

#[test]
fn gated_delta_with_strong_decay() {
    let halves: Vec<_> = counting(65).iter().map(|v| v / 2.0).collect();
    for g in [-30.0, -1e4] {
        expect(delta(g, 0.5, &counting(65)), &[("out.y", &halves), ("grad.v", &[0.5; 65])]);
    }
}

#[test]
fn ssd_with_one_huge_step() {
    let first_then_ones = |first| [&[first], &[1.0; 63][..]].concat();
    let case = with(scan(-0.01, &first_then_ones(1e-6)), "dt", &first_then_ones(1e6));
    expect(case, &[("out.state", &[47.5075])]);
}

#[test]
fn gated_delta_that_overwrites() {
    expect(delta(0.0, 1.0, &counting(128)), &[("out.y", &counting(128))]);
}

#[test]
fn gated_delta_that_reflects() {
    expect(delta(0.0, 2.0, &[1.0; 128]), &[("out.y", &[2.0, 0.0].repeat(64))]);
}

#[test]
fn kda_with_strong_decay() {
    let halves: Vec<_> = counting(65).iter().map(|v| v / 2.0).collect();
    for g in [-30.0, f64::NEG_INFINITY] {
        expect(kda(g, 0.5, &counting(65)), &[("out.y", &halves), ("grad.v", &[0.5; 65])]);
    }
}

#[test]
fn kda_that_overwrites_or_reflects() {
    expect(kda(0.0, 1.0, &counting(128)), &[("out.y", &counting(128))]);
    expect(kda(0.0, 2.0, &[1.0; 128]), &[("out.y", &[2.0, 0.0].repeat(64))]);
}

/// The channels decay to 4 and 8 before the key recalls 12 of them.
#[test]
fn kda_decays_each_channel_before_it_erases() {
    let mut case = Case { scale: Some(1.0), ..kda(0.0, 0.25, &[0.0, 0.0]) };
    case.sizes.key_size = 2;
    let inputs: [(&str, &[f64]); 4] =
        [("q", &[1.0]), ("k", &[1.0]), ("g", &[HALVING, 0.0]), ("state", &[8.0])];
    expect(with_all(case, &inputs), &[("out.y", &[6.0, 2.75]), ("out.state", &[-0.875, 3.625])]);
}

#[test]
fn mamba3_with_strong_decay() {
    let halves: Vec<_> = counting(65).iter().map(|x| x / 2.0).collect();
    for g in [-30.0, -1e4] {
        expect(mamba3(g, 0.0, &counting(65)), &[("out.y", &halves), ("grad.x", &[0.5; 65])]);
    }
}

/// `λ` is 3/4. The second state is `(12 + 4 · 8 / 4) / 2 + 3 · 4 · 4 / 4`.
#[test]
fn mamba3_writes_the_last_token_again_with_the_new_step() {
    let case = with(mamba3(HALVING, 3f64.ln(), &[8.0, 4.0, 0.0]), "dt", &[2.0, 4.0, 1.0]);
    expect(case, &[("out.y", &[12.0, 22.0, 11.5]), ("grad.x", &[3.375, 4.625, 0.75])]);
}

#[test]
fn mamba3_goes_on_from_the_last_token_of_its_start_state() {
    let parts: [(&str, &[f64]); 3] =
        [("state", &[4.0, 0.0]), ("key_state", &[1.0, 0.0]), ("value_state", &[8.0])];
    let known: [(&str, &[f64]); 4] = [
        ("out.y", &[4.0, 2.0]),
        ("grad.state", &[0.75, 0.0]),
        ("grad.key_state", &[3.0, 0.0]),
        ("grad.value_state", &[0.375]),
    ];
    expect(with_all(mamba3(HALVING, 0.0, &[0.0, 0.0]), &parts), &known);
}

/// With their biases, `B` is `[0, 1]` and `C` is `[1, 0]`. Only the first token writes, and each step turns by a quarter,
/// so the output is the sine of the angle since then. The final angle is reduced to one turn.
#[test]
fn mamba3_adds_its_biases_and_then_turns() {
    for (time, direction, angle) in [(5, 1.0, FRAC_PI_2), (5, -1.0, 3.0 * FRAC_PI_2), (69, 1.0, FRAC_PI_2)] {
        let inputs: [(&str, &[f64]); 6] = [
            ("dt", &[0.5]),
            ("theta", &[20.0 * direction]),
            ("B", &[0.0, 0.5]),
            ("B_bias", &[0.0, 0.5]),
            ("C", &[2.0, 0.0]),
            ("C_bias", &[-1.0, 0.0]),
        ];
        let x = [vec![2.0], vec![0.0; time - 1]].concat();
        let sines = Vec::from_iter([0.0, direction, 0.0, -direction].into_iter().cycle().take(time));
        let known: [(&str, &[f64]); 4] = [
            ("out.y", &sines),
            ("out.state", &[-direction, 0.0]),
            ("out.key_state", &[-direction, 0.0]),
            ("out.angle_state", &[angle]),
        ];
        // Whole turns cancel in the sum of `y`, which would leave gradients of rounding error alone.
        expect(with_all(mamba3(0.0, 40.0, &x), &inputs).reading(&[]), &known);
    }
}

/// The second half of the last token's write waits for the next call.
#[test]
fn mamba3_does_not_decay_or_write_past_the_end() {
    for time in [1, 2, 3, 63, 64, 65, 257] {
        let state = [1.5 - 0.5f64.powi(time as i32 - 1), 0.0];
        expect(mamba3(HALVING, 0.0, &vec![1.0; time]), &[("out.state", &state), ("out.value_state", &[1.0])]);
    }
}

#[test]
fn wkv7_with_strong_decay() {
    expect(wkv7(-20.0, &counting(65)), &[("out.y", &counting(65)), ("grad.v", &[1.0; 65])]);

    let mut case = Case::random(Op::Wkv7, Op::Wkv7.sizes(1, 70)).without_options();
    case.set("w", |at| if at[3] % 2 == 0 { -20.0 } else { -0.01 });
    check_on(&case, &Op::Wkv7.kernels(), &mut Report::default());
}

#[test]
fn wkv7_at_the_least_bound_that_rules_out_steep_chunks() {
    let mut case = Case { min_log_decay: Some(-1.0), ..Case::random(Op::Wkv7, Op::Wkv7.sizes(1, 130)) };
    case.set("w", |at| if at[2] == 0 || at[3] % 2 == 0 { -1.0 } else { 0.0 });
    check_on(&case, &Op::Wkv7.kernels(), &mut Report::default());
}

#[test]
fn ssd_does_not_decay_past_the_end() {
    for time in [1, 2, 3, 15, 16, 17, 63, 64, 65, 257] {
        expect(scan(HALVING, &vec![1.0; time]), &[("out.state", &[2.0 - 0.5f64.powi(time as i32 - 1)])]);
    }
}

#[test]
fn padding_leaves_the_state_alone() {
    let padded = |case| within(case, Documents::from_padded_lengths(&[3], 5));
    for case in [scan(HALVING, &[1.0; 5]), wkv7(HALVING, &[1.0; 5])] {
        expect(padded(case), &[("out.state", &[1.75]), ("out.y", &[1.0, 1.5, 1.75, 0.0, 0.0])]);
    }
    for case in [delta(HALVING, 0.5, &[8.0; 5]), kda(HALVING, 0.5, &[8.0; 5])] {
        expect(padded(case), &[("out.state", &[5.25]), ("out.y", &[4.0, 5.0, 5.25, 0.0, 0.0])]);
    }
    let known: [(&str, &[f64]); 3] =
        [("out.y", &[0.5, 1.5, 2.75, 0.0, 0.0]), ("out.state", &[2.75, 0.0]), ("out.value_state", &[3.0])];
    expect(padded(mamba3(HALVING, 0.0, &counting(5))), &known);
    expect(padded(conv(&counting(5))), &[("out.state", &[1.0, 2.0, 3.0])]);
}

#[test]
fn nothing_crosses_a_boundary() {
    let pairs = |case| within(case, Documents::from_lengths(&[2, 2]));
    let written = [8.0, 8.0, 0.0, 0.0];
    for case in [delta(0.0, 0.5, &written), kda(0.0, 0.5, &written)] {
        expect(pairs(case), &[("out.y", &[4.0, 6.0, 0.0, 0.0])]);
    }
    let known: [(&str, &[f64]); 2] = [("out.y", &[4.0, 12.0, 0.0, 0.0]), ("grad.x", &[1.5, 0.5, 1.5, 0.5])];
    expect(pairs(mamba3(0.0, 0.0, &written)), &known);
    expect(pairs(conv(&[1.0, 2.0, 10.0, 20.0])), &[("out.y", &[1.0, 3.0, 10.0, 30.0])]);

    let episodes = Documents::from_reset_mask(&[false, false, true, false], [1, 4]);
    let known: [(&str, &[f64]); 2] = [("out.y", &[1.0, 2.0, 1.0, 2.0]), ("grad.x", &[2.0, 1.0, 2.0, 1.0])];
    expect(within(scan(0.0, &[1.0; 4]), episodes), &known);
}

#[test]
fn delta_rules_decay_their_start_state() {
    for case in [delta(HALVING, 0.5, &[0.0, 0.0]), kda(HALVING, 0.5, &[0.0, 0.0])] {
        expect(with(case, "state", &[8.0]), &[("out.y", &[2.0, 0.5])]);
    }
}

#[test]
fn ssd_with_a_loss_on_the_final_state() {
    let mut case = with(scan(HALVING, &[1.0; 3]), "state", &[1.0]);
    case.cotangents = Arrays::from([("state".into(), Array::full(&case.shape("state"), 1.0))]);
    expect(case, &[("grad.state", &[0.125]), ("grad.x", &[0.25, 0.5, 1.0])]);
}

#[test]
fn wkv7_state_is_keys_by_values() {
    let mut case = wkv7(0.0, &[0.0]);
    case.sizes = case.sizes.with_head_sizes(2, 2);
    case.cotangents.clear();
    let case = ["w", "k", "v", "a", "b"].into_iter().fold(case, |case, name| with(case, name, &[0.0]));
    expect(with(with(case, "r", &[1.0, 0.0]), "state", &[0.0, 1.0, 0.0, 0.0]), &[("out.y", &[0.0, 1.0])]);
}

#[test]
fn causal_conv_with_a_broadcast_gradient() {
    let case =
        with(with(conv(&[1.0; 4]).with_layout(Layout::Broadcast(1)), "state", &[1.0]), "weight", &[1.0]);
    expect(case, &[("grad.state", &[1.0, 2.0, 3.0]), ("grad.x", &[4.0, 3.0, 2.0, 1.0])]);

    let case = with(with(conv(&counting(4)), "state", &[1.0]), "weight", &counting(4));
    expect(case, &[("grad.state", &[1.0, 3.0, 6.0]), ("grad.x", &[10.0, 9.0, 7.0, 4.0])]);
}

#[test]
fn delta_rules_normalise_small_keys() {
    for op in [Op::GatedDelta, Op::Kda] {
        for (key, normalised) in [(0.001, std::f64::consts::FRAC_1_SQRT_2), (0.0, 0.0)] {
            let mut case = Case { l2_norm: Some(1e-6), ..delta_rule(op, 0.0, 1.0, &[1.0]) };
            case.sizes.key_size = 2;
            let inputs: [(&str, &[f64]); 3] = [("q", &[0.5, 1.0]), ("k", &[key, 0.0]), ("g", &[0.0])];
            expect(with_all(case, &inputs), &[("out.state", &[normalised, 0.0])]);
        }
    }
}

/// A decay of `exp(-0.001)` is 1 in bf16.
#[test]
fn slow_decay_is_not_rounded_away() {
    let silence = [0.0; 1000];
    for case in [
        delta(-0.001, 0.0, &silence),
        kda(-0.001, 0.0, &silence),
        scan(-0.001, &silence),
        mamba3(-0.001, 0.0, &silence),
        wkv7(-0.001, &silence),
    ] {
        let end = vec![(-1f64).exp(); case.sizes.key_size];
        expect(with(case, "state", &[1.0]).reading(&[]), &[("out.state", &end)]);
    }
}

/// A state that is kept in bf16 sticks at 256.
#[test]
fn ssd_counts_in_single_half_precision_steps() {
    let step = scan(0.0, &[1.0]).reading(&[]).padded(64);
    for target in Op::Ssd.all_targets().iter().filter(|target| target.dtype == DType::BF16) {
        let mut tensors = step.upload(target);
        for _ in 0..1024 {
            let state = step.call(&tensors, Some(target.path)).run().unwrap().remove(1);
            tensors.0.insert("state".into(), state);
        }
        assert_eq!(Array::download(tensors.0["state"].clone()).values[0], 1024.0, "on {target}");
    }
}
