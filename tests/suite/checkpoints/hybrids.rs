//! The options of Granite, Nemotron-H, Falcon-H1 and OLMo Hybrid that their fixtures do not show.

use std::path::Path;

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    Documents,
    checkpoints::{self, Export, Format, read_tensors},
    train::{Batch, TrainerConfig},
};
use serde_json::json;
use tempfile::tempdir;

use super::{Edited, assert_same, case, load};
use crate::{
    blocks::harness::{refused, weights},
    support::{Array, Tolerance, devices},
};

/// transformers wrote each folder, with the other side of its family's options, and computed the logits.
#[test]
fn other_options_give_transformers_logits_and_survive_an_export() {
    for format in [Format::Granite, Format::NemotronH, Format::FalconH1, Format::OlmoHybrid] {
        let (source, folder) =
            (Path::new("tests/suite/checkpoints/samples").join(format.to_string()), tempdir().unwrap());
        let want = read_tensors(source.join("logits.safetensors")).unwrap().remove("logits").unwrap();
        let want = Array::from_tensor(Tensor::<3>::from_data(want, (&Device::flex(), DType::F32)));
        let model = load(&source).unwrap();
        let tokens = Tensor::from_data([[3, 1, 4, 1, 5, 9, 2, 6]], &Device::flex());
        let result = Tolerance::F32.check(&Array::from_tensor(model.forward(tokens, None).0), &want);
        assert!(result.is_ok(), "{format}: {result:?}");

        assert_eq!(Export::new().write(&model, folder.path().join("theirs")).unwrap(), format);
        checkpoints::save(&model, folder.path().join("ours")).unwrap();
        ["theirs", "ours"]
            .iter()
            .for_each(|name| assert_same(&load(folder.path().join(name)).unwrap(), &model));
    }
}

#[test]
fn the_settings_of_files_from_before_transformers_5_are_understood() {
    let published = json!({
        "granite": {
            "layer_types": ["mamba", "attention", "mamba"], "rope_parameters": null, "rope_theta": 10000,
            "rope_scaling": null, "init_method": "mup", "normalization_function": "rmsnorm", "mamba_d_head": "auto",
        },
        "nemotron_h": {
            "layers_block_type": null, "hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5,
            "attention_head_dim": 8, "rms_norm_eps": 1e-5, "time_step_rank": 256, "time_step_limit": null,
        },
        "falcon_h1": {
            "rope_parameters": null, "rope_theta": 500, "rope_scaling": null, "attn_layer_indices": null,
            "mamba_use_mlp": true, "mlp_expansion_factor": 8,
        },
    });
    for (family, settings) in published.as_object().unwrap() {
        assert_same(&Edited::of(family).set(settings.clone()).load().unwrap(), &load(case(family)).unwrap());
    }
}

#[test]
fn experts_and_other_options_are_refused_by_name() {
    let with = |family, settings| Edited::of(family).set(settings).load();
    for (family, settings) in [
        ("granite", json!({"num_local_experts": 64})),
        ("nemotron_h", json!({"layers_block_type": ["linear_attention", "moe"]})),
        ("nemotron_h", json!({"layers_block_type": null, "hybrid_override_pattern": "ME*"})),
    ] {
        refused(with(family, settings), &["a mixture of experts"]);
    }
    let options = json!({
        "granite": {"position_embedding_type": "alibi", "attention_bias": true, "mamba_n_heads": 5, "layer_types": ["mamba"]},
        "nemotron_h": {"mlp_hidden_act": "silu", "mlp_bias": true, "sliding_window": 8, "num_hidden_layers": 4},
        "falcon_h1": {"projectors_bias": true, "ssm_multipliers": [1, 2], "rope_parameters.rope_type": "yarn"},
        "olmo_hybrid": {"hidden_act": "gelu", "rope_scaling": {"factor": 2}, "novelty": 1},
    });
    for (family, options) in options.as_object().unwrap() {
        for (key, value) in options.as_object().unwrap() {
            refused(with(family, json!({key: value})), &["config.json", &format!("`{key}`")]);
        }
    }
}

#[test]
fn replay_and_recomputation_change_no_bit_of_a_family_s_training() {
    for (name, device) in devices() {
        let device = device.autodiff();
        for family in ["granite", "nemotron_h", "falcon_h1", "olmo_hybrid"] {
            let [plain, thrifty] = [false, true].map(|is_on| {
                let model = checkpoints::load(case(family), &device).unwrap();
                let config = TrainerConfig::recipe(model.config().architecture);
                let mut trainer = config.with_replay(is_on).with_recompute(is_on).init(model).unwrap();
                let replayed = [1, 2, 4, 3].map(|cut| {
                    let [inputs, targets] =
                        [[3, 1, 4, 1, 5], [1, 4, 1, 5, 9]].map(|ids| Tensor::from_data([ids], &device));
                    let batch = Batch::new(inputs, targets)
                        .with_documents(&Documents::from_lengths(&[cut, 5 - cut]).unwrap());
                    trainer.step(0.01, batch.stateless()).unwrap().replayed
                });
                assert_eq!(replayed[3], is_on && name != "cpu", "{family} on {name}");
                weights(&trainer.into_model())
            });
            assert!(plain == thrifty, "{family} on {name}");
        }
    }
}
