//! Bad arguments get an error that names them, says what they were and says what is needed.

use std::fmt::Debug;

use burn::{
    backend::{Dispatch, ops::FloatTensorOps},
    tensor::DType,
};
use burn_recurrent::{Documents, Error};

use super::harness::{Case, Op, Sizes, Tensors};
use crate::support::{Array, Target, devices};

test_each_op!(shapes, dtypes, other_devices, sizes, documents);

#[track_caller]
pub fn assert_invalid(result: Result<impl Debug, Error>, context: &str, argument: &str, words: &[&str]) {
    let error = result.expect_err(&format!("{context} should refuse `{argument}`"));
    let message = error.to_string();
    let is_named =
        matches!(error, Error::Invalid { context: c, argument: a, .. } if (c, a) == (context, argument));
    assert!(
        is_named && message.starts_with(&format!("{context}: `{argument}`")),
        "`{argument}` in {message:?}"
    );
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

fn cpu() -> Target {
    Target { dtype: DType::F32, ..Target::oracle() }
}

fn small(op: Op) -> Case {
    Case::random(op, op.sizes(2, 3).with_head_sizes(4, 5))
}

/// Planning and running give the same error.
fn refusal(case: &Case, tensors: &Tensors) -> Result<(), Error> {
    let call = case.call(tensors, None);
    let planned = call.plan().map(drop);
    assert_eq!(planned, call.run().map(drop), "{case}");
    planned
}

/// What the op's own documentation calls an input.
fn argument(op: Op, input: &str) -> String {
    match (op, input, input.strip_suffix("_state")) {
        (_, "D", _) => "skip".into(),
        (Op::Mamba3, "state", _) => "state.recurrent".into(),
        (_, _, Some(part)) => format!("state.{part}"),
        _ => input.to_lowercase(),
    }
}

/// Every input with each of its axes one too long. Where an input sets a size for the others, the
/// error may name the first of those that disagrees.
fn shapes(op: Op) {
    let case = small(op);
    let good = case.upload(&cpu());
    assert_eq!(refusal(&case, &good), Ok(()));
    for (name, array) in &case.inputs {
        for axis in 0..array.shape.len() {
            if (op, name.as_str(), axis) == (Op::CausalConv, "x", 1) {
                // No other input has a length to disagree with.
                continue;
            }
            let mut shape = array.shape.clone();
            shape[axis] += 1;
            let mut tensors = good.clone();
            tensors.0.insert(name.clone(), array.resized(&shape).upload(&cpu().device, DType::F32));
            let result = refusal(&case, &tensors);
            let sets_a_size = name == op.inputs()[0].0
                || matches!((name.as_str(), axis), ("v" | "B", 2 | 3) | ("weight", 1) | ("theta", 2));
            if sets_a_size {
                assert!(matches!(result, Err(Error::Invalid { .. })), "{name} as {shape:?} gave {result:?}");
            } else {
                let words = [format!("has shape {shape:?}"), format!("needs {:?}", array.shape)];
                assert_invalid(result, op.name(), &argument(op, name), &[&words[0], &words[1]]);
            }
        }
    }
}

fn dtypes(op: Op) {
    let (case, target) = (small(op), Target { dtype: DType::BF16, ..cpu() });
    for &(name, role) in &op.inputs()[1..] {
        let also_wrong = role.is_activation().then_some(DType::F32);
        for dtype in [DType::F16, DType::F64].into_iter().chain(also_wrong) {
            let mut tensors = case.upload(&target);
            tensors.0.insert(name.into(), case.inputs[name].upload(&target.device, dtype));
            let words = [&format!("is {}", dtype.name()), "needs bf16"];
            assert_invalid(refusal(&case, &tensors), op.name(), &argument(op, name), &words);
        }
    }
}

fn other_devices(op: Op) {
    let case = small(op);
    for (_, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        for &(name, _) in &op.inputs()[1..] {
            let mut tensors = case.upload(&cpu());
            tensors.0.insert(name.into(), case.inputs[name].upload(&device, DType::F32));
            let words = [format!("is on {device:?}"), format!("needs {:?}", cpu().device)];
            assert_invalid(refusal(&case, &tensors), op.name(), &argument(op, name), &[&words[0], &words[1]]);
        }
    }
}

fn sizes(op: Op) {
    let base = small(op).sizes;
    let first = op.inputs()[0].0;
    let (key, value) = if matches!(op, Op::Ssd | Op::Mamba3) { ("b", "x") } else { (first, "v") };
    let mut all = vec![
        (Sizes { time: 0, ..base }, first, ["[2, 0, ", "no empty dimension"]),
        (Sizes { batch: 0, ..base }, first, ["[0, 3, ", "no empty dimension"]),
        (Sizes { batch: 1 << 16, time: 1 << 15, ..base }, first, ["[65536, 32768, ", "2147483647 tokens"]),
    ];
    match op {
        Op::CausalConv => all.extend([
            (base.with_head_sizes(1, 5), "weight", ["width 1", "2 to 16"]),
            (base.with_head_sizes(17, 5), "weight", ["width 17", "2 to 16"]),
        ]),
        _ => all.extend([
            (base.with_head_sizes(257, 5), key, ["head size 257", "1 to 256"]),
            (base.with_head_sizes(4, 513), value, ["head size 513", "1 to 512"]),
            (base.with_head_sizes(0, 5), key, ["0", "needs"]),
            (base.with_head_sizes(4, 0), value, ["0", "needs"]),
        ]),
    }
    if !matches!(op, Op::Wkv7 | Op::CausalConv) {
        all.push((base.with_heads(2, 3), value, ["3 heads", "multiple of the 2"]));
        all.push((base.with_heads(4, 2), value, ["2 heads", "multiple of the 4"]));
    }
    for (sizes, argument, words) in all {
        let case = Case::empty(op, sizes, None);
        // Broadcasts, so that a huge shape takes no memory.
        let zeros = op.inputs().iter().map(|&(name, _)| {
            let shape = case.shape(name);
            let stored: Vec<_> = shape.iter().map(|&size| size.min(1)).collect();
            let zero = Array::full(&stored, 0.0).upload(&cpu().device, DType::F32);
            (name.into(), Dispatch::float_expand(zero, shape.into()))
        });
        assert_invalid(refusal(&case, &Tensors(zeros.collect())), op.name(), argument, &words);
    }
}

fn documents(op: Op) {
    let tensors = small(op).upload(&cpu());
    let with = |documents: Result<_, Error>| Case { documents: Some(documents.unwrap()), ..small(op) };
    let one_row = with(Documents::from_lengths(&[3, 3]));
    assert_invalid(refusal(&one_row, &tensors), op.name(), "documents", &["[1, 6]", "needs [2, 3]"]);
    let three = with(Documents::from_reset_mask(&[true, true, false, true, false, false], [2, 3]));
    assert_invalid(
        refusal(&three, &tensors),
        op.name(),
        &argument(op, "state"),
        &["has shape [2, ", "needs [3, "],
    );
}

#[test]
fn options() {
    let refuse = |case: Case, argument, value: f64| {
        let found = if argument == "l2_norm" { format!("{value:?}") } else { value.to_string() };
        assert_invalid(refusal(&case, &case.upload(&cpu())), case.op.name(), argument, &[&found]);
    };
    for bound in [0.5, f64::NAN, f64::INFINITY] {
        refuse(Case { min_log_decay: Some(bound), ..small(Op::Wkv7) }, "min_log_decay", bound);
    }
    for scale in [f64::NAN, f64::NEG_INFINITY, 1e39] {
        refuse(Case { scale: Some(scale), ..small(Op::GatedDelta) }, "scale", scale);
        refuse(Case { scale: Some(scale), ..small(Op::Kda) }, "scale", scale);
    }
    for epsilon in [0.0, -1e-6, 1e-60, f64::NAN, f64::INFINITY] {
        refuse(Case { l2_norm: Some(epsilon), ..small(Op::GatedDelta) }, "l2_norm", epsilon);
        refuse(Case { l2_norm: Some(epsilon), ..small(Op::Kda) }, "l2_norm", epsilon);
    }
}

#[test]
fn mamba3_turns_at_most_every_pair() {
    let mut case = Case { angles: 3, ..small(Op::Mamba3) };
    ["theta", "angle_state"].into_iter().for_each(|name| case.set(name, |_| 0.0));
    assert_invalid(refusal(&case, &case.upload(&cpu())), "mamba3", "theta", &["3 angles", "1 to 2"]);
}
