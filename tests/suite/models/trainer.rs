//! The ways to run a step, which must agree.

use burn::{
    module::{Module, ParamGroup},
    tensor::{DType, Device},
};
use burn_recurrent::{
    Documents,
    blocks::{GatedMlpConfig, Precision, Rwkv7ChannelMixConfig},
    models::{Architecture, LanguageModel, LanguageModelConfig, ModelState},
    train::{Batch, ClippedAdamWConfig, CrossEntropy, TrainerConfig},
};

use super::{
    hybrid, tokens,
    training::{TIME, window},
    with_random_weights,
};
use crate::{
    blocks::harness::{refused, weights},
    ops::compilation::needs,
    support::{Array, COMPILES_WGSL, Logs, Report, Tolerance, devices, in_fresh_process},
};

/// A large epsilon keeps each update in proportion to its gradient.
fn config() -> TrainerConfig {
    TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2)).with_logit_penalty(1e-2)
}

#[test]
fn a_step_is_the_forward_the_loss_and_the_update() {
    let (device, mut report) = (Device::flex().autodiff(), Report::default());
    let documents = Documents::from_padded_lengths(&[6, 2], 6).unwrap();
    let ids = |first: i32, pad| {
        tokens(2, (0..12).map(|place| if place < 8 { (first + place) % 10 } else { pad }), &device)
    };
    for (dtype, frozen) in
        [(DType::F32, "blocks.1."), (DType::F32, "embedding"), (DType::F32, "head"), (DType::F64, "none")]
    {
        let start = with_random_weights(&hybrid(10, 8), &device, dtype)
            .freeze_group(ParamGroup::from_predicate(frozen));
        let (mut model, mut optimizer, mut state) =
            (start.clone(), config().optimizer.init().unwrap(), None::<ModelState>);
        let mut trainers =
            [false, true].map(|recompute| config().with_recompute(recompute).init(start.clone()).unwrap());
        for (first, continues) in (0..).zip([false, true, false, true]) {
            let (logits, end) = model.forward_packed(ids(first, 0), &documents, state.filter(|_| continues));
            let loss = CrossEntropy::new().with_logit_penalty(1e-2).mean(logits, ids(first + 1, -1)).unwrap();
            let norm = optimizer.step(0.05, &mut model, loss.backward()).unwrap();
            state = Some(end.detach());
            for trainer in &mut trainers {
                // What lies in the padding does not count.
                let batch = Batch::new(ids(first, 99), ids(first + 1, 3)).with_documents(&documents);
                let step = trainer.step(0.05, batch.continuing(continues)).unwrap();
                for (got, want) in [(step.loss, loss.clone()), (step.gradient_norm, norm.clone())] {
                    Tolerance::F32.check(&Array::from_tensor(got), &Array::from_tensor(want)).unwrap();
                }
            }
        }
        for trainer in trainers {
            report.compare(frozen, "cpu", &weights(&trainer.into_model()), &weights(&model), |_| {
                Tolerance::F32
            });
        }
    }
}

/// Each step's batch, and whether a GPU should replay it.
fn batches(device: &Device) -> Vec<(Batch, bool)> {
    let padded = Documents::from_padded_lengths(&[TIME, 5], TIME).unwrap();
    let batch = |index| window(index, device);
    vec![
        (batch(0), false),
        (batch(1), false),
        (batch(2), true),
        // That graph reads no state, and the next one waits longer.
        (batch(3).continuing(true), false),
        (batch(4).continuing(true), true),
        (batch(5), true),
        (batch(6).continuing(true), true),
        (batch(7).continuing(true).with_documents(&padded), false),
    ]
}

/// Returns every loss and norm, and the weights midway and at the end.
fn train(config: TrainerConfig, model: &LanguageModel, device: &Device) -> impl PartialEq + use<> {
    let can_replay = config.replay && *device != Device::flex();
    let (mut trainer, mut steps, mut midway) = (config.init(model.clone()).unwrap(), Vec::new(), None);
    for (index, (batch, replays)) in batches(device).into_iter().enumerate() {
        if index == 5 {
            midway = Some(trainer.model());
            refused(trainer.step(f64::NAN, batch.clone()), &["`learning_rate` is NaN"]);
        }
        steps.push(trainer.step(1e-2 / (1.0 + index as f64), batch).unwrap());
        assert_eq!(steps[index].replayed, replays && can_replay, "whether step {index} was replayed");
    }
    // Read only now, so that a later step could have spoiled them.
    let figures = steps.into_iter().flat_map(|step| [step.loss, step.gradient_norm]).map(Array::from_tensor);
    (Vec::from_iter(figures), weights(&midway.unwrap()), weights(&trainer.into_model()))
}

#[test]
fn replay_and_recomputation_change_no_bit_and_no_clone() {
    in_fresh_process(
        concat!(module_path!(), "::replay_and_recomputation_change_no_bit_and_no_clone"),
        || {
            let logs = Logs::capture();
            for (name, device) in devices() {
                let precision = if name == "cuda" { Precision::Bf16 } else { Precision::Input };
                let model = hybrid(32, 64).with_tied_head(true).with_precision(precision);
                let model = with_random_weights(&model, &device.clone().autodiff(), DType::F32);
                let (start, want) = (weights(&model), train(config().with_replay(false), &model, &device));
                for recompute in [false, true] {
                    let got = train(config().with_recompute(recompute), &model, &device);
                    assert!(got == want, "on {name}, with recompute = {recompute}");
                }
                assert!(weights(&model) == start, "the trainer changed its model's clone on {name}");
                if name == "wgpu" && COMPILES_WGSL {
                    check_baseline(&logs.take_compilations());
                }
            }
            String::new()
        },
    );
}

#[test]
fn packed_documents_replay_between_other_forwards() {
    let test = concat!(module_path!(), "::packed_documents_replay_between_other_forwards");
    in_fresh_process(test, || {
        let documents = Documents::from_padded_lengths(&[TIME, 5], TIME).unwrap();
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let precision = if name == "cuda" { Precision::Bf16 } else { Precision::Input };
            let model =
                hybrid(32, 64).with_precision(precision).init_with_seed(0, &device.clone().autodiff());
            let train = |replay| {
                let mut trainer = config().with_replay(replay).init(model.clone()).unwrap();
                for index in 0..5 {
                    let step = trainer.step(1e-2, window(index, &device).with_documents(&documents)).unwrap();
                    assert_eq!(step.replayed, replay && index >= 2, "step {index} on {name}");
                    // This takes whatever memory the graph has wrongly let go of.
                    trainer.model().valid().forward(tokens(2, [1; 2 * TIME], &device), None).0.into_data();
                }
                weights(&trainer.into_model())
            };
            assert!(train(true) == train(false), "on {name}");
        }
        String::new()
    });
}

#[test]
fn a_released_graph_frees_memory_and_is_recorded_again() {
    let test = concat!(module_path!(), "::a_released_graph_frees_memory_and_is_recorded_again");
    in_fresh_process(test, || {
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let shift = Rwkv7ChannelMixConfig::new(8).into();
            let model = LanguageModelConfig::new(Architecture::GatedDelta, 32, 8, vec![shift]);
            let model = with_random_weights(&model, &device.clone().autodiff(), DType::F32);
            let in_use = || device.sync().map(|()| device.memory_pool_usage().unwrap().bytes_in_use).unwrap();
            let train = |releases| {
                let mut trainer = config().init(model.clone()).unwrap();
                for index in 0..7 {
                    let step = trainer.step(1e-2, window(index, &device).continuing(true)).unwrap();
                    assert_eq!(step.replayed, index >= 2, "step {index} on {name}");
                    if releases && index == 4 {
                        let held = in_use();
                        trainer.release_graph();
                        assert!(in_use() < held, "{held} bytes stay in use on {name}");
                    }
                }
                weights(&trainer.into_model())
            };
            assert!(train(true) == train(false), "on {name}");
        }
        String::new()
    });
}

#[test]
fn a_rare_other_batch_does_not_put_off_replays() {
    in_fresh_process(concat!(module_path!(), "::a_rare_other_batch_does_not_put_off_replays"), || {
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let mlp = LanguageModelConfig::new(
                Architecture::GatedDelta,
                32,
                8,
                vec![GatedMlpConfig::new(8).into()],
            );
            let mut trainer = config().init(mlp.init_with_seed(0, &device.clone().autodiff())).unwrap();
            for index in 0..60 {
                let short = || Batch::new(tokens(1, [1, 2], &device), tokens(1, [2, 3], &device));
                let batch = if index % 20 == 19 { short() } else { window(index, &device) };
                let replayed = trainer.step(1e-2, batch).unwrap().replayed;
                assert_eq!(replayed, (2..19).contains(&(index % 20)), "step {index} on {name}");
            }
        }
        String::new()
    });
}

#[test]
fn a_refused_step_keeps_the_state_of_a_replayed_one() {
    in_fresh_process(concat!(module_path!(), "::a_refused_step_keeps_the_state_of_a_replayed_one"), || {
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
            let shift = Rwkv7ChannelMixConfig::new(8).into();
            let model = LanguageModelConfig::new(Architecture::GatedDelta, 32, 8, vec![shift]);
            let model = with_random_weights(&model, &device.clone().autodiff(), DType::F32);
            let train = |is_troubled| {
                let mut trainer = config().init(model.clone()).unwrap();
                for index in 0..5 {
                    if index == 4 && is_troubled {
                        let batches = [window(9, &device), window(9, &Device::flex()).stateless()];
                        refused(trainer.step_over(1e-2, batches), &["is on"]);
                    }
                    trainer.step(1e-2, window(index, &device).continuing(true)).unwrap();
                }
                weights(&trainer.into_model())
            };
            assert!(train(true) == train(false), "on {name}");
        }
        String::new()
    });
}

/// The training kernels that size their launches themselves.
fn check_baseline(shaders: &[String]) {
    for kernel in ["cross_entropy", "sum_squares", "find_factors", "update_bucket"] {
        let shader = shaders.iter().find(|shader| shader.contains(&format!("fn {kernel}"))).expect(kernel);
        let needs @ (buffers, threads, shared_bytes) = needs(shader);
        assert!(buffers <= 8 && threads <= 256 && shared_bytes <= 16 << 10, "{kernel} needs {needs:?}");
    }
}

#[test]
fn misuse_is_named_and_changes_nothing() {
    let device = Device::flex().autodiff();
    let (model, recipe) =
        (hybrid(10, 8).init_with_seed(0, &device), TrainerConfig::recipe(Architecture::Rwkv7));
    refused(recipe.init(model.valid()), &["no trainable parameter", "autodiff"]);
    refused(recipe.clone().with_logit_penalty(-1.0).init(model.clone()), &["`logit_penalty` is -1"]);

    let batch =
        |rows, target_rows| Batch::new(tokens(rows, 0..6, &device), tokens(target_rows, 1..7, &device));
    let [mut troubled, mut calm] = [(); 2].map(|()| recipe.init(model.clone()).unwrap());
    for _ in 0..2 {
        for trainer in [&mut troubled, &mut calm] {
            trainer.step(0.1, batch(2, 2).continuing(true)).unwrap();
        }
        refused(troubled.step(0.1, batch(2, 3)), &["`targets`", "[3, 2]", "[2, 3]"]);
        refused(troubled.step(0.1, batch(3, 3).continuing(true)), &["continue [3] sequences", "[2]"]);
        refused(
            troubled.step(0.1, batch(2, 2).with_documents(&Documents::from_lengths(&[6]).unwrap())),
            &["`documents`"],
        );
    }
    assert!(weights(&troubled.model()) == weights(&calm.model()));
}
