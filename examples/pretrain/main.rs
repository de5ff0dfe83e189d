//! Trains a byte-level language model, by default on Jane Austen's novels.
//!
//! ```text
//! cargo run --example pretrain -- --arch mamba2
//! ```

mod corpus;
mod evaluate;
mod report;
mod settings;
mod windows;

use std::{io, time::Instant};

use anyhow::{Result, ensure};
use burn::module::Module;
use burn_recurrent::{
    checkpoints, device,
    models::ModelState,
    train::{ClippedAdamWConfig, CrossEntropy},
};
use clap::Parser;

use crate::{
    corpus::Corpus,
    report::{Metrics, Report},
    settings::{Flags, Settings},
    windows::Windows,
};

/// glibc hands a step's freed tensors back to the system, and faulting them in again costs a sixth
/// of a step on the CPU.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Validations before the last one read this fraction of the held-out text.
const INTERIM_SHARE: f64 = 1.0 / 16.0;

fn main() -> Result<()> {
    let flags = Flags::parse();
    let device = device::open(flags.device)?.autodiff();
    let settings = Settings::new(&flags, &device)?;
    let corpus = Corpus::read(flags.data.as_deref(), flags.val_data.as_deref())?;
    let mut windows = Windows::new(&corpus.training, settings.dims, flags.seed)?;

    let mut model = settings.model.init_with_seed(flags.seed, &device);
    let mut optimizer = ClippedAdamWConfig::recipe(flags.arch).init()?;
    let cross_entropy = CrossEntropy::new();
    let mut report = Report::start(&flags, &settings, &corpus, &model, &device, io::stdout())?;

    let mut state: Option<ModelState> = None;
    for step in 1..=settings.steps {
        let start = Instant::now();
        let (window, continues) = windows.next();
        let (inputs, targets) = window.upload(&device);
        let (logits, end_state) = model.try_forward(inputs, None, state.filter(|_| continues))?;
        state = Some(end_state.detach());
        let loss = cross_entropy.mean(logits, targets)?;
        optimizer.step(settings.learning_rate(step), &mut model, loss.backward())?;

        let loss: f32 = loss.try_into_scalar()?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {step}: try a lower --learning-rate");
        let mut metrics = Metrics::new(step, loss, settings.dims, start.elapsed());
        if step == settings.steps || step.is_multiple_of(settings.val_every) {
            let share = if step == settings.steps { 1.0 } else { INTERIM_SHARE };
            metrics.validation =
                Some(evaluate::validate(&model.valid(), &corpus.held_out, settings.dims, share)?);
        }
        report.step(&metrics)?;
    }

    checkpoints::save(&model, report.folder())?;
    report.finish();
    if flags.sample_bytes > 0 {
        let sample = evaluate::sample(&model.valid(), &flags.prompt, flags.sample_bytes, flags.seed)?;
        report.say(format!("\n{sample}"));
    }
    Ok(())
}
