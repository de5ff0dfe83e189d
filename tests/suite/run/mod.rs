//! Training runs: in a loop of the tests' own, and through the `pretrain` example.

mod attention;
mod background_saves;
mod branches;
mod chat;
#[cfg(target_os = "linux")]
mod console;
mod damage;
mod data_flags;
mod flags;
mod folder;
mod formats;
mod hybrids;
#[cfg(unix)]
mod interruptions;
mod lora_checkpoints;
mod memory;
mod mixtures;
#[cfg(feature = "mpi")]
mod nccl;
mod process;
#[cfg(feature = "mpi")]
mod ranks;
mod reports;
mod resume;
mod schedules;
#[cfg(feature = "mpi")]
mod sharded_gradients;
mod sources;
mod start_and_stop;
mod task;
mod tuning;

#[path = "../../../examples/pretrain/main.rs"]
mod example;

use std::{collections::BTreeMap, fs, path::Path};

use burn::{
    module::Module,
    tensor::{Device, Tensor},
};
use burn_recurrent::{
    data::{Corpus, LoaderConfig, Tokenizer},
    models::{Architecture, LanguageModelConfig},
    run::{Ending, Run, RunConfig, RunError},
    train::{Batch, Schedule, Trainer, TrainerConfig},
};
use serde_json::Value;

const DIMS: [usize; 2] = [4, 8];

fn cpu() -> Device {
    Device::flex().autodiff()
}

/// Short documents, so that many windows hold a boundary.
fn texts() -> Vec<String> {
    (0..200).map(|number| format!("{number} squared is {}.", number * number)).collect()
}

fn corpus() -> Corpus {
    let texts = texts();
    Corpus::from_texts("squares", &Vec::from_iter(texts.iter().map(String::as_str)), &Tokenizer::bytes())
        .unwrap()
}

fn model(architecture: Architecture) -> LanguageModelConfig {
    LanguageModelConfig::preset(architecture, 256, 4, 1).with_head_size(4)
}

fn config_of(model: LanguageModelConfig, trainer: TrainerConfig, steps: usize) -> RunConfig {
    let schedule = Schedule::new(2e-2, steps).with_warm_up_steps(2);
    RunConfig::new(model, trainer, schedule, DIMS)
        .with_corpus("data", &corpus())
        .with_save_every(2)
        .with_quiet(true)
}

/// Mamba2, saved at every second step.
fn config(steps: usize) -> RunConfig {
    config_of(model(Architecture::Mamba2), TrainerConfig::recipe(Architecture::Mamba2), steps)
}

/// Trains to the run's end on steps of this many batches, whose state is carried for five steps.
fn train(opened: Result<(Run, Trainer), RunError>, batches: usize) -> Result<Ending, RunError> {
    train_on(&corpus(), opened, batches, |_, batch| batch)
}

/// `change` is given each batch and its step.
fn train_on(
    corpus: &Corpus,
    opened: Result<(Run, Trainer), RunError>,
    batches: usize,
    change: impl Fn(usize, Batch) -> Batch,
) -> Result<Ending, RunError> {
    let (mut run, mut trainer) = opened?;
    let loader = LoaderConfig::new(DIMS[0], DIMS[1]).with_windows(5).shuffled(corpus).unwrap();
    let (device, rows) = (trainer.model().devices().remove(0), DIMS[0] / batches);
    while let Some(step) = run.next_step(&trainer)? {
        let read = |index: usize| loader.read(step as u64 - 1, index * rows..(index + 1) * rows);
        let batches = (0..batches).map(|index| change(step, Batch::from_rows(&read(index), &device)));
        run.record(trainer.step_over(run.learning_rate(), batches)?)?;
    }
    Ok(run.ending().unwrap())
}

/// Rows of a token outside the vocabulary, which gives NaN.
fn poison(rows: usize, device: &Device) -> Batch {
    let [inputs, targets] = [999, 0].map(|id| Tensor::full([rows, DIMS[1]], id, device));
    Batch::new(inputs, targets).continuing_rows(&vec![true; rows])
}

/// The lines of `metrics.jsonl` from step 1 on, without their timing.
fn metrics(folder: &Path) -> Vec<Value> {
    let untimed = |mut line: Value| {
        assert!(line.as_object_mut().unwrap().remove("tokens_per_s").unwrap().as_f64().unwrap() > 0.0);
        line
    };
    all_metrics(folder).into_iter().filter(|line| line["step"] != 0).map(untimed).collect()
}

fn all_metrics(folder: &Path) -> Vec<Value> {
    let text = fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The figures of this name, each with its step.
fn series(folder: &Path, name: &str) -> Vec<(u64, f64)> {
    let point = |line: &Value| line["step"].as_u64().zip(line[name].as_f64());
    all_metrics(folder).iter().filter_map(point).collect()
}

fn names(folder: &Path) -> Vec<String> {
    let entries =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = entries.collect();
    names.sort();
    names
}

/// Every file in and below the folder, by its path from there.
fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let under = |name: String| match folder.join(&name) {
        path if path.is_dir() => {
            files(&path).into_iter().map(|(rest, bytes)| (format!("{name}/{rest}"), bytes)).collect()
        }
        path => vec![(name, fs::read(path).unwrap())],
    };
    names(folder).into_iter().flat_map(under).collect()
}

fn copy(from: &Path) -> tempfile::TempDir {
    let to = tempfile::tempdir().unwrap();
    for (name, bytes) in files(from) {
        fs::create_dir_all(to.path().join(&name).parent().unwrap()).unwrap();
        fs::write(to.path().join(name), bytes).unwrap();
    }
    to
}

/// Two finished runs have the same metrics, model and last checkpoint, bit for bit.
#[track_caller]
fn assert_same(got: &Path, want: &Path) {
    assert_eq!(metrics(got), metrics(want));
    let last = format!("checkpoints/step-{:08}", metrics(want).len());
    let weights = if want.join(&last).join("base.json").exists() { "adapters" } else { "model" };
    let parts = [weights, "optimizer", "carried"].map(|name| format!("{last}/{name}.safetensors"));
    for name in parts.iter().map(String::as_str).chain(["model.safetensors", "config.json"]) {
        assert!(fs::read(got.join(name)).unwrap() == fs::read(want.join(name)).unwrap(), "{name} differs");
    }
}

/// Two runs have the same lines, to within this share of each figure.
#[track_caller]
fn assert_close(got: &Path, want: &Path, tolerance: f64) {
    let (got, want) = (metrics(got), metrics(want));
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(&want) {
        for (name, figure) in want.as_object().unwrap() {
            let is_near = |(ours, theirs): (f64, f64)| (ours - theirs).abs() <= tolerance * theirs;
            let is_close = got[name].as_f64().zip(figure.as_f64()).map_or(got[name] == *figure, is_near);
            assert!(is_close, "{got} is not {want}");
        }
    }
}
