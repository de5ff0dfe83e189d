//! Every path against Burn's autodiff of the reference, and against its own finite differences.

use burn::tensor::DType;
use burn_recurrent::{
    Documents,
    ops::{Cell, Path},
};

use super::case::{CELLS, Case, INPUTS, check, is_exact, kernels, rows};
use crate::support::{Array, Layout, Random, Report, Target, Tolerance, in_fresh_process_with, targets};

fn small(cell: Cell) -> Case {
    Case::random(cell, [2, 12], rows(2, 7))
}

/// The one test to run first on a new kernel.
#[test]
fn every_dtype() {
    let (mut report, mut targets) = (Report::default(), targets());
    // The only 16-bit loads and stores that run without CUDA.
    let wgpu = targets.iter().find(|target| target.device_name == "wgpu" && target.path == Path::Portable);
    let half = wgpu.filter(|target| target.device.supports_dtype(DType::F16));
    targets.extend(half.map(|target| Target { dtype: DType::F16, ..target.clone() }));
    for cell in CELLS {
        Case::random(cell, [2, 24], Documents::from_lengths(&[3, 30, 7]).unwrap())
            .check_on(&targets, &mut report);
    }
}

/// Around the blocks of rows that the CPU multiplies together, and the pieces of the bias's sum.
#[test]
fn lengths_and_batches() {
    let sizes = [[1, 1], [3, 2], [1, 33], [9, 3], [37, 2]];
    check(
        CELLS
            .into_iter()
            .flat_map(|cell| sizes.map(|[batch, time]| Case::random(cell, [1, 20], rows(batch, time)))),
    );
}

#[test]
fn documents() {
    let resets: Vec<_> = (0..2 * 9).map(|token| [1, 2, 8, 13].contains(&token)).collect();
    let all = [
        Documents::from_lengths(&[0, 5, 0, 0, 9, 1, 0]),
        Documents::from_reset_mask(&resets, [2, 9]),
        Documents::from_padded_lengths(&[2, 0, 6, 5], 6),
        Documents::from_padded_lengths(&[0, 0], 3),
    ];
    for documents in all.map(Result::unwrap) {
        let spans: Vec<_> = documents.spans().collect();
        check(
            CELLS.map(|cell| {
                Case::random(cell, [2, 12], documents.clone()).with_other_tokens(&spans, f64::NAN)
            }),
        );
    }
}

/// The sizes set a GPU's units, its rounds, the sequences of a cube, and where its vectors lie.
#[test]
fn sizes() {
    let cases = [
        (Cell::Gru, [2, 1]),
        (Cell::Gru, [1, 256]),
        (Cell::GruResetBefore, [2, 200]),
        (Cell::GruResetBefore, [1, 530]),
        (Cell::Tanh, [2, 100]),
        (Cell::Relu, [2, 330]),
    ];
    check(
        cases.map(|(cell, sizes)| {
            Case::random(cell, sizes, Documents::from_lengths(&[2, 4, 0, 1, 3]).unwrap())
        }),
    );
}

#[test]
fn a_hidden_size_of_1024() {
    check([Case::random(Cell::Gru, [1, 1024], rows(2, 2))]);
}

/// Tensor cores take these a step at a time. Neither size is whole tiles.
#[test]
fn the_largest_states_with_documents_and_both_directions() {
    let documents = Documents::from_padded_lengths(&[3, 0, 1], 3).unwrap();
    check([Case::random(Cell::Gru, [2, 840], documents), Case::random(Cell::Tanh, [1, 1456], rows(1, 2))]);
}

/// Hopper shares these among the 2 to 8 cubes of a cluster, and Ada gives each to one cube.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn large_states_with_and_without_clusters() {
    let test = concat!(module_path!(), "::large_states_with_and_without_clusters");
    for card in ["own", "ada"] {
        let answer = in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", card)], || {
            let cases = [(Cell::Gru, [2, 256]), (Cell::GruResetBefore, [1, 300]), (Cell::Tanh, [1, 512])];
            let documents = Documents::from_lengths(&[21, 0, 3, 18, 7]).unwrap();
            check(cases.map(|(cell, sizes)| Case::random(cell, sizes, documents.clone())));
            String::new()
        });
        if answer.is_none() {
            return;
        }
    }
}

/// A GPU takes 4,096 steps in a launch. The reference would be slow, so the CPU path stands in for it.
#[test]
fn sequences_of_several_launches() {
    let mut case = Case::random(Cell::Gru, [2, 2], Documents::from_lengths(&[4099, 5]).unwrap());
    // An update gate near 1 makes every token matter to the last.
    case.inputs.insert("bias".into(), Array::from_fn(&[12], |at| if at[0] / 2 % 3 == 1 { 7.0 } else { 0.0 }));
    let (mut report, want) =
        (Report::default(), case.run(&Target { path: Path::Cpu, ..Target::oracle() }).unwrap());
    for target in kernels().iter().filter(|target| is_exact(target) && target.dtype == DType::F32) {
        let got = report.attempt(&case, target, || case.run(target));
        got.inspect(|got| report.compare(&case, target, got, &want, |_| Tolerance::F32));
    }
}

#[test]
fn absent_inputs_and_unused_outputs() {
    for case in CELLS.map(small) {
        check([
            case.clone().without(&["bias", "state"]).reading(&["y"]),
            case.clone().reading(&["state"]),
            case.reading(&[]),
        ]);
    }
}

#[test]
fn frozen_inputs_and_checkpointing() {
    for tracked in INPUTS {
        let frozen = INPUTS.into_iter().filter(|&name| name != tracked).collect();
        check([Case { frozen, ..small(Cell::Gru) }.labelled(format_args!("tracking only {tracked}"))]);
    }
    check([Case { gradient_checkpointing: true, ..small(Cell::Gru) }]);
}

#[test]
fn views() {
    let slices = [0, 1, 2].map(|axis| Layout::Slice { axis, before: 1, after: 2 });
    let others =
        [Layout::Transpose(0, 1), Layout::Transpose(1, 2), Layout::Broadcast(0), Layout::Broadcast(2)];
    check(slices.into_iter().chain(others).map(|layout| small(Cell::Gru).with_layout(layout)));
}

/// Each backward against its own forward, with no oracle, along a random direction of each input.
#[test]
fn finite_differences() {
    let (mut report, mut random) = (Report::default(), Random::new(0));
    for target in targets().iter().filter(|target| is_exact(target)) {
        let (size, limit) = if target.dtype == DType::F64 { (1e-5, 1e-7) } else { (1e-2, 1e-2) };
        for cell in CELLS {
            let case = Case::random(cell, [2, 5], Documents::from_lengths(&[1, 0, 6]).unwrap());
            let Some(got) = report.attempt(&case, target, || case.run(target)) else { continue };
            for (name, input) in &case.inputs {
                let step = random.uniform(&input.shape, -1.0..1.0).map(|noise| size * noise);
                let [ahead, behind] = [1.0, -1.0].map(|sign| {
                    let mut moved = case.clone().reading(&[]);
                    moved.inputs.insert(name.clone(), input.zip(&step, |x, step| x + sign * step));
                    let results = moved.run(target).unwrap();
                    case.cotangents
                        .iter()
                        .map(|(name, cot)| cot.dot(&results[&format!("out.{name}")]))
                        .sum::<f64>()
                });
                let terms = got[&format!("grad.{name}")].zip(&step, |slope, step| slope * step);
                let (predicted, measured) = (terms.values.iter().sum::<f64>(), (ahead - behind) / 2.0);
                // The terms have random signs, so their sum is about as large as their norm.
                let error = (measured - predicted).abs() / terms.dot(&terms).sqrt();
                let message = format!("grad.{name} predicts {predicted:e}, not {measured:e}");
                report.verify(&case, target, || (error <= limit).then_some(()).ok_or(message));
            }
        }
    }
}
