//! transformers' `Mamba2ForCausalLM`. flash-linear-attention's has the same tensors, and other names
//! for a few settings.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    names::{Fields, renamed},
};
use crate::{
    blocks::Mamba2Config,
    models::{Architecture, LanguageModelConfig},
};

/// Both libraries' default.
const EPSILON: f64 = 1e-5;

pub(super) const FIELDS: &Fields = &[
    ("input", "in_proj"),
    ("conv", "conv1d"),
    ("step_bias", "dt_bias"),
    ("log_decay_rate", "A_log"),
    ("skip", "D"),
    ("output", "out_proj"),
];

pub(super) fn names(has: impl Fn(&str) -> bool) -> Names {
    Names {
        stack: "backbone.",
        // transformers accepts mamba-ssm's name too.
        embedding: if has("backbone.embedding.weight") { "embedding" } else { "embeddings" },
        final_norm: "norm_f",
        in_block: |_, name, dims| renamed(FIELDS, name, dims),
        ..Names::USUAL
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (settings.size("hidden_size")?, settings.layers("num_hidden_layers")?);
    let is_fla = settings.has("dt_limit");
    let epsilon = settings
        .number_or(if settings.has("norm_eps") { "norm_eps" } else { "layer_norm_epsilon" }, EPSILON)?;
    let block = Mamba2Config::new(width)
        .with_expand(settings.size_or("expand", 2)?)
        .with_head_size(settings.size("head_dim")?)
        .with_state_size(settings.size("state_size")?)
        .with_groups(settings.size("n_groups")?)
        .with_conv_width(settings.size_or("conv_kernel", 4)?)
        .with_conv_bias(settings.flag_or("use_conv_bias", true)?)
        .with_bias(settings.flag_or("use_bias", false)?)
        .with_step_limits(settings.step_limits(if is_fla { "dt_limit" } else { "time_step_limit" })?)
        .with_norm_epsilon(epsilon)
        .with_residual_blocks(layers);
    settings.only("num_heads", [block.expand * width / block.head_size])?;
    settings.only("hidden_act", ["silu", "swish"])?;
    settings.only("rms_norm", [true])?;
    settings.only("rmsnorm", [true])?;
    settings.only("D_has_hdim", [false])?;
    if is_fla {
        settings.only("norm_before_gate", [false])?;
    }
    // An export has each of these two under both libraries' names.
    settings.only("layer_norm_epsilon", [epsilon])?;
    if settings.has("time_step_limit") && settings.step_limits("time_step_limit")? != block.step_limits {
        return Err("has a `time_step_limit` that differs from its `dt_limit`".into());
    }
    // transformers reads neither of the first two, whatever an early conversion says.
    settings.ignore(
        "norm_before_gate intermediate_size chunk_size residual_in_fp32 rescale_prenorm_residual time_step_rank \
         time_step_min time_step_max time_step_floor time_step_scale time_step_init_scheme dt_min dt_max \
         dt_init_floor conv_init A_init_range",
    );
    let vocabulary = settings.size("vocab_size")?;
    let model = LanguageModelConfig::new(Architecture::Mamba2, vocabulary, width, vec![block.into(); layers]);
    Ok(model.with_norm_epsilon(epsilon).with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let block = first!(model, Mamba2)?;
    let mut config = json!({
        "architectures": ["Mamba2ForCausalLM"],
        "model_type": "mamba2",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "num_hidden_layers": model.blocks.len(),
        "expand": block.expand,
        "num_heads": block.expand * model.width / block.head_size,
        "head_dim": block.head_size,
        "state_size": block.state_size,
        "n_groups": block.groups,
        "conv_kernel": block.conv_width,
        "use_conv_bias": block.conv_bias,
        "use_bias": block.bias,
        "hidden_act": "silu",
        "layer_norm_epsilon": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
    });
    // flash-linear-attention would pass over transformers' names, and take its defaults.
    if model.norm_epsilon != EPSILON {
        config["norm_eps"] = json!(model.norm_epsilon);
    }
    if let Some(limits) = block.step_limits {
        config["time_step_limit"] = json!(limits);
        config["dt_limit"] = json!(limits);
    }
    Some(config)
}
