//! transformers' `Qwen3_5ForCausalLM`, alone or within a multimodal model.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    gated_delta_net::MLP,
    hybrid::{self, ATTENTION, Layer, or_usual},
    names::{Fields, layers, renamed},
};
use crate::{
    blocks::{GatedAttentionConfig, GatedDeltaNetConfig, GatedMlpConfig},
    checkpoints::layout::{Layout, Part},
    models::{Architecture, BlockConfig, LanguageModelConfig},
};

/// Where a multimodal model keeps its text model. Some releases of transformers repeat the prefix on saving.
const MULTIMODAL_STACKS: [&str; 2] =
    ["model.language_model.", "model.language_model.language_model.language_model."];

const LINEAR: &Fields = &[
    ("qkv", "in_proj_qkv"),
    ("gate", "in_proj_z"),
    ("step", "in_proj_a"),
    ("beta", "in_proj_b"),
    ("conv", "conv1d"),
    ("step_bias", "dt_bias"),
    ("log_decay_rate", "A_log"),
    ("output", "out_proj"),
];

pub(super) fn names(has: impl Fn(&str) -> bool) -> Names {
    let holds_stack =
        |stack: &&str| ["embed_tokens", "norm"].iter().any(|name| has(&format!("{stack}{name}.weight")));
    Names {
        stack: MULTIMODAL_STACKS.into_iter().find(holds_stack).unwrap_or("model."),
        embedding: "embed_tokens",
        members: |block| match block {
            BlockConfig::GatedAttention(_) => ["input_layernorm", "self_attn"],
            _ if block.is_feed_forward() => ["post_attention_layernorm", "mlp"],
            _ => ["input_layernorm", "linear_attn"],
        },
        in_block,
        has_offset_norms: true,
        // The vision tower and the head that drafts a second token, wherever transformers has put them.
        unused: &[
            "visual.*",
            "model.visual.*",
            "model.language_model.visual.*",
            "mtp.*",
            "model.mtp.*",
            "model.language_model.mtp.*",
        ],
        ..Names::USUAL
    }
}

fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    match (block, name, dims) {
        // Each head's query is followed by its gate.
        (BlockConfig::GatedAttention(config), "query.weight" | "gate.weight", &[width, outputs]) => {
            let (run, turn) = (config.head_size * width, [usize::from(name == "gate.weight"), 2]);
            Layout::new([Part::shared("q_proj.weight", &[2 * outputs, width], run, turn)]).transposed()
        }
        (BlockConfig::GatedAttention(_), ..) => {
            Layout { is_offset: name.contains("_norm"), ..renamed(ATTENTION, name, dims) }
        }
        (BlockConfig::GatedMlp(_), ..) => renamed(MLP, name, dims),
        _ => renamed(LINEAR, name, dims),
    }
}

pub(super) fn attention(model: &LanguageModelConfig) -> Option<&GatedAttentionConfig> {
    first!(model, GatedAttention)
}

pub(super) fn read_multimodal(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let model = settings.nested("text_config", read)?;
    settings.ignore(
        "vision_config image_token_id video_token_id vision_start_token_id vision_end_token_id \
         language_model_only hidden_size",
    );
    let is_tied = settings.flag_or("tie_word_embeddings", model.tied_head)?;
    Ok(model.with_tied_head(is_tied))
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, epsilon) = (settings.size("hidden_size")?, settings.number_or("rms_norm_eps", 1e-6)?);
    let linear = GatedDeltaNetConfig::new(width)
        .with_key_heads(Some(settings.size("linear_num_key_heads")?))
        .with_value_heads(Some(settings.size("linear_num_value_heads")?))
        .with_key_size(settings.size("linear_key_head_dim")?)
        .with_value_size(settings.size("linear_value_head_dim")?)
        .with_conv_width(settings.size_or("linear_conv_kernel_dim", 4)?)
        .with_norm_epsilon(epsilon);
    let full = read_attention(settings, width)?.with_norm_epsilon(epsilon);
    let mlp = GatedMlpConfig::new(width).with_hidden_width(Some(settings.size("intermediate_size")?));
    let interval = settings.size_or("full_attention_interval", 4)?;
    let usual = |index: usize, _| {
        if (index + 1).is_multiple_of(interval) { Layer::Attention } else { Layer::Recurrent }
    };
    let mixer = |layer| if layer == Layer::Attention { full.clone().into() } else { linear.clone().into() };
    let blocks = hybrid::read_mixers(settings, usual)?
        .into_iter()
        .flat_map(|layer| [mixer(layer), mlp.clone().into()])
        .collect();
    for key in ["hidden_act", "output_gate_type"] {
        settings.only(key, ["silu", "swish"])?;
    }
    // Without experts, every layer has a plain MLP.
    settings.ignore("mlp_only_layers mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings");
    Ok(LanguageModelConfig::new(Architecture::GatedDelta, settings.size("vocab_size")?, width, blocks)
        .with_norm_epsilon(epsilon)
        .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

fn read_attention(settings: &mut Settings, width: usize) -> Result<GatedAttentionConfig, String> {
    let read_rope = |settings: &mut Settings, [theta, share]: [f64; 2]| -> Result<_, String> {
        Ok([settings.number_or("rope_theta", theta)?, settings.number_or("partial_rotary_factor", share)?])
    };
    let outer = read_rope(settings, [1e4, 0.25])?;
    let [theta, share] = settings.nested("rope_parameters", |settings| {
        settings.only("rope_type", ["default"])?;
        settings.only("type", ["default"])?;
        // Text has the same position on all three axes.
        settings.ignore("mrope_section mrope_interleaved");
        read_rope(settings, outer)
    })?;
    settings.only("attention_bias", [false])?;
    settings.only("attention_dropout", [0.0])?;
    settings.only("attn_output_gate", [true])?;
    let head_size = settings.size("head_dim")?;
    Ok(GatedAttentionConfig::new(width)
        .with_query_heads(Some(settings.size("num_attention_heads")?))
        .with_key_heads(Some(settings.size("num_key_value_heads")?))
        .with_head_size(head_size)
        .with_rotary_size(Some((head_size as f64 * share) as usize))
        .with_rope_theta(theta))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let linear = or_usual(first!(model, GatedDeltaNet), GatedDeltaNetConfig::new(model.width));
    let full = or_usual(attention(model), GatedAttentionConfig::new(model.width));
    let (rotary_size, head_size) = (full.rotary_size?, full.head_size as f64);
    // Readers round the product of the share and the head size down.
    let shares = [0.0, 0.5].map(|margin| (rotary_size as f64 + margin) / head_size);
    let is_attention = || hybrid::mixers(model).map(|layer| layer == Layer::Attention);
    let interval = is_attention().take_while(|is_attention| !is_attention).count() + 1;
    let is_regular = (1usize..)
        .zip(is_attention())
        .all(|(number, is_attention)| is_attention == number.is_multiple_of(interval));
    // llama.cpp reads this, and not `layer_types`.
    let regular = if is_regular { json!({"full_attention_interval": interval}) } else { Value::Null };
    let settings = json!({
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "num_hidden_layers": layers(&model.blocks),
        "layer_types": Vec::from_iter(hybrid::mixers(model).map(Layer::name)),
        "linear_num_key_heads": linear.key_heads,
        "linear_num_value_heads": linear.value_heads,
        "linear_key_head_dim": linear.key_size,
        "linear_value_head_dim": linear.value_size,
        "linear_conv_kernel_dim": linear.conv_width,
        "num_attention_heads": full.query_heads,
        "num_key_value_heads": full.key_heads,
        "head_dim": full.head_size,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": full.rope_theta,
            "partial_rotary_factor": shares.into_iter().find(|share| (share * head_size) as usize == rotary_size),
            "mrope_interleaved": true,
            "mrope_section": ([2, 1, 0].map(|extra| (rotary_size / 2 + extra) / 3)),
        },
        "intermediate_size": first!(model, GatedMlp)?.hidden_width,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
    });
    Some(hybrid::joined([settings, regular]))
}
