//! Repeats a run of `scripts/train_fla.py`, from the same weights and on the same batches.

use std::{fs, iter::zip, path::Path};

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_recurrent::{
    blocks::Precision,
    checkpoints, device,
    models::Architecture,
    train::{Batch, ClippedAdamWConfig, TrainerConfig},
};
use serde::{Deserialize, Serialize};

use crate::measure::rounded;

/// The last steps, whose mean loss is compared.
const TAIL: usize = 20;

/// The script's `run.json`.
#[derive(Deserialize)]
struct PeerRun {
    architecture: Architecture,
    batch: usize,
    length: usize,
    optimizer: ClippedAdamWConfig,
    learning_rates: Vec<f64>,
    losses: Vec<f64>,
}

/// Each pair is ours and the peer's.
#[derive(Serialize)]
pub struct Comparison {
    case: String,
    device: String,
    variant: &'static str,
    steps: usize,
    first_loss: [f64; 2],
    final_loss: [f64; 2],
    final_gap: f64,
    largest_gap: f64,
}

pub fn compare(folder: &Path, device: &Device, dtype: DType) -> Result<Comparison> {
    let read = |name| fs::read(folder.join(name)).with_context(|| folder.join(name).display().to_string());
    let run: PeerRun = serde_json::from_slice(&read("run.json")?).context("run.json")?;
    let (text, steps) = (read("batches.bin")?, run.losses.len());
    let step_bytes = run.batch.saturating_mul(run.length.saturating_add(1));
    ensure!(
        !text.is_empty()
            && text.len() == step_bytes.saturating_mul(steps)
            && run.learning_rates.len() == steps,
        "{} does not hold a batch and a learning rate for each of its {steps} losses",
        folder.display()
    );
    ensure!(dtype != DType::F16, "a model computes in bf16 or f32, not f16");

    let device = device.clone().autodiff();
    let precision = if dtype == DType::BF16 { Precision::Bf16 } else { Precision::Input };
    let model = checkpoints::load(folder, &device)?.with_precision(precision);
    let mut trainer = TrainerConfig::new(run.optimizer).init(model)?;
    let mut losses = Vec::new();
    for (rows, rate) in zip(text.chunks(step_bytes), run.learning_rates) {
        let [inputs, targets] = [0, 1].map(|start| {
            let bytes = rows.chunks(run.length + 1).flat_map(|row| &row[start..start + run.length]);
            let tokens = bytes.map(|&byte| i32::from(byte)).collect();
            Tensor::from_data(TensorData::new(tokens, [run.batch, run.length]), &device)
        });
        let loss: f32 = trainer.step(rate, Batch::new(inputs, targets))?.loss.try_into_scalar()?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {}", losses.len() + 1);
        losses.push(f64::from(loss));
    }

    let both = [&losses, &run.losses];
    let tail = TAIL.min(steps);
    let [ours, peers] = both.map(|losses| losses[steps - tail..].iter().sum::<f64>() / tail as f64);
    let gaps = zip(&losses, &run.losses).map(|(ours, peers)| (ours - peers).abs());
    Ok(Comparison {
        case: format!("loss-{}", run.architecture),
        device: device::name(&device),
        variant: dtype.name(),
        steps,
        first_loss: both.map(|losses| rounded(losses[0])),
        final_loss: [ours, peers].map(rounded),
        final_gap: rounded(ours - peers),
        largest_gap: rounded(gaps.fold(0.0, f64::max)),
    })
}
