//! Trains or fine-tunes a language model, by default on Jane Austen's novels.
//!
//! ```text
//! cargo run --example pretrain -- --arch mamba2
//! cargo run --example pretrain -- --data books --out runs/books
//! cargo run --example pretrain -- --resume --out runs/books
//! cargo run --example pretrain -- --init-from runs/books --data answers.jsonl --lora 8
//! cargo run --example pretrain -- --branch-from runs/books --data books poems --mix 1 3
//! ```

mod banner;
mod branch;
pub mod command;
#[path = "../shared/console.rs"]
pub mod console;
pub mod corpus;
pub mod flags;
mod language;
mod learnt;
mod model;
#[path = "../shared/precision.rs"]
mod precision;
mod sample;
pub mod settings;
mod sizes;
mod sources;
#[path = "../shared/tasks.rs"]
mod tasks;
mod tuning;
mod validation;

use std::{
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use burn::tensor::Device;
use burn_recurrent::{
    data::DataError,
    device,
    run::{Ending, Recipe, RunError, with_memory_advice},
    train::{Batch, Ranks},
};

use self::{
    command::Command,
    corpus::Data,
    flags::{FLAGS_FILE, Flags},
    settings::Settings,
};

const MEMORY_ADVICE: &str = "say how much is free with --memory, or lower --batch-size. To train the same, raise --accumulate by \
                             the same factor, unless a preset from 125m up is choosing it. Or add --recompute or --replay false, or lower \
                             --context, or take a smaller --preset";

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(pretrain)
}

/// Returns the exit status.
pub fn pretrain(command: Command) -> Result<u8> {
    let ranks = Ranks::join()?;
    let command = command.completed()?;
    let ending = open_and_train(&command, ranks).map_err(|error| with_resume_advice(error, &command))?;
    ranks.leave();
    Ok(if let Some(Ending::Signal(number)) = ending { 128 + number } else { 0 })
}

fn open_and_train(command: &Command, ranks: Ranks) -> Result<Option<Ending>> {
    let device = device::open(command.flags.device.unwrap_or_default())?.autodiff();
    // NCCL's kernels call through pointers, so the driver may not know how much stack they need.
    if ranks.count() == 1 {
        device::release_spare_stacks(&device);
    }
    // Errors about data quote the user's own words, which must not be taken for the GPU's.
    let data = Data::open(command)?;
    with_memory_advice(MEMORY_ADVICE, || train(command, data, device, ranks))
}

fn train(command: &Command, data: Data, device: Device, ranks: Ranks) -> Result<Option<Ending>> {
    let mut settings = Settings::new(command, &data, &device, ranks)?;
    let (mut run, mut trainer) = settings.open_run(command, &device)?;
    let banner = banner::lines(command, &data, &settings, (&run, &trainer), &device)?;
    if ranks.index() == 0 {
        print(&banner.join("\n"))?;
    }
    let mut batches = settings.training.prefetch(run.steps_taken() as u64, settings.own_rows.clone());

    if run.steps_taken() == 0 {
        run.evaluate(|| settings.validator.run(trainer.borrow_model(), false))?;
    }
    while let Some(step) = run.next_step(&trainer)? {
        let batches = batches.next().into_iter().flatten().map(|rows| match settings.recipe.windows {
            1 => Batch::from_rows(&rows, &device).stateless(),
            _ => Batch::from_rows(&rows, &device),
        });
        run.record(trainer.step_over(run.learning_rate(), batches)?)?;

        let is_last = step == settings.recipe.steps;
        if is_last || step.is_multiple_of(settings.recipe.interval) {
            if settings.is_memory_tight {
                trainer.release_graph();
            }
            run.evaluate(|| settings.validator.run(trainer.borrow_model(), is_last))?;
        }
    }

    trainer.release_graph();
    let (step, &Recipe { steps, interval, .. }) = (run.steps_taken(), &settings.recipe);
    if run.ending() == Some(Ending::Stopped) && !step.is_multiple_of(interval) && ranks.index() == 0 {
        // Only printed, so that a run's metrics do not depend on where it was stopped.
        let figures = settings.validator.run(trainer.borrow_model(), false)?;
        run.say(&format!("step {step}/{steps}  {figures}"));
    }
    if run.ending() != Some(Ending::Finished) {
        run.say(&format!(
            "stopped  after step {}: go on with --resume and the same --out",
            run.steps_taken()
        ));
    } else if ranks.index() == 0 {
        // The run is saved, and a template may refuse the sample's lone message.
        let text = sample::sample(&trainer.into_model(), &data, run.folder(), &command.flags);
        let text =
            text.inspect_err(|error| console::warn(format!("there is no sample: {error:#}"))).ok().flatten();
        text.into_iter().try_for_each(|text| print(&format!("\n{text}")))?;
    }
    Ok(run.ending())
}

/// The results are in the run's folder, so a reader that has had enough, as `head` does, is no failure.
fn print(text: &str) -> Result<()> {
    match writeln!(console::Stdout::escaping(true), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Says how to go on with a run that cannot resume as it is.
fn with_resume_advice(error: anyhow::Error, command: &Command) -> anyhow::Error {
    let Some((out, saved)) = command.out.as_ref().zip(command.saved.as_ref()) else { return error };
    let has_other_tokens = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(RunError::Differs { differences, .. }), _)
            if differences.iter().all(|phrase| phrase.starts_with("`schedule")) =>
        {
            return anyhow!("{error}. To change the schedule, add --new-schedule");
        }
        (Some(RunError::Differs { differences, .. }), _)
            if differences.iter().all(|phrase| phrase.contains(branch::ROW_SHARES)) =>
        {
            return anyhow!(
                "{error}. To go on with another --mix, use --branch-from {} and a new --out, in place of --resume",
                out.display()
            );
        }
        (Some(RunError::Differs { has_other_tokens: true, .. }), _) => {
            match earlier_order(out, &command.flags) {
                Some(order) => {
                    return anyhow!(
                        "--data is in another order than the run in {} had: {order}",
                        out.display()
                    );
                }
                None => true,
            }
        }
        (_, Some(DataError::Io { path, error: cause, .. })) if cause.kind() == ErrorKind::NotFound => {
            let advice = match command.flags.source {
                Some(_) => "give --config again, with the new paths in its [[source]] tables",
                None => "give that flag again, with all its paths in their old order",
            };
            return anyhow!("{error:#}\n\nIf {} has moved, keep --resume and {advice}", path.display());
        }
        // An earlier release may have read what this one refuses.
        (_, Some(DataError::Invalid { .. } | DataError::Unusable { .. })) => true,
        _ => false,
    };
    if !has_other_tokens {
        return error;
    }
    let (rate, muon) = (saved.schedule().peak, if saved.has_muon() { " --optimizer muon" } else { "" });
    anyhow!(
        "{error:#}\n\nTo go on from the run's newest weights on other tokens, name the --data and another --out, \
         with --init-from {} --learning-rate {rate}{muon}{} in place of --resume",
        out.display(),
        tuning::as_typed(&command.flags)
    )
}

/// The run's own --data, if the flags name the same files in another order, in whatever folders.
fn earlier_order(out: &Path, flags: &Flags) -> Option<String> {
    let names = |paths: &[PathBuf]| {
        Vec::from_iter(paths.iter().map(|path| path.file_name().unwrap_or_default().display().to_string()))
    };
    let (before, now) = (names(&Flags::read(&out.join(FLAGS_FILE)).ok()?.data?), names(flags.data.as_ref()?));
    let [mut one, mut other] = [before.clone(), now.clone()];
    one.sort();
    other.sort();
    (before != now && one == other).then(|| before.join(", "))
}
