//! The shape of a step, and the length of the run.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use burn_recurrent::{
    data::{Corpus, Loader},
    run::Recipe,
    train::Ranks,
};

use super::flags::Flags;

/// Far past what any GPU holds, and small enough for the host to make the batch and be told so.
const MAX_TOKENS_PER_BATCH: usize = 1 << 23;
const MAX_TOKENS_PER_STEP: usize = 1 << 28;
const MAX_LAYERS: usize = 1024;
const MAX_SAMPLE_BYTES: usize = 1 << 24;
/// The contexts that fine-tuning chooses by itself. A record past these needs a flag, since memory may not suffice.
const RECORD_CONTEXTS: [usize; 2] = [256, 8192];
const FINE_TUNING_EPOCHS: f64 = 3.0;
const FINE_TUNING_VALIDATIONS: usize = 5;

/// A fine-tuning recipe with a context that holds the longest record, if the corpus has records.
pub fn fitted(mut recipe: Recipe, corpus: &Corpus) -> Recipe {
    let ([least, most], longest) = (RECORD_CONTEXTS, corpus.longest_record());
    recipe.context =
        longest.map_or(recipe.context, |longest| (longest as usize).next_multiple_of(64).clamp(least, most));
    recipe
}

/// The recipe with what the flags change in it.
pub fn overridden(mut recipe: Recipe, flags: &Flags) -> Result<Recipe> {
    for (flag, size) in [
        (flags.steps, &mut recipe.steps),
        (flags.batch_size, &mut recipe.batch_size),
        (flags.context, &mut recipe.context),
        (flags.carry, &mut recipe.windows),
        (flags.width, &mut recipe.width),
        (flags.layers, &mut recipe.layers),
        (flags.val_every, &mut recipe.interval),
    ] {
        *size = flag.map_or(*size, NonZeroUsize::get);
    }
    recipe.head_size = flags.head_size.map(NonZeroUsize::get).or(recipe.head_size);
    recipe.learning_rate = flags.learning_rate.unwrap_or(recipe.learning_rate);
    recipe.weight_decay = flags.weight_decay.unwrap_or(recipe.weight_decay);
    recipe.final_share = flags.final_share.unwrap_or(recipe.final_share);

    let (Recipe { layers, learning_rate: rate, .. }, bytes) = (&recipe, flags.sample_bytes.unwrap_or(0));
    ensure!(*layers <= MAX_LAYERS, "--layers is {layers}, but needs to be at most {MAX_LAYERS}");
    ensure!(
        *rate > 0.0 && rate.is_finite(),
        "--learning-rate is {rate}, but needs to be positive and finite"
    );
    ensure!(
        bytes <= MAX_SAMPLE_BYTES,
        "--sample-bytes is {bytes}, but needs to be at most {MAX_SAMPLE_BYTES}"
    );
    Ok(recipe)
}

/// The recipe with the steps that --epochs takes, and for fine-tuning with validations to suit them.
pub fn timed(mut recipe: Recipe, flags: &Flags, loader: &Loader) -> Result<Recipe> {
    ensure!(flags.steps.is_none() || flags.epochs.is_none(), "--steps and --epochs cannot be used together");
    let is_fine_tuning = flags.init_from.is_some();
    if let Some(epochs) =
        flags.epochs.or((is_fine_tuning && flags.steps.is_none()).then_some(FINE_TUNING_EPOCHS))
    {
        ensure!(
            epochs > 0.0 && epochs.is_finite(),
            "--epochs is {epochs}, but needs to be positive and finite"
        );
        recipe.steps = (epochs * loader.steps_per_epoch() as f64).ceil() as usize;
    }
    if is_fine_tuning && flags.val_every.is_none() {
        recipe.interval = recipe.interval.min(recipe.steps.div_ceil(FINE_TUNING_VALIDATIONS));
    }
    Ok(recipe)
}

/// Without --accumulate, a preset that fixes the rows of a step takes as many batches as fill it.
pub fn rows_per_step(flags: &Flags, recipe: &Recipe, ranks: Ranks) -> Result<usize> {
    let &Recipe { batch_size, context, .. } = recipe;
    ensure!(
        batch_size.saturating_mul(context) <= MAX_TOKENS_PER_BATCH,
        "--batch-size times --context needs to be at most {MAX_TOKENS_PER_BATCH}"
    );
    let at_once = batch_size * ranks.count();
    let whole = recipe.rows_per_step.unwrap_or(at_once);
    ensure!(
        flags.accumulate.is_some() || whole.is_multiple_of(at_once),
        "the ranks take {at_once} rows at once, which do not divide the preset's {whole}: change --batch-size, or give --accumulate"
    );
    let filling = whole / at_once;
    let rows = at_once.saturating_mul(flags.accumulate.map_or(filling, NonZeroUsize::get));
    ensure!(
        rows.saturating_mul(context) <= MAX_TOKENS_PER_STEP,
        "--accumulate is too large: a step can have at most {MAX_TOKENS_PER_STEP} tokens"
    );
    Ok(rows)
}
