//! transformers' `NemotronHForCausalLM` without experts. Each block is a layer of its own.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    gated_delta_net::MLP,
    hybrid::{self, ATTENTION, Layer, joined, or_usual},
    mamba2,
    names::renamed,
    settings::MAX_LAYERS,
};
use crate::{
    blocks::{Mamba2Config, SelfAttentionConfig, SquaredReluMlpConfig},
    models::{Architecture, LanguageModelConfig},
};

/// The characters of `hybrid_override_pattern`, which published files have in place of a list.
const SYMBOLS: [(char, Layer); 3] = [('M', Layer::Recurrent), ('*', Layer::Attention), ('-', Layer::Mlp)];

pub(super) fn names(has: impl Fn(&str) -> bool) -> Names {
    Names {
        stack: if has("model.norm_f.weight") { "model." } else { "backbone." },
        final_norm: "norm_f",
        count_layers: <[_]>::len,
        in_block: |block, name, dims| match Layer::of(block) {
            Layer::Recurrent => renamed(mamba2::FIELDS, name, dims),
            Layer::Attention => renamed(ATTENTION, name, dims),
            Layer::Mlp => renamed(MLP, name, dims),
        },
        // The head that drafts further tokens.
        unused: &["mtp.*"],
        ..Names::USUAL
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, epsilon) = (settings.size("hidden_size")?, settings.number_or("layer_norm_epsilon", 1e-5)?);
    let layers = read_layers(settings)?;
    let mamba = read_mamba(settings, width)?.with_norm_epsilon(epsilon).with_residual_blocks(layers.len());
    let attention = hybrid::read_attention(settings, width, Some(128))?;
    settings.only("attention_head_dim", [attention.head_size])?;
    let mlp = SquaredReluMlpConfig::new(width).with_hidden_width(Some(settings.size("intermediate_size")?));
    settings.only("mlp_hidden_act", ["relu2"])?;
    settings.only("mlp_bias", [false])?;
    settings.only("hidden_dropout", [0.0])?;
    // The model reads none of the first six. The others belong to experts and to the drafting head.
    settings.ignore(
        "rms_norm_eps num_query_groups rope_theta partial_rotary_factor residual_in_fp32 num_logits_to_keep \
         n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size moe_latent_size \
         moe_shared_expert_intermediate_size moe_shared_expert_overlap routed_scaling_factor n_group topk_group \
         norm_topk_prob output_router_logits num_nextn_predict_layers mtp_layers_block_type \
         mtp_hybrid_override_pattern",
    );
    let block = |layer| match layer {
        Layer::Recurrent => mamba.clone().into(),
        Layer::Attention => attention.clone().into(),
        Layer::Mlp => mlp.clone().into(),
    };
    let blocks = layers.into_iter().map(block).collect();
    Ok(LanguageModelConfig::new(Architecture::Mamba2, settings.size("vocab_size")?, width, blocks)
        .with_norm_epsilon(epsilon)
        .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

fn read_layers(settings: &mut Settings) -> Result<Vec<Layer>, String> {
    let layer = |character| Some(SYMBOLS.iter().find(|(symbol, _)| *symbol == character)?.1);
    let pattern = |pattern: &Value| {
        pattern
            .as_str()
            .filter(|pattern| (1..=MAX_LAYERS).contains(&pattern.len()))?
            .chars()
            .map(layer)
            .collect()
    };
    let needed = "a string of M, * and -, since a mixture of experts is not implemented";
    let spelt: Option<Vec<_>> = settings.optional("hybrid_override_pattern", needed, pattern)?;
    let listed = hybrid::read_layers(settings, "layers_block_type", &SYMBOLS.map(|(_, layer)| layer))?;
    let layers = listed.or(spelt).ok_or("lacks the setting `layers_block_type`")?;
    settings.only("num_hidden_layers", [layers.len()])?;
    Ok(layers)
}

fn read_mamba(settings: &mut Settings, width: usize) -> Result<Mamba2Config, String> {
    // Some files have another name for a setting, which then wins.
    let mut key = |usual, other| match settings.has(other) {
        true => {
            settings.ignore(usual);
            other
        }
        false => usual,
    };
    let [groups, conv_width, conv_bias, limits] = [
        key("n_groups", "mamba_n_groups"),
        key("conv_kernel", "mamba_d_conv"),
        key("use_conv_bias", "mamba_conv_bias"),
        key("time_step_limit", "mamba_dt_limit"),
    ];
    settings.only("mamba_hidden_act", ["silu", "swish"])?;
    settings.ignore(
        "expand mamba_expand mamba_proj_bias mamba_num_groups mamba_state_dim chunk_size mamba_chunk_size \
         use_mamba_kernels mamba_ssm_cache_dtype rescale_prenorm_residual time_step_min time_step_max \
         time_step_floor time_step_rank mamba_dt_min mamba_dt_max mamba_dt_init_floor",
    );
    Ok(Mamba2Config::new(width)
        .with_heads(Some(settings.size("mamba_num_heads")?))
        .with_head_size(settings.size("mamba_head_dim")?)
        .with_state_size(settings.size("ssm_state_size")?)
        .with_groups(settings.size_or(groups, 8)?)
        .with_conv_width(settings.size_or(conv_width, 4)?)
        .with_conv_bias(settings.flag_or(conv_bias, true)?)
        .with_bias(settings.flag_or("use_bias", false)?)
        .with_step_limits(settings.step_limits(limits)?))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let mamba = first!(model, Mamba2)?;
    let attention = or_usual(first!(model, SelfAttention), SelfAttentionConfig::new(model.width));
    let mlp = or_usual(first!(model, SquaredReluMlp), SquaredReluMlpConfig::new(model.width));
    let symbol = |block| Some(SYMBOLS.iter().find(|(_, layer)| *layer == Layer::of(block))?.0);
    let own = json!({
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "num_hidden_layers": model.blocks.len(),
        "hybrid_override_pattern": String::from_iter(model.blocks.iter().filter_map(symbol)),
        "mamba_num_heads": mamba.heads(),
        "mamba_head_dim": mamba.head_size,
        "ssm_state_size": mamba.state_size,
        "n_groups": mamba.groups,
        "conv_kernel": mamba.conv_width,
        "use_conv_bias": mamba.conv_bias,
        "use_bias": mamba.bias,
        "mamba_hidden_act": "silu",
        "intermediate_size": mlp.hidden_width,
        "mlp_hidden_act": "relu2",
        "layer_norm_epsilon": model.norm_epsilon,
    });
    Some(joined([own, hybrid::write_common(model, &attention), hybrid::write_step_limits(mamba)]))
}
