//! Which tokenizer a model is used and exported with.

use std::{fs, path::Path};

use burn_recurrent::{
    checkpoints::{Export, open_tokenizer, save},
    data::{ChatTemplate, Message, Tokenizer},
};
use serde_json::{Value, json};
use tempfile::tempdir;

use super::{Edited, case, files, load};
use crate::blocks::harness::refused;

const LLAMA: &str = "tests/suite/data/samples/llama-like.json";
const UNIGRAM: &str = "tests/suite/data/samples/unigram.json";
const WORLD: &str = "tests/suite/data/samples/world.txt";

fn open(name: impl AsRef<Path>) -> Tokenizer {
    Tokenizer::open(name).unwrap()
}

#[test]
fn a_named_file_goes_along_with_the_model_s_template() {
    let (model, desk) = (load(case("mamba2")).unwrap(), tempdir().unwrap());
    let path = |name: &str| desk.path().join(name);
    fs::create_dir(path("a")).unwrap();
    fs::copy(UNIGRAM, path("a/tokenizer.json")).unwrap();
    fs::copy(LLAMA, path("a/mine.json")).unwrap();
    fs::copy(WORLD, path("a/mine.txt")).unwrap();
    let bare = Edited::of("mamba2").with("tokenizer_config.json", json!({"chat_template": "Hi"}).to_string());
    let own = Edited::of("mamba2")
        .with("chat_template.jinja", "Hi")
        .with("tokenizer.json", fs::read(LLAMA).unwrap());
    save(&model, path("run")).unwrap();
    fs::write(path("run/chat_template.jinja"), "Hi").unwrap();

    let cases = [
        (bare.0.path(), path("a/mine.json")),
        (bare.0.path(), path("a/mine.txt")),
        (bare.0.path(), path("a")),
        (own.0.path(), path("a/mine.json")),
        (&path("run"), path("a/mine.json")),
        (&path("run"), "bytes".into()),
    ];
    for (source, named) in cases {
        let out = tempdir().unwrap();
        Export::new().with_tokenizer_of(source).with_tokenizer(named.clone()).write(&model, &out).unwrap();
        assert_eq!(open(&out).fingerprint(), open(&named).fingerprint(), "{named:?}");
        let template = ChatTemplate::open(&out).unwrap().unwrap();
        assert_eq!(template.render(&[Message::new("user", "")], true).unwrap(), "Hi");
    }
    Export::new().with_tokenizer_of(path("a/mine.json")).write(&model, path("out")).unwrap();
    assert_eq!(files(path("out"))["tokenizer.json"], fs::read(LLAMA).unwrap());
}

#[test]
fn a_tokenizer_that_is_not_the_model_s_own_is_refused() {
    let own = Edited::of("mamba2").with("tokenizer.json", fs::read(LLAMA).unwrap());
    let (model, out) = (own.load().unwrap(), tempdir().unwrap());
    for other in ["bytes", UNIGRAM, WORLD] {
        refused(open_tokenizer(&own.0, Some(open(other))), &["has its own tokenizer", other]);
        let export =
            Export::new().with_tokenizer_of(own.0.path()).with_tokenizer(Path::new(other).to_owned());
        refused(export.write(&model, &out), &["has its own tokenizer", other]);
        let lone = open_tokenizer(own.path("model.safetensors"), Some(open(other))).unwrap();
        assert_eq!(lone.fingerprint(), open(other).fingerprint());
    }
    assert!(files(&out).is_empty());
    assert_eq!(open_tokenizer(&own.0, Some(open(LLAMA))).unwrap().start_token(), 1);
}

#[test]
fn a_published_rwkv_starts_with_token_0_unless_its_tokenizer_says_otherwise() {
    let mut unframed: Value = serde_json::from_slice(&fs::read(LLAMA).unwrap()).unwrap();
    unframed["post_processor"] = Value::Null;
    let start = |model, tokenizer: &[u8]| {
        let tokenizer = open_tokenizer(&Edited::of(model).with("tokenizer.json", tokenizer).0, None).unwrap();
        let saved = tempdir().unwrap();
        tokenizer.save(&saved).unwrap();
        assert_eq!(open(&saved).start_token(), tokenizer.start_token());
        tokenizer.start_token()
    };
    let starts =
        ["rwkv7", "rwkv7_pth_bf16", "mamba2"].map(|model| start(model, unframed.to_string().as_bytes()));
    assert_eq!(starts, [0, 0, 2]);
    assert_eq!(start("rwkv7", &fs::read(LLAMA).unwrap()), 1);
    assert_eq!(open_tokenizer(case("rwkv7"), Some(Tokenizer::bytes())).unwrap().start_token(), 255);
}
