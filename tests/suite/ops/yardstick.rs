//! The chunked form that difficult half-precision cases are judged by is itself right, and judges no others.

use burn::tensor::DType;
use burn_recurrent::{
    Documents,
    ops::{HeadMapping, Path},
};

use super::harness::{
    Case, Difficulty, Op,
    chunked_form::{self, ChunkedForm},
};
use crate::support::{Layout, Report, Target, Tolerance};

test_each_recurrence!(is_exact_without_rounding, costs_what_the_fixed_bounds_allow, follows_sizes_and_inputs);

fn is_exact_without_rounding(op: Op) {
    let documents = Documents::from_padded_lengths(&[130, 0, 5], 130).unwrap();
    let sizes = op.sizes(3, 130).with_head_sizes(6, 5).with_heads(if op == Op::Wkv7 { 4 } else { 2 }, 4);
    let packed = Case::seeded(op, sizes, Some(documents), 0);
    let mut bare = Case::random(op, sizes).without_options().without(&["state", "D"]);
    if op == Op::GatedDelta {
        bare.head_mapping = HeadMapping::Cyclic;
    }
    let mut report = Report::default();
    for case in [packed, bare] {
        let got = ChunkedForm { operands: DType::F64 }.run(&case);
        report.compare(&case, "the chunked form", &got, &case.oracle(&Target::oracle()), |_| Tolerance::F64);
    }
}

/// Were its errors larger on ordinary inputs, twice them would let a wrong kernel through.
fn costs_what_the_fixed_bounds_allow(op: Op) {
    let sizes = if op == Op::Ssd { op.sizes(1, 70).with_heads(1, 24) } else { op.sizes(2, 150) };
    let (case, target) = (Case::random(op, sizes), Target { dtype: DType::BF16, ..Target::oracle() });
    let (got, want) = (chunked_form::rounded(&case, &target), case.oracle(&target));
    Report::default()
        .compare(&case, "the chunked form", &got, &want, |name| case.tolerance(name, target.dtype));
    // States stay in f32, so only the rounding of operands can put them this far off.
    for name in ["out.state", "grad.state"] {
        assert!(Tolerance::Rms(1e-4).check(&got[name], &want[name]).is_err(), "{name} was not rounded");
    }
}

fn follows_sizes_and_inputs(op: Op) {
    let usual = || Case::random(op, op.sizes(2, 70));
    let (key, gate, sign) = match op {
        Op::Wkv7 => ("k", "w", 1.0),
        Op::GatedDelta | Op::Kda => ("k", "g", 1.0),
        Op::Mamba3 => ("B", "g", 1.0),
        _ => ("B", "dt", -1.0),
    };
    let changed = |name: &str, value: &dyn Fn(&[usize], f64) -> f64| {
        let (mut case, old) = (usual(), usual().inputs);
        case.set(name, |at| value(at, old[name].at(at)));
        case
    };
    let mut cases = vec![
        (usual().labelled("repeated_key zero_keys _decay_ beta2"), None),
        (Case::random(op, op.sizes(1, 257).with_heads(24, 24)), None),
        (Case::packed(op, Documents::from_lengths(&[1, 4]).unwrap()), None),
        (Case::random(op, op.sizes(2, 70).with_head_sizes(56, 64)), Some(Difficulty::TinyHeads)),
        (Case::packed(op, Documents::from_lengths(&[3, 1, 2]).unwrap()), Some(Difficulty::Short)),
        (usual().with_layout(Layout::Broadcast(3)), Some(Difficulty::Broadcast)),
        (changed(key, &|at, _| (at[3] as f64).sin()), Some(Difficulty::RepeatedKeys)),
        (changed(key, &|at, old| if at[1] == 9 { 0.0 } else { old }), Some(Difficulty::ZeroKeys)),
        (changed(gate, &|_, _| 0.0), Some(Difficulty::NoDecay)),
        (changed(gate, &|_, _| -0.6 * sign), Some(Difficulty::StrongDecay)),
        (
            changed(gate, &|at, old| if at[1] == 9 { -30.0 * sign } else { old }),
            Some(Difficulty::StrongDecay),
        ),
    ];
    if op == Op::Kda {
        // Its kernels have to keep the fixed bounds at any decay.
        cases.iter_mut().rev().take(3).for_each(|(_, difficulty)| *difficulty = None);
    }
    if matches!(op, Op::GatedDelta | Op::Kda) {
        cases.push((changed("beta", &|_, old| 2.0 * old), Some(Difficulty::Reflection)));
    }
    for (case, difficulty) in cases {
        assert_eq!(case.difficulty(), difficulty, "{case}");
    }
}

/// The wanted values are halved here, as if the textbook form were off by 100%.
#[test]
fn it_has_a_ceiling_and_judges_only_difficult_cases_on_tensor_cores() {
    let (op, on_cpu) = (Op::GatedDelta, Target { dtype: DType::BF16, ..Target::oracle() });
    let on_tensor_cores = Target { path: Path::TensorCore, ..on_cpu.clone() };
    for (time, target, limit) in
        [(3, &on_tensor_cores, 0.075), (4, &on_tensor_cores, 0.005), (3, &on_cpu, 0.005)]
    {
        let case = Case::random(op, op.sizes(1, time));
        let mut want = case.oracle(target);
        want.values_mut().for_each(|array| *array = array.map(|x| x / 2.0));
        assert_eq!(case.tolerances(target, &want)("out.y"), Tolerance::Rms(limit), "{case} on {target}");
    }
}
