//! The tensor-core kernels on Vulkan's cooperative matrices, which take f32 activations and round them to bf16.
//!
//! Any adapter runs the engine with plain loops for its products, and software Vulkan has fragments for f16.
//! Only a GPU has them for bf16.

use burn::tensor::DType;
use burn_recurrent::{Documents, ops::Path};

use crate::{
    attention::harness as attention,
    ops::{
        harness::{Case, Op},
        steep_decay,
    },
    support::{Report, Target, Tolerance, devices, in_fresh_process_with},
};

/// Makes a module of tests for one op, from a function that checks it.
macro_rules! test_each_multiplier {
    ($module:ident, $check:expr $(, $in_f16:ident)?) => {
        mod $module {
            use super::*;

            #[test]
            fn by_plain_loops() {
                planned_as("vulkan", concat!(module_path!(), "::by_plain_loops"), $check);
            }

            $(#[test]
            #[cfg_attr(not(feature = "vulkan"), ignore = "needs the vulkan feature")]
            fn $in_f16() {
                planned_as("vulkan-f16", concat!(module_path!(), "::", stringify!($in_f16)), $check);
            })?

            #[test]
            #[ignore = "needs an adapter with cooperative matrices for bf16"]
            fn in_bf16_fragments() {
                on_wgpu($check);
            }
        }
    };
}

// A decay for each channel scales the operands past f16's range.
test_each_multiplier!(wkv7, |target, report| check_recurrence(Op::Wkv7, target, report));
test_each_multiplier!(kda, |target, report| check_recurrence(Op::Kda, target, report));
test_each_multiplier!(
    gated_delta,
    |target, report| check_recurrence(Op::GatedDelta, target, report),
    in_f16_fragments
);
test_each_multiplier!(ssd, |target, report| check_recurrence(Op::Ssd, target, report), in_f16_fragments);
test_each_multiplier!(
    mamba3,
    |target, report| check_recurrence(Op::Mamba3, target, report),
    in_f16_fragments
);
test_each_multiplier!(causal_attention, check_attention, in_f16_fragments);

fn planned_as(plan: &str, test: &str, check: fn(&Target, &mut Report)) {
    in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", plan)], || {
        on_wgpu(check);
        String::new()
    });
}

fn on_wgpu(check: fn(&Target, &mut Report)) {
    let mut report = Report::needing(&["wgpu"]);
    for (device_name, device) in devices().into_iter().filter(|(name, _)| *name == "wgpu") {
        check(&Target { device_name, device, path: Path::TensorCore, dtype: DType::F32 }, &mut report);
    }
}

/// Heads of two blocks, one of them partly filled, in documents of which one is long enough to be split.
fn cases(op: Op) -> Vec<Case> {
    let documents = Documents::from_lengths(&[70, 0, 590, 3]).unwrap();
    let sizes = op.sizes(1, 663).with_head_sizes(72, 96);
    let mut cases = vec![Case::seeded(op, sizes, Some(documents), 0)];
    if matches!(op, Op::Wkv7 | Op::Kda) {
        let short = Case::random(op, op.sizes(1, 100).with_head_sizes(72, 96));
        cases.push(steep_decay::with_steep_chunks(short));
    }
    cases
}

/// The inputs are exact in bf16, and the bounds are those of bf16 on CUDA.
fn check_recurrence(op: Op, target: &Target, report: &mut Report) {
    let in_bf16 = Target { dtype: DType::BF16, ..target.clone() };
    for case in cases(op).iter().map(|case| case.rounded_for(&in_bf16)) {
        let Some([got, again]) = report.attempt(&case, target, || Ok([case.run(target)?, case.run(target)?]))
        else {
            continue;
        };
        case.judge(&in_bf16, &got, &case.oracle(&in_bf16), report);
        report.compare(&case, "a second run", &again, &got, |_| Tolerance::Identical);
    }
}

fn check_attention(target: &Target, report: &mut Report) {
    for heads in [[2, 1, 72], [2, 2, 256]] {
        let case = attention::Case::seeded(attention::packed(&[130, 0, 3]), heads, &[9, 2, 0]);
        if let Some(got) = report.attempt(&case, target, || case.run(target)) {
            report
                .compare(&case, target, &got, &case.oracle(), |name| attention::tolerance(name, DType::BF16));
        }
    }
}
