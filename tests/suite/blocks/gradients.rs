//! Every output and gradient, against finite differences, the reference and the oracle.

use burn::tensor::DType;
use burn_recurrent::{
    Documents,
    blocks::{Mamba2Config, Rwkv7TimeMixConfig},
    models::BlockConfig,
    ops::Path,
};

use super::harness::{Case, block_targets, check, check_on, every_kind, quick_targets};
use crate::support::{Array, Arrays, GPUS, Random, Report, Target, Tolerance};

/// Documents that end inside a chunk, past one, and after a single token.
fn packed(config: BlockConfig) -> Case {
    Case::seeded(config, [1, 72], Documents::from_lengths(&[5, 66, 1]).ok())
}

#[test]
fn finite_differences_in_f64() {
    let mut report = Report::default();
    for target in block_targets().iter().filter(|target| target.dtype == DType::F64) {
        for config in every_kind(3) {
            let case = Case::seeded(config, [1, 7], Documents::from_lengths(&[2, 5]).ok());
            // A direction for each tensor alone, so that none hides behind a larger one.
            check_slopes(&case, target, Probe { tensors: 1, step: 1e-6, tolerance: 1e-6 }, &mut report);
        }
    }
}

#[test]
fn finite_differences_in_f32_on_gpus() {
    let mut report = Report::needing(GPUS);
    for target in block_targets().iter().filter(|target| target.is_gpu() && target.dtype == DType::F32) {
        for case in every_kind(64).into_iter().map(packed).filter(|case| case.suits(target)) {
            // The emulation is slow, and differs from the portable path in the recurrence alone.
            let tensors = if target.is_chunked() { usize::MAX } else { 4 };
            check_slopes(&case, target, Probe { tensors, step: 5e-3, tolerance: 1e-2 }, &mut report);
        }
    }
}

struct Probe {
    /// How many tensors each direction moves.
    tensors: usize,
    /// Relative to a tensor's own size.
    step: f64,
    tolerance: f64,
}

/// Compares the loss's slope with the gradient's, along random directions that cover every tensor.
fn check_slopes(
    case: &Case,
    target: &Target,
    Probe { tensors, step, tolerance }: Probe,
    report: &mut Report,
) {
    let Some(results) = report.attempt(case, target, || case.run(target)) else { return };
    let mut random = Random::new(1);
    let mut check_slope = |names: &[String]| {
        let forward_only = Case { cotangents: Arrays::new(), ..case.clone() };
        let (mut moved, mut slope, mut variance) = ([forward_only.clone(), forward_only], 0.0, 0.0);
        for name in names {
            let (start, gradient) = (moved[0].array(name).clone(), &results[&format!("grad.{name}")]);
            let size = (start.dot(&start) / start.values.len() as f64).sqrt() / (names.len() as f64).sqrt();
            let direction = random.normal(&start.shape).map(|x| x * size);
            for (case, sign) in moved.iter_mut().zip([1.0, -1.0]) {
                *case.array(name) = start.zip(&direction, |x, direction| x + sign * step * direction);
            }
            slope += gradient.dot(&direction);
            variance += gradient.dot(gradient) * size * size;
        }
        let loss = |outputs: Arrays| -> f64 {
            let term = |(name, cotangent): (&String, &Array)| outputs[&format!("out.{name}")].dot(cotangent);
            case.cotangents.iter().map(term).sum()
        };
        let measured = (loss(moved[0].run(target)?) - loss(moved[1].run(target)?)) / (2.0 * step);
        // A random direction's slope has this deviation, and may be near zero by chance.
        match variance > 0.0 && (measured - slope).abs() <= tolerance * variance.sqrt() {
            true => Ok(()),
            false => Err(format!("the slope is {measured:e}, but the gradient gives {slope:e}")),
        }
    };
    for names in case.names().chunks(tensors) {
        report.verify(format!("{case} along {names:?}"), target, || check_slope(names));
    }
}

#[test]
fn every_path_follows_the_reference_and_the_oracle() {
    let mut report = Report::default();
    for case in every_kind(64).into_iter().map(packed) {
        let want = case.run(&Target::oracle()).unwrap();
        report.compare(&case, "the oracle", &case.oracle(DType::F64), &want, |_| Tolerance::OfLargest(1e-7));
        check(&case, &want, Tolerance::F64, &mut report);
    }
}

#[test]
fn time_mix_follows_the_oracle() {
    let mut report = Report::default();
    for (batch, time, heads, head_size, rank, layer) in
        [(1, 5, 2, 4, 3, 0), (1, 6, 2, 4, 3, 1), (2, 16, 2, 64, 32, 1), (1, 16, 2, 64, 32, 0)]
    {
        let config = Rwkv7TimeMixConfig::new(heads * head_size).with_head_size(head_size);
        let config = config.with_layer(layer).with_layers(2).with_decay_rank(Some(rank));
        let config = config.with_rate_rank(Some(rank)).with_residual_rank(Some(rank));
        let case = Case::seeded(config.with_gate_rank(Some(rank)), [batch, time], None);
        let want = case.oracle(DType::F64);
        let v_first = if layer == 0 { "out.v_first" } else { "grad.v_first" };
        assert!(want.contains_key(v_first));
        assert!(case.names().iter().all(|name| want.contains_key(&format!("grad.{name}"))));
        let targets = if head_size == 64 { block_targets() } else { quick_targets() };
        check_on(targets, &case, &want, Tolerance::F64, &mut report);
    }
}

#[test]
fn awkward_widths_follow_the_reference() {
    let mut report = Report::default();
    // The first has a 386-wide projection.
    for config in [Mamba2Config::new(64), Mamba2Config::new(6).with_head_size(3).with_state_size(5)] {
        let case = Case::seeded(config, [2, 9], None);
        check(&case, &case.run(&Target::oracle()).unwrap(), Tolerance::F64, &mut report);
    }
}

#[test]
fn gradients_of_vectors_add_up_over_long_rows() {
    let mut report = Report::default();
    // Whole and partial runs of tokens, and several tasks on the CPU.
    for time in [512, 600] {
        let case = Case::seeded(every_kind(64).swap_remove(2), [1, time], None);
        let want = case.oracle(DType::F64);
        for target in
            block_targets().iter().filter(|target| !target.is_half() && target.path != Path::Reference)
        {
            if let Some(got) = report.attempt(&case, target, || case.run(target)) {
                report.compare(&case, target, &got, &want, |_| Tolerance::F32);
            }
        }
    }
}
