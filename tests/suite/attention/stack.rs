//! Stacks that mix attention with a recurrence, in training and in validation.

use burn::{
    module::Module,
    tensor::{DType, Device, Int, Tensor, TensorData},
};
use burn_recurrent::{
    Documents,
    blocks::{GatedAttentionConfig, GatedDeltaNetConfig, Precision},
    data::{Corpus, CorpusConfig, LoaderConfig, Tokenizer},
    models::{Architecture, LanguageModel, LanguageModelConfig, ModelState},
    train::{Batch, ClippedAdamWConfig, CrossEntropy, TrainerConfig, validate},
};

use crate::{
    blocks::harness::{randomised, set_weights, weights},
    support::{Array, Random, Report, Tolerance, devices, in_fresh_process},
};

const DIMS: [usize; 2] = [2, 6];

pub fn config() -> LanguageModelConfig {
    let attention = GatedAttentionConfig::new(16).with_key_heads(Some(1));
    let blocks = vec![attention.into(), GatedDeltaNetConfig::new(16).into()];
    LanguageModelConfig::new(Architecture::GatedDelta, 256, 16, blocks).with_head_size(8)
}

fn model(device: &Device) -> LanguageModel {
    let model = config().init_with_seed(0, &device.clone().autodiff());
    let weights = randomised(&weights(&model), &mut Random::new(0));
    set_weights(model, &weights, DType::F32)
}

/// Tokens from `start` on, of an endless text for each row.
pub fn ids(dims @ [rows, time]: [usize; 2], start: usize, device: &Device) -> Tensor<2, Int> {
    let ids = (0..rows * time).map(|at| ((start + at % time + 5 * (at / time)).pow(2) % 31) as i32);
    Tensor::from_data(TensorData::new(Vec::from_iter(ids), dims), device)
}

fn window(index: usize, device: &Device) -> Batch {
    Batch::new(ids(DIMS, index * DIMS[1], device), ids(DIMS, index * DIMS[1] + 1, device))
}

/// A large epsilon keeps each update in proportion to its gradient.
fn trainer() -> TrainerConfig {
    TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2))
}

#[test]
fn a_trainer_carries_the_cache_as_a_plain_loop_does() {
    let (device, mut report) = (Device::flex().autodiff(), Report::default());
    let (mut model, mut state) = (model(&device), None::<ModelState>);
    let mut optimizer = trainer().optimizer.init().unwrap();
    let mut trainers =
        [false, true].map(|recompute| trainer().with_recompute(recompute).init(model.clone()).unwrap());
    for (index, continues) in [false, true, true, false].into_iter().enumerate() {
        let (logits, end) = model.forward(ids(DIMS, index * DIMS[1], &device), state.filter(|_| continues));
        let loss = CrossEntropy::new().mean(logits, ids(DIMS, index * DIMS[1] + 1, &device)).unwrap();
        optimizer.step(0.01, &mut model, loss.backward()).unwrap();
        state = Some(end.detach());
        for trainer in &mut trainers {
            let step = trainer.step(0.01, window(index, &device).continuing(continues)).unwrap();
            Tolerance::F32.check(&Array::from_tensor(step.loss), &Array::from_tensor(loss.clone())).unwrap();
        }
    }
    for trainer in trainers {
        report.compare("a hybrid", "cpu", &weights(&trainer.into_model()), &weights(&model), |_| {
            Tolerance::F32
        });
    }
}

#[test]
fn rows_carry_only_their_last_documents_cache() {
    let device = Device::flex().autodiff();
    let (model, starts) = (model(&device), [2, 8, 19]);
    let documents = |time: usize, first: usize| {
        let resets = (0..2 * time).map(|at| starts.contains(&(at / time * 12 + first + at % time)));
        Documents::from_reset_mask(&Vec::from_iter(resets), [2, time]).unwrap()
    };
    let (logits, _) = model.forward_packed(ids([2, 12], 0, &device), &documents(12, 0), None);
    let want = CrossEntropy::new().mean(logits.narrow(1, 6, 6), ids(DIMS, 7, &device)).unwrap();
    let mut trainer = trainer().init(model).unwrap();
    let [_, got] = [0, 1].map(|index| {
        let batch = window(index, &device).with_documents(&documents(6, 6 * index));
        trainer.step(0.0, batch.continuing_rows(&[index == 1; 2])).unwrap().loss
    });
    Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want)).unwrap();
}

#[test]
fn a_poisoned_step_leaves_an_empty_cache() {
    let device = Device::flex().autodiff();
    let [mut troubled, mut calm] = [(); 2].map(|()| trainer().init(model(&device)).unwrap());
    let poison = Batch::new(Tensor::full(DIMS, 999, &device), ids(DIMS, 0, &device));
    assert!(troubled.step(0.01, poison).unwrap().loss.into_scalar::<f32>().is_nan());
    let got = troubled.step(0.01, window(1, &device).continuing(true)).unwrap().loss;
    let want = calm.step(0.01, window(1, &device)).unwrap().loss;
    Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want)).unwrap();
}

#[test]
fn replay_and_recomputation_change_no_bit() {
    in_fresh_process(concat!(module_path!(), "::replay_and_recomputation_change_no_bit"), || {
        for (name, device) in devices() {
            let model = model(&device).with_precision(if name == "cuda" {
                Precision::Bf16
            } else {
                Precision::Input
            });
            let train = |config: TrainerConfig| {
                let (mut trainer, mut losses) = (config.init(model.clone()).unwrap(), Vec::new());
                // A cache that is carried on grows, so no graph can hold it.
                for index in 0..10 {
                    let step = trainer.step(0.01, window(index, &device).continuing(index >= 4)).unwrap();
                    let replays = config.replay && name != "cpu" && (2..4).contains(&index);
                    assert_eq!(step.replayed, replays, "step {index} on {name}");
                    losses.push(Array::from_tensor(step.loss));
                }
                (losses, weights(&trainer.into_model()))
            };
            let want = train(trainer().with_replay(false));
            for recompute in [false, true] {
                assert!(
                    train(trainer().with_recompute(recompute)) == want,
                    "on {name}, with recompute = {recompute}"
                );
            }
        }
        String::new()
    });
}

#[test]
fn validation_starts_each_window_of_a_text_afresh() {
    let texts = ["It is a truth universally", "acknowledged, that"];
    let (model, corpus) =
        (model(&Device::flex()).valid(), Corpus::from_texts("text", &texts, &Tokenizer::bytes()).unwrap());
    // Five full windows.
    let loader = LoaderConfig::new(1, 9).in_order(&corpus).unwrap();
    let loss = |steps: std::ops::Range<u64>| {
        validate(&model, steps.map(|step| loader.read(step, 0..1))).unwrap().loss
    };
    let (together, apart) = (loss(0..5), (0..5).map(|step| loss(step..step + 1)).sum::<f64>() / 5.0);
    assert!((together - apart).abs() < 1e-9, "{together} is not {apart}");
}

#[test]
fn validation_reads_a_prompt_whole_whatever_the_window() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("answers.jsonl");
    std::fs::write(&path, r#"{"prompt": "It is a truth universally", "answer": " acknowledged"}"#).unwrap();
    let corpus =
        CorpusConfig::new([path]).with_cache(folder.path().join("cache")).open(&Tokenizer::bytes()).unwrap();
    let model = model(&Device::flex());
    let [whole, windows, tokens] = [64, 7, 1].map(|context| {
        let loader = LoaderConfig::new(1, context).in_order(&corpus).unwrap();
        validate(&model, (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..1))).unwrap().loss
    });
    assert!(
        (windows - whole).abs() < 1e-5 && (tokens - whole).abs() < 1e-5,
        "{whole}, {windows} and {tokens}"
    );
}
