//! Tokenizers, file formats, the token cache and the loader.

mod answers;
mod cache;
mod chat;
mod folders;
mod formats;
mod interruptions;
mod layouts;
mod loader;
mod mixtures;
mod refusals;
mod size;
mod skipping;
mod split;
mod tables;
mod templates;
mod token_files;
mod tokenizers;
mod twins;

use std::{
    fmt::Debug,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use burn_recurrent::data::{Corpus, CorpusConfig, DataError, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A temporary folder for files, with a cache of its own.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    fn config(&self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> CorpusConfig {
        CorpusConfig::new(paths).with_cache(self.path("cache"))
    }

    /// Writes a file, and opens it with the byte tokenizer.
    fn open(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<Corpus, DataError> {
        self.config([self.write(name, bytes)]).open(&Tokenizer::bytes())
    }

    /// The files in the cache whose names end in this.
    fn cached(&self, part: &str) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.path("cache")).into_iter().flatten().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.file_name().unwrap().to_str().unwrap().contains(part)).collect()
    }
}

fn sample(name: &str) -> PathBuf {
    Path::new("tests/suite/data/samples").join(name)
}

fn read_sample(name: &str) -> Vec<u8> {
    fs::read(sample(name)).unwrap()
}

fn world() -> Tokenizer {
    Tokenizer::open(sample("world.txt")).unwrap()
}

fn novel() -> String {
    fs::read_to_string("examples/pretrain/corpus/persuasion.txt").unwrap()
}

/// The texts that the samples hold.
fn documents() -> Vec<String> {
    let lines = String::from_utf8(read_sample("documents.jsonl")).unwrap();
    lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["text"].as_str().unwrap().into())
        .collect()
}

/// What Python makes of each of the documents.
fn upstream_tokens(tokenizer: &str) -> Vec<Vec<u32>> {
    let all: Value = serde_json::from_slice(&read_sample("tokens.json")).unwrap();
    serde_json::from_value(all[tokenizer].clone()).unwrap()
}

fn with_ends(documents: impl IntoIterator<Item = Vec<u32>>, end: u32) -> Vec<u32> {
    documents.into_iter().flat_map(|tokens| tokens.into_iter().chain([end])).collect()
}

fn byte_tokens(texts: &[impl AsRef<str>]) -> Vec<u32> {
    with_ends(texts.iter().map(|text| text.as_ref().bytes().map(u32::from).collect()), 255)
}

fn tokens(corpus: &Corpus) -> Vec<u32> {
    corpus.read(0..corpus.tokens())
}

fn json_lines(texts: &[impl AsRef<str>]) -> String {
    texts.iter().map(|text| json!({ "text": text.as_ref() }).to_string() + "\n").collect()
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

#[track_caller]
fn assert_refused(result: Result<impl Debug, DataError>, parts: &[&str]) {
    let message = result.expect_err("it should be refused").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "`{message}` lacks some of {parts:?}");
}
