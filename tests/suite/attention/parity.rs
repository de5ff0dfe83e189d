//! The kernels against the reference, and the reference against plain loops and finite differences.

use burn::tensor::DType;
use burn_recurrent::Documents;

use super::harness::{Case, check, kernels, packed, rows};
use crate::support::{Array, Arrays, Layout, Random, Report, Target, in_fresh_process_with, targets};

/// Has documents of every kind, a cache for some of them, and grouped heads.
fn mixed() -> Case {
    Case::seeded(packed(&[5, 0, 70, 1, 0]), [4, 2, 8], &[3, 2, 0, 66, 0]).reading_the_cache()
}

/// The output, one number at a time.
fn plain_loops(case: &Case) -> Arrays {
    let (q, time) = (&case.inputs["q"], case.documents.dims()[1]);
    let (size, group) = (q.shape[3], q.shape[2] / case.inputs["k"].shape[2]);
    let mut y = Array::full(&q.shape, 0.0);
    for (sequence, span) in case.documents.spans().enumerate() {
        let (first, past) = (case.cached.iter().take(sequence).sum::<usize>(), case.cached[sequence]);
        for (token, head) in span.clone().flat_map(|token| (0..q.shape[2]).map(move |head| (token, head))) {
            let read = |[old, new]: [&str; 2], key: usize, channel| match key.checked_sub(past) {
                None => case.inputs[old].at(&[first + key, head / group, channel]),
                Some(key) => {
                    case.inputs[new].at(&[span.start / time, span.start % time + key, head / group, channel])
                }
            };
            let weight = |key| {
                let term = |channel| {
                    q.at(&[token / time, token % time, head, channel]) * read(["keys", "k"], key, channel)
                };
                ((0..size).map(term).sum::<f64>() / (size as f64).sqrt()).exp()
            };
            let weights = Vec::from_iter((0..=past + token - span.start).map(weight));
            for channel in 0..size {
                let terms = weights
                    .iter()
                    .enumerate()
                    .map(|(key, weight)| weight * read(["values", "v"], key, channel));
                y.values[(token * q.shape[2] + head) * size + channel] =
                    terms.sum::<f64>() / weights.iter().sum::<f64>();
            }
        }
    }
    [("out.y".into(), y)].into()
}

#[test]
fn every_path_equals_plain_loops() {
    let mut report = Report::default();
    let padded = Case::seeded(Documents::from_padded_lengths(&[2, 0, 5], 5).unwrap(), [3, 1, 8], &[0, 4, 1]);
    for case in [mixed(), padded].map(Case::forward_only) {
        case.check_against(&plain_loops(&case), &targets(), &mut report);
    }
}

#[test]
fn gradients_equal_finite_differences() {
    const STEP: f64 = 1e-5;
    let (case, mut random) = (mixed(), Random::new(7));
    for target in targets().iter().filter(|target| target.dtype == DType::F64) {
        let results = case.run(target).unwrap();
        for (name, input) in &case.inputs {
            let direction = random.normal(&input.shape);
            let loss = |step: f64| {
                let mut moved = case.clone();
                moved.inputs.insert(name.clone(), input.zip(&direction, |x, direction| x + step * direction));
                let results = moved.run(target).unwrap();
                case.cotangents
                    .iter()
                    .map(|(name, cotangent)| results[&format!("out.{name}")].dot(cotangent))
                    .sum::<f64>()
            };
            let want = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
            let got = results[&format!("grad.{name}")].dot(&direction);
            assert!((got - want).abs() < 1e-7 * want.abs().max(1.0), "{name} on {target}: {got}, not {want}");
        }
    }
}

#[test]
fn awkward_lengths() {
    check([2, 3, 17, 63, 64, 65, 129, 200].map(|time| Case::seeded(rows(2, time), [2, 1, 16], &[])));
}

#[test]
fn heads_of_any_size_and_grouping() {
    let heads = [[1, 1, 1], [3, 3, 3], [6, 2, 24], [5, 1, 64], [2, 1, 100], [2, 2, 128], [4, 1, 256]];
    check(heads.map(|heads| Case::seeded(rows(1, 70), heads, &[9])));
    check(heads.map(|heads| Case::seeded(rows(2, 1), heads, &[70, 3])));
}

/// Hopper has kernels of its own for these, which meet 64 or 128 tokens at a time.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn heads_of_whole_tiles() {
    for size in [64, 128, 192, 256] {
        check([
            Case::seeded(rows(2, 400), [4, 2, size], &[]),
            Case::seeded(packed(&[129, 0, 1, 64, 300]), [3, 1, size], &[3, 2, 0, 130, 0]).reading_the_cache(),
        ]);
    }
    // So many blocks that a cube takes several heads, with one key head and with several.
    check([[4, 2, 64], [4, 4, 256]].map(|heads| Case::seeded(packed(&[3; 420]), heads, &[])));
}

/// Its products are other instructions than Hopper's, and the largest heads leave it less room.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn tensor_cores_planned_as_on_ada() {
    let test = concat!(module_path!(), "::tensor_cores_planned_as_on_ada");
    in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", "ada")], || {
        check([[2, 1, 64], [4, 2, 256]].map(|heads| Case::seeded(rows(1, 200), heads, &[9])));
        String::new()
    });
}

#[test]
fn documents_padding_and_caches_together() {
    let resets = Vec::from_iter((0..140).map(|token| [3, 4, 69, 100].contains(&token)));
    let resets = Documents::from_reset_mask(&resets, [2, 70]).unwrap();
    let padded = |lengths: &[usize], time| Documents::from_padded_lengths(lengths, time).unwrap();
    let cases = [
        Case::seeded(resets, [2, 1, 8], &[]),
        Case::seeded(padded(&[3, 0, 66], 66), [2, 2, 8], &[]),
        Case::seeded(padded(&[3, 0, 66], 70), [2, 1, 8], &[130, 5, 63]),
        Case::seeded(padded(&[1, 0, 1], 1), [2, 1, 8], &[300, 5, 0]),
        Case::seeded(rows(3, 66), [2, 1, 8], &[64, 64, 64]),
        mixed(),
    ];
    check(cases.map(Case::reading_the_cache));
}

#[test]
fn a_cache_of_8192_keys() {
    check([1, 3].map(|time| Case::seeded(rows(1, time), [4, 1, 32], &[8192 - time])));
    // Pieces are longer than a block here.
    check([Case::seeded(rows(2, 1), [2, 1, 8], &[9000, 100]).forward_only()]);
}

#[test]
fn any_strides() {
    let slice = |axis, before, after| Layout::Slice { axis, before, after };
    let layouts = [slice(1, 1, 2), slice(2, 1, 1), slice(3, 8, 8), slice(3, 1, 2), Layout::Transpose(1, 2)];
    let layouts =
        layouts.into_iter().chain([Layout::Transpose(2, 3), Layout::Broadcast(0), Layout::Broadcast(2)]);
    let cases = |layout| {
        [&[][..], &[2, 7]].map(|cached| Case { layout, ..Case::seeded(rows(2, 5), [4, 2, 8], cached) })
    };
    check(layouts.flat_map(cases));
}

#[test]
fn scores_far_past_the_range_of_exp() {
    let (mut report, mut targets) = (Report::default(), kernels());
    targets.retain(|target| !target.is_half());
    for (time, cached) in [(70, 100), (1, 300)] {
        // One channel adds the same to every score of a query, which changes nothing.
        for offset in [-200.0, 200.0] {
            let mut case = Case { scale: Some(0.5), ..Case::seeded(rows(1, time), [2, 1, 8], &[cached]) };
            for (name, value) in [("q", offset), ("k", 1.0), ("keys", 1.0)] {
                case.inputs.get_mut(name).unwrap().values.iter_mut().step_by(8).for_each(|x| *x = value);
            }
            let mut want = case.oracle();
            // These are exactly 0 in that channel, as sums of large terms that cancel.
            want.remove("grad.q");
            case.check_against(&want, &targets, &mut report);
        }
        // Each query all but picks one key.
        let case =
            Case { scale: Some(64.0), ..Case::seeded(rows(1, time), [2, 1, 8], &[cached]).forward_only() };
        case.check_against(&case.run(&Target::oracle()).unwrap(), &kernels(), &mut report);
    }
}

#[test]
fn equal_scores_give_a_running_mean() {
    let mut case = Case::seeded(packed(&[2, 2]), [1, 1, 8], &[]).forward_only();
    let each_channel = |values: [f64; 4]| Array::from_fn(&[1, 4, 1, 8], |at| values[at[1]]);
    case.inputs
        .extend([("q".into(), each_channel([0.0; 4])), ("v".into(), each_channel([8.0, 4.0, 0.0, 2.0]))]);
    let want = [("out.y".into(), each_channel([8.0, 6.0, 0.0, 1.0]))].into();
    case.check_against(&want, &targets(), &mut Report::default());
}
