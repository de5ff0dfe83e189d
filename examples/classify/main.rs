//! Tells which of Jane Austen's six novels a paragraph is from. `model.rs` is a module of your own under the
//! crate's trainer: padded rows, two directions and mean pooling.
//!
//! ```text
//! cargo run --example classify
//! ```

#[path = "../shared/console.rs"]
mod console;
mod model;
mod paragraphs;

use std::{fmt, io::Write, path::PathBuf};

use anyhow::Result;
use burn::module::Module;
use burn_recurrent::{
    Error,
    device::{self, DeviceChoice},
    models::{Architecture, StackConfig},
    run::{Ending, RunConfig},
    train::{Ranks, Schedule, TrainerConfig},
};
use clap::Parser;
use rand::{SeedableRng, rngs::StdRng, seq::index::sample};
use serde::Serialize;

use self::{
    model::{Classifier, ClassifierConfig},
    paragraphs::{MOST_WORDS, NOVELS, Paragraph, VOCABULARY, batch},
};

const ROWS: usize = 32;
const EVALUATE_EVERY: usize = 100;

/// Trains a classifier of paragraphs, and reports its accuracy on held-out ones.
#[derive(Parser)]
#[command(name = "classify")]
pub struct Flags {
    /// The run's folder, which must hold no earlier run [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Go on with the run in --out, which must have the same --steps and --width
    #[arg(long, requires = "out")]
    resume: bool,
    /// auto, cpu, wgpu, cuda or rocm. A GPU may have an index, as in cuda:1
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Optimizer steps in all
    #[arg(long, value_name = "N", default_value_t = 300)]
    steps: usize,
    /// The width of each direction, which has heads of 8 channels
    #[arg(long, value_name = "N", default_value_t = 32)]
    width: usize,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(|flags| run(&flags, &mut console::Stdout::escaping(true)))
}

/// Returns the exit code.
pub fn run(flags: &Flags, output: &mut impl Write) -> Result<u8> {
    let (ranks, temporary) = (Ranks::join()?, tempfile::tempdir()?);
    let (device, [training, held_out]) = (device::open(flags.device)?.autodiff(), paragraphs::split());

    let stack = StackConfig::preset(Architecture::GatedDelta, flags.width, 1).with_head_size(8);
    let model = ClassifierConfig::new(VOCABULARY, NOVELS.len(), stack);
    let (trainer, schedule) =
        (TrainerConfig::recipe(Architecture::GatedDelta), Schedule::new(1e-2, flags.steps));
    let config = RunConfig::new(model, trainer, schedule, [ROWS, MOST_WORDS]).with_ranks(ranks);
    let (config, folder) = (config.with_signals(true), flags.out.as_deref().unwrap_or(temporary.path()));
    let (mut run, mut trainer) =
        if flags.resume { config.resume(folder, &device)? } else { config.start(folder, &device)? };

    while let Some(step) = run.next_step(&trainer)? {
        // The step alone chooses the rows, so a resumed run reads the same ones.
        let chosen = sample(&mut StdRng::seed_from_u64(step as u64), training.len(), ROWS).into_vec();
        let rows = Vec::from_iter(chosen[ranks.share(ROWS)].iter().map(|&index| &training[index]));
        run.record(trainer.step(run.learning_rate(), batch(&rows, &device)?)?)?;
        if step % EVALUATE_EVERY == 0 && step < flags.steps {
            run.evaluate(|| Accuracy::of(&trainer.model(), &held_out))?;
        }
    }
    if ranks.index() == 0 {
        writeln!(output, "{}", Accuracy::of(&trainer.into_model(), &held_out)?)?;
    }
    ranks.leave();
    Ok(if let Some(Ending::Signal(signal)) = run.ending() { 128 + signal } else { 0 })
}

#[derive(Serialize)]
struct Accuracy {
    val_accuracy: f64,
    /// That of always naming the novel with the most paragraphs.
    #[serde(skip)]
    baseline: f64,
    #[serde(skip)]
    paragraphs: usize,
}

impl Accuracy {
    fn of(model: &Classifier, paragraphs: &[Paragraph]) -> Result<Self, Error> {
        let (model, mut correct) = (model.valid(), 0);
        for rows in Vec::from_iter(paragraphs).chunks(ROWS) {
            let batch = batch(rows, &model.devices()[0])?;
            let guesses = model.logits(batch.words, &batch.documents)?.argmax(1).squeeze_dim(1);
            correct += guesses.equal(batch.novels).int().sum().into_scalar::<i32>();
        }
        let largest = paragraphs.chunk_by(|a, b| a.novel == b.novel).map(<[_]>::len).max().unwrap_or(0);
        let share = |count: f64| count / paragraphs.len() as f64;
        Ok(Self {
            val_accuracy: share(correct.into()),
            baseline: share(largest as f64),
            paragraphs: paragraphs.len(),
        })
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [accuracy, baseline] = [self.val_accuracy, self.baseline].map(|share| 100.0 * share);
        write!(
            f,
            "held-out accuracy {accuracy:.1}% on {} paragraphs (the most common novel: {baseline:.1}%)",
            self.paragraphs
        )
    }
}
