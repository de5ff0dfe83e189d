//! Which path a call takes, and that a slower one is never taken in silence.

use burn::tensor::DType;
use burn_recurrent::{
    Documents, Error,
    ops::{Path, Plan},
};

use super::harness::{Case, Op, check_on};
use crate::support::{Logs, Report, Target, Tolerance, devices, in_fresh_process};

test_each_op!(the_fastest_path_is_the_default, a_path_that_cannot_run_says_why, the_reference_runs_anywhere);

/// Every device with each of these dtypes that it has. The targets' paths are left to the tests.
fn devices_with(dtypes: &[DType]) -> Vec<Target> {
    let mut targets = Vec::new();
    for (device_name, device) in devices() {
        let target = |&dtype| Target { device_name, device: device.clone(), dtype, ..Target::oracle() };
        targets.extend(dtypes.iter().filter(|&&dtype| device.supports_dtype(dtype)).map(target));
    }
    targets
}

fn half_precision_gpus() -> Vec<Target> {
    devices_with(&[DType::BF16, DType::F16]).into_iter().filter(Target::is_gpu).collect()
}

fn plan(case: &Case, target: &Target, path: Option<Path>) -> Result<Plan, Error> {
    case.call(&case.upload(target), path).plan()
}

#[track_caller]
fn assert_unsupported(case: &Case, target: &Target, path: Path, word: &str) {
    let error = plan(case, target, Some(path)).expect_err(&format!("{case} on {target} as {path}"));
    let message = error.to_string();
    assert!(matches!(error, Error::Unsupported { context, .. } if context == case.op.name()), "{error:?}");
    assert!(
        message.contains(&format!("the {path} path")) && message.contains(word),
        "{word:?} in {message:?}"
    );
    assert_eq!(case.call(&case.upload(target), Some(path)).run().err(), Some(error));
}

#[track_caller]
fn assert_falls_back(case: &Case, target: &Target, path: Path, word: &str) {
    let plan = plan(case, target, None).unwrap();
    assert_eq!(plan.path(), path, "{case} on {target}");
    let reason = plan.fallback_reason().unwrap_or_else(|| panic!("{case} on {target} gives no reason"));
    assert!(reason.contains(word), "{word:?} is not in {reason:?}");
    assert_eq!(plan.to_string(), format!("{path} path ({reason})"));
}

fn the_fastest_path_is_the_default(op: Op) {
    let wide =
        Case::random(op, op.sizes(1, 1).with_head_sizes(if op == Op::CausalConv { 4 } else { 128 }, 128));
    for case in [wide, Case::packed(op, Documents::from_lengths(&[5, 0, 70]).unwrap())] {
        for target in devices_with(&[DType::F64, DType::F32, DType::BF16, DType::F16]) {
            let want = match (target.device_name, target.dtype) {
                ("cpu", _) => Path::Cpu,
                (_, DType::F64) => {
                    assert_falls_back(&case, &target, Path::Reference, "f64");
                    continue;
                }
                _ if op == Op::CausalConv || !target.is_half() => Path::Portable,
                ("cuda", _) => Path::TensorCore,
                _ => {
                    assert_falls_back(&case, &target, Path::Portable, "tensor-core");
                    continue;
                }
            };
            let chosen = plan(&case, &target, None).unwrap();
            assert_eq!((chosen.path(), chosen.fallback_reason()), (want, None), "{case} on {target}");
            assert_eq!(plan(&case, &target, Some(want)), Ok(chosen));
        }
    }
}

fn a_path_that_cannot_run_says_why(op: Op) {
    let case = Case::random(op, op.sizes(1, 2));
    for target in devices_with(&[DType::F32]) {
        if target.is_gpu() {
            assert_unsupported(&case, &target, Path::Cpu, "Flex");
            if op == Op::CausalConv {
                assert_unsupported(&case, &target, Path::TensorCore, "");
            } else if !target.rounds_f32_on_request() {
                assert_unsupported(&case, &target, Path::TensorCore, "bf16");
            }
        } else {
            for path in [Path::Portable, Path::TensorCore, Path::EmulatedTensorCore] {
                assert_unsupported(&case, &target, path, "GPU");
            }
        }
    }
}

/// Without autodiff, because each of the reference's operations compiles a kernel.
fn the_reference_runs_anywhere(op: Op) {
    let case = Case::random(op, op.sizes(1, 2).with_head_sizes(4, 4)).reading(&[]);
    check_on(&case, &devices_with(&[DType::F32]), &mut Report::default());
}

/// The emulation is planned with Hopper's shared memory.
#[test]
fn every_head_size_stays_on_tensor_cores() {
    for op in Op::RECURRENCES {
        assert_head_sizes_are_planned(op);
    }
}

fn assert_head_sizes_are_planned(op: Op) {
    let mut targets = op.kernels();
    targets.retain(|target| target.path == Path::EmulatedTensorCore);
    for key_size in (32..=256).step_by(16) {
        for value_size in [key_size, 288 - key_size] {
            let mut case =
                Case::random(op, op.sizes(1, 1).with_heads(1, 1).with_head_sizes(key_size, value_size))
                    .without(&["state"]);
            for (target, bound) in targets.iter().flat_map(|target| [(target, None), (target, Some(-1.0))]) {
                case.min_log_decay = bound;
                let planned = plan(&case, target, Some(target.path));
                assert!(planned.is_ok(), "{case} with the bound {bound:?} on {target}: {planned:?}");
            }
        }
    }
}

/// Calls that the chunked kernels do not take, each with a word of the reason.
fn beyond_the_chunked_kernels() -> Vec<(Case, &'static str)> {
    let mut cases = Vec::new();
    for op in Op::RECURRENCES {
        for (key_size, value_size) in [(100, 64), (64, 100)] {
            cases.push((Case::random(op, op.sizes(1, 2).with_head_sizes(key_size, value_size)), "100"));
        }
    }
    cases
}

#[test]
fn half_precision_falls_back_with_a_reason() {
    for (case, word) in beyond_the_chunked_kernels() {
        for target in devices_with(&[DType::F32]).iter().filter(|target| target.is_gpu()) {
            assert_unsupported(&case, target, Path::EmulatedTensorCore, word);
        }
        for target in half_precision_gpus().iter().filter(|target| target.device_name == "cuda") {
            assert_unsupported(&case, target, Path::TensorCore, word);
            assert_falls_back(&case, target, Path::Portable, word);
        }
    }
}

#[test]
fn a_fallback_runs_the_path_that_it_names_and_warns_once() {
    in_fresh_process(
        concat!(module_path!(), "::a_fallback_runs_the_path_that_it_names_and_warns_once"),
        || {
            let logs = Logs::capture();
            let case = beyond_the_chunked_kernels().remove(0).0.reading(&[]);
            let on_cpu = Target { dtype: DType::BF16, ..Target::oracle() };
            for target in half_precision_gpus().into_iter().take(1).chain([on_cpu]) {
                let plan = plan(&case, &target, None).unwrap();
                logs.take_warnings();
                let forced = case.run(&Target { path: plan.path(), ..target.clone() }).unwrap();
                assert_eq!(logs.take_warnings(), [""; 0], "a path that was asked for is no fallback");
                for _ in 0..2 {
                    let got = case.run_with(&target, |tensors| case.call(tensors, None).run()).unwrap();
                    Report::default().compare(&case, &target, &got, &forced, |_| Tolerance::Identical);
                }
                let warning = target.is_gpu().then(|| format!("wkv7 takes the {plan}"));
                assert_eq!(logs.take_warnings(), Vec::from_iter(warning));
            }
            String::new()
        },
    );
}
