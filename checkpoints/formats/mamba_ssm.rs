//! mamba-ssm's `MambaLMHeadModel`, in which Mamba2 and Mamba-3 were published.

use serde_json::{Value, json};

use super::{
    Names, Settings, first,
    hybrid::joined,
    mamba2, mamba3,
    names::{half, layers, renamed},
};
use crate::{
    blocks::{GatedMlpConfig, Mamba2Config},
    checkpoints::layout::Layout,
    models::{Architecture, BlockConfig, LanguageModelConfig, NormKind},
};

/// It rounds the width of an MLP up to a multiple of this.
const MLP_MULTIPLE: usize = 128;
/// Its names for the head size, the state's size and the groups.
const SIZES: [&str; 3] = ["headdim", "d_state", "ngroups"];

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
        (BlockConfig::Mamba3(_), ..) => mamba3::in_mixer(name, dims),
        _ => renamed(mamba2::FIELDS, name, dims),
    }
}

pub(super) fn read(settings: &mut Settings) -> Result<LanguageModelConfig, String> {
    let (width, layers) = (settings.size("d_model")?, settings.layers("n_layer")?);
    let hidden = settings.count_or_zero("d_intermediate")?.next_multiple_of(MLP_MULTIPLE);
    let mlp = (hidden > 0).then(|| GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).into());
    let blocks = if hidden > 0 { 2 * layers } else { layers };
    let (architecture, mixer) = settings.nested("ssm_cfg", |settings| {
        let name = |value: &Value| ["Mamba2", "Mamba3"].into_iter().find(|name| value == name);
        Ok(match settings.optional("layer", "\"Mamba2\" or \"Mamba3\"", name)? {
            None => return Err("has no `ssm_cfg.layer`, so it is the first Mamba, but only Mamba2 and Mamba3 are implemented".into()),
            Some("Mamba2") => (Architecture::Mamba2, read_mamba2(settings, width)?.with_residual_blocks(blocks).into()),
            // Its language model has had Mamba-3 only since the layer took the heavy tail, which is our default.
            Some(_) => (Architecture::Mamba3, mamba3::read_mixer(settings, width, SIZES)?.with_residual_blocks(blocks).into()),
        })
    })?;
    let layer = Vec::<BlockConfig>::from_iter([mixer].into_iter().chain(mlp));
    settings.only("attn_layer_idx", [json!([])])?;
    settings.ignore("attn_cfg residual_in_fp32 fused_add_norm");
    let vocabulary =
        settings.size("vocab_size")?.next_multiple_of(settings.size_or("pad_vocab_size_multiple", 8)?);
    Ok(LanguageModelConfig::new(architecture, vocabulary, width, vec![layer; layers].concat())
        .with_norm(if settings.flag_or("rms_norm", true)? { NormKind::Rms } else { NormKind::Layer })
        .with_tied_head(settings.flag_or("tie_embeddings", true)?))
}

/// The defaults of our block are mamba-ssm's, on which the published models rely.
fn read_mamba2(settings: &mut Settings, width: usize) -> Result<Mamba2Config, String> {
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

fn write_mamba2(block: &Mamba2Config) -> Value {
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
    mixer
}

pub(super) fn write(model: &LanguageModelConfig) -> Option<Value> {
    let write_mamba3 = |block| joined([json!({"layer": "Mamba3"}), mamba3::write_mixer(block, SIZES)]);
    let mixer = first!(model, Mamba2).map(write_mamba2).or(first!(model, Mamba3).map(write_mamba3))?;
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
