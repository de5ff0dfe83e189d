//! Whole training steps: forward, loss, backward, clipping and the optimizer, as `pretrain` runs them.

use std::time::Instant;

use anyhow::{Result, bail};
use burn::{
    module::Module,
    tensor::{DType, Device, Distribution, Int, Tensor},
};
use burn_recurrent::{
    blocks::Precision,
    models::{Architecture, LanguageModelConfig},
    train::{ClippedAdamWConfig, CrossEntropy},
};
use serde::Serialize;

use crate::{cases::Sizes, measure::rounded};

pub const SIZES: Sizes = Sizes { batch: 8, length: 2048, head: None };
const WIDTH: usize = 768;
const VOCABULARY: usize = 50_304;
const LEARNING_RATE: f64 = 3e-4;

pub struct Model {
    pub name: &'static str,
    architecture: Architecture,
    layers: usize,
}

pub static MODELS: [Model; 3] = [
    Model { name: "step-rwkv7", architecture: Architecture::Rwkv7, layers: 12 },
    Model { name: "step-gateddeltanet", architecture: Architecture::GatedDelta, layers: 12 },
    Model { name: "step-mamba2", architecture: Architecture::Mamba2, layers: 24 },
];

#[derive(Serialize)]
pub struct StepFigures {
    variant: &'static str,
    parameters: usize,
    first_step_s: f64,
    step_ms: f64,
    tokens_per_s: f64,
    losses: [f32; 2],
}

impl Model {
    /// Trains on one batch of random tokens. The timed steps are queued without waiting for any.
    pub fn time(
        &self,
        sizes: Sizes,
        device: &Device,
        dtype: DType,
        [warm_ups, runs]: [usize; 2],
    ) -> Result<StepFigures> {
        let precision = match dtype {
            DType::BF16 => Precision::Bf16,
            DType::F32 => Precision::Input,
            _ => bail!("a model computes in bf16 or f32, not {}", dtype.name()),
        };
        let (start, device) = (Instant::now(), device.clone().autodiff());
        device.seed(0);
        let config = LanguageModelConfig::preset(self.architecture, VOCABULARY, WIDTH, self.layers);
        let mut model = config.with_tied_head(false).with_precision(precision).init(&device);
        let mut optimizer = ClippedAdamWConfig::recipe(self.architecture).init()?;
        let parameters = model.num_params();
        let any_token = Distribution::Uniform(0.0, VOCABULARY as f64);
        let [tokens, targets] =
            [(); 2].map(|()| Tensor::<2, Int>::random([sizes.batch, sizes.length], any_token, &device));
        let mut train = |steps: usize| -> Result<f32> {
            let mut last = None;
            for _ in 0..steps {
                let loss =
                    CrossEntropy::new().mean(model.forward(tokens.clone(), None).0, targets.clone())?;
                optimizer.step(LEARNING_RATE, &mut model, loss.backward())?;
                last = Some(loss.inner());
            }
            device.sync()?;
            Ok(last.expect("the timer asks for at least one step").try_into_scalar()?)
        };

        let first_loss = train(1)?;
        let first_step_s = rounded(start.elapsed().as_secs_f64());
        train(warm_ups)?;
        let start = Instant::now();
        let last_loss = train(runs)?;
        let step_s = start.elapsed().as_secs_f64() / runs as f64;
        Ok(StepFigures {
            variant: dtype.name(),
            parameters,
            first_step_s,
            step_ms: rounded(step_s * 1e3),
            tokens_per_s: ((sizes.batch * sizes.length) as f64 / step_s).round(),
            losses: [first_loss, last_loss],
        })
    }
}
