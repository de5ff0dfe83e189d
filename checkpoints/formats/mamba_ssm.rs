//! mamba-ssm's `MambaLMHeadModel`, in which Mamba2 was published.

use serde_json::{Value, json};

use super::{
    Names, Settings, first, mamba2,
    names::{half, layers, renamed},
};
use crate::{
    blocks::{GatedMlpConfig, Mamba2Config},
    checkpoints::layout::Layout,
    models::{Architecture, BlockConfig, LanguageModelConfig, NormKind},
};

/// It rounds the width of an MLP up to a multiple of this.
const MLP_MULTIPLE: usize = 128;

pub(super) const NAMES: Names = Names {
    stack: "backbone.",
    embedding: "embedding",
    final_norm: "norm_f",
    members: |block| if block.is_feed_forward() { ["norm2", "mlp"] } else { ["norm", "mixer"] },
    in_block,
    ..Names::USUAL
};

fn in_block(block: &BlockConfig, name: &str, dims: &[usize]) -> Layout {
    match (block, name, dims) {
        (BlockConfig::GatedMlp(_), "up.weight" | "gate.weight", &[width, hidden]) => {
            half("fc1.weight", name == "gate.weight", [width, hidden])
        }
        (BlockConfig::GatedMlp(_), ..) => renamed(&[("down", "fc2")], name, dims),
        _ => renamed(mamba2::FIELDS, name, dims),
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (settings.size("d_model")?, settings.layers("n_layer")?);
    let mixer = settings.nested("ssm_cfg", |settings| read_mixer(settings, width))?;
    let layer = match settings.count_or_zero("d_intermediate")?.next_multiple_of(MLP_MULTIPLE) {
        0 => vec![mixer.with_residual_blocks(layers).into()],
        hidden => vec![
            mixer.with_residual_blocks(2 * layers).into(),
            GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).into(),
        ],
    };
    settings.only("attn_layer_idx", [json!([])])?;
    settings.ignore("attn_cfg residual_in_fp32 fused_add_norm");
    let vocabulary =
        settings.size("vocab_size")?.next_multiple_of(settings.size_or("pad_vocab_size_multiple", 8)?);
    Ok(LanguageModelConfig::new(Architecture::Mamba2, vocabulary, width, vec![layer; layers].concat())
        .with_norm(if settings.flag_or("rms_norm", true)? { NormKind::Rms } else { NormKind::Layer })
        .with_tied_head(settings.flag_or("tie_embeddings", true)?))
}

/// The defaults of our block are mamba-ssm's, on which the published models rely.
fn read_mixer(settings: &mut Settings, width: usize) -> Result<Mamba2Config, String> {
    if !settings.has("layer") {
        return Err("has no `ssm_cfg.layer`, so it is the first Mamba, but only Mamba2 is implemented".into());
    }
    settings.only("layer", ["Mamba2"])?;
    let block = Mamba2Config::new(width)
        .with_expand(settings.size_or("expand", 2)?)
        .with_head_size(settings.size_or("headdim", 64)?)
        .with_state_size(settings.size_or("d_state", 128)?)
        .with_groups(settings.size_or("ngroups", 1)?)
        .with_conv_width(settings.size_or("d_conv", 4)?)
        .with_conv_bias(settings.flag_or("conv_bias", true)?)
        .with_bias(settings.flag_or("bias", false)?)
        .with_step_limits(settings.step_limits("dt_limit")?);
    settings.only("d_ssm", [block.expand * width])?;
    settings.only("rmsnorm", [true])?;
    settings.only("norm_before_gate", [false])?;
    settings.only("D_has_hdim", [false])?;
    settings.ignore(
        "conv_init A_init_range dt_min dt_max dt_init_floor chunk_size use_mem_eff_path sequence_parallel",
    );
    Ok(block)
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let block = first!(model, Mamba2)?;
    let mut mixer = json!({
        "layer": "Mamba2",
        "expand": block.expand,
        "headdim": block.head_size,
        "d_state": block.state_size,
        "ngroups": block.groups,
        "d_conv": block.conv_width,
        "conv_bias": block.conv_bias,
        "bias": block.bias,
    });
    if let Some(limits) = block.step_limits {
        mixer["dt_limit"] = json!(limits);
    }
    Some(json!({
        "vocab_size": model.vocabulary,
        "pad_vocab_size_multiple": 1,
        "d_model": model.width,
        "n_layer": layers(&model.blocks),
        "d_intermediate": first!(model, GatedMlp).and_then(|mlp| mlp.hidden_width).unwrap_or(0),
        "ssm_cfg": mixer,
        "rms_norm": model.norm == NormKind::Rms,
        "tie_embeddings": model.tied_head,
    }))
}
