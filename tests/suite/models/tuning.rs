//! Frozen weights, LoRA, start states, and the loss of answers alone.

use std::fs;

use burn::{
    module::Module,
    tensor::{DType, Device, Int, Tensor},
};
use burn_recurrent::{
    Documents,
    blocks::{Precision, State},
    data::{CorpusConfig, LoaderConfig, Tokenizer},
    models::{Architecture, LanguageModel, LanguageModelConfig, ModelState},
    train::{Batch, ClippedAdamWConfig, CrossEntropy, MuonConfig, TrainerConfig, Tuning, validate},
};
use serde_json::json;

use super::{hybrid, tokens, training::window, with_random_weights};
use crate::{
    blocks::harness::{leaves, randomised, refused, set_weights, weights},
    support::{Array, Arrays, Random, Report, Tolerance, devices, gradient, in_fresh_process},
};

/// The time-mix blocks of [`hybrid`].
const TIME_MIXES: [usize; 2] = [1, 4];

/// A large epsilon keeps each update in proportion to its gradient.
fn config() -> TrainerConfig {
    TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2))
}

fn cpu() -> Device {
    Device::flex().autodiff()
}

fn small() -> LanguageModel {
    with_random_weights(&hybrid(32, 8), &cpu(), DType::F32)
}

fn learning(model: &LanguageModel) -> Vec<String> {
    let learns = |leaf| Tensor::<1>::from_dispatch(leaf).is_require_grad();
    leaves(model).into_iter().filter(|(_, leaf)| learns(leaf.clone())).map(|(name, _)| name).collect()
}

#[test]
fn a_tuning_thaws_what_an_earlier_one_froze() {
    for earlier in [Tuning::weights().with_only(["head"]), Tuning::lora(2, 4.0)] {
        let model = earlier.apply(small(), 0).unwrap().materialize();
        assert_eq!(learning(&Tuning::weights().apply(model, 0).unwrap()), learning(&small()));
    }
}

/// With random values in what the tuning adds, and a gradient for every weight.
fn tuned_at_random(tuning: Tuning) -> LanguageModel {
    let model = tuning.apply(small(), 0).unwrap();
    let mut values = randomised(&weights(&model), &mut Random::new(1));
    values.extend(weights(&small()));
    set_weights(model, &values, DType::F32)
}

fn text() -> Tensor<2, Int> {
    tokens(2, (0..12).map(|place| place * place % 31), &cpu())
}

/// The logits, and each weight's gradient of a loss on them.
fn differentiate(model: &LanguageModel, logits: Tensor<3>) -> (Array, Arrays) {
    let found = CrossEntropy::new().mean(logits.clone(), text() + 1).unwrap().backward();
    let of = |(name, leaf)| Some((name, Array::download(gradient(&leaf, &found)?)));
    (Array::from_tensor(logits), leaves(model).into_iter().filter_map(of).collect())
}

#[test]
fn patterns_match_whole_parts_of_names() {
    let model = LanguageModelConfig::preset(Architecture::Rwkv7, 8, 4, 6).with_head_size(4).init(&cpu());
    let chosen = |tuning: Tuning| tuning.apply(model.clone(), 0).map(|model| learning(&model).join(" "));
    for (only, frozen, want) in [
        (&["embedding"][..], &[][..], "embedding.weight"),
        (&["head", "final*.bias"], &[], "final_norm.bias head.weight"),
        (&["blocks.1"], &["pre_norm", "*_mix"], "blocks.1.block.key.weight blocks.1.block.value.weight"),
        (&["9-10.*.k*y_m*"], &[], "blocks.10.block.key_mix blocks.9.block.key_mix"),
        (&[], &["blocks", "*norm"], "embedding.weight head.weight"),
    ] {
        let tuning = Tuning::weights().with_only(only.iter().copied()).with_frozen(frozen.iter().copied());
        assert_eq!(chosen(tuning).unwrap(), want);
    }
    let adapted =
        chosen(Tuning::lora(2, 4.0).with_only(["blocks.2"]).with_frozen(["key", "value", "output"]));
    assert_eq!(
        adapted.unwrap(),
        "blocks.2.block.receptance.weight.lora.down blocks.2.block.receptance.weight.lora.up"
    );
    assert_eq!(chosen(Tuning::start_states().with_frozen(["0-8"])).unwrap(), "blocks.10.start_state");

    for pattern in ["embed", "blocks.12", "", "block.key.weight.weight", "head*head"] {
        let phrases = [&*format!("{pattern:?}"), "such as embedding.weight"];
        refused(chosen(Tuning::weights().with_frozen(["head", pattern])), &phrases);
    }
    refused(chosen(Tuning::lora(2, 4.0).with_only(["head"])), &["`only` has \"head\"", "projections"]);
    refused(chosen(Tuning::weights().with_frozen(["*"])), &["leaves none of the weights"]);
    refused(chosen(Tuning::lora(5, 4.0)), &["`rank` is 5", "which is 4"]);
    refused(chosen(Tuning::lora(2, f64::NAN)), &["`alpha` is NaN"]);
    let mamba = LanguageModelConfig::preset(Architecture::Mamba2, 8, 32, 1).init(&cpu());
    refused(Tuning::start_states().apply(mamba, 0), &["no RWKV-7 block"]);
    let adapted = Tuning::lora(2, 4.0).apply(model, 0).unwrap();
    refused(config().with_muon(Some(MuonConfig::new())).init(adapted), &["no projection that learns"]);
}

#[test]
fn what_is_frozen_gets_no_gradient_and_keeps_its_bits() {
    let whole = small();
    let (start, plain) = (weights(&whole), differentiate(&whole, whole.forward(text(), None).0));
    for tuning in [
        Tuning::weights().with_only(["blocks.3-4"]).with_frozen(["*_mix"]),
        Tuning::weights().with_only(["head"]),
        Tuning::lora(2, 4.0),
        Tuning::start_states(),
    ] {
        let model = tuning.apply(small(), 0).unwrap();
        let (learning, (logits, gradients)) =
            (learning(&model), differentiate(&model, model.forward(text(), None).0));
        Tolerance::Ulps(0).check(&logits, &plain.0).unwrap();
        assert_eq!(Vec::from_iter(gradients.keys().cloned()), learning, "{tuning}");
        for (name, gradient) in gradients.iter().filter(|(name, _)| start.contains_key(*name)) {
            Tolerance::F32.check(gradient, &plain.1[name]).unwrap();
        }

        let (before, mut trainer) = (weights(&model), config().init(model).unwrap());
        (0..3).for_each(|index| drop(trainer.step(0.1, window(index, &cpu())).unwrap()));
        let changed =
            weights(&trainer.into_model()).into_iter().filter(|(name, values)| *values != before[name]);
        assert_eq!(Vec::from_iter(changed.map(|(name, _)| name)), learning, "{tuning}");
    }
}

#[test]
fn an_adapter_is_its_merged_matrix_with_the_chain_rule() {
    let product = |left: &Array, right: &Array| {
        let inner = |at: &[usize]| {
            (0..right.shape[0]).map(|k| left.at(&[at[0], k]) * right.at(&[k, at[1]])).sum::<f64>()
        };
        Array::from_fn(&[left.shape[0], right.shape[1]], |at| 1.5 * inner(at))
    };
    let transposed =
        |matrix: &Array| Array::from_fn(&[matrix.shape[1], matrix.shape[0]], |at| matrix.at(&[at[1], at[0]]));
    let (model, mut report) = (tuned_at_random(Tuning::lora(2, 3.0)), Report::default());
    let (all, mut merged) = (weights(&model), weights(&small()));
    let adapted = Vec::from_iter(all.keys().filter_map(|name| name.strip_suffix(".lora.up")));
    let factors = |name: &str| ["down", "up"].map(|part| format!("{name}.lora.{part}"));
    assert_eq!(adapted.len(), 2 + 4 + 3 + 3 + 4 + 2);
    for &name in &adapted {
        let [down, up] = factors(name);
        merged.insert(
            name.into(),
            all[name].zip(&product(&all[&down], &all[&up]), |base, change| base + change),
        );
    }
    report.compare("merged", "cpu", &weights(&model.clone().materialize()), &merged, |_| Tolerance::F32);

    let plain = set_weights(small(), &merged, DType::F32);
    let [(logits, got), (plain_logits, mut want)] =
        [model, plain].map(|model| differentiate(&model, model.forward(text(), None).0));
    Tolerance::F32.check(&logits, &plain_logits).unwrap();
    for &name in &adapted {
        let ([down, up], whole) = (factors(name), want[name].clone());
        want.insert(down.clone(), product(&whole, &transposed(&all[&up])));
        want.insert(up, product(&transposed(&all[&down]), &whole));
    }
    report.compare("gradients", "cpu", &got, &want, |_| Tolerance::F32);
}

#[test]
fn every_document_and_every_reset_starts_from_the_tuned_states() {
    let (model, plain) = (tuned_at_random(Tuning::start_states()), small());
    let resets = Vec::from_iter((0..12).map(|place| [2, 7, 11].contains(&place)));
    let documents = Documents::from_reset_mask(&resets, [2, 6]).unwrap();
    let (logits, gradients) = differentiate(&model, model.forward_packed(text(), &documents, None).0);

    // The plain model, given a copy of the states for each document.
    let name = |block| format!("blocks.{block}.start_state");
    let copies = TIME_MIXES.map(|block| {
        let state = &weights(&model)[&name(block)];
        Array::from_fn(&[5, 1, 8, 8], |at| state.at(&at[1..]))
            .to_tensor::<4>(&cpu(), DType::F32)
            .require_grad()
    });
    let mut states = vec![State::default(); 6];
    for (block, copies) in TIME_MIXES.into_iter().zip(&copies) {
        states[block] = State::default().with_recurrent(copies.clone());
    }
    let (want, _) = plain.forward_packed(text(), &documents, Some(ModelState::new(states)));
    Tolerance::F32.check(&logits, &Array::from_tensor(want.clone())).unwrap();
    let found = CrossEntropy::new().mean(want, text() + 1).unwrap().backward();
    for (block, copies) in TIME_MIXES.into_iter().zip(copies) {
        let want = copies.grad(&found).unwrap().sum_dim(0).squeeze_dim::<3>(0);
        Tolerance::F32.check(&gradients[&name(block)], &Array::from_tensor(want)).unwrap();
    }

    // A row that goes on keeps its own state.
    let half = |first| text().narrow(1, first, 3);
    let (_, state) = model.forward(half(0), None);
    let (got, _) = model.forward(half(3), Some(state.reset(&[false, true]).unwrap()));
    let (whole, fresh) = (model.forward(text(), None).0, model.forward(half(3), None).0);
    let want = Tensor::cat(vec![whole.narrow(0, 0, 1).narrow(1, 3, 3), fresh.narrow(0, 1, 1)], 0);
    Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want)).unwrap();
    let (_, narrow) = model.forward(half(0).narrow(0, 0, 1), None);
    refused(model.try_forward(half(3), None, Some(narrow)), &["`state.", "has shape [1, "]);
}

#[test]
fn every_device_tunes_as_the_cpu_does_with_and_without_replay_and_recomputation() {
    let name = "::every_device_tunes_as_the_cpu_does_with_and_without_replay_and_recomputation";
    in_fresh_process(&[module_path!(), name].concat(), || {
        let mut report = Report::default();
        for tuning in [
            Tuning::lora(4, 8.0).with_frozen(["blocks.2"]),
            Tuning::start_states(),
            Tuning::weights().with_only(["blocks.3-5"]),
            Tuning::weights().with_only(["head"]),
        ] {
            let train = |config: TrainerConfig, precision, device: &Device| {
                let model = hybrid(32, 32).with_precision(precision);
                let model = with_random_weights(&model, &device.clone().autodiff(), DType::F32);
                let mut trainer = config.init(tuning.apply(model, 0).unwrap()).unwrap();
                for index in 0..6 {
                    let batch = window(index, device).continuing_rows(&[index != 4, index % 2 == 1]);
                    let step = trainer.step(0.02, batch).unwrap();
                    assert_eq!(step.replayed, config.replay && index >= 2 && *device != Device::flex());
                }
                weights(&trainer.into_model().materialize())
            };
            let want = train(config(), Precision::Input, &Device::flex());
            for (name, device) in devices() {
                let in_bf16 = (name == "cuda").then_some((Precision::Bf16, Tolerance::Rms(0.1)));
                for (precision, tolerance) in
                    [(Precision::Input, Tolerance::OfLargest(1e-3))].into_iter().chain(in_bf16)
                {
                    let eager = train(config().with_replay(false), precision, &device);
                    report.compare(&tuning, name, &eager, &want, |_| tolerance);
                    for recompute in [false, true] {
                        let is_same = train(config().with_recompute(recompute), precision, &device) == eager;
                        let case = format!("{tuning} in {precision:?}, with recompute = {recompute}");
                        report.verify(case, name, || is_same.then_some(()).ok_or("the bits differ".into()));
                    }
                }
            }
        }
        String::new()
    });
}

#[test]
fn the_loss_is_the_mean_over_all_answers_however_they_are_packed() {
    let pairs =
        [("a long question?", "no"), ("b", "a longer answer"), ("", "c"), ("de", ""), ("fgh", "ijkl")];
    let folder = tempfile::tempdir().unwrap();
    let lines = pairs.map(|(prompt, answer)| json!({"prompt": prompt, "answer": answer}).to_string());
    fs::write(folder.path().join("a.jsonl"), lines.join("\n")).unwrap();
    let corpus = CorpusConfig::new([folder.path().join("a.jsonl")]).with_cache(folder.path().join("cache"));
    let corpus = corpus.open(&Tokenizer::bytes()).unwrap();
    let model =
        Tuning::start_states().apply(with_random_weights(&hybrid(256, 8), &cpu(), DType::F32), 0).unwrap();
    let model = set_weights(model.clone(), &randomised(&weights(&model), &mut Random::new(2)), DType::F32);

    // Each record alone.
    let (mut nats, mut count) = (0.0, 0);
    for (prompt, answer) in pairs {
        let ids = Vec::from_iter([255].into_iter().chain(prompt.bytes()).chain(answer.bytes()).chain([255]));
        let logits =
            Array::from_tensor(model.forward(tokens(1, ids.iter().map(|&id| id.into()), &cpu()), None).0);
        for place in prompt.len()..ids.len() - 1 {
            let total: f64 = (0..256).map(|id| logits.at(&[0, place, id]).exp()).sum();
            (nats, count) = (nats + total.ln() - logits.at(&[0, place, ids[place + 1].into()]), count + 1);
        }
    }
    let is_mean = |loss: f64| (loss * f64::from(count) / nats - 1.0).abs() < 1e-5;

    let loader = LoaderConfig::new(3, 20).shuffled(&corpus).unwrap();
    assert_eq!(loader.steps_per_epoch(), 1);
    let [whole, split] = [vec![(0, 3)], vec![(0, 1), (1, 2), (2, 3)]].map(|parts| {
        let batches =
            parts.into_iter().map(|(first, end)| Batch::from_rows(&loader.read(0, first..end), &cpu()));
        let mut trainer = config().init(model.clone()).unwrap();
        assert!(is_mean(Array::from_tensor(trainer.step_over(0.1, batches).unwrap().loss).values[0]));
        weights(&trainer.into_model())
    });
    Report::default().compare("in three", "cpu", &split, &whole, |_| Tolerance::F32);

    for [rows, context] in [[1, 64], [2, 5], [7, 20]] {
        let loader = LoaderConfig::new(rows, context).in_order(&corpus).unwrap();
        let found =
            validate(&model, (0..loader.steps_per_epoch()).map(|step| loader.read(step, 0..rows))).unwrap();
        assert!(is_mean(found.loss) && found.bytes == 22, "{found:?} in {rows} x {context}");
    }
}

#[test]
fn a_deep_stack_recomputes_several_blocks_together_with_the_same_bits() {
    let deep = LanguageModelConfig::preset(Architecture::Rwkv7, 32, 64, 10);
    for tuning in [Tuning::weights(), Tuning::lora(4, 8.0), Tuning::weights().with_only(["blocks.3-16"])] {
        let device = Device::flex();
        let model = with_random_weights(&deep, &device.clone().autodiff(), DType::F32);
        let [plain, recomputed] = [false, true].map(|recompute| {
            let tuned = tuning.apply(model.clone(), 0).unwrap();
            let mut trainer = config().with_recompute(recompute).init(tuned).unwrap();
            for index in 0..2 {
                let step = trainer.step(0.02, window(index, &device).continuing(index > 0)).unwrap();
                assert!(step.gradient_norm.into_scalar::<f32>().is_normal());
            }
            weights(&trainer.into_model().materialize())
        });
        assert!(plain == recomputed, "{tuning}");
    }
}
