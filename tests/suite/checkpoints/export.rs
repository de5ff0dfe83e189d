use std::fs;

use burn::tensor::{DType, Device};
use burn_recurrent::{
    blocks::{GatedAttentionConfig, GatedMlpConfig, Precision},
    checkpoints::{CONFIG_FILE, Export, Format, WEIGHTS_FILE, save},
    data::Tokenizer,
    models::{Architecture, BlockConfig, LanguageModel, LanguageModelConfig},
};
use serde_json::{Value, json};
use tempfile::tempdir;

use super::{Edited, assert_same, case, files, load, stored_in, text_only};
use crate::blocks::harness::{refused, set_weights, weights};

const TOKENIZER: &str = "tests/suite/data/samples/llama-like.json";

fn fresh(config: &LanguageModelConfig) -> LanguageModel {
    config.init_with_seed(0, &Device::flex())
}

fn exported(
    model: &LanguageModel,
    format: impl Into<Option<Format>>,
) -> Result<(Format, LanguageModel), String> {
    let folder = tempdir().unwrap();
    let format =
        Export::new().with_format(format).write(model, &folder).map_err(|error| error.to_string())?;
    Ok((format, load(&folder).unwrap()))
}

#[test]
fn each_format_comes_back_as_upstream_wrote_it() {
    let cases = [
        ("mamba2", "mamba2", DType::F32),
        ("mamba_ssm_f16", "mamba-ssm", DType::F16),
        ("mamba_ssm_mlp", "mamba-ssm", DType::BF16),
        ("rwkv7", "rwkv7", DType::F32),
        ("rwkv7_pth_bf16", "rwkv7-pth", DType::BF16),
        ("gated_deltanet", "gated-deltanet", DType::F32),
        ("qwen3_5_multimodal_bf16", "qwen3.5", DType::BF16),
        ("kda", "kda", DType::F32),
        ("mamba3", "mamba3", DType::F32),
        ("mamba_ssm_mamba3", "mamba-ssm", DType::F32),
        ("granite", "granite", DType::F32),
        ("nemotron_h", "nemotron-h", DType::F32),
        ("falcon_h1", "falcon-h1", DType::F32),
    ];
    for (name, format, dtype) in cases {
        let (model, folder) = (load(case(name)).unwrap(), tempdir().unwrap());
        Export::new()
            .with_format(format.parse::<Format>().unwrap())
            .with_dtype(dtype)
            .write(&model, &folder)
            .unwrap();
        assert_same(&load(&folder).unwrap(), &model);

        let (mut theirs, ours) = (stored_in(&case(name)), stored_in(folder.path()));
        theirs.retain(|name, _| !name.starts_with("model.visual."));
        assert_eq!(ours.len(), theirs.len(), "{name}");
        for (tensor, (dtype, shape, mut bytes)) in theirs {
            if ["v0", "v1", "v2"].iter().any(|unused| tensor == format!("blocks.0.att.{unused}")) {
                bytes.fill(0);
            }
            assert!(ours[&text_only(&tensor)] == (dtype, shape, bytes), "{tensor} of {name}");
        }
    }
    refused("gguf".parse::<Format>(), &["gguf", "rwkv7-pth"]);
}

#[test]
fn a_model_of_our_own_takes_its_family_s_format_or_another_that_fits() {
    let families = [
        (Architecture::Mamba2, [Format::Mamba2, Format::MambaSsm]),
        (Architecture::Rwkv7, [Format::Rwkv7, Format::Rwkv7Pth]),
        (Architecture::GatedDelta, [Format::GatedDeltaNet, Format::Qwen35]),
    ];
    for (architecture, [usual, other]) in families {
        for layers in [1, 2] {
            let config = LanguageModelConfig::preset(architecture, 11, 64, layers);
            let model = fresh(&config.with_precision(Precision::Bf16));
            for (asked, expected) in [(None, usual), (Some(other), other)] {
                let (format, back) = exported(&model, asked).unwrap();
                assert!(format == expected && weights(&back) == weights(&model), "{expected}");
            }
        }
    }

    let (folder, tied) = (tempdir().unwrap(), LanguageModelConfig::preset(Architecture::Rwkv7, 11, 64, 1));
    let file = folder.path().join("new/tied.pth");
    assert_eq!(Export::new().write(&fresh(&tied.with_tied_head(true)), &file).unwrap(), Format::Rwkv7Pth);
    let stored = stored_in(file.parent().unwrap());
    assert!(stored["head.weight"] == stored["emb.weight"] && !load(file).unwrap().config().tied_head);
}

/// The fixtures' tensors are each read in one run.
#[test]
fn large_tensors_of_awkward_sizes_are_transposed_and_interleaved() {
    let (width, heads, size) = (301, 5, 49);
    let attention = GatedAttentionConfig::new(width).with_query_heads(Some(heads)).with_head_size(size);
    let blocks = vec![attention.with_rotary_size(Some(2)).into(), GatedMlpConfig::new(width).into()];
    let model = fresh(
        &LanguageModelConfig::new(Architecture::GatedDelta, 503, width, blocks).with_norm_epsilon(1e-6),
    );
    let folder = tempdir().unwrap();
    assert_eq!(Export::new().write(&model, &folder).unwrap(), Format::Qwen35);
    assert_same(&load(&folder).unwrap(), &model);

    let (ours, stored) = (weights(&model), stored_in(folder.path()));
    for (index, &word) in stored["model.layers.0.self_attn.q_proj.weight"].2.as_chunks().0.iter().enumerate()
    {
        let (row, input) = (index / width, index % width);
        let weight = &ours[["blocks.0.block.query.weight", "blocks.0.block.gate.weight"][row / size % 2]];
        assert_eq!(
            f64::from(f32::from_le_bytes(word)),
            weight.at(&[input, row / (2 * size) * size + row % size])
        );
    }
}

#[test]
fn what_a_format_cannot_say_is_refused() {
    let preset = |architecture| LanguageModelConfig::preset(architecture, 11, 64, 2);
    let small_heads = fresh(&preset(Architecture::Rwkv7).with_head_size(16));
    refused(exported(&small_heads, Format::Rwkv7), &["`blocks.0.norm_epsilon` is 0.00064", "rwkv7-pth can"]);
    assert_eq!(exported(&small_heads, None).unwrap().0, Format::Rwkv7Pth);
    refused(
        exported(&load(case("rwkv7")).unwrap(), Format::Rwkv7Pth),
        &["norm_epsilon", "(the format rwkv7 can)"],
    );
    refused(exported(&small_heads, Format::Mamba2), &["blocks are of other kinds"]);
    refused(exported(&load(case("gated_deltanet")).unwrap(), Format::Qwen35), &["negative_eigenvalues"]);

    let mut uneven = preset(Architecture::Mamba2);
    let BlockConfig::Mamba2(second) = &mut uneven.blocks[1] else { unreachable!() };
    second.step_limits = Some([0.0, 1.0]);
    refused(exported(&fresh(&uneven), None), &["nor can any other", "`blocks.1.step_limits`"]);
    uneven.blocks[1] = preset(Architecture::GatedDelta).blocks.remove(0);
    refused(exported(&fresh(&uneven), None), &["nor can any other", "`blocks.1.kind`"]);
}

#[test]
fn nothing_is_overwritten_or_left_half_written() {
    let (model, folder) = (load(case("rwkv7_pth_bf16")).unwrap(), tempdir().unwrap());
    let path = |name: &str| folder.path().join(name);
    fs::write(path("old.pth"), "mine").unwrap();
    let before = files(&folder);
    let with_value = |value| {
        let mut values = weights(&model);
        values.get_mut("head.weight").unwrap().values[3] = value;
        set_weights(model.clone(), &values, DType::F32)
    };
    let export = Export::new;
    refused(export().write(&model, &folder), &["exists already"]);
    refused(export().write(&model, path("old.pth")), &["old.pth", "exists already"]);
    refused(export().write(&model, path("old.pth/inner")), &["old.pth", "os error"]);
    refused(export().with_format(Format::Rwkv7).write(&model, path("new.pth")), &["rwkv7 is a folder"]);
    refused(export().with_tokenizer_of(path("absent")).write(&model, path("new")), &["absent", "os error"]);
    for target in ["new", "new.pth"] {
        refused(export().write(&with_value(f64::NAN), path(target)), &[target, "head.weight`", "NaN"]);
        refused(
            export().with_dtype(DType::F16).write(&with_value(1e5), path(target)),
            &["too large for float16"],
        );
        refused(export().with_dtype(DType::I8).write(&model, path(target)), &["f32, bf16 or f16"]);
    }
    assert!(files(&folder) == before);
}

#[test]
fn the_tokenizer_and_the_end_tokens_go_along() {
    let model = load(case("mamba2")).unwrap();
    let export = |source: &std::path::Path| {
        let folder = tempdir().unwrap();
        Export::new().with_tokenizer_of(source).write(&model, &folder).unwrap();
        assert_same(&load(&folder).unwrap(), &model);
        assert_eq!(
            Tokenizer::open(&folder).unwrap().fingerprint(),
            Tokenizer::open(source).unwrap().fingerprint()
        );
        files(&folder)
    };
    let parsed = |text: &[u8]| serde_json::from_slice::<Value>(text).unwrap();

    let published = Edited::of("mamba2").with("tokenizer.json", fs::read(TOKENIZER).unwrap());
    let published = published
        .with("chat_template.jinja", "{{ messages[-1].content }}</s>")
        .set(json!({"eos_token_id": [2, 7]}));
    let published = published.json("generation_config.json", |config| config["eos_token_id"] = json!([7, 2]));
    let (theirs, ours) = (files(&published.0), export(published.0.path()));
    let carried = ["chat_template.jinja", "generation_config.json", "tokenizer.json"];
    assert!(carried.iter().all(|&file| ours[file] == theirs[file]));
    assert!(
        ours.keys().all(|file| carried.contains(&&**file) || file == CONFIG_FILE || file == WEIGHTS_FILE)
    );
    assert_eq!(parsed(&ours[CONFIG_FILE])["eos_token_id"], json!([2, 7]));

    let run = tempdir().unwrap();
    save(&model, &run).unwrap();
    Tokenizer::open(TOKENIZER).unwrap().save(&run).unwrap();
    let ours = export(run.path());
    assert_eq!(parsed(&ours[CONFIG_FILE])["eos_token_id"], 2);
    assert_eq!(parsed(&ours["tokenizer_config.json"])["eos_token"], "</s>");
}

#[test]
fn an_unusual_mamba2_is_described_for_both_libraries() {
    let source =
        Edited::of("mamba2").set(json!({"layer_norm_epsilon": 0.25, "time_step_limit": [0.125, 0.5]}));
    let (model, folder) = (source.load().unwrap(), tempdir().unwrap());
    Export::new().write(&model, &folder).unwrap();
    assert_same(&load(&folder).unwrap(), &model);
    let config: Value = serde_json::from_slice(&files(&folder)[CONFIG_FILE]).unwrap();
    assert_eq!([&config["norm_eps"], &config["dt_limit"]], [&json!(0.25), &json!([0.125, 0.5])]);
    let source = source.set(json!({"dt_limit": [0.125, 1]}));
    refused(source.load(), &["`time_step_limit`", "`dt_limit`"]);
    refused(source.set(json!({"norm_eps": 0.5})).load(), &["`layer_norm_epsilon`"]);
}
