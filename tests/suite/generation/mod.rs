//! Generation and evaluation: the single-step kernels, the library, and the two examples.

mod decoder;
mod evaluation;
pub mod examples;
mod generator;
mod gpu_sampling;
mod replies;
mod sampling;
mod special_tokens;
mod steps;

use std::path::{Path, PathBuf};

use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::{GatedAttentionConfig, GatedMlpConfig},
    generation::{GenerationConfig, Prompt},
    models::{Architecture, LanguageModel, LanguageModelConfig},
};

use crate::{
    blocks::harness::{set_weights, weights},
    models::hybrid,
    support::{Array, devices},
};

/// Every kind of block, attention too.
pub fn with_attention(vocabulary: usize, width: usize) -> LanguageModelConfig {
    let mut config = hybrid(vocabulary, width);
    config
        .blocks
        .push(GatedAttentionConfig::new(width).with_head_size(width).with_rotary_size(Some(2)).into());
    config
}

/// A model whose logits are `logit(last token, next token)`.
pub fn bigram(vocabulary: usize, logit: impl Fn(usize, usize) -> f64) -> LanguageModel {
    with_logits(vocabulary, vocabulary, &Device::flex(), logit)
}

/// A model whose logits are `logit(last token % width, next token)`.
fn with_logits(
    vocabulary: usize,
    width: usize,
    device: &Device,
    logit: impl Fn(usize, usize) -> f64,
) -> LanguageModel {
    let idle = GatedMlpConfig::new(width).with_hidden_width(Some(1)).into();
    let config = LanguageModelConfig::new(Architecture::GatedDelta, vocabulary, width, vec![idle]);
    let model = config.with_norm_epsilon(1e-20).init_with_seed(0, device);
    let mut weights = weights(&model);
    for (name, array) in &mut weights {
        *array = Array::from_fn(&array.shape, |at| match name.as_str() {
            "embedding.weight" => f64::from(at[0] % width == at[1]),
            "final_norm.weight" => (width as f64).sqrt().recip(),
            "head.weight" => logit(at[0], at[1]),
            _ => 0.0,
        });
    }
    set_weights(model, &weights, DType::F32)
}

fn gpus() -> impl Iterator<Item = (&'static str, Device)> {
    devices().into_iter().filter(|(name, _)| *name != "cpu")
}

fn greedy(max_tokens: usize) -> GenerationConfig {
    GenerationConfig::new(max_tokens).with_temperature(0.0)
}

#[track_caller]
fn run(
    config: &GenerationConfig,
    model: &LanguageModel,
    prompts: impl IntoIterator<Item = Prompt>,
) -> Vec<Vec<u32>> {
    config.start(model, prompts).unwrap().into_sequences().unwrap()
}

fn sample(name: &str) -> PathBuf {
    Path::new("tests/suite/data/samples").join(name)
}
