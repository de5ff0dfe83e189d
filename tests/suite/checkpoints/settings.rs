//! Every setting of a `config.json` is followed, known to be harmless, or refused.

use std::fs;

use burn_recurrent::{checkpoints::CONFIG_FILE, models::BlockConfig};
use serde_json::{Value, json};

use super::{Edited, assert_same, case, load};
use crate::blocks::harness::refused;

const QWEN: &str = "qwen3_5_sharded";
const MULTIMODAL: &str = "qwen3_5_multimodal_bf16";

#[test]
fn an_option_that_is_not_implemented_is_named() {
    let options = json!({
        "mamba2": {"hidden_act": "gelu", "rms_norm": false, "D_has_hdim": true, "num_heads": 8, "time_step_limit": [2, 1]},
        "mamba_ssm_f16": {
            "ssm_cfg.layer": "Mamba1", "ssm_cfg.norm_before_gate": true, "ssm_cfg.rmsnorm": false,
            "ssm_cfg.d_ssm": 32, "ssm_cfg.novelty": 1, "attn_layer_idx": [1], "ssm_cfg": 3,
        },
        "rwkv7": {"attn": {"layers": [1]}, "hidden_act": "relu", "norm_bias": false, "value_dim": [32, 64]},
        "gated_deltanet": {
            "attn": {"layers": [1]}, "use_gate": false, "use_short_conv": false, "attnres_block_size": 2,
            "output_gate_activation": "sigmoid", "hidden_act": "powlu", "allow_neg_eigval": "yes",
        },
        QWEN: {
            "attention_bias": true, "attention_dropout": 0.1, "attn_output_gate": false, "sliding_window": 64,
            "rope_parameters.rope_type": "yarn", "rope_parameters.factor": 4.0, "rope_scaling": {"type": "linear"},
            "layer_types": ["linear_attention", "sliding_attention", "linear_attention"], "model_type": "llama",
        },
        MULTIMODAL: {"text_config.attention_bias": true, "text_config.novelty": 1, "text_config.head_dim": null},
    });
    for (format, options) in options.as_object().unwrap() {
        let anywhere = json!({"novelty": true});
        for (key, value) in options.as_object().unwrap().iter().chain(anywhere.as_object().unwrap()) {
            refused(Edited::of(format).set(json!({key: value})).load(), &[CONFIG_FILE, &format!("`{key}`")]);
        }
    }

    let with = |format, settings| Edited::of(format).set(settings).load();
    refused(with(QWEN, json!({"model_type": "qwen3_5_moe_text"})), &["a mixture of experts"]);
    refused(
        with(MULTIMODAL, json!({"text_config.num_experts": 8})),
        &["num_experts", "a mixture of experts"],
    );
    refused(with(MULTIMODAL, json!({"quantization_config": {"bits": 4}})), &["quantised"]);
    refused(with("mamba_ssm_f16", json!({"ssm_cfg": {}})), &["the first Mamba"]);
    refused(with("mamba2", json!({"dt_limit": [0, 1], "norm_before_gate": true})), &["`norm_before_gate`"]);
    refused(with("mamba2", json!({"n_groups": null})), &["lacks the setting `n_groups`"]);
    refused(with("mamba2", json!({"conv_kernel": 40})), &[CONFIG_FILE, "`conv_width` is 40"]);
}

#[test]
fn the_settings_of_published_files_are_understood() {
    let additions = json!({
        "mamba2": {
            "norm_before_gate": true, "rms_norm": true, "intermediate_size": 64, "torch_dtype": "bfloat16",
            "_name_or_path": "a \" Infinity", "time_step_limit": null,
        },
        "rwkv7": {"num_heads": 32, "attn_mode": "chunk", "hidden_act": "sqrelu", "norm_first": true, "value_dim": 32},
        "gated_deltanet": {
            "expand_k": 1, "norm_first": false, "qk_activation": "silu", "qk_norm": "l2", "use_beta": true,
            "use_output_norm": true,
        },
        QWEN: {"rope_parameters": null, "rope_theta": 10000, "layer_types": null, "full_attention_interval": 2},
        MULTIMODAL: {
            "text_config.attn_output_gate": true, "text_config.full_attention_interval": 4,
            "text_config.mlp_only_layers": [], "text_config.mtp_num_hidden_layers": 1,
            "text_config.mtp_use_dedicated_embeddings": false, "text_config.mamba_ssm_dtype": "float32",
            "text_config.partial_rotary_factor": 0.25, "text_config.dtype": "bfloat16",
        },
    });
    for (format, settings) in additions.as_object().unwrap() {
        assert_same(&Edited::of(format).set(settings.clone()).load().unwrap(), &load(case(format)).unwrap());
    }
}

#[test]
fn settings_that_no_shape_reveals_reach_the_model() {
    let blocks = |format, settings| {
        let model = Edited::of(format).set(settings).load().unwrap();
        (model.config().norm_epsilon, serde_json::to_value(&model.config().blocks).unwrap())
    };
    let epsilons = [
        ("mamba2", "layer_norm_epsilon", 0.25),
        ("mamba2", "norm_eps", 0.25),
        ("rwkv7", "norm_eps", 16.0 * 0.25),
        ("gated_deltanet", "norm_eps", 0.25),
        (QWEN, "rms_norm_eps", 0.25),
    ];
    for (format, key, within_blocks) in epsilons {
        let (outer, blocks) = blocks(format, json!({"layer_norm_epsilon": null, key: 0.25}));
        let inner =
            Vec::from_iter(blocks.as_array().unwrap().iter().filter_map(|block| block.get("norm_epsilon")));
        assert!(
            outer == 0.25 && inner.len() > 1 && inner.iter().all(|&inner| inner == within_blocks),
            "{format}"
        );
    }
    let (_, qwen) =
        blocks(QWEN, json!({"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.5}}));
    assert_eq!([&qwen[2]["rope_theta"], &qwen[2]["rotary_size"]], [&json!(1e7), &json!(12)]);
    let limits = json!([0.125, 0.5]);
    for (format, key) in
        [("mamba2", "time_step_limit"), ("mamba2", "dt_limit"), ("mamba_ssm_f16", "ssm_cfg.dt_limit")]
    {
        assert_eq!(blocks(format, json!({"time_step_limit": null, key: limits})).1[1]["step_limits"], limits);
    }
}

#[test]
fn infinity_may_be_written_bare() {
    for (least, expected) in [(0.0, None), (0.5, Some([0.5, f32::MAX.into()]))] {
        let folder = Edited::of("mamba2").set(json!({"time_step_limit": [least, Value::from("bare")]}));
        let bare = |text| String::from_utf8(text).unwrap().replace("\"bare\"", "Infinity").into();
        let model = folder.bytes(CONFIG_FILE, bare).load().unwrap();
        assert!(
            matches!(&model.config().blocks[0], BlockConfig::Mamba2(block) if block.step_limits == expected)
        );
    }
}

#[test]
fn no_value_of_any_setting_causes_a_panic() {
    let values = json!([0, 1, -1, 1 << 24, 1e300, "", [], {}, false]);
    for format in ["mamba2", "mamba_ssm_mlp", "rwkv7", "gated_deltanet", QWEN] {
        let text = fs::read(case(format).join(CONFIG_FILE)).unwrap();
        let (mut folder, config) = (Edited::of(format), serde_json::from_slice::<Value>(&text).unwrap());
        let mut keys = Vec::new();
        for (key, value) in config.as_object().unwrap() {
            keys.extend(value.as_object().into_iter().flatten().map(|(inner, _)| format!("{key}.{inner}")));
            keys.push(key.clone());
        }
        for (key, value) in
            keys.iter().flat_map(|key| values.as_array().unwrap().iter().map(move |value| (key, value)))
        {
            folder = folder.with(CONFIG_FILE, &text).set(json!({key: value}));
            if let Err(error) = folder.load() {
                assert!(error.to_string().contains('`'), "{key} as {value} is not explained: {error}");
            }
        }
    }
}
