//! transformers' `OlmoHybridForCausalLM`. In a layer with attention, each norm follows its block.

use serde_json::{Value, json};

use super::{
    Names, Settings, first, gated_delta_net,
    hybrid::{self, ATTENTION, Layer, joined},
    names::{layers, renamed},
};
use crate::{
    blocks::{GatedDeltaNetConfig, GatedMlpConfig},
    checkpoints::{
        files::Shapes,
        layout::{Layout, Part},
    },
    models::{Architecture, LanguageModelConfig},
};

/// That of the gated delta net's norm, whatever `rms_norm_eps` says.
const GATED_NORM_EPSILON: f64 = 1e-5;
/// transformers takes either name of a pair for the other.
const SYNONYMS: [[&str; 2]; 2] =
    [["attention_layer_norm", "input_layernorm"], ["feedforward_layer_norm", "post_attention_layernorm"]];

pub(super) const NAMES: Names = Names {
    embedding: "embed_tokens",
    members: |block| match Layer::of(block) {
        Layer::Recurrent => ["attention_layer_norm", "linear_attn"],
        Layer::Attention => ["attention_layer_norm", "self_attn"],
        Layer::Mlp => ["feedforward_layer_norm", "mlp"],
    },
    post_norm: |block| {
        if block.is_feed_forward() { "post_feedforward_layernorm" } else { "post_attention_layernorm" }
    },
    in_block: |block, name, dims| match Layer::of(block) {
        Layer::Attention => renamed(ATTENTION, name, dims),
        _ => gated_delta_net::in_block(block, name, dims),
    },
    adapt,
    ..Names::USUAL
};

pub(super) const MODULE_NAMES: Names = Names {
    members: |block| {
        let [norm, module] = (NAMES.members)(block);
        [SYNONYMS.into_iter().find(|[stored, _]| *stored == norm).map_or(norm, |[_, loaded]| loaded), module]
    },
    ..NAMES
};

fn adapt(mut layout: Layout, stored: &Shapes) -> Layout {
    match &mut layout.parts[..] {
        [Part { name, .. }] if !stored.contains_key(name) => {
            let swaps = SYNONYMS
                .into_iter()
                .flat_map(|[one, other]| [name.replace(one, other), name.replace(other, one)]);
            if let Some(synonym) = swaps.into_iter().find(|synonym| stored.contains_key(synonym)) {
                *name = synonym;
            }
        }
        [first, _, _] if first.name.ends_with("q_conv1d.weight") => {
            layout.parts = stored_convolution(&layout.parts, stored).unwrap_or(layout.parts);
        }
        _ => {}
    }
    layout
}

/// transformers joins the three convolutions on loading. It saves them as one, or cut into equal thirds.
fn stored_convolution(parts: &[Part], stored: &Shapes) -> Option<Vec<Part>> {
    let whole = parts[0].name.replace("q_conv1d", "conv1d");
    let names = if stored.contains_key(&whole) {
        vec![&whole]
    } else {
        parts.iter().map(|part| &part.name).collect()
    };
    let part = |name: &String| {
        stored
            .get(name)
            .filter(|shape| shape.get(1..) == parts[0].shape.get(1..))
            .map(|shape| Part::new(name, shape))
    };
    let found: Vec<_> = names.into_iter().map(part).collect::<Option<_>>()?;
    let channels = |parts: &[Part]| parts.iter().map(|part| part.shape[0]).sum::<usize>();
    (channels(&found) == channels(parts) && found.iter().all(|part| part.shape[0] > 0)).then_some(found)
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, epsilon) = (settings.size("hidden_size")?, settings.number_or("rms_norm_eps", 1e-6)?);
    let usual = |index: usize, count: usize| {
        if index % 4 == 3.min(count - 1) { Layer::Attention } else { Layer::Recurrent }
    };
    let mixers = hybrid::read_mixers(settings, usual)?;
    let attention = hybrid::read_attention(settings, width, None)?
        .with_rope_theta(hybrid::read_rope_theta(settings)?)
        .with_norm_epsilon(Some(epsilon));
    let linear = GatedDeltaNetConfig::new(width)
        .with_key_heads(Some(settings.size("linear_num_key_heads")?))
        .with_value_heads(Some(settings.size("linear_num_value_heads")?))
        .with_key_size(settings.size("linear_key_head_dim")?)
        .with_value_size(settings.size("linear_value_head_dim")?)
        .with_conv_width(settings.size_or("linear_conv_kernel_dim", 4)?)
        .with_negative_eigenvalues(settings.flag_or("linear_allow_neg_eigval", true)?)
        .with_norm_epsilon(GATED_NORM_EPSILON);
    let mlp = GatedMlpConfig::new(width).with_hidden_width(Some(settings.size("intermediate_size")?));
    settings.only("hidden_act", ["silu", "swish"])?;
    settings.only("linear_use_gate", [true])?;
    settings.ignore("linear_a_log_min linear_a_log_max linear_dt_min linear_dt_max linear_dt_init_floor");

    let has_attention = |block: &usize| mixers[block / 2] == Layer::Attention;
    let mixer =
        |layer| if layer == Layer::Attention { attention.clone().into() } else { linear.clone().into() };
    let blocks = mixers.iter().flat_map(|&layer| [mixer(layer), mlp.clone().into()]).collect();
    Ok(LanguageModelConfig::new(Architecture::GatedDelta, settings.size("vocab_size")?, width, blocks)
        .with_post_norm_blocks(Some((0..2 * mixers.len()).filter(has_attention).collect()))
        .with_norm_epsilon(epsilon)
        .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let (linear, attention) = (first!(model, GatedDeltaNet)?, first!(model, SelfAttention)?);
    let own = json!({
        "architectures": ["OlmoHybridForCausalLM"],
        "model_type": "olmo_hybrid",
        "num_hidden_layers": layers(&model.blocks),
        "layer_types": Vec::from_iter(hybrid::mixers(model).map(Layer::name)),
        "linear_num_key_heads": linear.key_heads,
        "linear_num_value_heads": linear.value_heads,
        "linear_key_head_dim": linear.key_size,
        "linear_value_head_dim": linear.value_size,
        "linear_conv_kernel_dim": linear.conv_width,
        "linear_allow_neg_eigval": linear.negative_eigenvalues,
        "intermediate_size": first!(model, GatedMlp)?.hidden_width,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        // transformers' defaults are ids in OLMo's own vocabulary.
        "pad_token_id": null,
        "eos_token_id": null,
    });
    Some(joined([own, hybrid::write_common(model, attention), hybrid::write_rope(attention.rope_theta)]))
}
