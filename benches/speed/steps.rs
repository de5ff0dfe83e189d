//! Whole training steps: forward, loss, backward, clipping and the optimizer, as `pretrain` runs them.

use std::time::Instant;

use anyhow::{Result, bail};
use burn::{
    module::Module,
    tensor::{DType, Device, Tensor, TensorData},
};
use burn_recurrent::{
    blocks::Precision,
    device,
    models::{Architecture, LanguageModelConfig},
    train::{Batch, TrainerConfig},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde::Serialize;

use crate::{Options, cases::Sizes, measure::rounded};

const LEARNING_RATE: f64 = 3e-4;
/// The steps after the first until a graph has been recorded.
const SETTLING_STEPS: usize = 2;
/// The dense bf16 peak of the SXM cards with these names.
const PEAK_TFLOPS: [(&str, f64); 2] =
    [("NVIDIA H100 80GB HBM3 (cuda)", 989.4), ("NVIDIA H200 (cuda)", 989.4)];

pub struct Model {
    pub name: &'static str,
    pub sizes: Sizes,
    architecture: Architecture,
    vocabulary: usize,
    width: usize,
    layers: usize,
}

const RWKV7: Model = Model {
    name: "step-rwkv7",
    sizes: Sizes { batch: 8, length: 2048, head: None },
    architecture: Architecture::Rwkv7,
    vocabulary: 50_304,
    width: 768,
    layers: 12,
};

pub static MODELS: [Model; 6] = [
    RWKV7,
    Model { name: "step-gateddeltanet", architecture: Architecture::GatedDelta, ..RWKV7 },
    Model { name: "step-mamba2", architecture: Architecture::Mamba2, layers: 24, ..RWKV7 },
    Model { name: "step-kda", architecture: Architecture::Kda, ..RWKV7 },
    Model { name: "step-mamba3", architecture: Architecture::Mamba3, ..RWKV7 },
    Model {
        name: "large-step-rwkv7",
        sizes: Sizes { batch: 2, length: 4096, head: None },
        vocabulary: 65_536,
        width: 2048,
        layers: 24,
        ..RWKV7
    },
];

#[derive(Serialize)]
pub struct StepFigures {
    variant: &'static str,
    parameters: usize,
    first_step_s: f64,
    step_ms: f64,
    tokens_per_s: f64,
    replayed: bool,
    tflops: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    utilisation: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    growth_mib: Option<f64>,
    losses: [f32; 2],
}

impl Model {
    /// Trains on one batch, which each step uploads. The timed steps are queued without waiting for any.
    pub fn time(
        &self,
        sizes: Sizes,
        device: &Device,
        options: &Options,
        start: Instant,
    ) -> Result<StepFigures> {
        let (dtype, [warm_ups, runs]) = (options.dtype(device)?, options.counts());
        let precision = match dtype {
            DType::BF16 => Precision::Bf16,
            DType::F32 => Precision::Input,
            _ => bail!("a model computes in bf16 or f32, not {}", dtype.name()),
        };
        let config = LanguageModelConfig::preset(self.architecture, self.vocabulary, self.width, self.layers);
        let model = config
            .with_tied_head(false)
            .with_precision(precision)
            .init_with_seed(0, &device.clone().autodiff());
        let (parameters, recipe) = (model.num_params(), TrainerConfig::recipe(self.architecture));
        let mut trainer =
            recipe.with_recompute(options.recompute).with_replay(!options.no_replay).init(model)?;
        let ids = self.ids(sizes);
        let mut train = |steps: usize| -> Result<(f32, bool, Option<u64>)> {
            let mut last = None;
            for _ in 0..steps {
                let [inputs, targets] = ids.clone().map(|ids| Tensor::from_data(ids, device));
                last = Some(trainer.step(LEARNING_RATE, Batch::new(inputs, targets))?);
            }
            device.sync()?;
            let last = last.expect("the timer asks for at least one step");
            Ok((
                last.loss.try_into_scalar()?,
                last.replayed,
                device.memory_pool_usage().map(|pools| pools.bytes_reserved),
            ))
        };

        let (first_loss, _, first_bytes) = train(1)?;
        let first_step_s = rounded(start.elapsed().as_secs_f64());
        let (_, _, warm_bytes) = train(SETTLING_STEPS + warm_ups)?;
        let start = Instant::now();
        let (last_loss, replayed, last_bytes) = train(runs)?;
        let step_s = start.elapsed().as_secs_f64() / runs as f64;

        let tokens_per_s = (sizes.batch * sizes.length) as f64 / step_s;
        let tflops = 6e-12 * (parameters - self.vocabulary * self.width) as f64 * tokens_per_s;
        let peak = PEAK_TFLOPS.iter().find(|(card, _)| *card == device::name(device) && dtype == DType::BF16);
        let growth = |(warm, last): (u64, u64)| rounded((last as f64 - warm as f64) / f64::from(1 << 20));
        Ok(StepFigures {
            variant: dtype.name(),
            parameters,
            first_step_s,
            step_ms: rounded(step_s * 1e3),
            tokens_per_s: tokens_per_s.round(),
            replayed,
            tflops: rounded(tflops),
            utilisation: peak.map(|(_, peak)| rounded(tflops / peak)),
            peak_mib: first_bytes.max(warm_bytes).max(last_bytes).map(|bytes| bytes >> 20),
            growth_mib: warm_bytes.zip(last_bytes).map(growth),
            losses: [first_loss, last_loss],
        })
    }

    /// Random inputs and targets. As in real text, one token is a fifth of them.
    fn ids(&self, Sizes { batch, length, .. }: Sizes) -> [TensorData; 2] {
        let mut rng = StdRng::seed_from_u64(0);
        let mut id = || if rng.random_bool(0.2) { 0 } else { rng.random_range(0..self.vocabulary as i32) };
        [(); 2].map(|()| TensorData::new((0..batch * length).map(|_| id()).collect(), [batch, length]))
    }
}
