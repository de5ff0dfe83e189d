//! Steps of several batches, and the state that passes between steps.

use std::{iter::zip, ops::Range};

use burn::tensor::{DType, Device};
use burn_recurrent::{
    Documents,
    blocks::{GatedMlpConfig, Mamba2Config, Precision},
    models::{Architecture, LanguageModelConfig},
    train::{Batch, ClippedAdamWConfig, CrossEntropy, MuonConfig, TrainerConfig},
};

use super::{hybrid, tokens, with_random_weights};
use crate::{
    blocks::harness::{refused, weights},
    support::{Array, Report, Tolerance, devices, in_fresh_process},
};

const TIME: usize = 6;

/// A large epsilon keeps each update in proportion to its gradient.
fn config() -> TrainerConfig {
    TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2))
}

/// Row `r` ignores its first `r` targets, so no two rows count the same.
fn batch(step: usize, rows: Range<usize>, device: &Device) -> Batch {
    let places = || rows.clone().flat_map(|row| (0..TIME).map(move |place| (row, place)));
    let id = |row: usize, place: usize| ((step * TIME + place) * (row + 2) % 10) as i32;
    let inputs = places().map(|(row, place)| id(row, place));
    let targets = places().map(|(row, place)| if place < row { -1 } else { id(row, place + 1) });
    Batch::new(tokens(rows.len(), inputs, device), tokens(rows.len(), targets, device))
}

#[test]
fn several_batches_train_as_one_with_all_their_rows() {
    let (device, mut report) = (Device::flex().autodiff(), Report::default());
    let model = with_random_weights(&hybrid(10, 8), &device, DType::F32);
    let padded = |step, rows: Range<usize>| {
        let documents = Documents::from_padded_lengths(&[6, 3, 6, 5][rows.clone()], TIME).unwrap();
        batch(step, rows, &device).with_documents(&documents).continuing(true)
    };
    let [mut whole, mut split] = [(); 2].map(|()| config().init(model.clone()).unwrap());
    for step in 0..3 {
        let want = whole.step(0.05, padded(step, 0..4)).unwrap();
        let got = split.step_over(0.05, [0..1, 1..3, 3..4].map(|rows| padded(step, rows))).unwrap();
        for (got, want) in [(got.loss, want.loss), (got.gradient_norm, want.gradient_norm)] {
            Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want)).unwrap();
        }
    }
    report.compare("in three", "cpu", &weights(&split.model()), &weights(&whole.model()), |_| Tolerance::F32);

    refused(split.step_over(0.05, []), &["`batches` is empty"]);
    refused(
        split.step_over(0.05, [0..2, 2..4].map(|rows| padded(3, rows))),
        &["continue [2, 2]", "[1, 2, 1]"],
    );
    refused(split.step(0.05, batch(3, 0..4, &device).continuing_rows(&[true])), &["has 1 flags", "4"]);
}

/// With a count of targets that is a power of two, the mean over copies of a batch is exactly that batch's.
#[test]
fn a_gpu_sums_copies_of_a_batch_to_its_own_bits() {
    in_fresh_process(concat!(module_path!(), "::a_gpu_sums_copies_of_a_batch_to_its_own_bits"), || {
        let of_block =
            |width, block| LanguageModelConfig::new(Architecture::GatedDelta, 32, width, vec![block]);
        let mlp = |width, hidden| {
            of_block(width, GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).into())
        };
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let mut cases = vec![(mlp(12, 201), 8)];
            if name == "cuda" {
                // Hopper's product with and without slices: for every block, with epilogues, and in parts.
                let mamba2 = of_block(128, Mamba2Config::new(128).into());
                let large = [(hybrid(32, 64), 64), (mlp(264, 4608), 128), (mlp(72, 512), 2048)];
                let all = large.into_iter().chain([(mamba2.clone(), 64), (mamba2, 2048)]);
                cases.extend(all.map(|(model, time)| (model.with_precision(Precision::Bf16), time)));
            }
            for (case, (model, time)) in cases.into_iter().enumerate() {
                let model = with_random_weights(&model, &device.clone().autodiff(), DType::F32);
                let ids =
                    |first| tokens(2, (first..first + 2 * time).map(|place| place % 23 * 7 % 32), &device);
                let train = |config: TrainerConfig, copies: [usize; 4]| {
                    let mut trainer = config.init(model.clone()).unwrap();
                    let steps = zip(0.., copies).map(|(step, copies)| {
                        let mut batches = vec![Batch::new(ids(step), ids(step + 1)).stateless(); copies];
                        if copies > 1 {
                            let ignored = tokens(2, (0..2 * time).map(|_| -1), &device);
                            batches.insert(1, Batch::new(ids(9), ignored).stateless());
                        }
                        let step = trainer.step_over(0.05, batches).unwrap();
                        (step.replayed, Array::from_tensor(step.gradient_norm))
                    });
                    let (replayed, norms): (Vec<_>, Vec<_>) = steps.unzip();
                    assert!(
                        norms.iter().all(|norm| norm.values[0] > 0.0),
                        "case {case} on {name}: {norms:?}"
                    );
                    assert_eq!(replayed[3], config.replay, "case {case} on {name}");
                    (norms, weights(&trainer.into_model()))
                };
                let want = train(config(), [1; 4]);
                for config in [config(), config().with_replay(false), config().with_recompute(true)] {
                    // The graph is recorded when the sums hold a batch already.
                    let got = train(config.clone(), [1, 2, 1, 2]);
                    assert_eq!(got.0, want.0, "case {case} on {name} with {config:?}");
                    assert!(got.1 == want.1, "the weights differ in case {case} on {name} with {config:?}");
                }
            }
        }
        String::new()
    });
}

#[test]
fn a_stateless_batch_takes_no_others_place() {
    let device = Device::flex().autodiff();
    let model = with_random_weights(&hybrid(10, 8), &device, DType::F32);
    let [mut mixed, mut plain] = [(); 2].map(|()| config().init(model.clone()).unwrap());
    for step in 0..2 {
        let rest = [1..2, 2..4].map(|rows| batch(step, rows, &device).continuing(true));
        let first = batch(step, 0..1, &device);
        mixed.step_over(0.05, [first.clone().stateless()].into_iter().chain(rest.clone())).unwrap();
        plain.step_over(0.05, [first].into_iter().chain(rest)).unwrap();
    }
    assert!(weights(&mixed.model()) == weights(&plain.model()));
    let swapped = [0..2, 2..3].map(|rows| batch(2, rows, &device).continuing(true));
    refused(mixed.step_over(0.05, swapped), &["continue [2, 1]", "[1, 2]"]);
}

#[test]
fn a_row_carries_its_last_document_into_the_next_step_and_no_other() {
    let device = Device::flex().autodiff();
    let model = with_random_weights(&hybrid(10, 8), &device, DType::F32);
    // Two rows of four steps. A 0 begins a document, at a step's first place or later.
    let text = [[0, 1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 1, 2], [0, 5, 0, 6, 7, 8, 0, 9, 1, 0, 0, 3, 4]];
    let losses = text.map(|row| {
        let pairs: Vec<_> = zip(row, &row[1..]).collect();
        let documents = pairs.chunk_by(|_, &(input, _)| input != 0).flat_map(|document| {
            let (logits, _) = model.forward(tokens(1, document.iter().map(|pair| pair.0), &device), None);
            let targets = tokens(1, document.iter().map(|pair| *pair.1), &device);
            Array::from_tensor(CrossEntropy::new().each(logits, targets).unwrap()).values
        });
        Vec::from_iter(documents)
    });

    let mut trainer = config().init(model).unwrap();
    for first in (0..12).step_by(3) {
        let [inputs, targets] =
            [first, first + 1].map(|at| text.map(|row| row[at..at + 3].to_vec()).concat());
        let resets: Vec<_> = inputs.iter().map(|&id| id == 0).collect();
        let documents =
            Some(Documents::from_reset_mask(&resets, [2, 3]).unwrap()).filter(|all| all.count() > 2);
        let batch = Batch::new(tokens(2, inputs, &device), tokens(2, targets, &device));
        let batch = batch.with_documents(&documents).continuing_rows(&[!resets[0], !resets[3]]);
        let got = f64::from(trainer.step(0.0, batch).unwrap().loss.into_scalar::<f32>());
        let want = losses.iter().flat_map(|row| &row[first..first + 3]).sum::<f64>() / 6.0;
        assert!((got - want).abs() < 1e-5, "from place {first} the loss is {got}, not {want}");
    }
}

#[test]
fn a_step_that_is_not_finite_leaves_no_trace() {
    let device = Device::flex().autodiff();
    let model = with_random_weights(&hybrid(10, 8), &device, DType::F32);
    let halves = |step, continues| [0..2, 2..4].map(|rows| batch(step, rows, &device).continuing(continues));
    for muon in [None, Some(MuonConfig::new())] {
        let [mut troubled, mut calm] =
            [(); 2].map(|()| config().with_muon(muon.clone()).init(model.clone()).unwrap());
        for trainer in [&mut troubled, &mut calm] {
            trainer.step_over(0.05, halves(0, false)).unwrap();
        }
        // A token outside the vocabulary gives NaN, in the state too.
        let poison = Batch::new(tokens(2, [99; 2 * TIME], &device), tokens(2, [1; 2 * TIME], &device));
        let step = troubled.step_over(0.05, [batch(1, 0..2, &device), poison]).unwrap();
        assert!(step.gradient_norm.into_scalar::<f32>().is_nan());
        assert!(weights(&troubled.model()) == weights(&calm.model()));

        troubled.step_over(0.05, halves(2, true)).unwrap();
        calm.step_over(0.05, halves(2, false)).unwrap();
        assert!(weights(&troubled.model()) == weights(&calm.model()), "with {muon:?}");
    }
}
