//! The ways to describe documents, and that nothing passes between them.

use burn_recurrent::{Documents, Error};

use super::{
    harness::{Case, Op},
    refusals::assert_invalid,
};
use crate::support::{Array, Arrays, Report, Tolerance};

test_each_op!(do_not_leak);

#[test]
fn every_constructor_finds_the_spans() {
    let layout = |documents: Result<Documents, Error>| {
        let documents = documents.unwrap();
        assert_eq!(documents.count(), documents.spans().len());
        (documents.dims(), documents.spans().collect::<Vec<_>>())
    };
    assert_eq!(layout(Documents::from_lengths(&[2, 0, 3])), ([1, 5], vec![0..2, 2..2, 2..5]));
    assert_eq!(layout(Documents::from_offsets(&[0, 2, 2, 5])), ([1, 5], vec![0..2, 2..2, 2..5]));
    assert_eq!(layout(Documents::from_padded_lengths(&[2, 0, 3], 3)), ([3, 3], vec![0..2, 3..3, 6..9]));
    // A row starts a document whether or not its first flag is set.
    let resets = [true, false, true, false, true, false];
    assert_eq!(layout(Documents::from_reset_mask(&resets, [2, 3])), ([2, 3], vec![0..2, 2..3, 3..4, 4..6]));
    assert_eq!(Documents::from_reset_mask(&[false; 6], [2, 3]), Documents::from_padded_lengths(&[3, 3], 3));
}

#[test]
fn bad_descriptions_are_refused() {
    for (result, argument, words) in [
        (Documents::from_offsets(&[]), "offsets", ["0 entries", "at least 2"]),
        (Documents::from_offsets(&[0]), "offsets", ["1 entries", "at least 2"]),
        (Documents::from_offsets(&[1, 4]), "offsets", ["starts at 1", "start at 0"]),
        (Documents::from_offsets(&[0, 5, 3, 8]), "offsets", ["from 5 to 3 at index 2", "decrease"]),
        (Documents::from_offsets(&[0, 0]), "offsets", ["0 tokens", "1 to"]),
        (Documents::from_offsets(&[0, 1 << 31]), "offsets", ["2147483648 tokens", "2147483647"]),
        (Documents::from_lengths(&[]), "lengths", ["0 tokens", "1 to"]),
        (Documents::from_lengths(&[usize::MAX, 2]), "lengths", ["tokens", "2147483647"]),
        (Documents::from_reset_mask(&[true; 5], [2, 3]), "resets", ["5 flags", "2 x 3"]),
        (Documents::from_reset_mask(&[], [2, 0]), "resets", ["0 tokens", "1 to"]),
        (Documents::from_reset_mask(&[], [usize::MAX / 2 + 1, 2]), "resets", ["0 flags", "x 2"]),
        (Documents::from_padded_lengths(&[2, 4], 3), "lengths", ["4 at index 1", "at most the row's 3"]),
        (Documents::from_padded_lengths(&[], 3), "lengths", ["0 tokens", "1 to"]),
        (Documents::from_padded_lengths(&[1, 1, 1], usize::MAX), "lengths", ["tokens", "2147483647"]),
    ] {
        assert_invalid(result, "Documents", argument, &words);
    }
}

/// Tolerances would hide a small leak, so this asks for exact results: one document's do not change
/// with the other tokens' inputs, and its loss has no gradient outside it.
fn do_not_leak(op: Op) {
    let layouts = [
        (Documents::from_lengths(&[30, 70, 0, 28]), 1, 30..100),
        (Documents::from_padded_lengths(&[67], 128), 0, 0..67),
    ];
    let mut report = Report::default();
    for (documents, index, span) in layouts {
        let is_own = |name: &str, at: &[usize]| match op.role(name) {
            role if role.is_weight() => true,
            role if role.is_state() => at[0] == index,
            _ => span.contains(&at[1]),
        };
        let mix = |own: &Arrays, other: &dyn Fn(&str, &[usize]) -> f64| -> Arrays {
            let mixed = |name: &str, array: &Array| {
                Array::from_fn(&array.shape, |at| {
                    if is_own(name, at) { array.at(at) + 0.0 } else { other(name, at) }
                })
            };
            own.iter().map(|(name, array)| (name.clone(), mixed(name, array))).collect()
        };
        let only_own = |arrays: &Arrays| mix(arrays, &|_, _| 0.0);

        let mut case = Case::packed(op, documents.unwrap());
        case.cotangents = only_own(&case.cotangents);
        let others = Case::seeded(op, case.sizes, case.documents.clone(), 1).inputs;
        let changed = Case { inputs: mix(&case.inputs, &|name, at| others[name].at(at)), ..case.clone() };
        for target in op.targets() {
            let runs = report.attempt(&case, &target, || Ok((case.run(&target)?, changed.run(&target)?)));
            let Some((mut first, second)) = runs else { continue };
            report.compare(&case, &target, &only_own(&second), &only_own(&first), |_| Tolerance::Identical);
            first.retain(|name, _| name.starts_with("grad."));
            report.compare(&case, &target, &first, &only_own(&first), |_| Tolerance::OfLargest(0.0));
        }
    }
}
