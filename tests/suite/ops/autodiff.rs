//! The ops as nodes in Burn's graph.

use burn::tensor::{DType, Tensor};
use burn_recurrent::ops::{CausalConvInputs, causal_conv};

use super::harness::{Case, Op, check};
use crate::support::{Array, Arrays, Report, Target, Tolerance, backward, gradient};

test_each_op!(one_output, frozen_inputs, gradient_checkpointing, inputs_without_autodiff, pieces);

fn case(op: Op) -> Case {
    Case::random(op, op.sizes(1, 70))
}

fn names(op: Op) -> impl Iterator<Item = &'static str> {
    op.inputs().iter().map(|(name, _)| *name)
}

fn freezing(case: Case, frozen: impl Iterator<Item = &'static str>) -> Case {
    let frozen: Vec<_> = frozen.collect();
    Case { frozen: frozen.clone(), ..case }.labelled(format_args!("freezing {frozen:?}"))
}

fn one_output(op: Op) {
    check(op.outputs().into_iter().map(|output| case(op).reading(&[output])));
}

/// Each input as the only one that takes a gradient, and the start state as the only one that does not.
fn frozen_inputs(op: Op) {
    let alone = names(op).map(|tracked| freezing(case(op), names(op).filter(|&name| name != tracked)));
    check(alone.chain([freezing(case(op), ["state"].into_iter())]));

    let frozen = freezing(case(op), names(op));
    for target in op.kernels() {
        let outputs = frozen.call(&frozen.upload(&target), Some(target.path)).run().unwrap();
        for output in outputs.into_iter().map(Tensor::<1>::from_dispatch) {
            assert!(output.is_autodiff() && !output.is_tracked(), "{frozen} on {target}");
        }
    }
}

fn gradient_checkpointing(op: Op) {
    let case = Case { gradient_checkpointing: true, ..case(op) }.labelled("with checkpointing");
    check([freezing(case.clone(), names(op).step_by(2)).reading(&["y"]), case]);
}

/// Only the start state is on an autodiff device, as when a state is tuned under frozen weights.
fn inputs_without_autodiff(op: Op) {
    let case = freezing(case(op), names(op).filter(|&name| name != "state"));
    let mut report = Report::default();
    for target in op.kernels() {
        let got = report.attempt(&case, &target, || {
            case.run_with(&target, |tracked| {
                let mut tensors = case.clone().reading(&[]).upload(&target);
                tensors.0.insert("state".into(), tracked.0["state"].clone());
                case.call(&tensors, Some(target.path)).run()
            })
        });
        got.inspect(|got| case.judge(&target, got, &case.oracle(&target), &mut report));
    }
}

/// A sequence in pieces that hand their state on has the outputs and gradients of the whole.
fn pieces(op: Op) {
    let case = Case::random(op, op.sizes(2, 130)).labelled("in pieces");
    let mut report = Report::default();
    for target in op.kernels() {
        let got = report.attempt(&case, &target, || Ok(run_in_pieces(&case, &[1, 2, 64, 63], &target)));
        got.inspect(|got| case.judge(&target, got, &case.oracle(&target), &mut report));
    }
}

fn run_in_pieces(case: &Case, lengths: &[usize], target: &Target) -> Arrays {
    let follows_time = |name: &str| !case.op.role(name).is_weight() && !case.op.role(name).is_state();
    let cotangent =
        |case: &Case, name| case.cotangents[name].upload(&target.device, Case::output_dtype(name, target));
    let (mut leaves, mut pairs, mut carried, mut start) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for &length in lengths {
        let mut piece = case.clone();
        piece.sizes.time = length;
        for (_, array) in
            piece.inputs.iter_mut().chain(&mut piece.cotangents).filter(|(name, _)| follows_time(name))
        {
            *array = array.slice(1, start..start + length);
        }
        let mut tensors = piece.upload(target);
        leaves.push(tensors.clone());
        tensors.0.extend(case.op.states().into_iter().map(String::from).zip(carried));
        carried = piece.call(&tensors, Some(target.path)).run().unwrap();
        pairs.push((carried.remove(0), cotangent(&piece, "y")));
        start += length;
    }

    let join = |parts: Vec<Array>| Array::concat(&parts.iter().collect::<Vec<_>>(), 1);
    let mut results = Arrays::from([(
        "out.y".into(),
        join(pairs.iter().map(|(y, _)| Array::download(y.clone())).collect()),
    )]);
    for (name, state) in case.op.states().into_iter().zip(carried) {
        results.insert(format!("out.{name}"), Array::download(state.clone()));
        pairs.push((state, cotangent(case, name)));
    }
    let gradients = backward(pairs);
    for name in case.inputs.keys() {
        let parts =
            leaves.iter().filter_map(|piece| gradient(&piece.0[name], &gradients)).map(Array::download);
        let whole = match follows_time(name) {
            true => join(parts.collect()),
            false => parts.reduce(|sum, part| sum.zip(&part, |a, b| a + b)).expect("a gradient"),
        };
        results.insert(format!("grad.{name}"), whole);
    }
    results
}

/// A kernel must not count on its inputs being different buffers.
#[test]
fn one_tensor_as_query_and_key() {
    let mut case = case(Op::GatedDelta);
    case.inputs.insert("q".into(), case.inputs["k"].clone());
    let run = |case: &Case, target: &Target| {
        case.run_with(target, |tensors| {
            let mut tensors = tensors.clone();
            tensors.0.insert("q".into(), tensors.0["k"].clone());
            case.call(&tensors, Some(target.path)).run()
        })
    };
    let mut report = Report::default();
    for target in case.op.kernels() {
        let want = run(&case.rounded_for(&target), &Target::oracle()).unwrap();
        let got = report.attempt(&case, &target, || run(&case, &target));
        got.inspect(|got| case.judge(&target, got, &want, &mut report));
    }
}

/// The other tests hand cotangents straight to the op. This one goes through Burn's own operations.
#[test]
fn causal_conv_under_a_plain_sum() {
    let want = Arrays::from([
        ("grad.state".into(), Array::new(&[1, 3, 1], vec![1.0, 3.0, 6.0])),
        ("grad.x".into(), Array::new(&[1, 4, 1], vec![10.0, 9.0, 7.0, 4.0])),
    ]);
    let mut report = Report::default();
    for target in Op::CausalConv.targets().into_iter().filter(|target| target.dtype == DType::F32) {
        let device = target.device.clone().autodiff();
        let x = Tensor::<3>::from_data([[[5.0], [6.0], [7.0], [8.0]]], &device).require_grad();
        let history = Tensor::<3>::from_data([[[1.0], [2.0], [3.0]]], &device).require_grad();
        let weight = Tensor::from_data([[1.0, 2.0, 3.0, 4.0]], &device);
        let call = causal_conv(CausalConvInputs { x: x.clone(), weight }).with_state(history.clone());
        let gradients = call.with_path(target.path).run().unwrap().0.sum().backward();
        let got = [("grad.state", history), ("grad.x", x)]
            .map(|(name, leaf)| (name.into(), Array::from_tensor(leaf.grad(&gradients).unwrap())));
        report.compare("a plain sum", &target, &got.into(), &want, |_| Tolerance::Identical);
    }
}
