//! A block of your own, from the public parts alone. `gdn2.rs` defines it. This checks it, trains it in a
//! language model on Jane Austen's novels, stops and resumes that run, and generates from the saved model.
//!
//! ```text
//! cargo run --example custom_block
//! ```

#[path = "../shared/console.rs"]
mod console;
pub mod gdn2;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_recurrent::{
    blocks::{GatedMlpConfig, Stackable, parts::Init},
    check::{ContractCheck, GradientCheck},
    checkpoints,
    data::{Corpus, LoaderConfig, Tokenizer},
    device::{self, DeviceChoice},
    generation::{GenerationConfig, Prompt},
    models::{Architecture, BlockConfig, LanguageModel, LanguageModelConfig},
    run::RunConfig,
    train::{Batch, Schedule, TrainerConfig},
};
use clap::Parser;

use self::gdn2::Gdn2Config;

const ROWS: usize = 8;
const CONTEXT: usize = 128;
const NOVELS: [&str; 2] =
    [include_str!("../pretrain/corpus/emma.txt"), include_str!("../pretrain/corpus/pride-and-prejudice.txt")];

/// Checks GDN-2, trains it in a run that stops and resumes, and generates from the saved model.
#[derive(Parser)]
#[command(name = "custom_block")]
pub struct Flags {
    /// The run's folder, which must hold no earlier run [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// auto, cpu, wgpu, cuda or rocm. A GPU may have an index, as in cuda:1
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Optimizer steps in all
    #[arg(long, value_name = "N", default_value_t = 400)]
    steps: usize,
    /// The width of the model, which has four heads
    #[arg(long, value_name = "N", default_value_t = 128)]
    width: usize,
}

#[cfg(not(test))]
fn main() -> std::process::ExitCode {
    console::main(|flags| run(&flags, &mut console::Stdout::escaping(true)).map(|()| 0))
}

pub fn run(flags: &Flags, output: &mut impl Write) -> Result<()> {
    let (device, temporary) = (device::open(flags.device)?, tempfile::tempdir()?);
    let folder = flags.out.as_deref().unwrap_or(temporary.path());
    check()?;
    writeln!(output, "Gdn2 passes the gradient check and the contract check")?;
    train(flags, folder, &device.clone().autodiff())?;
    Ok(writeln!(output, "\n{}", generate(&checkpoints::load(folder, &device)?)?)?)
}

/// Both checks of a small block, on the CPU in f64.
fn check() -> Result<()> {
    let device = Device::flex();
    let block = Gdn2Config::new(8, 4).build(&mut Init::seeded(0, &device));
    let x = Tensor::random([2, 7, 8], Distribution::Normal(0.0, 1.0), (&device, DType::F64));
    let gradients = GradientCheck::new().finite_differences(&block, x.clone())?;
    ensure!(gradients.passed(), "{gradients}");
    let contract = ContractCheck::new().run(&block, x)?;
    ensure!(contract.passed(), "{contract}");
    Ok(())
}

/// Trains two layers in a run that stops half way, and resumes from its folder.
fn train(&Flags { steps, width, .. }: &Flags, folder: &Path, device: &Device) -> Result<()> {
    let layer = [BlockConfig::custom(Gdn2Config::new(width, width / 4)), GatedMlpConfig::new(width).into()];
    let model =
        LanguageModelConfig::new(Architecture::GatedDelta, 256, width, [layer.clone(), layer].concat());
    let corpus = Corpus::from_texts("two novels", &NOVELS, &Tokenizer::bytes())?;
    let loader = LoaderConfig::new(ROWS, CONTEXT).shuffled(&corpus)?;
    let (trainer, schedule) = (TrainerConfig::recipe(Architecture::GatedDelta), Schedule::new(4e-3, steps));
    let config = RunConfig::new(model, trainer, schedule, [ROWS, CONTEXT]).with_corpus("data", &corpus);

    for resumes in [false, true] {
        let (mut run, mut trainer) = match resumes {
            false => config.clone().with_stop_after(steps / 2).start(folder, device)?,
            true => config.resume(folder, device)?,
        };
        while let Some(step) = run.next_step(&trainer)? {
            let batch = Batch::from_rows(&loader.read(step as u64 - 1, 0..ROWS), device);
            run.record(trainer.step(run.learning_rate(), batch)?)?;
        }
    }
    Ok(())
}

fn generate(model: &LanguageModel) -> Result<String> {
    let tokenizer = Tokenizer::bytes();
    let mut tokens = tokenizer.encode("It was ")?;
    let config = GenerationConfig::new(200).with_temperature(0.8);
    for token in config.start(model, [Prompt::new(tokens.clone())])? {
        tokens.push(token?.id);
    }
    Ok(tokenizer.decode(&tokens))
}
