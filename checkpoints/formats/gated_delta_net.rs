//! flash-linear-attention's `GatedDeltaNetForCausalLM`.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    names::{Fields, half, layers, renamed},
};
use crate::{
    blocks::{GatedDeltaNetConfig, GatedMlpConfig},
    checkpoints::layout::{Layout, Part},
    models::{Architecture, BlockConfig, LanguageModelConfig},
};

pub(super) const MLP: &Fields = &[("gate", "gate_proj"), ("up", "up_proj"), ("down", "down_proj")];

pub(super) const RESOLVED: &str = "a model's configuration has every size written out";

const MIXER: &Fields = &[
    ("step", "a_proj"),
    ("step_bias", "dt_bias"),
    ("log_decay_rate", "A_log"),
    ("beta", "b_proj"),
    ("gate", "g_proj"),
    ("norm", "o_norm"),
    ("output", "o_proj"),
];

pub(super) fn names(has: impl Fn(&str) -> bool) -> Names {
    let is_fused = has("model.layers.0.mlp.gate_proj.weight") && !has("model.layers.0.mlp.up_proj.weight");
    Names {
        members: |block| if block.is_feed_forward() { ["mlp_norm", "mlp"] } else { ["attn_norm", "attn"] },
        in_block: if is_fused { in_fused_block } else { in_block },
        // Releases before March 2025 had this parameter, but never read it.
        unused: &["model.layers.*.attn.D"],
        ..Names::USUAL
    }
}

/// In early releases, `gate_proj` holds the gate and then the up projection.
fn in_fused_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    match (block, name, dims) {
        (BlockConfig::GatedMlp(_), "gate.weight" | "up.weight", &[width, hidden]) => {
            half("gate_proj.weight", name == "up.weight", [width, hidden])
        }
        _ => in_block(block, name, dims),
    }
}

pub(super) fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    let BlockConfig::GatedDeltaNet(config) = block else { return renamed(MLP, name, dims) };
    let keys = config.key_heads.expect(RESOLVED) * config.key_size;
    in_mixer(MIXER, keys, name, dims)
}

/// Of a delta rule whose queries have this many channels. `q`, `k` and `v` each have a projection and a convolution.
pub(super) fn in_mixer(fields: &Fields, keys: usize, name: &str, dims: &[usize]) -> Layout {
    let parts = |module: &str, channels: usize, rest: &[usize]| {
        let part =
            |(letter, count)| Part::new(format!("{letter}_{module}.weight"), &[&[count], rest].concat());
        Layout::new([('q', keys), ('k', keys), ('v', channels - 2 * keys)].map(part))
    };
    match name {
        "qkv.weight" => parts("proj", dims[1], &[dims[0]]).transposed(),
        "conv.weight" => parts("conv1d", dims[0], &[1, dims[1]]),
        _ => renamed(fields, name, dims),
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let mixer = read_mixer(settings, 2.0)?;
    read_around(settings, Architecture::GatedDelta, mixer.norm_epsilon, mixer.into())
}

/// `usual_expansion` is the default of `expand_v`.
pub(super) fn read_mixer(
    settings: &mut Settings,
    usual_expansion: f64,
) -> Result<GatedDeltaNetConfig, String> {
    let (heads, key_size) = (settings.size("num_heads")?, settings.size("head_dim")?);
    Ok(GatedDeltaNetConfig::new(settings.size("hidden_size")?)
        .with_key_heads(Some(heads))
        .with_value_heads(Some(settings.size_or("num_v_heads", heads)?))
        .with_key_size(key_size)
        .with_value_size((key_size as f64 * settings.number_or("expand_v", usual_expansion)?) as usize)
        .with_conv_width(settings.size_or("conv_size", 4)?)
        .with_negative_eigenvalues(settings.flag_or("allow_neg_eigval", false)?)
        .with_norm_epsilon(settings.number_or("norm_eps", 1e-6)?))
}

/// The model whose layers have this mixer and an MLP.
pub(super) fn read_around(
    settings: &mut Settings,
    architecture: Architecture,
    epsilon: f64,
    mixer: BlockConfig,
) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (mixer.get().width(), settings.layers("num_hidden_layers")?);
    let usual_hidden = (width as f64 * settings.number_or("hidden_ratio", 4.0)? * 2.0 / 3.0).floor();
    let hidden = settings.size_or("intermediate_size", ((usual_hidden / 256.0).ceil() * 256.0) as usize)?;
    for key in ["hidden_act", "output_gate_activation", "qk_activation"] {
        settings.only(key, ["swish", "silu"])?;
    }
    for key in ["use_gate", "use_short_conv", "use_beta", "use_output_norm"] {
        settings.only(key, [true])?;
    }
    for key in ["attn", "attnres_block_size"] {
        settings.only(key, [Value::Null])?;
    }
    settings.only("qk_norm", ["l2"])?;
    settings.only("norm_first", [false])?;
    settings.only("expand_k", [1])?;
    let layer = [mixer, GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).into()];
    Ok(LanguageModelConfig::new(
        architecture,
        settings.size("vocab_size")?,
        width,
        vec![layer; layers].concat(),
    )
    .with_norm_epsilon(epsilon)
    .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let mixer = first!(model, GatedDeltaNet)?;
    Some(json!({
        "architectures": ["GatedDeltaNetForCausalLM"],
        "model_type": "gated_deltanet",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "num_hidden_layers": layers(&model.blocks),
        "num_heads": mixer.key_heads,
        "num_v_heads": mixer.value_heads,
        "head_dim": mixer.key_size,
        "expand_v": mixer.value_size as f64 / mixer.key_size as f64,
        "conv_size": mixer.conv_width,
        "allow_neg_eigval": mixer.negative_eigenvalues,
        "use_gate": true,
        "use_short_conv": true,
        "intermediate_size": first!(model, GatedMlp)?.hidden_width,
        "hidden_act": "swish",
        "norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
    }))
}
