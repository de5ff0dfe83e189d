//! Writes a model in a published format. `docs/checkpoints.md` is its manual.

#[path = "../shared/console.rs"]
mod console;

use std::{
    fs::{self, File},
    io::Write,
    path::{self, Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_recurrent::{
    blocks::Precision,
    checkpoints::{self, AdaptedSidecars, Adapter, Export, Format},
    data::Tokenizer,
    models::LanguageModel,
};
use clap::{Parser, ValueEnum};
use safetensors::{Dtype, tensor::TensorView};

/// The tokens whose logits `--logits` writes.
const TOKENS: usize = 24;

/// Writes a model in a format that transformers, flash-linear-attention, mamba-ssm or RWKV's runtimes load.
#[derive(Parser)]
pub struct Flags {
    /// A run's folder, any other checkpoint, or a name on the hub
    #[arg(long)]
    model: PathBuf,
    /// A new or empty folder, or a new .pth file
    #[arg(long, required_unless_present = "logits")]
    out: Option<PathBuf>,
    /// mamba2, mamba3, mamba-ssm, rwkv7, rwkv7-pth, gated-deltanet, kda, qwen3.5, granite, nemotron-h, falcon-h1 or
    /// olmo-hybrid, or peft for a LoRA run's adapter alone [default: the first that can hold the model]
    #[arg(long, requires = "out")]
    format: Option<Kind>,
    /// A PEFT adapter, which is merged into the model first
    #[arg(long, value_name = "SOURCE")]
    adapter: Option<PathBuf>,
    /// With --format peft: the base model's name on the hub, for tools that load it from the adapter's settings
    #[arg(long, value_name = "NAME")]
    base_name: Option<String>,
    /// How the weights are stored
    #[arg(long, default_value = "f32")]
    dtype: Storage,
    /// `bytes`, a file, a folder or a hub name, for a model that has no tokenizer
    #[arg(long, requires = "out")]
    tokenizer: Option<PathBuf>,
    /// Writes the tokenizer for llama.cpp's converter, in place of transformers
    #[arg(long, requires = "out")]
    llama_cpp: bool,
    /// A new file for the model's logits on a few tokens, which scripts/compare_logits.py reads
    #[arg(long)]
    logits: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model(Format),
    Peft,
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if name == "peft" {
            Ok(Self::Peft)
        } else {
            name.parse().map(Self::Model).map_err(|error| format!("{error}, or peft"))
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Storage {
    F32,
    Bf16,
    F16,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(|flags| export(flags).map(|()| 0))
}

pub fn export(flags: Flags) -> Result<()> {
    if let Some(path) = &flags.logits {
        check_new(path, flags.out.as_deref()).with_context(|| format!("--logits {}", path.display()))?;
    }
    let is_peft = flags.format == Some(Kind::Peft);
    ensure!(is_peft || flags.base_name.is_none(), "--base-name needs --format peft");
    if let Some(out) = flags.out.as_ref().filter(|_| is_peft) {
        let is_plain = flags.dtype == Storage::F32
            && flags.tokenizer.is_none()
            && flags.adapter.is_none()
            && !flags.llama_cpp;
        ensure!(is_plain, "--format peft takes no --dtype, --tokenizer, --adapter or --llama-cpp");
        Adapter::of_run(&flags.model)?
            .with_tokenizer_of(&flags.model)
            .with_base_name(flags.base_name)
            .write(out)?;
        writeln!(
            console::Stdout::escaping(true),
            "wrote {} as peft, for the model that the run started from",
            out.display()
        )?;
        if flags.logits.is_none() {
            return Ok(());
        }
    }
    let adapter = flags.adapter.as_ref().map(Adapter::load).transpose().context("cannot load --adapter")?;
    let model = checkpoints::load(&flags.model, &Device::flex())?.with_precision(Precision::Input);
    let model = adapter
        .iter()
        .try_fold(model, |model, adapter| adapter.merge_into(model))
        .context("cannot use --adapter")?;
    if let Some(out) = flags.out.as_ref().filter(|_| !is_peft) {
        let format =
            flags.format.and_then(|kind| if let Kind::Model(format) = kind { Some(format) } else { None });
        let dtype = match flags.dtype {
            Storage::F32 => DType::F32,
            Storage::Bf16 => DType::BF16,
            Storage::F16 => DType::F16,
        };
        let adapted =
            flags.adapter.map(|adapter| AdaptedSidecars::gather(&flags.model, adapter)).transpose()?;
        let source = adapted.as_ref().map_or(&*flags.model, AsRef::as_ref);
        let export = Export::new().with_format(format).with_dtype(dtype).for_llama_cpp(flags.llama_cpp);
        let format = export.with_tokenizer_of(source).with_tokenizer(flags.tokenizer).write(&model, out)?;
        let lack = if out.is_dir() && Tokenizer::open(out).is_ok() { "" } else { ", without a tokenizer" };
        writeln!(console::Stdout::escaping(true), "wrote {} as {format}{lack}", out.display())?;
    }
    if let Some(path) = &flags.logits {
        let bytes = logits_file(&model)?;
        File::create_new(path)
            .and_then(|mut file| file.write_all(&bytes))
            .with_context(|| path.display().to_string())?;
    }
    Ok(())
}

/// Fails now if the file could not be made once the model has been written to `out`.
fn check_new(file: &Path, out: Option<&Path>) -> Result<()> {
    let (file, out) = (path::absolute(file)?, out.map(path::absolute).transpose()?);
    ensure!(file.symlink_metadata().is_err(), "exists already: name a new file");
    ensure!(!out.as_ref().is_some_and(|out| out.starts_with(&file)), "is taken by --out: name another file");
    let folder = file.parent().unwrap_or(&file);
    if folder.is_dir() {
        File::create_new(&file)?;
        return Ok(fs::remove_file(&file)?);
    }
    ensure!(out.is_some_and(|out| out.starts_with(folder)), "its folder does not exist");
    Ok(())
}

/// A safetensors file of `input_ids [1, time]` and `logits [1, time, vocabulary]`.
fn logits_file(model: &LanguageModel) -> Result<Vec<u8>> {
    // A large prime spreads them over the vocabulary.
    let ids = (0..TOKENS).map(|index| (index * 104_729 % model.config().vocabulary) as i32);
    let ids = TensorData::new(ids.collect(), [1, TOKENS]);
    let tokens = Tensor::<2, Int>::from_data(ids.clone(), &Device::flex());
    let logits = model.try_forward(tokens, None, None)?.0.into_data();
    let views = [
        ("input_ids", TensorView::new(Dtype::I32, ids.shape().to_vec(), ids.as_bytes())?),
        ("logits", TensorView::new(Dtype::F32, logits.shape().to_vec(), logits.as_bytes())?),
    ];
    Ok(safetensors::serialize(views, None)?)
}
