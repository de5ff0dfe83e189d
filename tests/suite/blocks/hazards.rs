//! Values at which other implementations, or a GPU's own functions, go wrong.

use burn::tensor::{DType, Device};
use burn_recurrent::blocks::{GatedDeltaNetConfig, Mamba2Config, Rwkv7TimeMixConfig};

use super::harness::{AnyBlock, Case, block_targets, every_kind, quick_targets, weights};
use crate::support::{Array, Arrays, Report, Target, Tolerance};

/// Runs a case on each target but those in bf16, and compares the numbers that `read` finds.
fn expect(case: &Case, want: &[f64], read: impl Fn(&Arrays) -> Vec<f64>) {
    let mut report = Report::default();
    let named = |values: Vec<f64>| Arrays::from([("values".into(), Array::new(&[values.len()], values))]);
    for target in block_targets().iter().filter(|target| !target.is_half() && case.suits(target)) {
        let Some(got) = report.attempt(case, target, || finite(case, target)) else { continue };
        let tolerance = Tolerance::Mixed { absolute: 0.0, relative: 1e-4 };
        report.compare(case, target, &named(read(&got)), &named(want.to_vec()), |_| tolerance);
    }
}

fn finite(case: &Case, target: &Target) -> Result<Arrays, String> {
    let results = case.run(target)?;
    let bad = results.iter().find(|(_, array)| !array.values.iter().all(|value| value.is_finite()));
    bad.map(|(name, _)| format!("{name} is not finite")).map_or(Ok(results), Err)
}

fn all_finite(targets: &[Target], cases: impl IntoIterator<Item = Case>) {
    let mut report = Report::default();
    for case in cases {
        for target in targets.iter().filter(|target| case.suits(target)) {
            report.verify(&case, target, || finite(&case, target).map(drop));
        }
    }
}

/// The argument at which SiLU gives this small value.
fn before_silu(value: f64) -> f64 {
    (0..20).fold(value, |x, _| value * (1.0 + (-x).exp()))
}

fn one_at(index: &'static [usize], value: f64) -> impl Fn(&[usize]) -> f64 {
    move |at| if at == index { value } else { 0.0 }
}

#[test]
fn softplus_keeps_small_step_sizes_and_large_ones() {
    let steps = [-12.0, -30.0, -6.0, -2.01, -1.99, 0.0, 25.0, 100.0];
    let config = Mamba2Config::new(128).with_expand(4).with_state_size(64);
    let mut case = Case::seeded(config, [1, 1], None).without_state();
    // x = B = silu(20), which is 20, so each head's state is 400 times its step size.
    ["input.weight", "conv.weight"].into_iter().for_each(|name| case.fill(name, |_| 0.0));
    case.fill("conv.bias", |_| 20.0);
    case.fill("step_bias", |at| steps[at[0]]);
    let sum_of_states = Array::from_fn(&[1, 8, 64, 64], |at| f64::from(at[2..] == [0, 0]) / 400.0);
    case.cotangents = [("recurrent".into(), sum_of_states)].into();

    let (values, slopes) = (steps.map(|x: f64| x.exp().ln_1p()), steps.map(|x| 1.0 / (1.0 + (-x).exp())));
    assert!((values[0] - 6.144e-6).abs() < 1e-9);
    expect(&case, &[values, slopes].concat(), |got| {
        let sizes = (0..8).map(|head| got["out.recurrent"].at(&[0, head, 0, 0]) / 400.0);
        sizes.chain(got["grad.step_bias"].values.clone()).collect()
    });
}

/// One token of ones, after another, on a state that is 1 at `[0, 0]`, with nothing written.
fn idle_time_mix() -> Case {
    let mut case = Case::seeded(every_kind(64).swap_remove(0), [1, 1], None);
    let names = Vec::from_iter(case.weights.keys().filter(|name| !name.contains("norm")).cloned());
    names.iter().for_each(|name| case.fill(name, |_| 0.0));
    ["x", "history"].into_iter().for_each(|name| case.fill(name, |_| 1.0));
    case.fill("recurrent", one_at(&[0, 0, 0, 0], 1.0));
    case.cotangents.clear();
    case
}

#[test]
fn tanh_of_a_large_value_is_one() {
    for sign in [1.0, -1.0] {
        let mut case = idle_time_mix();
        case.fill("decay_low_rank.down.weight", one_at(&[0, 0], 100.0 * sign));
        case.fill("decay_low_rank.up.weight", one_at(&[0, 0], 1.0));
        let decay = (-(-0.5f64).exp() / (1.0 + (-sign).exp())).exp();
        expect(&case, &[decay], |got| vec![got["out.recurrent"].values[0]]);
    }
}

#[test]
fn a_short_key_becomes_a_unit_one_in_rwkv7() {
    let mut case = idle_time_mix();
    case.fill("key.weight", one_at(&[0, 0], 0.001));
    case.fill("removal_scale", |_| 1.0);
    // At a rate of one half, the state loses half the square of the key's first channel.
    let decay = (-(-0.5f64).exp() / 2.0).exp();
    expect(&case, &[1.0], |got| vec![(2.0 * (decay - got["out.recurrent"].values[0])).sqrt()]);
}

#[test]
fn a_short_key_stays_short_in_the_gated_delta_net() {
    let config = GatedDeltaNetConfig::new(64).with_key_size(64).with_value_size(64);
    let mut case = Case::seeded(config, [1, 1], None).without_state();
    case.fill("x", one_at(&[0, 0, 0], 1.0));
    case.fill("beta.weight", |_| 0.0);
    case.fill("conv.weight", |at| f64::from(at[1] == 3));
    case.fill("qkv.weight", |at| one_at(&[0, 64], before_silu(0.001))(at) + one_at(&[0, 128], 20.0)(at));
    case.cotangents.clear();
    // The state is beta k ⊗ v, with beta = 0.5 and v = 20.
    expect(&case, &[0.5f64.sqrt()], |got| vec![got["out.recurrent"].values[0] / 10.0]);
}

#[test]
fn zero_keys_have_finite_gradients() {
    all_finite(
        &block_targets(),
        every_kind(64).into_iter().map(|config| {
            let mut case = Case::seeded(config, [1, 3], None);
            case.fill("x", |_| 0.0);
            case.inputs.entry("history".into()).and_modify(|history| *history = history.map(|_| 0.0));
            case
        }),
    );
}

#[test]
fn a_fresh_rwkv7_block_of_one_layer_is_finite() {
    let mut random = Case::seeded(Rwkv7TimeMixConfig::new(128), [2, 49], None).without_state();
    random.weights = weights(&AnyBlock::new(&random.config, &Device::flex()));
    let mut zero = random.clone();
    zero.fill("x", |_| 0.0);

    // This is why every other test draws its own weights.
    let fresh = random.oracle(DType::F64);
    assert!(fresh["out.y"].values.iter().all(|&value| value == 0.0));
    assert!(fresh["grad.receptance.weight"].values.iter().all(|&value| value == 0.0));
    all_finite(&quick_targets(), [random, zero]);
}
