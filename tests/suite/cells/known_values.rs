//! Values worked out by hand, and by scalar loops that use nothing of Burn's.

use burn::tensor::DType;
use burn_recurrent::{Documents, ops::Cell};

use super::case::{CELLS, Case, is_exact, kernels, rows, tolerance};
use crate::support::{Array, Arrays, Report, Target, Tolerance, targets};

/// A case with one unit in each direction, and `x` as one row.
fn unit(cell: Cell, documents: Documents, x: &[f64], weight: &[f64], bias: &[f64]) -> Case {
    let [batch, time] = documents.dims();
    let inputs = [
        ("x", &[batch, time, weight.len()][..], x),
        ("weight", &[1, weight.len()], weight),
        ("bias", &[bias.len()], bias),
    ];
    let inputs = inputs.map(|(name, shape, values)| (name.into(), Array::new(shape, values.into())));
    let y_grad = Array::full(&[batch, time, weight.len() / cell.gates()], 1.0);
    Case::of(cell, documents, inputs.into(), [("y".into(), y_grad)].into())
}

fn expect(case: &Case, targets: &[Target], want: &[(&str, &[f64])]) {
    let mut report = Report::default();
    for target in targets {
        let Some(got) = report.attempt(case, target, || case.run(target)) else { continue };
        let want =
            want.iter().map(|&(name, values)| (name.into(), Array::new(&got[name].shape, values.into())));
        let relative = if is_exact(target) { 5e-6 } else { 5e-3 };
        report
            .compare(case, target, &got, &want.collect(), |_| Tolerance::Mixed { absolute: 1e-30, relative });
    }
}

#[test]
fn the_reset_gate_has_two_places() {
    for (cell, y) in [(Cell::Gru, [0.452574, 0.695595]), (Cell::GruResetBefore, [0.482014, 0.729823])] {
        let case =
            unit(cell, rows(1, 2), &[0.0, 0.0, 1.0, 0.0, 0.0, 1.0], &[0.0, 0.0, 1.0], &[0.0, 0.0, 1.0]);
        expect(&case, &targets(), &[("out.y", &y)]);
    }
}

#[test]
fn each_direction_starts_afresh_in_each_document() {
    let x = [1.0, 1.0, 2.0, 2.0, 10.0, 10.0, 20.0, 20.0];
    let case = unit(Cell::Relu, Documents::from_lengths(&[2, 2]).unwrap(), &x, &[1.0; 2], &[0.0; 2]);
    let want: [(_, &[f64]); 4] = [
        ("out.y", &[1.0, 3.0, 3.0, 2.0, 10.0, 30.0, 30.0, 20.0]),
        ("out.state", &[3.0, 3.0, 30.0, 30.0]),
        ("grad.x", &[2.0, 1.0, 1.0, 2.0, 2.0, 1.0, 1.0, 2.0]),
        ("grad.weight", &[11.0, 22.0]),
    ];
    expect(&case, &targets(), &want);
}

#[test]
fn saturated_gates_stay_finite() {
    let case = unit(Cell::Tanh, rows(1, 2), &[100.0, -1e4], &[1.0], &[0.0]);
    expect(&case, &targets(), &[("out.y", &[1.0, -1.0]), ("grad.x", &[0.0; 2])]);
    for cell in [Cell::Gru, Cell::GruResetBefore] {
        let case = unit(cell, rows(1, 2), &[1e4, -1e4, 100.0, -1e4, 1e4, -100.0], &[1.0; 3], &[0.0; 3]);
        expect(&case, &targets(), &[("out.y", &[1.0, 1.0]), ("grad.x", &[0.0; 6])]);
    }
}

#[test]
fn a_small_state_keeps_its_digits() {
    let (x, cpu) =
        ([2f64.powi(-20), 0.125, 0.140625], kernels().into_iter().filter(|target| !target.is_gpu()));
    let case = unit(Cell::Tanh, rows(1, 3), &x, &[0.0], &[0.0]);
    expect(&case, &Vec::from_iter(cpu), &[("out.y", &x.map(f64::tanh))]);
}

/// `z` is 0.999, which is 1 in bf16, as the state's own steps would be.
#[test]
fn a_long_memory_fades_at_its_own_rate() {
    let (logit, time) = (7.0, 1000);
    let mut case = unit(Cell::Gru, rows(1, time), &[0.0, logit, 0.0].repeat(time), &[0.0; 3], &[0.0; 3]);
    case.inputs.insert("state".into(), Array::full(&[1, 1, 1], 1.0));
    case.cotangents = [("state".into(), Array::full(&[1, 1, 1], 1.0))].into();
    let left = Array::full(&[1, 1, 1], (1.0 + f64::exp(-logit)).powi(-(time as i32)));
    let want = Arrays::from(["out.state", "grad.state"].map(|name| (name.into(), left.clone())));
    let mut report = Report::default();
    for target in kernels() {
        let limit = Tolerance::OfLargest(if target.dtype == DType::F64 { 1e-9 } else { 1e-3 });
        let got = report.attempt(&case, &target, || case.run(&target));
        got.inspect(|got| report.compare(&case, &target, got, &want, |_| limit));
    }
}

#[test]
fn a_nan_shows_in_its_own_sequence_alone() {
    for cell in CELLS {
        let mut case = Case::random(cell, [1, 4], rows(2, 2)).reading(&[]);
        case.inputs.get_mut("x").unwrap().values[0] = f64::NAN;
        for target in kernels() {
            let y = &case.run(&target).unwrap()["out.y"];
            assert!(y.slice(0, 0..1).slice(1, 1..2).values.iter().all(|y| y.is_nan()), "{case} on {target}");
            assert!(y.slice(0, 1..2).values.iter().all(|y| y.is_finite()), "{case} on {target}");
        }
    }
}

#[test]
fn plain_loops() {
    let mut report = Report::default();
    for cell in CELLS {
        let case = Case::random(cell, [2, 9], Documents::from_lengths(&[4, 0, 7]).unwrap()).reading(&[]);
        let want = by_loops(&case);
        for target in targets().iter().filter(|target| is_exact(target)) {
            let got = report.attempt(&case, target, || case.run(target));
            got.inspect(|got| report.compare(&case, target, got, &want, |name| tolerance(target, name)));
        }
    }
}

/// For documents in a single row.
fn by_loops(case: &Case) -> Arrays {
    let [x, weight, bias, start] = ["x", "weight", "bias", "state"].map(|name| &case.inputs[name]);
    let (directions, size) = (start.shape[1], start.shape[2]);
    let (mut y, mut states) = (Array::full(&[1, x.shape[1], directions * size], 0.0), Vec::new());
    for (sequence, span) in case.documents.spans().enumerate() {
        for direction in 0..directions {
            let mut h: Vec<_> = (0..size).map(|unit| start.at(&[sequence, direction, unit])).collect();
            for step in 0..span.len() {
                let token = if direction == 0 { span.start + step } else { span.end - 1 - step };
                let channel = |gate, unit| (direction * case.cell.gates() + gate) * size + unit;
                let p = |gate, unit| x.at(&[0, token, channel(gate, unit)]);
                let q = |gate, unit, h: &[f64]| {
                    let terms = (0..size).map(|term| h[term] * weight.at(&[term, channel(gate, unit)]));
                    terms.sum::<f64>() + bias.values[channel(gate, unit)]
                };
                let gate = |gate, unit| 1.0 / (1.0 + (-p(gate, unit) - q(gate, unit, &h)).exp());
                let blend = |unit, sum: f64| (1.0 - gate(1, unit)) * sum.tanh() + gate(1, unit) * h[unit];
                let next = |unit| match case.cell {
                    Cell::Tanh => (p(0, unit) + q(0, unit, &h)).tanh(),
                    Cell::Relu => (p(0, unit) + q(0, unit, &h)).max(0.0),
                    Cell::Gru => blend(unit, p(2, unit) + gate(0, unit) * q(2, unit, &h)),
                    _ => {
                        let reset: Vec<_> = (0..size).map(|term| gate(0, term) * h[term]).collect();
                        blend(unit, p(2, unit) + q(2, unit, &reset))
                    }
                };
                h = (0..size).map(next).collect();
                y.values[(token * directions + direction) * size..][..size].copy_from_slice(&h);
            }
            states.extend(h);
        }
    }
    Arrays::from([("out.y".into(), y), ("out.state".into(), Array::new(&start.shape, states))])
}
