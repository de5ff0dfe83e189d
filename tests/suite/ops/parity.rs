//! Every path against Burn's autodiff of the reference: outputs, final states and all gradients.

use burn::tensor::DType;
use burn_recurrent::{
    Documents, Error,
    ops::{HeadMapping, Path},
};

use super::harness::{Case, Op, check, check_on};
use crate::support::{Layout, Report};

test_each_op!(every_dtype, lengths, documents, sizes, heads_and_options, absent_inputs, views);

/// The one test to run first on a new kernel.
fn every_dtype(op: Op) {
    let mut report = Report::default();
    let documents = Documents::from_lengths(&[3, 70, 27]).unwrap();
    for case in [Case::random(op, op.sizes(2, 150)), Case::packed(op, documents)] {
        check_on(&case, &op.all_targets(), &mut report);
    }
    // Gates may have the dtype of half-precision activations, or f32 beside f64.
    for target in op.targets().into_iter().filter(|target| target.dtype != DType::F32) {
        let gate_dtype = if target.is_half() { target.dtype } else { DType::F32 };
        let case = Case { gate_dtype: Some(gate_dtype), ..Case::random(op, op.sizes(1, 70)) };
        check_on(&case.labelled(format_args!("with {gate_dtype:?} gates")), &[target], &mut report);
    }
}

/// Around the edges of tiles, of chunks and of the intervals at which states are saved.
fn lengths(op: Op) {
    let lengths = [1, 2, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257];
    check(lengths.map(|time| Case::random(op, op.sizes(if time < 100 { 2 } else { 1 }, time))));
}

fn documents(op: Op) {
    let resets: Vec<_> = (0..2 * 70).map(|token| [5, 6, 69, 75, 139].contains(&token)).collect();
    let all: [Result<_, Error>; 7] = [
        Documents::from_lengths(&[64, 1, 63, 65, 2]),
        Documents::from_lengths(&[0, 5, 0, 0, 130, 0]),
        Documents::from_lengths(&[1, 1, 2, 1, 3, 1]),
        Documents::from_reset_mask(&resets, [2, 70]),
        Documents::from_padded_lengths(&[70, 0, 3, 64], 70),
        Documents::from_padded_lengths(&[2], 130),
        Documents::from_padded_lengths(&[0, 0], 3),
    ];
    let cases = all.map(|documents| Case::packed(op, documents.unwrap()));
    let stateless = [1, 4].map(|index| cases[index].clone().without(&["state"]));
    check(cases.into_iter().chain(stateless));
}

/// The planners choose their tiles from the head sizes, so this also runs each tile configuration.
fn sizes(op: Op) {
    let sizes: &[(usize, usize)] = match op {
        Op::CausalConv => &[(2, 1), (3, 5), (4, 386), (4, 1032), (7, 6), (16, 64)],
        _ => &[
            (1, 1),
            (3, 5),
            (8, 8),
            (64, 128),
            (72, 96),
            (100, 100),
            (128, 64),
            (128, 128),
            (136, 24),
            (256, 512),
        ],
    };
    let mut report = Report::default();
    for &(key_size, value_size) in sizes {
        // An angle turns two channels.
        let key_size = if op == Op::Mamba3 { key_size.max(2) } else { key_size };
        let sizes = op.sizes(1, 70).with_head_sizes(key_size, value_size);
        let sizes = if key_size > 128 { sizes.with_heads(1, 1) } else { sizes };
        let mut case = Case::random(op, sizes);
        if key_size == 1 {
            // A lone channel normalises to ±1, which leaves it a gradient of rounding error alone.
            case = case.without_options();
        }
        check_on(&case, &op.kernels(), &mut report);
    }
}

fn heads_and_options(op: Op) {
    let sizes = op.sizes(2, 70);
    let grouped = |key_heads, value_heads| Case::random(op, sizes.with_heads(key_heads, value_heads));
    let mut cases = vec![Case::random(op, sizes).without_options()];
    match op {
        Op::Wkv7 => cases.push(grouped(3, 3)),
        Op::Kda => {
            cases.extend([Case { scale: Some(-0.7), l2_norm: Some(10.0), ..grouped(3, 3) }, grouped(2, 6)])
        }
        Op::Ssd | Op::Mamba3 => {
            cases = vec![grouped(3, 3), grouped(2, 6), Case::random(op, op.sizes(1, 70).with_heads(1, 24))]
        }
        Op::GatedDelta => cases.extend([
            Case { scale: Some(-0.7), l2_norm: Some(10.0), ..grouped(3, 3) },
            grouped(2, 6),
            Case { head_mapping: HeadMapping::Cyclic, ..grouped(2, 6) }.labelled("cyclic"),
        ]),
        Op::CausalConv => {}
    }
    check(cases);
}

/// Heads of two blocks by two have a backward of their own.
#[test]
fn gated_delta_in_one_walk() {
    let op = Op::GatedDelta;
    let sizes = op.sizes(2, 70).with_head_sizes(128, 80);
    let documents = Documents::from_padded_lengths(&[130, 0, 3], 140).unwrap();
    let packed = op.sizes(3, 140).with_head_sizes(72, 128).with_heads(1, 2);
    check([
        Case::random(op, sizes.with_heads(1, 1)).without_options().without(&["state"]),
        Case { head_mapping: HeadMapping::Cyclic, ..Case::random(op, sizes.with_heads(2, 6)) }
            .labelled("cyclic"),
        Case::seeded(op, packed, Some(documents), 1),
    ]);
    // In f16, the values' gradient changes its format between its use as an operand and its store.
    let mut targets = op.all_targets();
    targets.retain(|target| target.path == Path::TensorCore && target.dtype == DType::F16);
    check_on(&Case::random(op, sizes), &targets, &mut Report::needing(&["cuda"]));
}

/// Mamba2 saves a state every four chunks. These documents end in checkpoint intervals of every length.
#[test]
fn ssd_in_checkpoint_intervals() {
    let documents = Documents::from_lengths(&[256, 65, 0, 190, 300, 450]).unwrap();
    let sizes = Op::Ssd.sizes(1, documents.dims()[1]).with_head_sizes(72, 80).with_heads(2, 10);
    check([Case::seeded(Op::Ssd, sizes, Some(documents), 1)]);
}

fn absent_inputs(op: Op) {
    let case = || Case::random(op, op.sizes(1, 70));
    let bare = || case().without(&["state", "D", "bias"]);
    let mut cases = vec![case().without(&["state"]), bare().reading(&["y"]), bare().reading(&[])];
    if matches!(op, Op::Ssd | Op::CausalConv | Op::Mamba3) {
        cases.push(case().without(&["D", "bias"]));
    }
    cases.extend(op.states()[1..].iter().map(|part| case().without(&[part])));
    check(cases);
}

/// Inputs and cotangents as slices, transposes and broadcasts.
fn views(op: Op) {
    let layouts = [
        Layout::Slice { axis: 3, before: 0, after: 1 },
        Layout::Slice { axis: 3, before: 3, after: 2 },
        // Aligned for every device, so that Burn makes a view with an offset and not a copy.
        Layout::Slice { axis: 3, before: 256, after: 256 },
        Layout::Slice { axis: 1, before: 4, after: 4 },
        Layout::Transpose(0, 1),
        Layout::Transpose(1, 2),
        Layout::Transpose(1, 3),
        Layout::Broadcast(0),
        Layout::Broadcast(1),
        Layout::Broadcast(3),
    ];
    check(layouts.map(|layout| Case::random(op, op.sizes(2, 67)).with_layout(layout)));
}

/// A GPU's sweep sums by shuffles, which a software adapter takes only on request.
fn with_shuffles(op: Op, test: &str) {
    crate::support::in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", "nvidia")], || {
        let (mut report, mut targets) = (Report::needing(&["wgpu"]), op.kernels());
        targets.retain(|target| target.path == Path::Portable);
        for (key_size, value_size) in [(8, 40), (72, 36)] {
            let sizes = op.sizes(2, 70).with_head_sizes(key_size, value_size);
            check_on(&Case::random(op, sizes), &targets, &mut report);
        }
        String::new()
    });
}

#[test]
fn gated_delta_with_shuffles() {
    with_shuffles(Op::GatedDelta, concat!(module_path!(), "::gated_delta_with_shuffles"));
}

#[test]
fn wkv7_with_shuffles() {
    with_shuffles(Op::Wkv7, concat!(module_path!(), "::wkv7_with_shuffles"));
}

/// Hopper's products are other instructions than Ampere's and Ada's, and its tiles have more room.
#[cfg(feature = "cuda")]
fn planned_as_on_ada(op: Op) {
    let test = format!("{}::ada::{op}::planned_as_on_ada", module_path!());
    crate::support::in_fresh_process_with(&test, &[("BURN_RECURRENT_PLAN_AS", "ada")], || {
        let (mut report, mut targets) = (Report::needing(&["cuda"]), op.kernels());
        targets.retain(|target| target.path == Path::TensorCore);
        for size in [64, 100, 128] {
            let case = Case::random(op, op.sizes(2, 150).with_head_sizes(size, size));
            check_on(&case.padded(8), &targets, &mut report);
        }
        String::new()
    });
}

#[cfg(feature = "cuda")]
mod ada {
    use super::planned_as_on_ada;

    test_each_recurrence!(planned_as_on_ada);
}
