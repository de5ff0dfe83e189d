//! flash-linear-attention's `RWKV7ForCausalLM`. The RWKV project's `Rwkv7ForCausalLM` has the same settings,
//! and RWKV-LM's names.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    names::{Fields, layers, rename, renamed},
    rwkv7_pth,
};
use crate::{
    blocks::{Rwkv7ChannelMixConfig, Rwkv7TimeMixConfig},
    checkpoints::layout::{Layout, Part},
    models::{Architecture, BlockConfig, LanguageModelConfig, NormKind},
};

/// In the order of the rows of `x_x`, in which older files hold them all.
pub(super) const MIXES: &Fields = &[
    ("receptance_mix", "x_r"),
    ("decay_mix", "x_w"),
    ("key_mix", "x_k"),
    ("value_mix", "x_v"),
    ("rate_mix", "x_a"),
    ("gate_mix", "x_g"),
];

const TIME_MIX: &Fields = &[
    ("receptance", "r_proj"),
    ("key", "k_proj"),
    ("value", "v_proj"),
    ("output", "o_proj"),
    ("decay_low_rank", "w_lora"),
    ("rate_low_rank", "a_lora"),
    ("residual_low_rank", "v_lora"),
    ("gate_low_rank", "g_lora"),
    ("down", "lora.0"),
    ("up", "lora.2"),
    ("removal_scale", "k_k"),
    ("rate_blend", "k_a"),
    ("norm", "g_norm"),
];

pub(super) fn names(has: impl Fn(&str) -> bool) -> Names {
    if has("rwkv7.emb.weight") || has("rwkv7.ln_out.weight") {
        let unused = &["rwkv7.blocks.0.att.v0", "rwkv7.blocks.0.att.v1", "rwkv7.blocks.0.att.v2"];
        return Names { stack: "rwkv7.", unused, ..rwkv7_pth::NAMES };
    }
    Names {
        members: |block| if block.is_feed_forward() { ["ffn_norm", "ffn"] } else { ["attn_norm", "attn"] },
        in_block: if has("model.layers.0.attn.x_x") { in_older_block } else { in_block },
        ..Names::USUAL
    }
}

fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    match block {
        BlockConfig::Rwkv7TimeMix(_) if name.ends_with("_mix") => {
            Layout::whole(rename(MIXES, name), &[1, 1, dims[0]])
        }
        BlockConfig::Rwkv7TimeMix(config) if name == "bonus" => bonus(config),
        BlockConfig::Rwkv7TimeMix(_) => renamed(TIME_MIX, name, dims),
        _ => renamed(MIXES, name, dims),
    }
}

fn in_older_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    match (block, MIXES.iter().position(|&(ours, _)| ours == name)) {
        (BlockConfig::Rwkv7TimeMix(_), Some(row)) => {
            Layout::new([Part::shared("x_x", &[MIXES.len(), dims[0]], dims[0], [row, MIXES.len()])])
        }
        _ => in_block(block, name, dims),
    }
}

pub(super) fn bonus(config: &Rwkv7TimeMixConfig) -> Layout {
    Layout::whole("r_k", &[config.width / config.head_size, config.head_size])
}

/// The stack in which each layer has a copy of these two blocks.
pub(super) fn stack(
    vocabulary: usize,
    layers: usize,
    time_mix: &Rwkv7TimeMixConfig,
    hidden: usize,
) -> LanguageModelConfig {
    let channel_mix = Rwkv7ChannelMixConfig::new(time_mix.width).with_hidden_width(Some(hidden));
    let layer = |layer| -> [BlockConfig; 2] {
        [
            time_mix.clone().with_layer(layer).with_layers(layers).into(),
            channel_mix.clone().with_layer(layer).with_layers(layers).into(),
        ]
    };
    LanguageModelConfig::new(
        Architecture::Rwkv7,
        vocabulary,
        time_mix.width,
        (0..layers).flat_map(layer).collect(),
    )
    .with_norm(NormKind::Layer)
    .with_embedding_norm(true)
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (settings.size("hidden_size")?, settings.layers("num_hidden_layers")?);
    let epsilon = settings.number_or("norm_eps", 1e-5)?;
    // The size comes first, as upstream: published files have a number of heads that contradicts it.
    let head_size = match settings.optional_size("head_dim")? {
        Some(size) => size,
        None => width / settings.size("num_heads")?,
    };
    let time_mix = Rwkv7TimeMixConfig::new(width)
        .with_head_size(head_size)
        .with_decay_rank(Some(settings.size("decay_low_rank_dim")?))
        .with_rate_rank(Some(settings.size("a_low_rank_dim")?))
        .with_residual_rank(Some(settings.size("v_low_rank_dim")?))
        .with_gate_rank(Some(settings.size("gate_low_rank_dim")?))
        .with_norm_epsilon(head_size as f64 * epsilon);
    let usual_hidden = (width as f64 * settings.number_or("hidden_ratio", 4.0)? / 32.0).ceil() * 32.0;
    let hidden = settings.size_or("intermediate_size", usual_hidden as usize)?;
    settings.only("value_dim", [json!(width), json!(vec![width; layers])])?;
    settings.only("attention_hidden_size", [width])?;
    settings.only("hidden_act", ["sqrelu"])?;
    settings.only("norm_bias", [true])?;
    settings.only("attn", [Value::Null])?;
    settings.only("use_deep_embed", [false])?;
    // The last three choose a kernel or its rounding. Our state is always f32.
    settings.ignore(
        "num_heads num_attention_heads deep_embed_size wkv_state_dtype wkv_implementation sparse_channel_mix",
    );
    Ok(stack(settings.size("vocab_size")?, layers, &time_mix, hidden)
        .with_norm_epsilon(epsilon)
        .with_embedding_norm(settings.flag_or("norm_first", true)?)
        .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let time_mix = first!(model, Rwkv7TimeMix)?;
    Some(json!({
        "architectures": ["RWKV7ForCausalLM"],
        "model_type": "rwkv7",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "num_hidden_layers": layers(&model.blocks),
        "num_heads": model.width / time_mix.head_size,
        "head_dim": time_mix.head_size,
        "decay_low_rank_dim": time_mix.decay_rank,
        "a_low_rank_dim": time_mix.rate_rank,
        "v_low_rank_dim": time_mix.residual_rank,
        "gate_low_rank_dim": time_mix.gate_rank,
        "intermediate_size": first!(model, Rwkv7ChannelMix)?.hidden_width,
        "hidden_act": "sqrelu",
        "norm_first": model.embedding_norm,
        "norm_bias": true,
        "norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
    }))
}
