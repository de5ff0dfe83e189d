//! State tracking with Burn's `Learner`: is the number of ones so far odd?
//!
//! Each block learns from strings of 32 bits, and is then tested on longer ones. Parity needs a step that
//! can flip the state's sign, which only some blocks have. `docs/composition.md` has the results.
//!
//! ```text
//! cargo run --example parity [SEED]
//! ```

#[path = "../shared/console.rs"]
mod console;

use std::{io::Write, process::ExitCode, sync::Arc};

use anyhow::Result;
use burn::{
    data::{
        dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    module::Module,
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, loss::CrossEntropyLossConfig},
    optim::AdamWConfig,
    tensor::{Device, Int, Tensor, TensorData},
    train::{ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep},
};
use burn_recurrent::blocks::{Block, GatedDeltaNetConfig, GruConfig, Mamba2Config, Rwkv7TimeMixConfig};
use clap::Parser;
use rand::{RngExt, SeedableRng, rngs::StdRng};

const WIDTH: usize = 32;
const BATCH: usize = 32;
const STEPS: usize = 1000;
/// The first is trained on.
const LENGTHS: [usize; 3] = [32, 128, 1024];

#[derive(Module, Debug)]
struct Tracker<B: Module> {
    embedding: Embedding,
    block: B,
    head: Linear,
}

impl<B: Block> InferenceStep for Tracker<B> {
    type Input = Tensor<2, Int>;
    type Output = ClassificationOutput;

    fn step(&self, bits: Tensor<2, Int>) -> ClassificationOutput {
        let (y, _) = self.block.forward(self.embedding.forward(bits.clone()), None);
        let (logits, parities) = (self.head.forward(y).flatten(0, 1), bits.cumsum(1).remainder_scalar(2));
        let targets = parities.flatten(0, 1);
        let loss =
            CrossEntropyLossConfig::new().init(&logits.device()).forward(logits.clone(), targets.clone());
        ClassificationOutput::new(loss, logits, targets)
    }
}

impl<B: Block> TrainStep for Tracker<B> {
    type Input = Tensor<2, Int>;
    type Output = ClassificationOutput;

    fn step(&self, bits: Tensor<2, Int>) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, bits);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// Draws a string of this length from each seed.
struct Bits(usize);

impl Batcher<u64, Tensor<2, Int>> for Bits {
    fn batch(&self, seeds: Vec<u64>, device: &Device) -> Tensor<2, Int> {
        let string = |&seed| StdRng::seed_from_u64(seed).random_iter::<bool>().take(self.0).map(i32::from);
        let bits = Vec::from_iter(seeds.iter().flat_map(string));
        Tensor::from_data(TensorData::new(bits, [seeds.len(), self.0]), device)
    }
}

fn loader(seeds: Vec<u64>) -> Arc<dyn DataLoader<Tensor<2, Int>>> {
    DataLoaderBuilder::new(Bits(LENGTHS[0])).batch_size(BATCH).build(InMemDataset::new(seeds))
}

/// Trains a model round `block`. Returns its accuracy over the second half of strings of each length.
fn accuracies<B: Block + 'static>(block: B, device: &Device) -> Result<[f32; 3]> {
    let (embedding, head) =
        (EmbeddingConfig::new(2, WIDTH).init(device), LinearConfig::new(WIDTH, 2).init(device));
    let held_out = Vec::from_iter(0..256);
    let training = loader((256..).take(STEPS * BATCH).collect());
    let logs = tempfile::tempdir()?;
    let learner = Learner::new(Tracker { embedding, block, head }, AdamWConfig::new().init(), 5e-3);
    let model = SupervisedTraining::new(&logs, training, loader(held_out.clone())).launch(learner).model;

    Ok(LENGTHS.map(|length| {
        let result = InferenceStep::step(&model, Bits(length).batch(held_out.clone(), device));
        let is_right = result.output.argmax(1).flatten(0, 1).equal(result.targets).float();
        is_right.reshape([held_out.len(), length]).narrow(1, length / 2, length / 2).mean().into_scalar()
    }))
}

/// Trains each kind of block to track parity, and prints its accuracy on longer strings.
#[derive(Parser)]
#[command(name = "parity")]
struct Command {
    /// Sets the start weights
    #[arg(default_value_t = 0)]
    seed: u64,
}

fn main() -> ExitCode {
    console::main(|Command { seed }| compare(seed).map(|()| 0))
}

fn compare(seed: u64) -> Result<()> {
    let device = Device::flex().autodiff();
    device.seed(seed);
    let delta = GatedDeltaNetConfig::new(WIDTH).with_key_size(16).with_value_size(16);
    let (reflecting, mamba2) = (delta.clone().with_negative_eigenvalues(true), Mamba2Config::new(WIDTH));
    let results = [
        ("Mamba2", accuracies(mamba2.with_head_size(16).with_state_size(16).init(&device), &device)?),
        ("gated delta net", accuracies(delta.init(&device), &device)?),
        ("with negative eigenvalues", accuracies(reflecting.init(&device), &device)?),
        ("RWKV-7", accuracies(Rwkv7TimeMixConfig::new(WIDTH).with_head_size(16).init(&device), &device)?),
        ("GRU", accuracies(GruConfig::new(WIDTH, WIDTH).init(&device), &device)?),
    ];
    let mut out = console::Stdout::escaping(true);
    writeln!(out, "\n{:26}{LENGTHS:5?}", "accuracy at length")?;
    Ok(results.iter().try_for_each(|(name, accuracies)| writeln!(out, "{name:26}{accuracies:.3?}"))?)
}
