//! What transformers' hybrids have in common: attention's settings and names, Mamba2's, and the list of layers.

use serde_json::{Value, json};

use super::{Settings, names::Fields, settings::MAX_LAYERS};
use crate::{
    blocks::{Mamba2Config, SelfAttentionConfig, Stackable},
    models::{BlockConfig, LanguageModelConfig},
};

pub(super) const ATTENTION: &Fields = &[
    ("query", "q_proj"),
    ("key", "k_proj"),
    ("value", "v_proj"),
    ("output", "o_proj"),
    ("query_norm", "q_norm"),
    ("key_norm", "k_norm"),
];

/// transformers' default.
const ROPE_THETA: f64 = 1e4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    Recurrent,
    Attention,
    Mlp,
}

impl Layer {
    pub fn of(block: &BlockConfig) -> Self {
        match block {
            BlockConfig::GatedAttention(_) | BlockConfig::SelfAttention(_) => Self::Attention,
            _ if block.is_feed_forward() => Self::Mlp,
            _ => Self::Recurrent,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Recurrent => "linear_attention",
            Self::Attention => "full_attention",
            Self::Mlp => "mlp",
        }
    }

    /// Files from before transformers 5 have the shorter names.
    fn named(name: &str) -> Option<Self> {
        match name {
            "linear_attention" | "mamba" => Some(Self::Recurrent),
            "full_attention" | "attention" => Some(Self::Attention),
            "mlp" => Some(Self::Mlp),
            _ => None,
        }
    }
}

/// The kinds of layer that a setting lists, if it is there.
pub(super) fn read_layers(
    settings: &mut Settings,
    key: &str,
    allowed: &[Layer],
) -> Result<Option<Vec<Layer>>, String> {
    let layer = |name: &Value| Layer::named(name.as_str()?).filter(|layer| allowed.contains(layer));
    let list = |names: &Value| {
        names.as_array().filter(|names| (1..=MAX_LAYERS).contains(&names.len()))?.iter().map(layer).collect()
    };
    let names = Vec::from_iter(allowed.iter().map(|layer| format!("{:?}", layer.name()))).join(" or ");
    settings.optional(
        key,
        &format!("a list of {names}, since no other layer, such as a mixture of experts, is implemented"),
        list,
    )
}

/// The mixer of each layer, where each has an MLP too. `usual` gives it from the layer's index and the count.
pub(super) fn read_mixers(
    settings: &mut Settings,
    usual: impl Fn(usize, usize) -> Layer,
) -> Result<Vec<Layer>, String> {
    let count = settings.layers("num_hidden_layers")?;
    let key = if settings.has("layers_block_type") { "layers_block_type" } else { "layer_types" };
    match read_layers(settings, key, &[Layer::Recurrent, Layer::Attention])? {
        None => Ok((0..count).map(|index| usual(index, count)).collect()),
        Some(layers) if layers.len() == count => Ok(layers),
        Some(layers) => {
            Err(format!("`{key}` has {} layers, but `num_hidden_layers` is {count}", layers.len()))
        }
    }
}

pub(super) fn mixers(model: &LanguageModelConfig) -> impl Iterator<Item = Layer> {
    model.blocks.iter().map(Layer::of).filter(|&layer| layer != Layer::Mlp)
}

/// Attention with no rotation and no norms. `head_size` is the default, unless that is the width over the heads.
pub(super) fn read_attention(
    settings: &mut Settings,
    width: usize,
    head_size: Option<usize>,
) -> Result<SelfAttentionConfig, String> {
    settings.only("attention_bias", [false])?;
    settings.only("attention_dropout", [0.0])?;
    settings.only("sliding_window", [Value::Null])?;
    let heads = settings.size("num_attention_heads")?;
    Ok(SelfAttentionConfig::new(width)
        .with_query_heads(Some(heads))
        .with_key_heads(Some(settings.size_or("num_key_value_heads", heads)?))
        .with_head_size(settings.size_or("head_dim", head_size.unwrap_or(width / heads))?))
}

/// `None` if the file sets it to `null`. Files from before transformers 5 have it outside `rope_parameters`.
pub(super) fn read_rope_theta(settings: &mut Settings) -> Result<Option<f64>, String> {
    let read = |settings: &mut Settings, default: Option<f64>| match settings.is_null("rope_theta") {
        true => Ok(None),
        false => Ok(settings.optional("rope_theta", "a number", Value::as_f64)?.or(default)),
    };
    let outer = read(settings, Some(ROPE_THETA))?;
    settings.only("rope_scaling", [Value::Null])?;
    settings.nested("rope_parameters", |settings| {
        settings.only("rope_type", ["default"])?;
        settings.only("type", ["default"])?;
        read(settings, outer)
    })
}

/// Mamba2 as Granite and Falcon-H1 describe it, with heads that are `inner_width` wide together.
pub(super) fn read_mamba(
    settings: &mut Settings,
    width: usize,
    inner_width: usize,
) -> Result<Mamba2Config, String> {
    let heads = settings.size("mamba_n_heads")?;
    if !inner_width.is_multiple_of(heads) {
        return Err(format!("`mamba_n_heads` is {heads}, but needs to divide {inner_width}"));
    }
    settings.only("mamba_d_head", [json!(inner_width / heads), json!("auto")])?;
    settings.ignore("mamba_chunk_size time_step_min time_step_max time_step_floor time_step_rank");
    Ok(Mamba2Config::new(width)
        .with_heads(Some(heads))
        .with_head_size(inner_width / heads)
        .with_state_size(settings.size("mamba_d_state")?)
        .with_groups(settings.size_or("mamba_n_groups", 1)?)
        .with_conv_width(settings.size_or("mamba_d_conv", 4)?)
        .with_conv_bias(settings.flag_or("mamba_conv_bias", true)?)
        .with_bias(settings.flag_or("mamba_proj_bias", false)?)
        .with_step_limits(settings.step_limits("time_step_limit")?))
}

/// What [`read_mamba`] reads.
pub(super) fn write_mamba(mamba: &Mamba2Config) -> Value {
    let settings = json!({
        "mamba_n_heads": mamba.heads(),
        "mamba_d_head": mamba.head_size,
        "mamba_d_state": mamba.state_size,
        "mamba_n_groups": mamba.groups,
        "mamba_d_conv": mamba.conv_width,
        "mamba_conv_bias": mamba.conv_bias,
        "mamba_proj_bias": mamba.bias,
    });
    joined([settings, write_step_limits(mamba)])
}

/// JSON has no infinity, so the default is left out.
pub(super) fn write_step_limits(mamba: &Mamba2Config) -> Value {
    mamba.step_limits.map_or(Value::Null, |limits| json!({"time_step_limit": limits}))
}

/// The model's own settings and what [`read_attention`] reads.
pub(super) fn write_common(model: &LanguageModelConfig, attention: &SelfAttentionConfig) -> Value {
    json!({
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "tie_word_embeddings": model.tied_head,
        "num_attention_heads": attention.query_heads,
        "num_key_value_heads": attention.key_heads,
        "head_dim": attention.head_size,
    })
}

pub(super) fn write_rope(theta: Option<f64>) -> Value {
    json!({"rope_parameters": {"rope_type": "default", "rope_theta": theta}})
}

/// A file has the sizes of each kind of block, even of one that the model lacks.
pub(super) fn or_usual<C: Stackable>(block: Option<&C>, usual: C) -> C {
    block.cloned().unwrap_or_else(|| usual.resolved())
}

/// The settings of all these objects.
pub(super) fn joined(objects: impl IntoIterator<Item = Value>) -> Value {
    let entries = objects.into_iter().filter_map(|object| object.as_object().cloned());
    Value::Object(entries.flatten().collect())
}
