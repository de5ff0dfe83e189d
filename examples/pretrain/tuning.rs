//! The model that a run starts from, and what of it learns.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burn_recurrent::{
    checkpoints::{self, Adapter},
    data::Tokenizer,
    models::{LanguageModel, LanguageModelConfig},
    run::Recipe,
    train::Tuning,
};

use super::flags::{Flags, Targets};

pub fn tuning(flags: &Flags) -> Result<Tuning> {
    let tunes_state = flags.tune_state.unwrap_or(false);
    ensure!(flags.lora.is_some() || flags.lora_alpha.is_none(), "--lora-alpha needs --lora");
    ensure!(flags.lora.is_some() || flags.lora_targets.is_none(), "--lora-targets needs --lora");
    ensure!(flags.lora.is_some() || flags.train_in_full.is_none(), "--train-in-full needs --lora");
    ensure!(flags.lora.is_none() || !tunes_state, "--lora and --tune-state cannot be used together");
    ensure!(
        flags.init_from.is_some() || flags.lora.is_none() && !tunes_state,
        "--lora and --tune-state leave the weights as they are, so they need --init-from"
    );
    let tuning = match flags.lora.map(NonZeroUsize::get) {
        Some(rank) => Tuning::lora(rank, flags.lora_alpha.unwrap_or(2.0 * rank as f64))
            .with_peft_targets(flags.lora_targets == Some(Targets::Peft))
            .with_trained_in_full(flags.train_in_full.iter().flatten()),
        None if tunes_state => Tuning::start_states(),
        None => Tuning::weights(),
    };
    Ok(tuning.with_only(flags.train_only.iter().flatten()).with_frozen(flags.freeze.iter().flatten()))
}

/// The flags that say what learns, as a shell takes them, each behind a space.
pub fn as_typed(flags: &Flags) -> String {
    let mut words = Vec::new();
    words.extend(flags.lora.map(|rank| format!("--lora {rank}")));
    words.extend(flags.lora_alpha.map(|alpha| format!("--lora-alpha {alpha}")));
    words.extend((flags.tune_state == Some(true)).then(|| "--tune-state".into()));
    for (flag, patterns) in [
        ("--train-only", &flags.train_only),
        ("--freeze", &flags.freeze),
        ("--train-in-full", &flags.train_in_full),
    ] {
        let Some(patterns) = patterns.as_ref().filter(|patterns| !patterns.is_empty()) else { continue };
        words.push(flag.into());
        words.extend(patterns.iter().map(|pattern| format!("'{}'", pattern.replace('\'', r"'\''"))));
    }
    words.iter().flat_map(|word| [" ", word]).collect()
}

/// The model of --init-from, which no other flag may contradict.
pub fn base(
    flags: &Flags,
    adapter: Option<&Adapter>,
    tokenizer: &Tokenizer,
    device: &Device,
) -> Result<Option<LanguageModel>> {
    let Some(source) = &flags.init_from else { return Ok(None) };
    ensure!(flags.preset.is_none(), "--preset sizes a new model, so it cannot be used with --init-from");
    let model = checkpoints::load_frozen(source, device).context("cannot load --init-from")?;
    check(flags, tokenizer, model.config()).with_context(|| format!("--init-from {}", source.display()))?;
    adapter
        .into_iter()
        .try_fold(model, |model, adapter| adapter.merge_into(model))
        .map(Some)
        .context("cannot use --adapter")
}

/// Refuses flags that contradict a model whose sizes are given.
pub fn check(flags: &Flags, tokenizer: &Tokenizer, model: &LanguageModelConfig) -> Result<()> {
    ensure!(
        flags.attention_every.is_none(),
        "--attention-every shapes a preset's model, but this one has its blocks"
    );
    if let Some(arch) = flags.arch {
        ensure!(arch == model.architecture, "--arch is {arch}, but the model's is {}", model.architecture);
    }
    let Recipe { width, layers, .. } = Recipe::fine_tuning(model, &Tuning::default());
    for (name, flag, own) in [("width", flags.width, width), ("layers", flags.layers, layers)] {
        let given = flag.map_or(own, NonZeroUsize::get);
        ensure!(given == own, "--{name} is {given}, but the model has {own}");
    }
    if let Some(size) = flags.head_size {
        let has_size = model.clone().with_head_size(size.get()) == *model;
        ensure!(has_size, "--head-size is {size}, but the model has other sizes");
    }
    let (tokens, rows) = (tokenizer.vocabulary(), model.vocabulary);
    ensure!(tokens <= rows, "the tokenizer {tokenizer} has {tokens} tokens, but the model knows only {rows}");
    Ok(())
}
