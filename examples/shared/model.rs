//! The flags that name a model, for the examples that run one.

#[path = "precision.rs"]
mod precision;
#[path = "template.rs"]
mod template;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result};
use burn_recurrent::{
    checkpoints::{self, AdaptedSidecars, Adapter},
    data::{ChatTemplate, Tokenizer},
    device::{self, DeviceChoice},
    models::LanguageModel,
};
use clap::{ArgAction, Args};

use self::precision::Products;

// The methods are about the first `model`. Only `evaluate` takes more.
#[derive(Args, Clone)]
pub struct ModelFlags {
    /// A checkpoint's folder, a weights file, or a name on the Hugging Face hub
    #[arg(long, value_name = "SOURCE", required = true, action = ArgAction::Set)]
    pub model: Vec<PathBuf>,
    /// `bytes`, a file, a folder or a hub name [default: the model's]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<PathBuf>,
    /// A Jinja file, or a model's folder, that turns conversations into text [default: the model's]
    #[arg(long, value_name = "PATH")]
    chat_template: Option<PathBuf>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<String>,
    /// A PEFT adapter, which is merged into the model. Its tokenizer and template win, if it has any
    #[arg(long, value_name = "SOURCE")]
    adapter: Option<PathBuf>,
    /// Tuned start states of an RWKV-7 model [default: its folder's state.pth, if there is one]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// auto, cpu, wgpu, cuda or rocm. A GPU may have an index, as in cuda:1
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Of the matrix products. States are f32 [default: bf16 on a GPU's matrix units, f32 elsewhere]
    #[arg(long)]
    precision: Option<Products>,
    #[arg(skip)]
    adapted: OnceLock<Arc<AdaptedSidecars>>,
}

impl ModelFlags {
    pub fn load(&self) -> Result<LanguageModel> {
        let device = device::open(self.device)?;
        let adapter =
            self.adapter.as_ref().map(Adapter::load).transpose().context("cannot load --adapter")?;
        let model = checkpoints::load_frozen(&self.model[0], &device).context("cannot load --model")?;
        let model = adapter
            .iter()
            .try_fold(model, |model, adapter| adapter.merge_into(model))
            .context("cannot use --adapter")?;
        let model = self
            .state
            .iter()
            .try_fold(model, checkpoints::apply_start_states)
            .context("cannot load --state")?;
        Ok(model.with_precision(Products::choose(self.precision, &device)?.precision()))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let named =
            self.tokenizer.as_ref().map(Tokenizer::open).transpose().context("cannot open --tokenizer")?;
        // A source that is no model at all is not for want of a tokenizer.
        self.folder()?;
        checkpoints::open_tokenizer(self.sidecars()?, named).context(match self.tokenizer {
            Some(_) => "cannot use --tokenizer",
            None => "cannot open the tokenizer of --model: give --tokenizer",
        })
    }

    /// Where the model's configuration files lie.
    pub fn folder(&self) -> Result<PathBuf> {
        checkpoints::locate(self.sidecars()?).context("cannot load --model")
    }

    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        template::with_variables(self.template_file()?, self.chat_template_kwargs.as_deref())
    }

    /// The source of the tokenizer, the template and the end tokens.
    fn sidecars(&self) -> Result<&Path> {
        let Some(adapter) = &self.adapter else { return Ok(&self.model[0]) };
        if let Some(adapted) = self.adapted.get() {
            return Ok(AdaptedSidecars::as_ref(adapted));
        }
        let adapted =
            AdaptedSidecars::gather(&self.model[0], adapter).context("cannot load --model with --adapter")?;
        Ok(AdaptedSidecars::as_ref(self.adapted.get_or_init(|| adapted.into())))
    }

    fn template_file(&self) -> Result<Option<ChatTemplate>> {
        let folder = self.folder()?;
        if let Some(path) = &self.chat_template {
            return template::named_template(path, Some(&folder))
                .map(Some)
                .context("cannot open --chat-template");
        }
        // Only conversations need it, and they are refused without it.
        let left_out = |error: &_| super::console::warn(format!("the chat template is left out: {error}"));
        Ok(ChatTemplate::open(folder).inspect_err(left_out).unwrap_or_default())
    }
}
