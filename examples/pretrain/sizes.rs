//! The shape of a step, and the length of the run.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use burn::tensor::Device;
use burn_recurrent::{
    data::{Corpus, Mixture},
    device,
    models::LanguageModelConfig,
    run::{Fit, Footprint, Recipe},
    train::Ranks,
};
use indicatif::HumanBytes;

use super::{
    command::Command,
    console::{self, memory::ensure_room},
    corpus::Data,
    flags::Flags,
};

/// Far past what any GPU holds, and small enough for the host to make the batch and be told so.
const MAX_TOKENS_PER_BATCH: usize = 1 << 23;
const MAX_TOKENS_PER_STEP: usize = 1 << 28;
const MAX_STEPS: usize = 1_000_000_000;
const MAX_LAYERS: usize = 1024;
const MAX_SAMPLE_BYTES: usize = 1 << 24;
/// The shortest context that fine-tuning chooses for records.
const MIN_RECORD_CONTEXT: usize = 256;
/// A longer record needs a flag, since memory may not suffice.
const MAX_RECORD_CONTEXT: usize = 8192;
const FINE_TUNING_EPOCHS: f64 = 3.0;
const FEWEST_VALIDATIONS: usize = 5;
/// What a CUDA context and its compiled kernels take of a card.
const DRIVER_BYTES: u64 = 1 << 30;

/// A fine-tuning recipe with a context that holds most records, if the data has any. A resumed run keeps its own.
pub fn fitted(mut recipe: Recipe, command: &Command, data: &Data) -> Recipe {
    let most = max_context(&command.flags);
    let skips_long = command.flags.skip_bad_records == Some(true) && command.flags.carry.is_none();
    let suiting = |corpus: &Corpus| match corpus.usual_record().zip(corpus.longest_record()) {
        None => recipe.context,
        // That record can only span the windows of --carry, which should then be as long as they may be.
        Some((_, longest)) if longest > most as u64 && !skips_long => most,
        Some((usual, _)) => (usual as usize).next_multiple_of(64).max(MIN_RECORD_CONTEXT).min(most),
    };
    let saved = command.saved.as_ref().map(|saved| saved.dims()[1]);
    recipe.context = saved.or(data.corpora().map(suiting).max()).unwrap_or(recipe.context);
    recipe
}

/// The longest record that may have a row of its own.
pub fn max_context(flags: &Flags) -> usize {
    let usual = if flags.init_from.is_some() { MAX_RECORD_CONTEXT } else { 0 };
    flags.max_context.or(flags.context).map_or(usual, NonZeroUsize::get)
}

/// The longest record, if it is past the context and so lengthens its batch.
pub fn longest_row(flags: &Flags, recipe: &Recipe, data: &Data) -> Result<Option<usize>> {
    let longest = data.corpora().filter_map(Corpus::longest_record).max().unwrap_or(0) as usize;
    let longest =
        if flags.skip_bad_records == Some(true) { longest.min(max_context(flags)) } else { longest };
    if longest <= recipe.context || longest > max_context(flags) {
        return Ok(None);
    }
    ensure!(
        recipe.batch_size.saturating_mul(longest) <= MAX_TOKENS_PER_BATCH,
        "--batch-size times the longest record's {longest} tokens needs to be at most {MAX_TOKENS_PER_BATCH}"
    );
    Ok(Some(longest))
}

pub struct Fitting {
    pub fit: Fit,
    /// Why that is not the usual way, if it is not.
    pub reason: Option<String>,
    /// Whether the step recomputes to save memory, or takes more than half of it.
    pub is_tight: bool,
}

/// The batch, the recomputation and the sharding that fit the device, as far as the flags leave them open.
pub fn fit(
    flags: &Flags,
    footprint: &Footprint,
    dims @ [rows, _]: [usize; 2],
    device: &Device,
) -> Result<Fitting> {
    let is_cpu = device.clone().without_autodiff() == Device::flex();
    let given = flags.memory.unwrap_or(1.0);
    ensure!(given > 0.0 && given.is_finite(), "--memory is {given}, but needs to be positive and finite");
    let found = if is_cpu { console::memory::installed() } else { device::memory(device) };
    let memory = flags.memory.map(|gib| (gib * f64::from(1 << 30)) as u64).or(found).unwrap_or(u64::MAX);
    let room = memory.saturating_sub(if device::memory(device).is_some() { DRIVER_BYTES } else { 0 });
    // Steps go on beside a checkpoint's snapshot.
    let room =
        room.saturating_sub(if is_cpu && flags.memory.is_none() { footprint.snapshot_bytes() } else { 0 });
    // Ranks on CPUs always shard the gradients.
    let shards = if is_cpu { Some(true) } else { flags.shard_gradients };
    let fit = footprint.with_shard_gradients(shards).fit(
        room,
        dims,
        flags.batch_size.map(NonZeroUsize::get),
        flags.recompute,
    );
    let [needed, memory] = [fit.bytes, memory].map(HumanBytes);
    if fit.bytes > room && (!is_cpu || flags.memory.is_some()) {
        console::warn(format!("a step may not fit: it needs up to {needed}, of {memory}"));
    }
    let changes = [
        (fit.batch_size < rows).then(|| format!("batches of {} rows in place of {rows}", fit.batch_size)),
        (fit.recompute && flags.recompute.is_none()).then(|| "recomputation".into()),
        (fit.shard_gradients && shards.is_none()).then(|| "sharded gradients".into()),
    ];
    let changes = Vec::from_iter(changes.into_iter().flatten()).join(", and ");
    let reason = (!changes.is_empty())
        .then(|| format!("{changes}, to fit {memory}. That trains the same, in about {needed}"));
    Ok(Fitting { fit, reason, is_tight: fit.recompute || fit.bytes > room / 2 })
}

/// Refuses sizes that the host's memory cannot hold. Each figure is a lower bound, in values of 4 bytes.
pub fn ensure_fit(
    flags: &Flags,
    (model, recompute): (&LanguageModelConfig, bool),
    batch_tokens: usize,
    step_tokens: usize,
    device: &Device,
) -> Result<()> {
    let is_cpu = device.clone().without_autodiff() == Device::flex();
    let all_learns = flags.init_from.is_none() && flags.train_only.is_none() && flags.freeze.is_none();
    // The weight, its gradient and the optimizer's state. A GPU's weights pass through the host when saved.
    let copies = match (is_cpu, flags.init_from.is_some()) {
        (true, false) if all_learns => 3.0,
        // Frozen weights may be in half precision.
        (true, true) => 0.5,
        (false, true) if flags.lora.is_some() => 0.0,
        _ => 1.0,
    };
    let weights = model.parameters()? as f64 * copies;
    ensure_room(4.0 * weights, "the model", "lower --width or --layers, or take a smaller --preset")?;

    // What each block keeps for its backward.
    let keeps_all = all_learns && !recompute;
    let copies = 4 * if keeps_all { model.blocks.len() + 1 } else { 1 };
    let activations = if is_cpu { batch_tokens as f64 * (model.width * copies) as f64 } else { 0.0 };
    // The inputs and the targets of the steps that are read ahead.
    let tokens = 16.0 * step_tokens as f64;
    ensure_room(
        4.0 * (weights + activations + tokens),
        "a step",
        "lower --batch-size, --context or --accumulate",
    )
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
    recipe.attention_every = flags.attention_every.map(NonZeroUsize::get);
    recipe.learning_rate = flags.learning_rate.unwrap_or(recipe.learning_rate);
    recipe.weight_decay = flags.weight_decay.unwrap_or(recipe.weight_decay);
    recipe.final_share = flags.final_share.unwrap_or(recipe.final_share);

    let (Recipe { layers, learning_rate: rate, .. }, bytes) = (&recipe, flags.sample_bytes.unwrap_or(0));
    let period = recipe.attention_every.unwrap_or(0);
    ensure!(
        period <= *layers,
        "--attention-every is {period}, but the model has only {layers} mixers: raise --layers"
    );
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

/// The recipe with the steps that --epochs takes, and for fine-tuning or a branch with validations to suit them.
pub fn timed(mut recipe: Recipe, flags: &Flags, loader: &Mixture, is_branch: bool) -> Result<Recipe> {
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
    ensure!(
        recipe.steps <= MAX_STEPS,
        "--steps or --epochs is too large: a run can have at most {MAX_STEPS} steps"
    );
    if (is_fine_tuning || is_branch) && flags.val_every.is_none() {
        recipe.interval = recipe.interval.min(recipe.steps.div_ceil(FEWEST_VALIDATIONS));
    }
    Ok(recipe)
}

/// Says why the ranks cannot take a step's `rows` in such batches, and what they could take.
fn uneven(rows: usize, batch_size: usize, ranks: Ranks) -> String {
    let count = ranks.count();
    match (1..batch_size).rfind(|size| rows.is_multiple_of(size * count)) {
        Some(size) => {
            let at_once = batch_size * count;
            format!(
                "{rows} rows of a step cannot be taken {at_once} at once: change --batch-size, for instance to {size}"
            )
        }
        None => format!(
            "{rows} rows of a step cannot be shared among {count} ranks: take a number of ranks that divides them"
        ),
    }
}

/// Without --accumulate, an earlier run or a preset that fixes the rows of a step takes as many batches as fill it.
pub fn rows_per_step(command: &Command, recipe: &Recipe, ranks: Ranks) -> Result<usize> {
    let flags = &command.flags;
    let &Recipe { batch_size, context, .. } = recipe;
    ensure!(
        batch_size.saturating_mul(context) <= MAX_TOKENS_PER_BATCH,
        "--batch-size times --context needs to be at most {MAX_TOKENS_PER_BATCH}"
    );
    let at_once = batch_size * ranks.count();
    if let Some(rows) = command.kept_rows {
        ensure!(rows.is_multiple_of(at_once), "the run's {}", uneven(rows, batch_size, ranks));
        return Ok(rows);
    }
    let whole = recipe.rows_per_step.unwrap_or(at_once);
    ensure!(
        flags.accumulate.is_some() || whole.is_multiple_of(at_once),
        "the preset's {}, or give --accumulate",
        uneven(whole, batch_size, ranks)
    );
    let filling = whole / at_once;
    let rows = at_once.saturating_mul(flags.accumulate.map_or(filling, NonZeroUsize::get));
    ensure!(
        rows.saturating_mul(context) <= MAX_TOKENS_PER_STEP,
        "--accumulate is too large: a step can have at most {MAX_TOKENS_PER_STEP} tokens"
    );
    Ok(rows)
}
