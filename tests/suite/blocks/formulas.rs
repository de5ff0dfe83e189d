//! What the fused formulas between products promise, beyond the values that other tests check.

use burn::{
    module::Module,
    tensor::{DType, Tensor},
};
use burn_recurrent::{
    Documents,
    blocks::{Mamba2Config, Rwkv7ChannelMixConfig},
    ops::Path,
};

use super::harness::{Case, block_targets, check_on, every_kind, leaves};
use crate::support::{Array, Logs, Report, Target, Tolerance, devices, gradient, in_fresh_process};

/// With padding, and a document of no tokens between two others.
fn ragged() -> Option<Documents> {
    Documents::from_padded_lengths(&[20, 0, 1], 20).ok()
}

fn kernels() -> Vec<Target> {
    let is_kernel = |target: &Target| ![Path::Reference, Path::EmulatedTensorCore].contains(&target.path);
    block_targets().into_iter().filter(is_kernel).collect()
}

#[test]
fn five_runs_are_identical_over_stale_memory() {
    let mut report = Report::default();
    for config in every_kind(64) {
        let case = Case::seeded(config, [3, 20], ragged());
        for target in kernels().iter().filter(|target| case.suits(target)) {
            let Some(first) = report.attempt(&case, target, || case.run(target)) else { continue };
            for run in 1..5 {
                let again = report.attempt(&case, target, || {
                    let _kept = target.spoil_memory(run)?;
                    case.run(target)
                });
                again.inspect(|again| report.compare(&case, target, again, &first, |_| Tolerance::Identical));
            }
        }
    }
}

#[test]
fn the_token_shift_hands_an_empty_documents_state_through() {
    let mut report = Report::default();
    let row = |array: &Array, row| Array::from_fn(&[128], |at| array.at(&[row, 0, at[0]]));
    let case = Case::seeded(every_kind(64).swap_remove(2), [3, 20], ragged());
    let want = case.run(&Target::oracle()).unwrap();
    assert!(row(&want["out.history"], 1) == row(&case.inputs["history"], 1));
    assert!(row(&want["grad.history"], 1) == row(&case.cotangents["history"], 1));
    assert!(row(&want["out.history"], 2) == row(&case.inputs["x"], 2));
    for target in kernels().iter().filter(|target| !target.is_half()) {
        for case in [case.clone(), case.clone().without_state()] {
            let want = case.run(&Target::oracle()).unwrap();
            if let Some(got) = report.attempt(&case, target, || case.run(target)) {
                report.compare(&case, target, &got, &want, |_| Tolerance::F32);
            }
        }
    }
}

#[test]
fn the_token_shift_stays_within_each_row_and_takes_a_lone_gradient() {
    let mut report = Report::default();
    for unused in ["history", "y"] {
        let mut case = Case::seeded(every_kind(64).swap_remove(2), [3, 7], None);
        case.cotangents.remove(unused);
        let mut want = case.oracle(DType::F64);
        // The shift's weights and start state get zeros where the oracle's get nothing.
        for name in ["key_mix", "history"] {
            want.entry(format!("grad.{name}")).or_insert(case.array(name).map(|_| 0.0));
        }
        let targets = kernels().into_iter().filter(|target| !target.is_half() && case.suits(target));
        for target in targets {
            if let Some(got) = report.attempt(&case, &target, || case.run(&target)) {
                report.compare(&case, &target, &got, &want, |_| Tolerance::F32);
            }
        }
    }
}

#[test]
fn a_new_length_compiles_no_formula() {
    in_fresh_process(concat!(module_path!(), "::a_new_length_compiles_no_formula"), || {
        let logs = Logs::capture();
        // Only wgpu's log says which kernel it compiles.
        for target in kernels().iter().filter(|target| target.device_name == "wgpu" && !target.is_chunked()) {
            let compiled = |dims| {
                Case::seeded(every_kind(64).swap_remove(2), dims, None).run(target).unwrap();
                logs.take_compilations().iter().filter(|log| log.contains("formula")).count()
            };
            assert_eq!(compiled([2, 8]), 4, "on {target}");
            for dims in [[1, 1], [3, 1], [1, 5], [2, 67]] {
                assert_eq!(compiled(dims), 0, "for {dims:?} on {target}");
            }
        }
        String::new()
    });
}

#[test]
fn a_loss_that_reaches_no_weight_gives_them_zeros() {
    for (name, device) in devices() {
        let block = Rwkv7ChannelMixConfig::new(8).init_with_seed(0, &device.autodiff());
        let (_, state) = block.forward(Tensor::ones([1, 2, 8], &block.devices()[0]), None);
        let gradients = state.history().unwrap().clone().sum().backward();
        let mix = gradient(&leaves(&block)["key_mix"], &gradients).unwrap();
        assert_eq!(Array::download(mix).values, [0.0; 8], "on {name}");
    }
}

#[test]
fn a_step_limit_past_f32_is_no_limit() {
    let config = Mamba2Config::new(6).with_head_size(3).with_state_size(5);
    let case = Case::seeded(config.with_step_limits(Some([0.5, f64::MAX])), [2, 9], None);
    let mut targets = kernels();
    targets.retain(|target| target.dtype == DType::F32);
    check_on(targets, &case, &case.oracle(DType::F64), Tolerance::F64, &mut Report::default());
}
