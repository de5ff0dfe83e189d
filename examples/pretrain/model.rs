//! The model of --model-config, which starts from random weights.

use std::fs;

use anyhow::{Context, Result, ensure};
use burn_recurrent::{
    checkpoints::{self, CONFIG_FILE},
    data::Tokenizer,
    models::LanguageModelConfig,
    run::Preset,
};

use super::{flags::Flags, tuning::check};

/// The run's copy of the file.
pub const MODEL_CONFIG_FILE: &str = "model_config.json";

pub struct Described {
    pub config: LanguageModelConfig,
    pub file: Vec<u8>,
}

impl Described {
    pub fn open(flags: &Flags, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some(path) = &flags.model_config else { return Ok(None) };
        ensure!(
            flags.init_from.is_none(),
            "--model-config starts from random weights, so it cannot be used with --init-from"
        );
        let path = if path.is_dir() { path.join(CONFIG_FILE) } else { path.clone() };
        let context = || format!("--model-config {}", path.display());
        let file = fs::read(&path).with_context(context)?;
        let config = checkpoints::load_config(&path).context("cannot load --model-config")?;
        check(flags, tokenizer, &config).with_context(context)?;
        let (tokens, rows) = (tokenizer.vocabulary(), config.vocabulary);
        if rows > 2 * tokens {
            super::console::warn(format!(
                "--model-config has {rows} tokens, but the tokenizer {tokenizer} uses only {tokens}: is --tokenizer missing?"
            ));
        }
        Ok(Some(Self { config, file }))
    }

    /// The smallest preset that is as wide, whose rates suit the model.
    pub fn preset(&self) -> Preset {
        let is_as_wide =
            |preset: &&Preset| preset.recipe(self.config.architecture).width >= self.config.width;
        *Preset::ALL.iter().find(is_as_wide).unwrap_or(&Preset::ALL[Preset::ALL.len() - 1])
    }
}
