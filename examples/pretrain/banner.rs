//! What a run says of itself before its first step.

use std::path::Path;

use anyhow::Result;
use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    blocks::Precision,
    data::Share,
    device,
    models::{BlockConfig, LanguageModelConfig},
    run::{Recipe, Run, SavedRun},
    train::{Schedule, Trainer, Tuning},
};

use super::{
    command::Command,
    corpus::{Data, Part},
    flags::Optimizer,
    settings::Settings,
    tuning::tuning,
};

const MAX_SOURCE_LINES: usize = 40;

pub fn lines(
    command: &Command,
    data: &Data,
    settings: &Settings,
    (run, trainer): (&Run, &Trainer),
    device: &Device,
) -> Result<Vec<String>> {
    let (flags, model, schedule) = (&command.flags, trainer.borrow_model(), &settings.schedule);
    let Recipe { architecture, batch_size, context, steps, weight_decay, .. } = settings.recipe;
    let mut plans = model.plans(&Tensor::zeros([batch_size, context], device), None)?;
    plans.dedup();
    let plans: Vec<_> = plans.iter().map(ToString::to_string).collect();
    let precision = match model.config().precision {
        Precision::Bf16 if device.supports_dtype(DType::BF16) => "bf16",
        Precision::Bf16 => "f32, with half-precision products on the matrix units",
        _ => "f32",
    };
    let attention = attention(model.config());
    let mut lines = vec![
        format!("device   {}", device::name(device)),
        format!("kernels  {}, in {precision}", plans.join(", ")),
        format!("model    {architecture}{attention}, {} parameters", model.config().parameters()?),
    ];
    lines.extend(flags.init_from.as_deref().map(origin));
    if let Some(parent) = SavedRun::open(run.folder()).ok().as_ref().and_then(SavedRun::parent) {
        lines.push(format!(
            "parent   {}, after {} tokens, with its optimizer's state",
            parent.checkpoint, parent.tokens
        ));
    }
    let tuning = tuning(flags)?;
    if flags.init_from.is_some() || tuning != Tuning::default() {
        lines.push(format!("tuning   {tuning}: {} parameters", trainer.trainable_parameters()));
    }

    let passes = settings.training.epochs(steps as u64).into_iter().zip(settings.training.skipped_epochs());
    for (part, (epochs, passes)) in data.parts.iter().zip(passes) {
        if data.parts.len() > 1 {
            lines.push(format!(
                "source   {}: {:.1}% of the tokens, read {epochs:.2} times",
                part.name,
                100.0 * part.share
            ));
        }
        lines.push(format!("data     {}", part.training.summary()));
        if part.skipped > 0 {
            let skipped = part.skipped;
            lines.push(format!("         from where earlier stages left it, after {skipped} tokens: they read it {passes:.2} times"));
        }
        lines.push(match &part.held_out {
            Some(held_out) => format!("held out {}", held_out.summary()),
            None => "held out nothing, since an earlier stage or another source learns its text".into(),
        });
        if data.parts.len() == 1 {
            lines.extend(sources(part));
        }
    }
    lines.extend(data.held_out.iter().map(|corpus| format!("val-data {}", corpus.summary())));
    for (name, questions) in &settings.validator.tasks {
        lines.push(format!("task     {name}: {} questions, as in {}", questions.count(), questions.layout()));
    }

    let (ranks, batches) = (settings.ranks.count(), settings.own_rows.len());
    let (rows, folder) = (ranks * batches * batch_size, run.folder().display());
    lines.push(format!("run      {steps} steps of {rows} x {context} tokens, in {folder}"));
    if rows > batch_size {
        lines.push(format!("         ranks x batches x rows = {ranks} x {batches} x {batch_size}"));
    }
    lines.extend(settings.fit.iter().map(|reason| format!("memory   {reason}")));
    if let Some(longest) = settings.longest_row {
        lines
            .push(format!("         a longer record makes its batch longer, up to {batch_size} x {longest}"));
    }
    let optimizer = optimizer(flags.optimizer == Some(Optimizer::Muon));
    lines.push(format!("update   {optimizer}, with a weight decay of {weight_decay}"));
    lines.push(format!("schedule {}", course(schedule)));
    if command.resume {
        let (taken, rate) = (run.steps_taken(), run.learning_rate());
        lines.push(format!("resumed  after step {taken}, at a learning rate of {rate:.2e}"));
        if rate != schedule.learning_rate(taken + 1) {
            lines.push("         which moves from the old schedule to the new one by degrees".into());
        }
    }
    Ok(lines)
}

/// How many of the model's mixers have attention, if any has.
fn attention(model: &LanguageModelConfig) -> String {
    use BlockConfig::{GatedAttention, ParallelHybrid, SelfAttention};

    let attends =
        |block: &&BlockConfig| matches!(block, GatedAttention(_) | SelfAttention(_) | ParallelHybrid(_));
    let mixers = Recipe::fine_tuning(model, &Tuning::default()).layers;
    match model.blocks.iter().filter(attends).count() {
        0 => String::new(),
        count => format!(" with attention in {count} of {mixers} mixers"),
    }
}

/// A run's optimizer and rate do not carry over to one that starts from its weights.
fn origin(source: &Path) -> String {
    let settings = SavedRun::open(source).map(|saved| {
        let (optimizer, peak) = (optimizer(saved.has_muon()), saved.schedule().peak);
        format!(", a run that had {optimizer} and a peak learning rate of {peak:.2e}")
    });
    format!("from     {}{}", source.display(), settings.unwrap_or_default())
}

/// Both parts of each source, if one of several was split.
fn sources(data: &Part) -> Vec<String> {
    let Some(held_out) = &data.held_out else { return Vec::new() };
    let (learnt, held) = (data.training.sources(), held_out.sources());
    if held_out.summary().places.is_none() || learnt.len() == 1 {
        return Vec::new();
    }
    let line = |(learnt, held): (&Share, &Share)| {
        format!("         {}: {learnt} learnt, {held} held out", learnt.name)
    };
    let mut lines = Vec::from_iter(learnt.iter().zip(&held).take(MAX_SOURCE_LINES).map(line));
    if learnt.len() > MAX_SOURCE_LINES {
        lines.push(format!("         and {} more", learnt.len() - MAX_SOURCE_LINES));
    }
    lines
}

fn optimizer(has_muon: bool) -> &'static str {
    if has_muon { "Muon and AdamW" } else { "AdamW" }
}

fn course(schedule: &Schedule) -> String {
    let &Schedule { decay, peak, warm_up_steps, steps, .. } = schedule;
    let last = schedule.learning_rate(steps);
    if warm_up_steps > steps {
        return format!(
            "a warm-up to step {warm_up_steps}, so the run ends at a learning rate of {last:.2e}, short of {peak:.2e}"
        );
    }
    let start = if warm_up_steps == 0 {
        "at the start".into()
    } else {
        format!("after a warm-up to step {warm_up_steps}")
    };
    format!("{decay}: a learning rate of {peak:.2e} {start}, and {last:.2e} at the end")
}
