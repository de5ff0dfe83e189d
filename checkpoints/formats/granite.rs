//! transformers' `GraniteMoeHybridForCausalLM` without experts: Granite 4.0 and 4.0-H.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    hybrid::{self, ATTENTION, Layer, joined, or_usual},
    mamba2,
    names::{half, layers, renamed},
};
use crate::{
    blocks::{GatedMlpConfig, Mamba2Config, SelfAttentionConfig},
    checkpoints::layout::Layout,
    models::{Architecture, BlockConfig, LanguageModelConfig},
};

pub(super) const NAMES: Names = Names {
    embedding: "embed_tokens",
    members: |block| match Layer::of(block) {
        Layer::Recurrent => ["input_layernorm", "mamba"],
        Layer::Attention => ["input_layernorm", "self_attn"],
        Layer::Mlp => ["post_attention_layernorm", "shared_mlp"],
    },
    in_block,
    ..Names::USUAL
};

fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    match (Layer::of(block), name, dims) {
        (Layer::Mlp, "gate.weight" | "up.weight", &[width, hidden]) => {
            half("input_linear.weight", name == "up.weight", [width, hidden])
        }
        (Layer::Mlp, ..) => renamed(&[("down", "output_linear")], name, dims),
        (Layer::Attention, ..) => renamed(ATTENTION, name, dims),
        (Layer::Recurrent, ..) => renamed(mamba2::FIELDS, name, dims),
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    // transformers' default is 8.
    if !settings.has("num_local_experts") || settings.count_or_zero("num_local_experts")? > 0 {
        return Err("`num_local_experts` is not 0, but a mixture of experts is not implemented".into());
    }
    let (width, epsilon) = (settings.size("hidden_size")?, settings.number_or("rms_norm_eps", 1e-6)?);
    let mixers = hybrid::read_mixers(settings, |_, _| Layer::Recurrent)?;
    let inner_width = settings.size_or("mamba_expand", 2)? * width;
    let mamba = hybrid::read_mamba(settings, width, inner_width)?
        .with_norm_epsilon(epsilon)
        .with_residual_blocks(2 * mixers.len());
    let is_rope = |kind: &Value| (kind == "rope" || kind == "nope").then(|| kind == "rope");
    let rotates =
        settings.optional("position_embedding_type", "\"rope\" or \"nope\"", is_rope)? == Some(true);
    let attention = hybrid::read_attention(settings, width, None)?
        .with_rope_theta(hybrid::read_rope_theta(settings)?.filter(|_| rotates))
        .with_scale(Some(settings.number_or("attention_multiplier", 1.0)?));
    let mlp = GatedMlpConfig::new(width).with_hidden_width(Some(settings.size("shared_intermediate_size")?));
    settings.only("hidden_act", ["silu", "swish"])?;
    settings.only("normalization_function", ["rmsnorm"])?;
    settings.only("mlp_bias", [false])?;
    // All but the first belong to the experts.
    settings.ignore(
        "init_method intermediate_size num_experts_per_tok output_router_logits router_aux_loss_coef",
    );

    let mixer =
        |layer| if layer == Layer::Attention { attention.clone().into() } else { mamba.clone().into() };
    let blocks = mixers.into_iter().flat_map(|layer| [mixer(layer), mlp.clone().into()]).collect();
    Ok(LanguageModelConfig::new(Architecture::Mamba2, settings.size("vocab_size")?, width, blocks)
        .with_embedding_multiplier(Some(settings.number_or("embedding_multiplier", 1.0)?))
        .with_residual_multiplier(Some(settings.number_or("residual_multiplier", 1.0)?))
        .with_logits_multiplier(Some(settings.number_or("logits_scaling", 1.0)?.recip()))
        .with_norm_epsilon(epsilon)
        .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let mamba = or_usual(first!(model, Mamba2), Mamba2Config::new(model.width).with_head_size(1));
    let attention = or_usual(first!(model, SelfAttention), SelfAttentionConfig::new(model.width));
    let hidden = first!(model, GatedMlp)?.hidden_width;
    // Published files have these names, and every release of transformers reads them.
    let name = |layer| if layer == Layer::Attention { "attention" } else { "mamba" };
    let own = json!({
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "num_hidden_layers": layers(&model.blocks),
        "layer_types": Vec::from_iter(hybrid::mixers(model).map(name)),
        "mamba_expand": mamba.expand,
        "position_embedding_type": if attention.rope_theta.is_some() { "rope" } else { "nope" },
        "attention_multiplier": attention.scale,
        "embedding_multiplier": model.embedding_multiplier.unwrap_or(1.0),
        "residual_multiplier": model.residual_multiplier.unwrap_or(1.0),
        "logits_scaling": model.logits_multiplier.map_or(1.0, f64::recip),
        "intermediate_size": hidden,
        "shared_intermediate_size": hidden,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
    });
    let rope = attention.rope_theta.map_or(Value::Null, |theta| hybrid::write_rope(Some(theta)));
    Some(joined([own, hybrid::write_common(model, &attention), hybrid::write_mamba(&mamba), rope]))
}
