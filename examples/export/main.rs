//! Writes a model in a published format. `docs/checkpoints.md` is its manual.

use std::{fs::File, io::Write, path::PathBuf};

use anyhow::{Context, Result};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_recurrent::{
    blocks::Precision,
    checkpoints::{self, Export, Format},
    data::Tokenizer,
    models::LanguageModel,
};
use clap::{Parser, ValueEnum};
use safetensors::{Dtype, tensor::TensorView};

/// The tokens whose logits `--logits` writes.
const TOKENS: usize = 24;

/// Writes a model in a format that transformers, flash-linear-attention, mamba-ssm or RWKV's runtimes load.
#[derive(Parser)]
struct Flags {
    /// A run's folder, any other checkpoint, or a name on the hub
    #[arg(long)]
    model: PathBuf,
    /// A new folder, or a new .pth file
    #[arg(long, required_unless_present = "logits")]
    out: Option<PathBuf>,
    /// mamba2, mamba-ssm, rwkv7, rwkv7-pth, gated-deltanet or qwen3.5 [default: the first that can hold the model]
    #[arg(long, requires = "out")]
    format: Option<Format>,
    /// How the weights are stored
    #[arg(long, default_value = "f32")]
    dtype: Storage,
    /// The folder or the name on the hub whose tokenizer goes along [default: the model's]
    #[arg(long, requires = "out")]
    tokenizer: Option<PathBuf>,
    /// A new file for the model's logits on a few tokens, which scripts/compare_logits.py reads
    #[arg(long)]
    logits: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Storage {
    F32,
    Bf16,
    F16,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let model = checkpoints::load(&flags.model, &Device::flex())?.with_precision(Precision::Input);
    if let Some(out) = &flags.out {
        let dtype = match flags.dtype {
            Storage::F32 => DType::F32,
            Storage::Bf16 => DType::BF16,
            Storage::F16 => DType::F16,
        };
        let export = Export::new().with_format(flags.format).with_dtype(dtype);
        let format = export.with_tokenizer_of(flags.tokenizer.unwrap_or(flags.model)).write(&model, out)?;
        let lack = if out.is_dir() && Tokenizer::open(out).is_ok() { "" } else { ", without a tokenizer" };
        println!("wrote {} as {format}{lack}", out.display());
    }
    if let Some(path) = &flags.logits {
        let bytes = logits_file(&model)?;
        File::create_new(path)
            .and_then(|mut file| file.write_all(&bytes))
            .with_context(|| path.display().to_string())?;
    }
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
