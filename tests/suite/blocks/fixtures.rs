//! The layers' fixtures on every path.

use burn::tensor::DType;
use burn_recurrent::{
    blocks::{
        GatedDeltaNetConfig, KimiDeltaAttentionConfig, Mamba2Config, Rwkv7ChannelMixConfig,
        Rwkv7TimeMixConfig,
    },
    models::BlockConfig,
};

use super::harness::{Case, block_targets, check};
use crate::{
    fixtures::Counts,
    support::{Array, Arrays, Fixture, Report, Target, Tolerance},
};

/// Parts of upstream's names, and ours.
const NAMES: [(&str, &str); 37] = [
    ("shift_state", "history"),
    ("conv_state", "history"),
    ("state", "recurrent"),
    ("x_r", "receptance_mix"),
    ("x_w", "decay_mix"),
    ("x_k", "key_mix"),
    ("x_v", "value_mix"),
    ("x_a", "rate_mix"),
    ("x_g", "gate_mix"),
    ("r_proj", "receptance"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("o_proj", "output"),
    ("w_lora", "decay_low_rank"),
    ("a_lora", "rate_low_rank"),
    ("v_lora", "residual_low_rank"),
    ("g_lora", "gate_low_rank"),
    ("k_k", "removal_scale"),
    ("k_a", "rate_blend"),
    ("r_k", "bonus"),
    ("g_norm", "norm"),
    ("o_norm", "norm"),
    ("b_proj", "beta"),
    ("f_a_proj", "step_down"),
    ("f_b_proj", "step_up"),
    ("g_a_proj", "gate_down"),
    ("g_b_proj", "gate_up"),
    ("in_proj_qkv", "qkv"),
    ("in_proj_z", "gate"),
    ("in_proj_a", "step"),
    ("in_proj_b", "beta"),
    ("in_proj", "input"),
    ("out_proj", "output"),
    ("conv1d", "conv"),
    ("A_log", "log_decay_rate"),
    ("dt_bias", "step_bias"),
    ("D", "skip"),
];

pub fn check_fixture(fixture: &Fixture, report: &mut Report, counts: &mut Counts) {
    let key = |target: &Target| format!("{target} for {}", fixture.kind);
    for target in block_targets() {
        // A layer's heads cannot be padded, so the chunked paths take only some cases.
        counts.entry(key(&target)).or_default().is_optional = target.is_chunked();
    }
    let read = || {
        let case = Case {
            label: fixture.name.clone(),
            config: config_of(fixture),
            weights: ours(&fixture.params),
            inputs: ours(&fixture.inputs),
            cotangents: ours(&fixture.cotangents),
            documents: fixture.documents.clone(),
            pieces: None,
        };
        Ok((case, ours(&fixture.expected)))
    };
    let Some((case, expected)) = report.attempt(&fixture.name, "reading", read) else { return };
    // The other tests of the blocks rest on the oracle, and the bound for bf16 does too.
    let Some(oracle) = report.attempt(&case, "the oracle", || Ok(case.oracle(DType::F64))) else { return };
    report.compare(&case, "the oracle", &oracle, &expected, |_| Tolerance::F32);

    for target in check(&case, &expected, Tolerance::F32, report) {
        counts.entry(key(&target)).or_default().ran += 1;
    }
}

fn config_of(fixture: &Fixture) -> BlockConfig {
    let attrs = &fixture.attrs;
    let number =
        |key: &str| attrs[key].as_f64().unwrap_or_else(|| panic!("the attribute `{key}` is missing"));
    let size = |key| number(key) as usize;
    let width = size("hidden_size");
    match fixture.kind.as_str() {
        "rwkv7_time_mix" => Rwkv7TimeMixConfig::new(width)
            .with_head_size(size("head_dim"))
            .with_decay_rank(Some(size("decay_low_rank_dim")))
            .with_rate_rank(Some(size("a_low_rank_dim")))
            .with_residual_rank(Some(size("v_low_rank_dim")))
            .with_gate_rank(Some(size("gate_low_rank_dim")))
            .with_layer(size("layer_idx"))
            .with_layers(size("layer_idx") + 1)
            .with_norm_epsilon(number("group_norm_eps"))
            .into(),
        "rwkv7_channel_mix" => {
            Rwkv7ChannelMixConfig::new(width).with_hidden_width(Some(size("intermediate_size"))).into()
        }
        "gated_delta_net" => GatedDeltaNetConfig::new(width)
            .with_key_heads(Some(size("linear_num_key_heads")))
            .with_value_heads(Some(size("linear_num_value_heads")))
            .with_key_size(size("linear_key_head_dim"))
            .with_value_size(size("linear_value_head_dim"))
            .with_conv_width(size("linear_conv_kernel_dim"))
            .with_norm_epsilon(number("rms_norm_eps"))
            .into(),
        "kimi_delta_attention" => KimiDeltaAttentionConfig::new(width)
            .with_value_heads(Some(size("linear_num_heads")))
            .with_key_size(size("linear_head_dim"))
            .with_value_size(size("linear_head_dim"))
            .with_conv_width(size("linear_conv_kernel_dim"))
            .with_gate_bias(false)
            .with_norm_epsilon(number("rms_norm_eps"))
            .into(),
        _ => Mamba2Config::new(width)
            .with_expand(size("expand"))
            .with_groups(size("n_groups"))
            .with_head_size(size("head_dim"))
            .with_state_size(size("state_size"))
            .with_conv_width(size("conv_kernel"))
            .with_bias(attrs["use_bias"] == true)
            .with_conv_bias(attrs["use_conv_bias"] == true)
            .with_step_limits(serde_json::from_value(attrs["time_step_limit"].clone()).unwrap())
            .with_norm_epsilon(number("layer_norm_epsilon"))
            .into(),
    }
}

/// Upstream's arrays under our names and in our layouts.
fn ours(arrays: &Arrays) -> Arrays {
    let convert = |(name, array): (&String, &Array)| {
        let rename = |part| NAMES.iter().find(|(theirs, _)| *theirs == part).map_or(part, |&(_, ours)| ours);
        let name = Vec::from_iter(name.split('.').map(rename)).join(".");
        let name = name.replace("lora.0", "down").replace("lora.2", "up").replace("forget_gate.", "");
        let reshaped = |shape: &[usize]| Array::new(shape, array.values.clone());
        let array = match array.shape[..] {
            _ if name.ends_with("_mix") || name.ends_with("bonus") || name.ends_with("log_decay_rate") => {
                reshaped(&[array.values.len()])
            }
            [rows, channels] if name.ends_with("history") => reshaped(&[rows, 1, channels]),
            [channels, 1, width] if name.ends_with("conv.weight") => reshaped(&[channels, width]),
            [outputs, inputs] => Array::from_fn(&[inputs, outputs], |at| array.at(&[at[1], at[0]])),
            _ => array.clone(),
        };
        (name, array)
    };
    let mut arrays: Arrays = arrays.iter().map(convert).collect();
    // Only KDA has a projection of the queries alone.
    for prefix in ["", "grad."] {
        if arrays.contains_key(&format!("{prefix}q_proj.weight")) {
            let parts = ["q_proj", "key", "value"]
                .map(|name| arrays.remove(&format!("{prefix}{name}.weight")).unwrap());
            arrays.insert(format!("{prefix}qkv.weight"), Array::concat(&parts.each_ref(), 1));
        }
    }
    arrays
}
