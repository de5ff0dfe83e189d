//! Trains or fine-tunes a language model, by default on Jane Austen's novels.
//!
//! ```text
//! cargo run --example pretrain -- --arch mamba2
//! cargo run --example pretrain -- --data books --out runs/books
//! cargo run --example pretrain -- --resume --out runs/books
//! cargo run --example pretrain -- --init-from runs/books --data answers.jsonl --lora 8
//! ```

pub mod corpus;
pub mod flags;
mod language;
mod sample;
pub mod settings;
mod sizes;
mod tuning;

use anyhow::Result;
use burn_recurrent::{
    device,
    run::{Ending, with_memory_advice},
    train::{Batch, Ranks, validate},
};

use self::{corpus::Data, flags::Command, settings::Settings};

/// glibc hands a step's freed tensors back to the system, and faulting them in again costs a sixth
/// of a step on the CPU.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MEMORY_ADVICE: &str = "lower --batch-size. To train the same, raise --accumulate by the same factor, unless a \
                             preset from 125m up is choosing it. Or add --recompute, or lower --context, or take a \
                             smaller --preset";

#[cfg(not(test))]
fn main() -> Result<std::process::ExitCode> {
    pretrain(clap::Parser::parse()).map(Into::into)
}

/// Returns the exit status.
pub fn pretrain(command: Command) -> Result<u8> {
    let ranks = Ranks::join()?;
    let ending = with_memory_advice(MEMORY_ADVICE, || train(command.completed()?, ranks))?;
    ranks.leave();
    Ok(if let Some(Ending::Signal(number)) = ending { 128 + number } else { 0 })
}

fn train(command: Command, ranks: Ranks) -> Result<Option<Ending>> {
    let device = device::open(command.flags.device.unwrap_or_default())?.autodiff();
    let data = Data::open(&command)?;
    let mut settings = Settings::new(&command, &data, &device, ranks)?;
    let (mut run, mut trainer) = settings.open_run(&command, &data, &device)?;
    let mut batches = settings.training.prefetch(run.steps_taken() as u64, settings.own_rows.clone());

    while let Some(step) = run.next_step(&trainer)? {
        let batches = batches.next().into_iter().flatten().map(|rows| match settings.recipe.windows {
            1 => Batch::from_rows(&rows, &device).stateless(),
            _ => Batch::from_rows(&rows, &device),
        });
        run.record(trainer.step_over(run.learning_rate(), batches)?)?;

        let is_last = step == settings.recipe.steps;
        if is_last || step.is_multiple_of(settings.recipe.interval) {
            let windows =
                if is_last { settings.held_out.steps_per_epoch() } else { settings.interim_windows };
            let rows =
                (0..windows).map(|window| settings.held_out.read(window, 0..settings.recipe.batch_size));
            run.evaluate(|| validate(&trainer.model(), rows))?;
        }
    }

    if run.ending() != Some(Ending::Finished) {
        run.say(&format!(
            "stopped  after step {}: go on with --resume and the same --out",
            run.steps_taken()
        ));
    } else if ranks.index() == 0 {
        let text = sample::sample(&trainer.into_model(), data.training.tokenizer(), &command.flags)?;
        text.into_iter().for_each(|text| run.say(&format!("\n{text}")));
    }
    Ok(run.ending())
}
