//! Each backward against its own forward, with no oracle.

use burn::tensor::DType;
use burn_recurrent::Documents;

use super::harness::{Case, Op};
use crate::support::{Array, Arrays, Random, Report, Target, Tolerance};

test_each_op!(every_element, random_directions);

fn every_element(op: Op) {
    let sizes = op.sizes(1, 5).with_head_sizes(3, 2);
    let documents = Documents::from_lengths(&[1, 0, 4]).unwrap();
    let cases = [Case::random(op, sizes).without_options(), Case::seeded(op, sizes, Some(documents), 1)];
    let mut report = Report::default();
    for target in op.targets().iter().filter(|target| target.dtype == DType::F64) {
        for case in &cases {
            let Some(got) = report.attempt(case, target, || case.run(target)) else { continue };
            let slopes = case.inputs.iter().map(|(name, input)| {
                let slope = |at: &[usize]| {
                    let step = Array::from_fn(&input.shape, |index| if index == at { STEP_F64 } else { 0.0 });
                    difference(case, target, name, &step).0 / (2.0 * STEP_F64)
                };
                (format!("grad.{name}"), Array::from_fn(&input.shape, slope))
            });
            report.compare(case, target, &got, &slopes.collect(), |_| Tolerance::OfLargest(1e-6));
        }
    }
}

const STEP_F64: f64 = 1e-6;

/// Long enough to cross chunks and saved states.
fn random_directions(op: Op) {
    let case = Case::packed(op, Documents::from_lengths(&[70, 9]).unwrap());
    let mut report = Report::default();
    for target in op.targets().iter().filter(|target| target.dtype == DType::F64 || target.is_gpu()) {
        let (size, limit) = match target.dtype {
            DType::F64 => (1e-5, 1e-6),
            DType::F32 => (1e-2, 1e-2),
            _ => continue,
        };
        let Some(got) = report.attempt(&case, target, || case.run(target)) else { continue };
        let mut random = Random::new(0);
        for (name, input) in &case.inputs {
            // A step in proportion to each value keeps the gates' signs.
            let step = random.uniform(&input.shape, -1.0..1.0).zip(input, |noise, x| size * noise * x);
            let (measured, taken) = difference(&case, target, name, &step);
            let terms = got[&format!("grad.{name}")].zip(&taken, |slope, step| slope * step);
            let predicted: f64 = terms.values.iter().sum();
            // The terms have random signs, so their sum is about as large as their norm.
            let error = (measured - predicted).abs() / terms.dot(&terms).sqrt();
            let message = format!("grad.{name} predicts a change of {predicted:e}, but it is {measured:e}");
            report.verify(&case, target, || (error <= limit).then_some(()).ok_or(message));
        }
    }
}

/// The loss at `input + step` less that at `input - step`, and the distance between those two
/// points once they are rounded.
fn difference(case: &Case, target: &Target, input: &str, step: &Array) -> (f64, Array) {
    let loss = |results: Arrays| -> f64 {
        case.cotangents.iter().map(|(name, cotangent)| results[&format!("out.{name}")].dot(cotangent)).sum()
    };
    let [(above, high), (below, low)] = [1.0, -1.0].map(|sign| {
        let point = case.inputs[input].zip(step, |x, step| x + sign * step).rounded(target.dtype);
        let mut moved = case.clone().reading(&[]);
        moved.inputs.insert(input.into(), point.clone());
        (loss(moved.run(target).unwrap()), point)
    });
    (above - below, high.zip(&low, |high, low| high - low))
}
