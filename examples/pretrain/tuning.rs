//! The model that a run starts from, and what of it learns.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burn_recurrent::{
    checkpoints,
    data::Tokenizer,
    models::{LanguageModel, LanguageModelConfig},
    run::Recipe,
    train::Tuning,
};

use super::flags::Flags;

pub fn tuning(flags: &Flags) -> Result<Tuning> {
    let tunes_state = flags.tune_state.unwrap_or(false);
    ensure!(flags.lora.is_some() || flags.lora_alpha.is_none(), "--lora-alpha needs --lora");
    ensure!(flags.lora.is_none() || !tunes_state, "--lora and --tune-state cannot be used together");
    ensure!(
        flags.init_from.is_some() || flags.lora.is_none() && !tunes_state,
        "--lora and --tune-state leave the weights as they are, so they need --init-from"
    );
    let tuning = match flags.lora.map(NonZeroUsize::get) {
        Some(rank) => Tuning::lora(rank, flags.lora_alpha.unwrap_or(2.0 * rank as f64)),
        None if tunes_state => Tuning::start_states(),
        None => Tuning::weights(),
    };
    Ok(tuning.with_only(flags.train_only.iter().flatten()).with_frozen(flags.freeze.iter().flatten()))
}

/// The model of --init-from, which no other flag may contradict.
pub fn base(flags: &Flags, tokenizer: &Tokenizer, device: &Device) -> Result<Option<LanguageModel>> {
    let Some(source) = &flags.init_from else { return Ok(None) };
    ensure!(flags.preset.is_none(), "--preset sizes a new model, so it cannot be used with --init-from");
    let model = checkpoints::load(source, device).context("cannot load --init-from")?;
    check(flags, tokenizer, model.config()).with_context(|| format!("--init-from {}", source.display()))?;
    Ok(Some(model))
}

fn check(flags: &Flags, tokenizer: &Tokenizer, model: &LanguageModelConfig) -> Result<()> {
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
