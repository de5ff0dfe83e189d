//! `--time`. `scripts/time_generation.py` measures transformers on the same prompts.

use std::{fs, io::Write, time::Instant};

use anyhow::{Result, ensure};
use burn::module::Module;
use burn_recurrent::{
    device,
    generation::{GenerationConfig, Prompt},
    models::LanguageModel,
};
use serde_json::{Value, json};

use super::Command;

/// Enough to compile every kernel and to fill the memory pools, with prompts up to this long.
const WARM_UP_PROMPT: usize = 4096;
const WARM_UP_TOKENS: usize = 4;

pub fn report(command: &Command, out: &mut impl Write) -> Result<()> {
    ensure!(command.max_tokens > 1, "--time needs --max-tokens to be at least 2");
    let (model, batch) = (command.model.load()?, command.samples.get());
    super::sizes::ensure_fit(command, &model)?;
    for length in &command.time {
        measure(&model, batch, length.get().min(WARM_UP_PROMPT), WARM_UP_TOKENS)?;
        writeln!(out, "{}", measure(&model, batch, length.get(), command.max_tokens)?)?;
    }
    Ok(())
}

fn measure(model: &LanguageModel, batch: usize, length: usize, tokens: usize) -> Result<Value> {
    let token = |row, place| ((place * 7919 + row) % model.config().vocabulary) as u32;
    let prompts =
        (0..batch).map(|row| Prompt::new(Vec::from_iter((0..length).map(|place| token(row, place)))));
    let (prompts, began) = (Vec::from_iter(prompts), Instant::now());
    let generator =
        GenerationConfig::new(tokens).with_temperature(0.0).with_replay(true).start(model, prompts)?;
    let (mut ends, mut resident) = (Vec::new(), None);
    for token in generator {
        if token?.sequence == 0 {
            ends.push(began.elapsed().as_secs_f64() * 1e3);
            // Before the last token, after which the state is gone.
            resident = if ends.len() == tokens - 1 { resident_mib() } else { resident };
        }
    }
    let mut steps = Vec::from_iter(ends.windows(2).map(|pair| pair[1] - pair[0]));
    steps.sort_by(f64::total_cmp);
    let (step, rounded) = (steps[steps.len() / 2], |value: f64| (value * 1e3).round() / 1e3);
    Ok(json!({
        "device": device::name(&model.devices()[0]),
        "precision": model.config().precision,
        "batch": batch,
        "prompt_tokens": length,
        "prompt_ms": rounded(ends[0]),
        "step_ms": rounded(step),
        "tokens_per_s": rounded(batch as f64 * 1e3 / step),
        "resident_mib": resident,
    }))
}

/// Only Linux says.
fn resident_mib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? / 1024)
}
