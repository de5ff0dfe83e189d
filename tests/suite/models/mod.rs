//! The language model, its checkpoints and its training.

mod accumulation;
mod adapted_products;
mod all_reduce;
mod bucket_scheduler;
mod checkpoints;
mod embedding;
mod failed_recordings;
mod float_stack;
mod loss;
mod muon;
mod norms;
mod optimizer;
mod packed_replay;
mod roles;
mod saved_optimizer;
mod schedule;
pub mod stack;
mod start_states;
pub mod task;
mod threads;
mod trainer;
pub mod training;
mod tuning;
mod validation;

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_recurrent::{
    blocks::{GatedDeltaNetConfig, GatedMlpConfig, Mamba2Config, Rwkv7ChannelMixConfig, Rwkv7TimeMixConfig},
    models::{Architecture, LanguageModel, LanguageModelConfig},
};

use crate::{
    blocks::harness::{randomised, set_weights, weights},
    support::Random,
};

const ARCHITECTURES: [Architecture; 3] =
    [Architecture::Rwkv7, Architecture::GatedDelta, Architecture::Mamba2];

/// Every kind of block, with others between the two time-mix blocks and one head in each.
pub fn hybrid(vocabulary: usize, width: usize) -> LanguageModelConfig {
    let rank = Some(width / 2);
    let time_mix = Rwkv7TimeMixConfig::new(width).with_head_size(width).with_layers(2).with_gate_rank(rank);
    let time_mix = time_mix.with_decay_rank(rank).with_rate_rank(rank).with_residual_rank(rank);
    let blocks = vec![
        Mamba2Config::new(width).with_expand(1).with_head_size(width).with_state_size(width).into(),
        time_mix.clone().into(),
        GatedDeltaNetConfig::new(width).with_key_size(width).with_value_size(width).into(),
        GatedMlpConfig::new(width).with_hidden_width(Some(width)).into(),
        time_mix.with_layer(1).into(),
        Rwkv7ChannelMixConfig::new(width).with_hidden_width(Some(width)).into(),
    ];
    LanguageModelConfig::new(Architecture::GatedDelta, vocabulary, width, blocks)
}

pub fn with_random_weights(config: &LanguageModelConfig, device: &Device, dtype: DType) -> LanguageModel {
    let model = config.init_with_seed(0, device);
    let weights = randomised(&weights(&model), &mut Random::new(0));
    set_weights(model, &weights, dtype)
}

pub fn tokens(rows: usize, ids: impl IntoIterator<Item = i32>, device: &Device) -> Tensor<2, Int> {
    let ids = Vec::from_iter(ids);
    let time = ids.len() / rows;
    Tensor::from_data(TensorData::new(ids, [rows, time]), device)
}
