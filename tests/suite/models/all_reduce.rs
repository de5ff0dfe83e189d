//! The way that several ranks take, in one process: a backward in stages, buckets, tickets and sums.

use std::collections::BTreeMap;

use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::{GatedMlpConfig, Precision, Rwkv7ChannelMixConfig},
    models::{Architecture, LanguageModel, LanguageModelConfig},
    train::{Batch, ClippedAdamWConfig, MuonConfig, TrainerConfig, Tuning},
};

use super::{hybrid, tokens, with_random_weights};
use crate::{
    blocks::harness::{refused, weights},
    support::{Array, Logs, Tolerance, devices, in_fresh_process_with},
};

const VARIABLE: &str = "BURN_RECURRENT_SUM";
const TIME: usize = 6;

/// The bits of each step's figures and of the last weights, by name.
type Results = BTreeMap<String, Vec<u64>>;

/// A large epsilon keeps each update in proportion to its gradient.
fn config() -> TrainerConfig {
    TrainerConfig::new(ClippedAdamWConfig::new().with_epsilon(1e-2))
}

/// Batch `index` ignores `index % 5` targets, so that neighbours weigh differently.
fn batch(index: usize, device: &Device) -> Batch {
    let id = |place: usize| ((index + 2) * place % 11) as i32;
    let targets = (0..2 * TIME).map(|place| if place < index % 5 { -1 } else { id(place + 1) });
    Batch::new(tokens(2, (0..2 * TIME).map(id), device), tokens(2, targets, device)).stateless()
}

/// With three batches a step, a graph is recorded when the buckets already hold two.
fn train(config: TrainerConfig, model: &LanguageModel, device: &Device) -> Results {
    let has_ring = config.shard_gradients && std::env::var(VARIABLE).is_ok_and(|backend| !backend.is_empty());
    let replays = config.replay && !has_ring && *device != Device::flex();
    let (mut trainer, mut steps) = (config.init(model.clone()).unwrap(), Vec::new());
    let batches = |first: usize, count: usize| (first..first + count).map(|index| batch(index, device));
    steps.push(trainer.step_over(0.05, batches(0, 3)).unwrap());
    steps.push(trainer.step_over(0.05, batches(3, 1)).unwrap());
    // A token outside the vocabulary gives NaN, which must not stay in a bucket.
    let poison = Batch::new(tokens(2, [99; 2 * TIME], device), tokens(2, [1; 2 * TIME], device)).stateless();
    assert!(!trainer.step(0.05, poison).unwrap().gradient_norm.into_scalar::<f32>().is_finite());
    steps.push(trainer.step_over(0.05, batches(4, 2)).unwrap());
    assert!(steps.iter().all(|step| step.replayed == replays));
    if *device != Device::flex() {
        refused(trainer.step_over(0.05, [batch(6, device), batch(7, &Device::flex())]), &["is on"]);
    }
    steps.push(trainer.step_over(0.05, batches(8, 2)).unwrap());

    // Read only now, so that a later step could have spoiled them.
    let figures = steps.into_iter().flat_map(|step| [step.loss, step.gradient_norm]).map(Array::from_tensor);
    let figures = figures.enumerate().map(|(index, array)| (format!("figure {index}"), array));
    let arrays = figures.chain(weights(&trainer.into_model()));
    arrays.map(|(name, array)| (name, array.values.into_iter().map(f64::to_bits).collect())).collect()
}

fn train_every_way(name: &str, device: &Device) -> Results {
    // Rows of 12 are padded on CUDA. A software adapter is slow to compile the recurrences.
    let mlp = GatedMlpConfig::new(12).with_hidden_width(Some(200));
    let blocks = vec![mlp.clone().into(), Rwkv7ChannelMixConfig::new(12).into(), mlp.into()];
    let mlps = LanguageModelConfig::new(Architecture::GatedDelta, 11, 12, blocks);
    let shape = if name == "cpu" { hybrid(11, 8) } else { mlps.clone() };
    let random = |shape| with_random_weights(&shape, &device.clone().autodiff(), DType::F32);
    let model = |is_tied| random(shape.clone().with_tied_head(is_tied));

    let tied = train(config(), &model(true), device);
    let (eager, backend) =
        (train(config().with_replay(false), &model(true), device), std::env::var(VARIABLE));
    let changed = Vec::from_iter(tied.keys().filter(|&key| eager[key] != tied[key]));
    assert!(eager == tied, "without replay on {name}, by {backend:?}: {changed:?}");
    assert!(
        train(config().with_recompute(true), &model(true), device) == tied,
        "with recomputation on {name}"
    );
    let tuned = |tuning: Tuning| train(config(), &tuning.apply(model(false), 0).unwrap(), device);
    let sharded = train(config().with_shard_gradients(true), &model(true), device);
    let mut cases = vec![
        ("tied", tied),
        ("sharded", sharded),
        ("lora", tuned(Tuning::lora(2, 4.0).with_only(["blocks.2"]))),
    ];
    if name == "cpu" {
        cases.push(("head", tuned(Tuning::weights().with_only(["head"]))));
    }
    // Under Muon's full-size updates, the hybrid turns a mere reordering of its batches into errors over 1e-4.
    cases.push(("muon", train(config().with_muon(Some(MuonConfig::new())), &random(mlps), device)));
    let label = |(case, results): (&'static str, Results)| {
        results.into_iter().map(move |(key, bits)| (format!("{name}, {case}: {key}"), bits))
    };
    cases.into_iter().flat_map(label).collect()
}

/// What `work` gives in a fresh process with the variable at `backend`.
fn by(backend: &str, test: &str, work: fn() -> Results) -> Option<Results> {
    let answer =
        in_fresh_process_with(test, &[(VARIABLE, backend)], || serde_json::to_string(&work()).unwrap())?;
    Some(serde_json::from_str(&answer).unwrap())
}

#[test]
fn buckets_train_as_a_process_alone_does() {
    let test = concat!(module_path!(), "::buckets_train_as_a_process_alone_does");
    let work = || devices().into_iter().flat_map(|(name, device)| train_every_way(name, &device)).collect();
    let Some(got) = by("mpi", test, work) else { return };
    let want = by("", test, work).unwrap();
    assert!(got.keys().eq(want.keys()));
    let array = |bits: &Vec<u64>| {
        let mut array = Array::full(&[bits.len()], 0.0);
        array.values = bits.iter().copied().map(f64::from_bits).collect();
        array
    };
    for (key, want) in &want {
        Tolerance::F32
            .check(&array(&got[key]), &array(want))
            .unwrap_or_else(|error| panic!("{key}: {error:?}"));
    }
}

#[test]
fn an_unknown_backend_is_refused() {
    in_fresh_process_with(
        concat!(module_path!(), "::an_unknown_backend_is_refused"),
        &[(VARIABLE, "gloo")],
        || {
            let model = hybrid(11, 8).init_with_seed(0, &Device::flex().autodiff());
            refused(config().init(model), &["`BURN_RECURRENT_SUM` is \"gloo\"", "mpi or nccl"]);
            String::new()
        },
    );
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn nccl_changes_no_bit_and_starts_before_the_backward_ends() {
    let test = concat!(module_path!(), "::nccl_changes_no_bit_and_starts_before_the_backward_ends");
    let work = || {
        let Some((name, device)) = devices().into_iter().find(|(name, _)| *name == "cuda") else {
            return Results::new();
        };
        let (results, logs) = (train_every_way(name, &device), Logs::capture());
        // Its backward takes tens of milliseconds.
        let model =
            LanguageModelConfig::preset(Architecture::GatedDelta, 32, 768, 8).with_precision(Precision::Bf16);
        let mut trainer = config().init(model.init_with_seed(0, &device.clone().autodiff())).unwrap();
        let ids = tokens(8, (0..8 * 2048).map(|place| place % 32), &device);
        for index in 0..5 {
            let step = trainer.step(1e-3, Batch::new(ids.clone(), ids.clone()).stateless()).unwrap();
            assert_eq!(step.replayed, index >= 2, "{:?}", logs.take_warnings());
            let report = logs.take_containing("sums began before the backward ended").pop().unwrap();
            assert_eq!(
                !report.starts_with("0 "),
                std::env::var(VARIABLE).unwrap() == "nccl",
                "step {index}: {report}"
            );
        }
        results
    };
    let Some(got) = by("nccl", test, work) else { return };
    assert!(got == by("mpi", test, work).unwrap());
}
