//! The text to learn from.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

const TRAINING_NOVELS: [&[u8]; 5] = [
    include_bytes!("corpus/emma.txt"),
    include_bytes!("corpus/mansfield-park.txt"),
    include_bytes!("corpus/northanger-abbey.txt"),
    include_bytes!("corpus/pride-and-prejudice.txt"),
    include_bytes!("corpus/sense-and-sensibility.txt"),
];
const HELD_OUT_NOVEL: &[u8] = include_bytes!("corpus/persuasion.txt");
const CREDIT: &str =
    "Jane Austen's novels (public domain, from Project Gutenberg through Julia Silge's janeaustenr)";

/// A file with no validation text beside it gives up its last twentieth, up to this many bytes.
const MAX_HELD_OUT: usize = 500_000;

pub struct Corpus {
    pub source: String,
    pub training: Vec<u8>,
    pub held_out: Vec<u8>,
}

impl Corpus {
    pub fn read(data: Option<&Path>, val_data: Option<&Path>) -> Result<Self> {
        let (source, mut training) = match data {
            Some(path) => (path.display().to_string(), read("--data", path)?),
            None => (CREDIT.into(), TRAINING_NOVELS.concat()),
        };
        let held_out = match (val_data, data) {
            (Some(path), _) => read("--val-data", path)?,
            (None, Some(_)) => {
                training.split_off(training.len() - training.len().div_ceil(20).min(MAX_HELD_OUT))
            }
            (None, None) => HELD_OUT_NOVEL.into(),
        };
        Ok(Self { source, training, held_out })
    }
}

fn read(flag: &str, path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {flag} {}", path.display()))?;
    ensure!(!bytes.is_empty(), "{flag} {} is empty", path.display());
    Ok(bytes)
}
