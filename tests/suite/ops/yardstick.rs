//! The chunked form that extreme half-precision cases are judged by is itself right.

use burn::tensor::DType;
use burn_recurrent::{Documents, ops::HeadMapping};

use super::harness::{
    Case, Op,
    chunked_form::{self, ChunkedForm},
};
use crate::support::{Report, Target, Tolerance};

test_each_recurrence!(is_exact_without_rounding, costs_what_the_fixed_bounds_allow);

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
