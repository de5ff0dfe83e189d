//! transformers' `FalconH1ForCausalLM`.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    gated_delta_net::MLP,
    hybrid::{self, ATTENTION, joined},
    mamba2,
    names::{layers, renamed},
};
use crate::{
    blocks::{GatedMlpConfig, GatedNorm, Mamba2Config, ParallelHybridConfig},
    models::{Architecture, LanguageModelConfig},
};

pub(super) const NAMES: Names = Names {
    embedding: "embed_tokens",
    final_norm: "final_layernorm",
    members: |block| {
        if block.is_feed_forward() { ["pre_ff_layernorm", "feed_forward"] } else { ["input_layernorm", ""] }
    },
    in_block: |_, name, dims| match name.split_once('.') {
        Some(("mamba", name)) => renamed(mamba2::FIELDS, name, dims).after("mamba."),
        Some(("attention", name)) => renamed(ATTENTION, name, dims).after("self_attn."),
        _ => renamed(MLP, name, dims),
    },
    ..Names::USUAL
};

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (settings.size("hidden_size")?, settings.layers("num_hidden_layers")?);
    let epsilon = settings.number_or("rms_norm_eps", 1e-5)?;
    let mamba = read_mamba(settings, width)?.with_norm_epsilon(epsilon).with_residual_blocks(2 * layers);
    let attention = hybrid::read_attention(settings, width, None)?;
    // Scaling the keys scales the scores.
    let scale = settings.number_or("key_multiplier", 1.0)? / (attention.head_size as f64).sqrt();
    let theta = hybrid::read_rope_theta(settings)?.ok_or("`rope_theta` is null, but needs to be a number")?;
    let mut pair = |keys: [&str; 2]| -> Result<_, String> {
        Ok(Some([settings.number_or(keys[0], 1.0)?, settings.number_or(keys[1], 1.0)?]))
    };
    let mixer =
        ParallelHybridConfig::new(mamba, attention.with_scale(Some(scale)).with_rope_theta(Some(theta)))
            .with_input_multipliers(pair(["ssm_in_multiplier", "attention_in_multiplier"])?)
            .with_output_multipliers(pair(["ssm_out_multiplier", "attention_out_multiplier"])?);
    let mlp = GatedMlpConfig::new(width)
        .with_hidden_width(Some(settings.size("intermediate_size")?))
        .with_multipliers(Some(settings.multipliers("mlp_multipliers")?));
    settings.only("hidden_act", ["silu", "swish"])?;
    settings.only("mlp_bias", [false])?;
    settings.only("mamba_use_mlp", [true])?;
    settings.only("attn_layer_indices", [Value::Null])?;
    settings.ignore("num_logits_to_keep mlp_expansion_factor expand");

    let blocks = vec![[mixer.into(), mlp.into()]; layers].concat();
    Ok(LanguageModelConfig::new(Architecture::Mamba2, settings.size("vocab_size")?, width, blocks)
        .with_embedding_multiplier(Some(settings.number_or("embedding_multiplier", 1.0)?))
        .with_logits_multiplier(Some(settings.number_or("lm_head_multiplier", 1.0)?))
        .with_norm_epsilon(epsilon)
        .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

fn read_mamba(settings: &mut Settings, width: usize) -> Result<Mamba2Config, String> {
    let expanded = settings.size_or("mamba_expand", 2)? * width;
    let inner_width =
        if settings.is_null("mamba_d_ssm") { expanded } else { settings.size("mamba_d_ssm")? };
    let mamba = hybrid::read_mamba(settings, width, inner_width)?;
    if settings.flag_or("projectors_bias", false)? != mamba.bias {
        return Err(
            "`projectors_bias` differs from `mamba_proj_bias`, but only both or neither is implemented"
                .into(),
        );
    }
    let order =
        match (settings.flag_or("mamba_rms_norm", false)?, settings.flag_or("mamba_norm_before_gate", true)?)
        {
            (false, _) => GatedNorm::GateOnly,
            (true, true) => GatedNorm::NormThenGate,
            (true, false) => GatedNorm::GateThenNorm,
        };
    Ok(mamba.with_gated_norm(Some(order)).with_multipliers(Some(settings.multipliers("ssm_multipliers")?)))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let (mixer @ ParallelHybridConfig { mamba, attention, .. }, mlp) =
        (first!(model, ParallelHybrid)?, first!(model, GatedMlp)?);
    let [inputs, outputs] =
        [mixer.input_multipliers, mixer.output_multipliers].map(|pair| pair.unwrap_or([1.0; 2]));
    let own = json!({
        "architectures": ["FalconH1ForCausalLM"],
        "model_type": "falcon_h1",
        "num_hidden_layers": layers(&model.blocks),
        "mamba_d_ssm": mamba.inner_width(),
        "mamba_rms_norm": mamba.gated_norm != Some(GatedNorm::GateOnly),
        "mamba_norm_before_gate": mamba.gated_norm == Some(GatedNorm::NormThenGate),
        "projectors_bias": mamba.bias,
        "ssm_multipliers": mamba.multipliers.unwrap_or([1.0; 5]),
        "ssm_in_multiplier": inputs[0],
        "ssm_out_multiplier": outputs[0],
        "attention_in_multiplier": inputs[1],
        "attention_out_multiplier": outputs[1],
        "key_multiplier": attention.scale? * (attention.head_size as f64).sqrt(),
        "mlp_multipliers": mlp.multipliers.unwrap_or([1.0; 2]),
        "embedding_multiplier": model.embedding_multiplier.unwrap_or(1.0),
        "lm_head_multiplier": model.logits_multiplier.unwrap_or(1.0),
        "intermediate_size": mlp.hidden_width,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
    });
    let rope = hybrid::write_rope(attention.rope_theta);
    Some(joined([own, hybrid::write_common(model, attention), hybrid::write_mamba(mamba), rope]))
}
