//! flash-linear-attention's `Mamba3ForCausalLM`, and what it shares with mamba-ssm's layer.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    hybrid::joined,
    names::{Fields, rename, renamed},
};
use crate::{
    blocks::{Mamba3Config, RateLaw},
    checkpoints::layout::Layout,
    models::{Architecture, LanguageModelConfig},
};

const FIELDS: &Fields = &[
    ("input", "in_proj"),
    ("step_bias", "dt_bias"),
    ("b_norm", "B_norm"),
    ("c_norm", "C_norm"),
    ("b_bias", "B_bias"),
    ("c_bias", "C_bias"),
    ("skip", "D"),
    ("output", "out_proj"),
];

pub(super) const NAMES: Names = Names {
    stack: "backbone.",
    final_norm: "norm_f",
    in_block: |_, name, dims| in_mixer(name, dims),
    ..Names::USUAL
};

pub(super) fn in_mixer(name: &str, dims: &[usize]) -> Layout {
    match (name, dims) {
        // The middle axis is MIMO's rank.
        ("b_bias" | "c_bias", &[heads, size]) => Layout::whole(rename(FIELDS, name), &[heads, 1, size]),
        _ => renamed(FIELDS, name, dims),
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (settings.size("hidden_size")?, settings.layers("num_hidden_layers")?);
    let epsilon = settings.number_or("norm_eps", 1e-5)?;
    let block = read_mixer(settings, width, ["head_dim", "state_size", "n_groups"])?
        .with_rate_law(RateLaw::Softplus)
        .with_bias(settings.flag_or("use_bias", false)?)
        .with_norm_epsilon(epsilon)
        .with_residual_blocks(layers);
    settings.only("hidden_act", ["silu", "swish"])?;
    settings.only("num_heads", [block.expand * width / block.head_size])?;
    settings.ignore("residual_in_fp32 rescale_prenorm_residual");
    Ok(LanguageModelConfig::new(
        Architecture::Mamba3,
        settings.size("vocab_size")?,
        width,
        vec![block.into(); layers],
    )
    .with_norm_epsilon(epsilon)
    .with_tied_head(settings.flag_or("tie_word_embeddings", false)?))
}

/// The settings that both libraries have, with their names for the head size, the state's size and the groups.
pub(super) fn read_mixer(
    settings: &mut Settings,
    width: usize,
    [head, state, groups]: [&str; 3],
) -> Result<Mamba3Config, String> {
    if settings.flag_or("is_mimo", false)? {
        return Err("`is_mimo` is true, but only Mamba-3's SISO form is implemented, and not MIMO".into());
    }
    let state_size = settings.size_or(state, 128)?;
    let is_fraction = |value: &Value| value.as_f64().filter(|fraction| [0.5, 1.0].contains(fraction));
    let fraction = settings.optional("rope_fraction", "0.5 or 1", is_fraction)?.unwrap_or(0.5);
    settings.ignore("mimo_rank fuse_pregate_headwise_norm dt_min dt_max dt_init_floor chunk_size dropout");
    Ok(Mamba3Config::new(width)
        .with_expand(settings.size_or("expand", 2)?)
        .with_head_size(settings.size_or(head, 64)?)
        .with_state_size(state_size)
        .with_groups(settings.size_or(groups, 1)?)
        .with_angles(Some((state_size as f64 * fraction) as usize / 2))
        .with_min_rate(settings.number_or("A_floor", 1e-4)?)
        .with_output_norm(settings.flag_or("is_outproj_norm", false)?))
}

/// The inverse of [`read_mixer`].
pub(super) fn write_mixer(block: &Mamba3Config, [head, state, groups]: [&str; 3]) -> Value {
    json!({
        "expand": block.expand,
        head: block.head_size,
        state: block.state_size,
        groups: block.groups,
        "rope_fraction": if block.angles == Some(block.state_size / 2) { 1.0 } else { 0.5 },
        "A_floor": block.min_rate,
        "is_outproj_norm": block.output_norm,
        "is_mimo": false,
    })
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let block = first!(model, Mamba3)?;
    let own = json!({
        "architectures": ["Mamba3ForCausalLM"],
        "model_type": "mamba3",
        "vocab_size": model.vocabulary,
        "hidden_size": model.width,
        "num_hidden_layers": model.blocks.len(),
        "use_bias": block.bias,
        "norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied_head,
    });
    Some(joined([own, write_mixer(block, ["head_dim", "state_size", "n_groups"])]))
}
