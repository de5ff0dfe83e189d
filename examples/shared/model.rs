//! The flags that name a model, for the examples that run one.

#[path = "template.rs"]
mod template;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::Precision,
    checkpoints,
    data::{ChatTemplate, Tokenizer},
    device::{self, DeviceChoice},
    models::LanguageModel,
};
use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct ModelFlags {
    /// A checkpoint's folder, a weights file, or a name on the Hugging Face hub
    #[arg(long, value_name = "SOURCE")]
    model: PathBuf,
    /// `bytes`, a file, a folder or a hub name [default: the model's]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<PathBuf>,
    /// A Jinja file, or a model's folder, that turns conversations into text [default: the model's]
    #[arg(long, value_name = "PATH")]
    chat_template: Option<PathBuf>,
    /// Tuned start states of an RWKV-7 model [default: its folder's state.pth, if there is one]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// auto, cpu, wgpu or cuda
    #[arg(long, default_value_t)]
    device: DeviceChoice,
    /// Of the matrix products. The weights and states are f32 [default: bf16 on CUDA, f32 elsewhere]
    #[arg(long)]
    precision: Option<Products>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Products {
    F32,
    Bf16,
}

impl ModelFlags {
    pub fn load(&self) -> Result<LanguageModel> {
        let device = device::open(self.device)?;
        let model = checkpoints::load(&self.model, &device).context("cannot load --model")?;
        let model = self
            .state
            .iter()
            .try_fold(model, checkpoints::apply_start_states)
            .context("cannot load --state")?;
        let is_bf16 =
            self.precision.map_or_else(|| has_tensor_cores(&device), |chosen| chosen == Products::Bf16);
        ensure!(
            !is_bf16 || device.supports_dtype(DType::BF16),
            "this device has no bf16: give --precision f32"
        );
        Ok(model.with_precision(if is_bf16 { Precision::Bf16 } else { Precision::Input }))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.tokenizer {
            Some(name) => Tokenizer::open(name).context("cannot open --tokenizer"),
            None => {
                // A source that is no model at all is not for want of a tokenizer.
                self.folder()?;
                Tokenizer::open(&self.model).context("cannot open the tokenizer of --model: give --tokenizer")
            }
        }
    }

    /// Where the model's configuration files lie.
    pub fn folder(&self) -> Result<PathBuf> {
        checkpoints::locate(&self.model).context("cannot load --model")
    }

    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let folder = self.folder()?;
        if let Some(path) = &self.chat_template {
            return template::named_template(path, Some(&folder))
                .map(Some)
                .context("cannot open --chat-template");
        }
        // Only conversations need it, and they are refused without it.
        let left_out = |error: &_| eprintln!("warning  the chat template is left out: {error}");
        Ok(ChatTemplate::open(folder).inspect_err(left_out).unwrap_or_default())
    }
}

fn has_tensor_cores(device: &Device) -> bool {
    device::name(device).ends_with("(cuda)") && device.supports_dtype(DType::BF16)
}
