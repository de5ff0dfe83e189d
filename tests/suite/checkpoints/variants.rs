//! Other ways in which the same model is named or stored.

use std::{fs, mem::take};

use burn::tensor::{bf16, f16};
use burn_recurrent::{
    checkpoints::{CONFIG_FILE, WEIGHTS_FILE, locate, read_tensors},
    data::{Corpus, Tokenizer},
    train::EvaluationConfig,
};
use safetensors::Dtype;
use serde_json::json;

use super::{Edited, Stored, assert_same, case, load, serialize, stored_in};
use crate::{
    blocks::harness::{refused, weights},
    support::Array,
};

#[track_caller]
fn assert_unchanged_by(format: &str, edit: impl FnOnce(&mut Stored)) {
    assert_same(&Edited::of(format).tensors(edit).load().unwrap(), &load(case(format)).unwrap());
}

#[test]
fn a_file_stands_for_its_model_and_finds_its_tokenizer() {
    let files = [
        ("mamba2", WEIGHTS_FILE),
        ("mamba_ssm_f16", "pytorch_model.bin"),
        ("rwkv7_pth_bf16", "model.pth"),
        ("rwkv7", CONFIG_FILE),
        ("qwen3_5_sharded", "model.safetensors.index.json"),
    ];
    let world = fs::read("tests/suite/data/samples/world.txt").unwrap();
    let expected = Tokenizer::open("tests/suite/data/samples/world.txt").unwrap();
    for (format, file) in files {
        let folder = Edited::of(format).with("rwkv_vocab_v20230424.txt", &world);
        assert_same(&load(folder.path(file)).unwrap(), &folder.load().unwrap());
        for source in [folder.path(file), folder.0.path().into()] {
            assert_eq!(locate(&source).unwrap(), folder.0.path());
            assert_eq!(Tokenizer::open(source).unwrap().fingerprint(), expected.fingerprint());
        }
    }
}

#[test]
fn a_pth_is_not_described_by_a_configuration_that_lies_beside_it() {
    let folder = Edited::of("rwkv7_pth_bf16").with(CONFIG_FILE, "{}");
    assert_same(&load(folder.path("model.pth")).unwrap(), &load(case("rwkv7_pth_bf16")).unwrap());
}

#[test]
fn pytorch_files_may_be_shards() {
    let shard = "pytorch_model-00001-of-00001.bin";
    let homes = stored_in(&case("mamba_ssm_f16")).into_keys().map(|name| (name, json!(shard)));
    let index = json!({"weight_map": serde_json::Map::from_iter(homes)}).to_string();
    let folder = Edited::of("mamba_ssm_f16").with("pytorch_model.bin.index.json", index);
    fs::rename(folder.path("pytorch_model.bin"), folder.path(shard)).unwrap();
    assert_same(&folder.load().unwrap(), &load(case("mamba_ssm_f16")).unwrap());
}

#[test]
fn older_names_are_read() {
    assert_unchanged_by("rwkv7", |stored| {
        for layer in 0..2 {
            let name = |letter| format!("model.layers.{layer}.attn.x_{letter}");
            let rows = "rwkvag".chars().flat_map(|letter| stored.remove(&name(letter)).unwrap().2).collect();
            stored.insert(name('x'), (Dtype::F32, vec![6, 32], rows));
        }
    });
    assert_unchanged_by("mamba2", |stored| {
        let embedding = stored.remove("backbone.embeddings.weight").unwrap();
        stored.insert("backbone.embedding.weight".into(), embedding);
    });
}

#[test]
fn tensors_that_upstream_never_reads_may_be_there_or_not() {
    let add = |name: &'static str| {
        move |stored: &mut Stored| drop(stored.insert(name.into(), (Dtype::U8, vec![1], vec![0])))
    };
    assert_unchanged_by("qwen3_5_multimodal_bf16", add("mtp.fc.weight"));
    assert_unchanged_by("gated_deltanet", add("model.layers.1.attn.D"));

    let mut stored = stored_in(&case("rwkv7_pth_bf16"));
    assert_eq!(
        stored.extract_if(.., |name, _| name.starts_with("blocks.0.att.v") && name.len() == 15).count(),
        3
    );
    let folder = Edited::of("rwkv7_pth_bf16").with("model.pth", serialize(&stored));
    assert_same(&folder.load().unwrap(), &load(case("rwkv7_pth_bf16")).unwrap());
}

#[test]
fn a_tied_head_may_be_in_the_file_if_it_is_the_embedding() {
    let with_head = |flip: u8| {
        move |stored: &mut Stored| {
            let mut head = stored["backbone.embeddings.weight"].clone();
            head.2[400] ^= flip;
            stored.insert("lm_head.weight".into(), head);
        }
    };
    assert_unchanged_by("mamba2", with_head(0));
    refused(Edited::of("mamba2").tensors(with_head(1)).load(), &["`lm_head.weight` unlike"]);
}

#[test]
fn half_precision_weights_are_widened_exactly() {
    let exact = weights(&load(case("mamba2")).unwrap());
    type Rounding = fn(f32) -> ([u8; 2], f64);
    let formats: [(Dtype, Rounding); 2] = [
        (Dtype::BF16, |value| (bf16::from_f32(value).to_le_bytes(), bf16::from_f32(value).to_f64())),
        (Dtype::F16, |value| (f16::from_f32(value).to_le_bytes(), f16::from_f32(value).to_f64())),
    ];
    for (dtype, round) in formats {
        let narrow = |(stored, _, bytes): &mut (Dtype, _, Vec<u8>)| {
            let values = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word));
            (*stored, *bytes) = (dtype, values.flat_map(|value| round(value).0).collect());
        };
        let model =
            Edited::of("mamba2").tensors(|stored| stored.values_mut().for_each(narrow)).load().unwrap();
        for (name, found) in weights(&model) {
            assert_eq!(found, exact[&name].map(|value| round(value as f32).1), "{name} in {dtype}");
        }
    }
}

#[test]
fn a_file_s_floats_can_be_read_as_they_are() {
    let embedding = &read_tensors(case("rwkv7_pth_bf16").join("model.pth")).unwrap()["emb.weight"];
    assert_eq!(
        Array::from_data(embedding),
        weights(&load(case("rwkv7_pth_bf16")).unwrap())["embedding.weight"]
    );

    let read_with = |dtype| {
        let folder = Edited::of("mamba2")
            .tensors(|stored| drop(stored.insert("count".into(), (dtype, vec![], vec![0; 8]))));
        read_tensors(folder.path(WEIGHTS_FILE))
    };
    assert!(read_with(Dtype::I64).unwrap().keys().eq(stored_in(&case("mamba2")).keys()));
    refused(read_with(Dtype::F64), &["`count` is F64"]);
}

/// The loss is from transformers 5.27.1.
#[test]
fn a_vision_tower_may_lie_within_the_text_model() {
    let model = load("tests/fixtures/folders/nested_visual").unwrap();
    let corpus = Corpus::from_texts("text", &["The tide was out.\n"], &Tokenizer::bytes()).unwrap();
    let loss = EvaluationConfig::new().run(&model, &corpus).unwrap().loss;
    assert!((loss - 6.011614).abs() < 1e-4, "{loss}");

    assert_unchanged_by("qwen3_5_multimodal_bf16", |stored| {
        let nested = |name: String| {
            name.replace("model.language_model.", "model.language_model.language_model.language_model.")
                .replace("model.visual.", "model.language_model.visual.")
        };
        *stored = take(stored).into_iter().map(|(name, tensor)| (nested(name), tensor)).collect();
    });
}

#[test]
fn the_rwkv_project_s_folders_have_rwkv_lm_s_names_and_a_configuration() {
    let (mut stored, pth) = (stored_in(&case("rwkv7_pth_bf16")), load(case("rwkv7_pth_bf16")).unwrap());
    let size = |name: &str, axis: usize| stored[name].1[axis];
    let head_size = size("blocks.0.att.r_k", 1);
    let config = json!({
        "architectures": ["Rwkv7ForCausalLM"], "model_type": "rwkv7", "dtype": "bfloat16",
        "vocab_size": size("emb.weight", 0), "hidden_size": size("emb.weight", 1),
        "num_hidden_layers": pth.config().blocks.len() / 2, "num_heads": size("blocks.0.att.r_k", 0),
        "head_dim": head_size, "intermediate_size": size("blocks.0.ffn.key.weight", 0),
        "decay_low_rank_dim": size("blocks.0.att.w1", 1), "a_low_rank_dim": size("blocks.0.att.a1", 1),
        "v_low_rank_dim": size("blocks.1.att.v1", 1), "gate_low_rank_dim": size("blocks.0.att.g1", 1),
        "norm_eps": 1e-5, "norm_bias": true, "tie_word_embeddings": false,
        "wkv_state_dtype": "float32", "wkv_implementation": "chunked",
    });
    let prefixed = |name: String| if name == "head.weight" { name } else { format!("rwkv7.{name}") };
    stored = stored.into_iter().map(|(name, tensor)| (prefixed(name), tensor)).collect();
    let folder =
        Edited::of("rwkv7").with(CONFIG_FILE, config.to_string()).with(WEIGHTS_FILE, serialize(&stored));
    for source in [folder.0.path().into(), folder.path(WEIGHTS_FILE)] {
        assert!(weights(&load(source).unwrap()) == weights(&pth));
    }
    refused(folder.set(json!({"use_deep_embed": true})).load(), &["`use_deep_embed`"]);
}

#[test]
fn a_fused_gate_holds_the_gate_and_then_the_up_projection() {
    assert_unchanged_by("gated_deltanet", |stored| {
        for layer in 0..2 {
            let name = |part| format!("model.layers.{layer}.mlp.{part}_proj.weight");
            let up = stored.remove(&name("up")).unwrap().2;
            let (_, shape, bytes) = stored.get_mut(&name("gate")).unwrap();
            shape[0] *= 2;
            bytes.extend(up);
        }
    });
}
