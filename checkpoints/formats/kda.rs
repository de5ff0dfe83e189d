//! flash-linear-attention's `KDAForCausalLM`.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    gated_delta_net::{self, MLP, RESOLVED},
    names::{Fields, layers, renamed},
};
use crate::{
    blocks::KimiDeltaAttentionConfig,
    checkpoints::layout::Layout,
    models::{Architecture, BlockConfig, LanguageModelConfig},
};

const MIXER: &Fields = &[
    ("step_down", "f_proj.0"),
    ("step_up", "f_proj.1"),
    ("step_bias", "dt_bias"),
    ("log_decay_rate", "A_log"),
    ("beta", "b_proj"),
    ("gate_down", "g_proj.0"),
    ("gate_up", "g_proj.1"),
    ("norm", "o_norm"),
    ("output", "o_proj"),
];

pub(super) const NAMES: Names = Names {
    members: |block| if block.is_feed_forward() { ["mlp_norm", "mlp"] } else { ["attn_norm", "attn"] },
    in_block,
    ..Names::USUAL
};

fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    let BlockConfig::KimiDeltaAttention(config) = block else { return renamed(MLP, name, dims) };
    gated_delta_net::in_mixer(MIXER, config.key_heads.expect(RESOLVED) * config.key_size, name, dims)
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let common = gated_delta_net::read_mixer(settings, 1.0)?;
    let mixer = KimiDeltaAttentionConfig::new(common.width)
        .with_key_heads(common.key_heads)
        .with_value_heads(common.value_heads)
        .with_key_size(common.key_size)
        .with_value_size(common.value_size)
        .with_conv_width(common.conv_width)
        .with_negative_eigenvalues(common.negative_eigenvalues)
        .with_min_log_decay(settings.optional("lower_bound", "a number", Value::as_f64)?)
        .with_norm_epsilon(common.norm_epsilon);
    // It chooses kernels and start values. The bound alone chooses the gate's law.
    settings.ignore("safe_gate");
    gated_delta_net::read_around(settings, Architecture::Kda, common.norm_epsilon, mixer.into())
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let mixer = first!(model, KimiDeltaAttention)?;
    Some(json!({
        "architectures": ["KDAForCausalLM"],
        "model_type": "kda",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "num_hidden_layers": layers(&model.blocks),
        "num_heads": mixer.key_heads,
        "num_v_heads": mixer.value_heads,
        "head_dim": mixer.key_size,
        "expand_v": mixer.value_size as f64 / mixer.key_size as f64,
        "conv_size": mixer.conv_width,
        "allow_neg_eigval": mixer.negative_eigenvalues,
        "lower_bound": mixer.min_log_decay,
        // Its quicker kernels hold down to this bound.
        "safe_gate": mixer.min_log_decay.is_some_and(|bound| bound >= -5.0),
        "use_short_conv": true,
        "intermediate_size": first!(model, GatedMlp)?.hidden_width,
        "hidden_act": "swish",
        "norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
    }))
}
