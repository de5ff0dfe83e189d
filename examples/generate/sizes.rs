//! Refuses a batch that no machine, or not this one, can hold.

use anyhow::{Result, ensure};
use burn_recurrent::models::LanguageModel;

use super::{Command, console::memory::ensure_room};

const MAX_SEQUENCES: usize = 1 << 16;
/// Of all the made-up prompts of a batch.
const MAX_TIMED_TOKENS: usize = 1 << 28;

pub fn check(command: &Command) -> Result<()> {
    let sequences = sequences(command);
    ensure!(sequences <= MAX_SEQUENCES, "the prompts times --samples need to be at most {MAX_SEQUENCES}");
    ensure!(
        command.time.iter().all(|length| length.get().saturating_mul(sequences) <= MAX_TIMED_TOKENS),
        "--time times --samples needs to be at most {MAX_TIMED_TOKENS}"
    );
    Ok(())
}

/// The host holds each sequence's logits in f32, twice while it joins them.
pub fn ensure_fit(command: &Command, model: &LanguageModel) -> Result<()> {
    let bytes = 8.0 * sequences(command) as f64 * model.config().vocabulary as f64;
    ensure_room(bytes, "the batch", "give fewer prompts or --samples")
}

fn sequences(command: &Command) -> usize {
    (command.prompt.len() + command.prompt_file.len()).max(1).saturating_mul(command.samples.get())
}
