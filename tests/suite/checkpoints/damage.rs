//! Files that are damaged, incomplete or hostile.

use std::io::{Cursor, Write};

use burn_recurrent::{
    checkpoints::{CONFIG_FILE, WEIGHTS_FILE},
    data::Tokenizer,
};
use safetensors::Dtype;
use serde_json::json;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::{Edited, Stored, case, edit_tensors, load, serialize, stored_in};
use crate::blocks::harness::refused;

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const PTH: &str = "model.pth";

#[test]
fn a_missing_extra_or_misshapen_tensor_is_named() {
    let cases = [
        ("mamba2", "backbone.layers.1.mixer.in_proj.weight"),
        ("rwkv7", "model.layers.1.attn.v_lora.lora.2.weight"),
        ("gated_deltanet", "model.layers.1.attn.v_proj.weight"),
        ("qwen3_5_multimodal_bf16", "model.language_model.layers.1.self_attn.q_proj.weight"),
        ("mamba_ssm_mlp", "backbone.layers.1.mlp.fc1.weight"),
        ("rwkv7_pth_bf16", "blocks.1.att.w2"),
    ];
    for (format, name) in cases {
        let load = |edit: &dyn Fn(&mut Stored)| {
            let mut stored = stored_in(&case(format));
            edit(&mut stored);
            load(Edited::of(format).with("edited", serialize(&stored)).path("edited"))
        };
        load(&|_| {}).unwrap();
        refused(load(&|stored| drop(stored.remove(name))), &["edited", "lacks", name]);
        let extra = format!("{name}_scale");
        refused(
            load(&|stored| drop(stored.insert(extra.clone(), stored[name].clone()))),
            &["edited", &extra],
        );
        refused(load(&|stored| stored.get_mut(name).unwrap().1.reverse()), &[name, "has shape", "calls for"]);
        let as_integers = |stored: &mut Stored| {
            let (dtype, ..) = stored.get_mut(name).unwrap();
            *dtype = if *dtype == Dtype::F32 { Dtype::I32 } else { Dtype::I16 };
        };
        refused(load(&as_integers), &[name, "is I", "F32, BF16 or F16"]);
        refused(load(&|stored| stored.get_mut(name).unwrap().2[..4].fill(0xff)), &[name, "NaN"]);
    }
    refused(
        Edited::of("mamba2").set(json!({"tie_word_embeddings": false})).load(),
        &["lacks", "lm_head.weight"],
    );
    refused(
        Edited::of("rwkv7").set(json!({"tie_word_embeddings": true})).load(),
        &["`lm_head.weight` unlike"],
    );
}

#[test]
fn a_missing_file_is_named() {
    let folder = Edited::of("mamba2").without(WEIGHTS_FILE);
    refused(folder.load(), &["has no model.safetensors, pytorch_model.bin or index"]);
    refused(load(folder.path("absent")), &["absent", "os error"]);
    let folder = Edited::of("mamba2").without(CONFIG_FILE);
    refused(folder.load(), &["has no config.json"]);
    refused(load(folder.path(WEIGHTS_FILE)), &[WEIGHTS_FILE, "has no config.json beside it"]);
    refused(Edited::of("rwkv7_pth_bf16").with("other.pth", "").load(), &["has 2 .pth files: name one"]);
    refused(Tokenizer::open(case("mamba_ssm_f16")), &["has no tokenizer.json", "EleutherAI/gpt-neox-20b"]);
    refused(Tokenizer::open(case("rwkv7_pth_bf16").join(PTH)), &["beside it", "rwkv_vocab_v20230424.txt"]);
}

#[test]
fn shards_must_agree_with_their_index() {
    let sharded = || Edited::of("qwen3_5_sharded");
    let moved =
        |shard: &str| sharded().json(INDEX, |index| index["weight_map"]["lm_head.weight"] = shard.into());
    refused(sharded().without(SHARDS[1]).load(), &[INDEX, SHARDS[1], "is missing"]);
    refused(moved(SHARDS[0]).load(), &[SHARDS[1], "`lm_head.weight`", "does not put there"]);
    let without_head = |bytes| edit_tensors(bytes, |stored| drop(stored.remove("lm_head.weight")));
    refused(sharded().bytes(SHARDS[1], without_head).load(), &["puts `lm_head.weight` in", SHARDS[1]]);
    refused(sharded().with(INDEX, "{}").load(), &[INDEX, "`weight_map`"]);

    // Each of the first two would be a true shard.
    let other = sharded();
    let beside = format!("../{}/{}", other.0.path().file_name().unwrap().display(), SHARDS[1]);
    for shard in [other.path(SHARDS[1]).to_str().unwrap(), &beside, "..\\shard", "C:shard", "..", ""] {
        refused(moved(shard).load(), &[INDEX, "not a file of its own folder"]);
    }
}

#[test]
fn a_file_cut_short_anywhere_is_named() {
    let files = [("rwkv7", WEIGHTS_FILE), ("qwen3_5_sharded", SHARDS[1]), ("rwkv7_pth_bf16", PTH)];
    for (format, file) in files.into_iter().chain([("mamba_ssm_f16", "pytorch_model.bin")]) {
        for kept in [0, 5, 100, 20_000, usize::MAX] {
            let cut = |bytes: Vec<u8>| bytes[..kept.min(bytes.len() - 30)].into();
            refused(Edited::of(format).bytes(file, cut).load(), &[file, "cut short"]);
        }
    }
    refused(
        Edited::of("rwkv7").bytes(CONFIG_FILE, |text| text[..99].into()).load(),
        &[CONFIG_FILE, "not JSON"],
    );
}

#[test]
fn a_flipped_bit_in_a_pth_is_found() {
    let embedding = stored_in(&case("rwkv7_pth_bf16")).remove("emb.weight").unwrap().2;
    let flip = |mut bytes: Vec<u8>| {
        let start = bytes.windows(64).position(|window| window == &embedding[..64]).unwrap();
        bytes[start] ^= 1;
        bytes
    };
    refused(Edited::of("rwkv7_pth_bf16").bytes(PTH, flip).load(), &[PTH, "emb.weight", "checksum"]);
}

#[test]
fn a_git_lfs_pointer_is_named() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 73304\n";
    let files = [("mamba2", WEIGHTS_FILE), ("qwen3_5_sharded", SHARDS[0]), ("qwen3_5_sharded", INDEX)];
    for (format, file) in files.into_iter().chain([("rwkv7_pth_bf16", PTH)]) {
        refused(Edited::of(format).with(file, pointer).load(), &[file, "Git LFS pointer", "git lfs pull"]);
    }
    let folder = Edited::of("mamba2").with("tokenizer.json", pointer);
    refused(Tokenizer::open(&folder.0), &["tokenizer.json", "Git LFS pointer"]);
}

/// Any of these would end the process if it were allocated.
#[test]
fn absurd_sizes_are_refused_before_they_are_allocated() {
    let load_header = |length: Option<u64>, shape: [u64; 2], end: u64| {
        let header = json!({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}).to_string();
        let length = length.unwrap_or(header.len() as u64).to_le_bytes();
        Edited::of("mamba2").with(WEIGHTS_FILE, [&length, header.as_bytes(), &[0; 4]].concat()).load()
    };
    refused(load_header(Some(1 << 60), [1, 1], 4), &["claims a header of 1152921504606846976 bytes"]);
    refused(
        load_header(None, [1 << 24; 2], 1 << 50),
        &["claims 1125899906842624 bytes of tensors, but has 4"],
    );
    refused(load_header(None, [1 << 24; 2], 4), &[WEIGHTS_FILE, "damaged"]);
    refused(load_header(None, [1 << 40; 2], 4), &[WEIGHTS_FILE, "overflow"]);

    let with = |settings| Edited::of("gated_deltanet").set(settings).load();
    refused(with(json!({"vocab_size": 1 << 24, "hidden_size": 1 << 24})), &["has shape [48, 24]"]);
    refused(with(json!({"num_hidden_layers": 1 << 24})), &["`num_hidden_layers`", "to 1024"]);
    refused(with(json!({"hidden_size": u64::MAX})), &["`hidden_size`"]);
    refused(with(json!({"expand_v": 1e30})), &["`value_size`"]);
    refused(with(json!({"hidden_ratio": 1e30, "intermediate_size": null})), &["`hidden_width`"]);

    // One value, seen as a square through strides of 0.
    let view = |side: u32| {
        let storage = "(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI1\ntQ";
        format!("ctorch._utils\n_rebuild_tensor_v2\n({storage}I0\n(I{side}\nI{side}\nt(I0\nI0\ntI00\n}}tR")
    };
    let load_view = |side| Edited::of("rwkv7_pth_bf16").with(PTH, pth_with_embedding(&view(side))).load();
    refused(load_view(1), &["lacks the tensor `blocks.0.att.r_k`"]);
    refused(load_view(40_000), &[PTH, "claims 6400000000 bytes"]);
    refused(load_view(1 << 24), &[PTH, "byte limit"]);
}

#[test]
fn a_pth_runs_no_code() {
    let folder = Edited::of("rwkv7_pth_bf16");
    let mark = folder.path("mark");
    let call = format!("cos\nmkdir\n(V{}\ntR", mark.display());
    let folder = folder.with(PTH, pth_with_embedding(&call));
    refused(folder.load(), &[PTH, "`os.mkdir`", "no code is run"]);
    assert!(!mark.exists());
}

#[test]
fn an_earlier_rwkv_is_named() {
    let mut stored = stored_in(&case("rwkv7_pth_bf16"));
    stored.insert("blocks.0.att.time_decay".into(), stored["ln_out.bias"].clone());
    refused(
        Edited::of("rwkv7_pth_bf16").with(PTH, serialize(&stored)).load(),
        &["time_decay", "an RWKV before 7"],
    );
}

/// An archive with one value in its storage, and a dictionary whose one entry is this piece of a pickle.
fn pth_with_embedding(pickled: &str) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", format!("}}Vemb.weight\n{pickled}s.")), ("a/data/0", "\0".repeat(4))]
    {
        archive
            .start_file(name, SimpleFileOptions::DEFAULT.compression_method(CompressionMethod::Stored))
            .unwrap();
        archive.write_all(bytes.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}
