//! What holds of the op whatever its values are.

use burn::tensor::DType;
use burn_recurrent::{Documents, ops::Path};
use rayon::ThreadPoolBuilder;

use super::harness::{Case, kernels, packed, rows};
use crate::support::{Array, Arrays, Report, Tolerance, backward, gradient};

#[test]
fn runs_repeat_bit_for_bit_on_any_number_of_threads() {
    let mut report = Report::default();
    let cases = [
        Case::seeded(packed(&[130, 0, 1, 29]), [4, 1, 16], &[]),
        Case::seeded(rows(1, 1), [4, 1, 16], &[8191]),
        Case::seeded(rows(1, 2), [2, 1, 8], &[8190]),
    ];
    for (case, target) in
        cases.iter().flat_map(|case| kernels().into_iter().map(move |target| (case, target)))
    {
        let [first, second] = [1, 5].map(|threads| {
            let _moved = target.spoil_memory(threads).unwrap();
            match target.path {
                Path::Cpu => ThreadPoolBuilder::new()
                    .num_threads(threads)
                    .build()
                    .unwrap()
                    .install(|| case.run(&target)),
                _ => case.run(&target),
            }
        });
        report.compare(case, &target, &second.unwrap(), &first.unwrap(), |_| Tolerance::Identical);
    }
}

/// A sequence's part of every input or result, for rows of one sequence each.
fn own_part(arrays: &Arrays, row: usize, length: usize, cached: std::ops::Range<usize>) -> Arrays {
    let cut = |array: &Array| match array.shape.len() {
        4 => array.slice(0, row..row + 1).slice(1, 0..length),
        _ => array.slice(0, cached.clone()),
    };
    arrays.iter().map(|(name, array)| (name.clone(), cut(array))).collect()
}

#[test]
fn a_sequence_has_the_same_bits_beside_nans_as_alone() {
    let mut report = Report::default();
    for (length, time, size) in [(66, 70, 8), (1, 1, 8), (3, 5, 64)] {
        let documents = Documents::from_padded_lengths(&[time, length, time], time).unwrap();
        let mut case = Case::seeded(documents, [2, 1, size], &[700, 300, 2]);
        let cut = |arrays: &Arrays| own_part(arrays, 1, length, 700..1000);
        let (inputs, cotangents) = (cut(&case.inputs), cut(&case.cotangents));
        let alone =
            Case { documents: rows(1, length), cached: vec![300], inputs, cotangents, ..case.clone() };
        for array in case.inputs.values_mut().chain(case.cotangents.values_mut()) {
            let is_own = |at: &[usize]| {
                if at.len() == 4 { at[0] == 1 && at[1] < length } else { (700..1000).contains(&at[0]) }
            };
            *array = Array::from_fn(&array.shape, |at| if is_own(at) { array.at(at) } else { f64::NAN });
        }
        for target in kernels() {
            let [got, want] = [&case, &alone].map(|case| case.run(&target).unwrap());
            report.compare(&case, &target, &cut(&got), &want, |_| Tolerance::Identical);
            for (name, result) in got.iter().filter(|(_, result)| result.shape.len() == 4 && length < time) {
                let padding = result.slice(0, 1..2).slice(1, length..time);
                assert!(padding.values.iter().all(|&x| x == 0.0), "{name} is not 0 at padding on {target}");
            }
        }
    }
}

#[test]
fn any_one_input_can_be_the_only_one_with_a_gradient() {
    let (case, mut report) = (Case::seeded(rows(1, 5), [2, 1, 8], &[3]), Report::default());
    let all = case.oracle();
    for target in kernels().iter().filter(|target| target.dtype == DType::F32) {
        for name in case.inputs.keys() {
            let (mut tensors, leaf) =
                (case.clone().forward_only().upload(target), case.upload(target).0[name].clone());
            tensors.0.insert(name.clone(), leaf.clone());
            let (y, _) = case.call(&tensors).unwrap().with_path(target.path).run().unwrap();
            let cotangent = case.cotangents["y"].upload(&target.device, target.dtype);
            let got =
                Array::download(gradient(&leaf, &backward(vec![(y.into_dispatch(), cotangent)])).unwrap());
            let [got, want] =
                [got, all[&format!("grad.{name}")].clone()].map(|grad| [(name.clone(), grad)].into());
            report.compare(&case, target, &got, &want, |_| Tolerance::F32);
        }
    }
}

#[test]
fn more_sequences_than_a_grid_has_on_one_axis() {
    const BATCH: usize = 70_000;
    let mut case = Case::seeded(rows(BATCH, 1), [1, 1, 1], &[]).forward_only();
    case.inputs.insert("v".into(), Array::from_fn(&[BATCH, 1, 1, 1], |at| (at[0] % 251) as f64));
    // Software Vulkan would take minutes.
    let targets = Vec::from_iter(kernels().into_iter().filter(|target| target.device_name != "wgpu"));
    case.check_against(
        &[("out.y".into(), case.inputs["v"].clone())].into(),
        &targets,
        &mut Report::default(),
    );
}
