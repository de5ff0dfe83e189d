//! The ops' fixtures on every path.

use burn_recurrent::ops::Path;

use super::harness::{Case, Op, Role, Sizes};
use crate::{
    fixtures::Counts,
    support::{Array, Arrays, Fixture, Report, Tolerance},
};

pub fn check_fixture(fixture: &Fixture, report: &mut Report, counts: &mut Counts) {
    let Some(case) = report.attempt(&fixture.name, "reading", || Ok(case_of(fixture))) else { return };
    let expected = renamed(&fixture.expected);
    for target in case.op.targets() {
        let variants = match target.is_chunked() {
            true => vec![case.clone().padded(64), case.clone().padded(128)],
            false => vec![case.clone()],
        };
        let count = counts.entry(format!("{target} for {}", case.op)).or_default();
        if !variants[0].suits(&target) {
            println!("{} decays too fast for the {} path", fixture.name, Path::TensorCore);
            continue;
        }
        count.ran += 1;
        let of_rounded_inputs = target.is_half().then(|| case.oracle(&target));
        for case in variants {
            let Some(got) = report.attempt(&case, &target, || case.run(&target)) else { continue };
            match &of_rounded_inputs {
                Some(want) => case.judge(&target, &got, want, report),
                None => report.compare(&case, &target, &got, &expected, |_| Tolerance::F32),
            }
        }
    }
}

fn case_of(fixture: &Fixture) -> Case {
    let op = Op::ALL.into_iter().find(|op| op.name() == fixture.kind).expect("the kind is an op");
    let mut inputs = renamed(&fixture.inputs);
    inputs.extend(renamed(&fixture.params));
    let shape = |role| {
        let (name, _) = op.inputs().iter().find(|input| input.1 == role).expect("the op has this role");
        inputs.get(*name).unwrap_or_else(|| panic!("the input `{name}` is missing")).shape.clone()
    };
    let values = shape(Role::Value);
    let sizes = op.sizes(values[0], values[1]);
    let sizes: Sizes = if op == Op::CausalConv {
        sizes.with_head_sizes(shape(Role::Taps)[1], values[2])
    } else {
        let keys = shape(Role::Key);
        sizes.with_heads(keys[2], values[2]).with_head_sizes(keys[3], values[3])
    };

    let attrs = &fixture.attrs;
    let activation = &attrs["activation"];
    assert!(activation.is_null() || activation == "silu", "the activation {activation} is unknown");
    let epsilon = || attrs["l2norm_eps"].as_f64().expect("`l2norm` comes with `l2norm_eps`");
    let case = Case {
        cotangents: renamed(&fixture.cotangents),
        min_log_decay: inputs.get("w").map(|w| w.values.iter().copied().fold(0.0, f64::min)),
        scale: attrs["scale"].as_f64(),
        l2_norm: (attrs["l2norm"] == true).then(epsilon),
        silu: activation == "silu",
        angles: inputs.get("theta").map_or(0, |theta| theta.shape[2]),
        inputs,
        ..Case::empty(op, sizes, fixture.documents.clone())
    };
    case.labelled(&fixture.name)
}

/// Calls the output `y` for every op, and drops the middle axis of a convolution's weight.
fn renamed(arrays: &Arrays) -> Arrays {
    let rename = |(name, array): (&String, &Array)| match (name.as_str(), &array.shape[..]) {
        ("o", _) => ("y".into(), array.clone()),
        ("out.o", _) => ("out.y".into(), array.clone()),
        ("weight" | "grad.weight", &[channels, 1, width]) => {
            (name.clone(), Array::new(&[channels, width], array.values.clone()))
        }
        _ => (name.clone(), array.clone()),
    };
    arrays.iter().map(rename).collect()
}
