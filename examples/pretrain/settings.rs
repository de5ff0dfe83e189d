//! The flags, and the sizes that follow from them.

use std::{f64::consts::PI, num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::Precision,
    device::{self, DeviceChoice},
    models::{Architecture, BlockConfig, LanguageModelConfig},
};
use clap::{Parser, ValueEnum};

const VOCABULARY: usize = 256;
/// Keeps a step's logits within what a 32-bit index covers.
const MAX_TOKENS_PER_STEP: usize = i32::MAX as usize / VOCABULARY;
const MAX_LAYERS: usize = 1024;
const MAX_SAMPLE_BYTES: usize = 1 << 24;
const WARM_UP_SHARE: f64 = 0.03;
const FINAL_RATE_SHARE: f64 = 0.02;

/// Trains a byte-level language model, by default on Jane Austen's novels.
#[derive(Parser)]
#[command(name = "pretrain")]
pub struct Flags {
    /// rwkv7, gated-delta or mamba2
    #[arg(long, default_value_t = Architecture::Rwkv7)]
    pub arch: Architecture,
    /// auto, cpu, wgpu or cuda
    #[arg(long, default_value_t = DeviceChoice::Auto)]
    pub device: DeviceChoice,
    /// The sizes of the model and the run [default: small on CUDA, tiny elsewhere]
    #[arg(long)]
    preset: Option<Preset>,
    /// A file to train on in place of the novels. Its end is held out, unless --val-data is given
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// A file to validate on
    #[arg(long, value_name = "PATH")]
    pub val_data: Option<PathBuf>,
    /// A folder with no earlier run, for the metrics and the checkpoint [default: runs/ARCH-N]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Sets the start weights, the order of the data and the sample
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// The start of the sample
    #[arg(long, value_name = "TEXT", default_value = "It was ")]
    pub prompt: String,
    /// The length of the sample
    #[arg(long, value_name = "N", default_value_t = 400)]
    pub sample_bytes: usize,

    /// Optimizer steps in all
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    steps: Option<NonZeroUsize>,
    /// Rows of text in each step
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    batch_size: Option<NonZeroUsize>,
    /// Bytes in each row
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    context: Option<NonZeroUsize>,
    /// The peak of the schedule
    #[arg(long, value_name = "RATE", help_heading = "Overrides of the preset")]
    learning_rate: Option<f64>,
    /// The width of the model
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    width: Option<NonZeroUsize>,
    /// The depth of the model
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    layers: Option<NonZeroUsize>,
    /// The size of each head, and of Mamba2's state
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    head_size: Option<NonZeroUsize>,
    /// Steps between validations
    #[arg(long, value_name = "N", help_heading = "Overrides of the preset")]
    val_every: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// About five minutes on two CPU cores
    Tiny,
    /// Under two minutes on an H100
    Small,
}

struct Sizes {
    width: usize,
    layers: usize,
    head_size: usize,
    batch_size: usize,
    context: usize,
    steps: usize,
    learning_rate: f64,
}

impl Preset {
    fn sizes(self, architecture: Architecture) -> Sizes {
        let tiny = Sizes {
            width: 96,
            layers: 2,
            head_size: 32,
            batch_size: 16,
            context: 64,
            steps: 3500,
            learning_rate: 6e-3,
        };
        let small = Sizes {
            width: 256,
            layers: 4,
            head_size: 64,
            batch_size: 32,
            context: 256,
            steps: 1200,
            learning_rate: 2e-3,
        };
        // A Mamba2 layer is one block where the others' are two, and an RWKV-7 step costs the most.
        match (self, architecture) {
            (Self::Tiny, Architecture::Mamba2) => Sizes { layers: 3, ..tiny },
            (Self::Tiny, Architecture::Rwkv7) => Sizes { steps: 3000, ..tiny },
            (Self::Tiny, _) => tiny,
            (Self::Small, Architecture::Mamba2) => Sizes { layers: 6, ..small },
            (Self::Small, _) => small,
        }
    }
}

pub struct Settings {
    pub model: LanguageModelConfig,
    /// The `[batch, time]` of each step.
    pub dims: [usize; 2],
    pub steps: usize,
    pub val_every: usize,
    peak_rate: f64,
}

impl Settings {
    pub fn new(flags: &Flags, device: &Device) -> Result<Self> {
        let is_cuda = device::name(device).ends_with("(cuda)");
        let sizes =
            flags.preset.unwrap_or(if is_cuda { Preset::Small } else { Preset::Tiny }).sizes(flags.arch);
        let or = |flag: Option<NonZeroUsize>, preset| flag.map_or(preset, NonZeroUsize::get);

        let layers = or(flags.layers, sizes.layers);
        ensure!(layers <= MAX_LAYERS, "--layers is {layers}, but needs to be at most {MAX_LAYERS}");
        let mut model =
            LanguageModelConfig::preset(flags.arch, VOCABULARY, or(flags.width, sizes.width), layers);
        model.blocks.iter_mut().for_each(|block| set_head_size(block, or(flags.head_size, sizes.head_size)));
        if is_cuda && device.supports_dtype(DType::BF16) {
            model.precision = Precision::Bf16;
        }
        model.validate()?;

        let dims = [or(flags.batch_size, sizes.batch_size), or(flags.context, sizes.context)];
        ensure!(
            dims[0].saturating_mul(dims[1]) <= MAX_TOKENS_PER_STEP,
            "--batch-size times --context needs to be at most {MAX_TOKENS_PER_STEP}"
        );
        let peak_rate = flags.learning_rate.unwrap_or(sizes.learning_rate);
        ensure!(
            peak_rate > 0.0 && peak_rate.is_finite(),
            "--learning-rate is {peak_rate}, but needs to be positive and finite"
        );
        ensure!(
            flags.sample_bytes <= MAX_SAMPLE_BYTES,
            "--sample-bytes is {}, but needs to be at most {MAX_SAMPLE_BYTES}",
            flags.sample_bytes
        );
        let steps = or(flags.steps, sizes.steps);
        Ok(Self { model, dims, steps, val_every: or(flags.val_every, sizes.steps / 5), peak_rate })
    }

    /// A linear warm-up, then half a cosine. Steps count from 1.
    pub fn learning_rate(&self, step: usize) -> f64 {
        let (step, steps) = (step as f64, self.steps as f64);
        let warm_up = (WARM_UP_SHARE * steps).max(10.0);
        if step <= warm_up {
            return self.peak_rate * step / warm_up;
        }
        let cosine = 0.5 + 0.5 * (PI * (step - warm_up) / (steps - warm_up)).cos();
        self.peak_rate * (FINAL_RATE_SHARE + (1.0 - FINAL_RATE_SHARE) * cosine)
    }
}

fn set_head_size(block: &mut BlockConfig, size: usize) {
    match block {
        BlockConfig::Rwkv7TimeMix(config) => config.head_size = size,
        BlockConfig::GatedDeltaNet(config) => (config.key_size, config.value_size) = (size, size),
        BlockConfig::Mamba2(config) => (config.head_size, config.state_size) = (size, size),
        _ => {}
    }
}
