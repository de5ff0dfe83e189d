//! The novels' paragraphs, as words.

use std::{cmp::Reverse, collections::BTreeMap};

use burn::tensor::{Device, Tensor, TensorData};
use burn_recurrent::{Documents, Error};

use super::model::Batch;

pub const NOVELS: [&str; 6] = [
    include_str!("../pretrain/corpus/emma.txt"),
    include_str!("../pretrain/corpus/mansfield-park.txt"),
    include_str!("../pretrain/corpus/northanger-abbey.txt"),
    include_str!("../pretrain/corpus/persuasion.txt"),
    include_str!("../pretrain/corpus/pride-and-prejudice.txt"),
    include_str!("../pretrain/corpus/sense-and-sensibility.txt"),
];
/// The most common words of the training part. All others are word 0.
pub const VOCABULARY: usize = 2048;
/// Shorter paragraphs, such as headings, are left out.
const FEWEST_WORDS: usize = 20;
/// Longer paragraphs are cut to this.
pub const MOST_WORDS: usize = 64;

pub struct Paragraph {
    words: Vec<i32>,
    pub novel: i32,
}

/// The paragraphs to train on, and the held-out ones: the last tenth of each novel.
pub fn split() -> [Vec<Paragraph>; 2] {
    let mut parts = [Vec::new(), Vec::new()];
    for (novel, text) in (0..).zip(NOVELS) {
        let lines = Vec::from_iter(text.lines());
        let paragraphs = lines.split(|line| line.trim().is_empty()).map(words);
        let mut paragraphs = Vec::from_iter(paragraphs.filter(|words| words.len() >= FEWEST_WORDS));
        let held_out = paragraphs.split_off(paragraphs.len() * 9 / 10);
        for (part, paragraphs) in parts.iter_mut().zip([paragraphs, held_out]) {
            part.extend(paragraphs.into_iter().map(|words| (words, novel)));
        }
    }
    let ids = vocabulary(parts[0].iter().flat_map(|(words, _)| words.iter().copied()));
    let encode = |(words, novel): (Vec<&str>, i32)| Paragraph {
        words: words.iter().map(|word| ids.get(word).copied().unwrap_or(0)).collect(),
        novel,
    };
    parts.map(|part| part.into_iter().map(encode).collect())
}

pub fn batch(paragraphs: &[&Paragraph], device: &Device) -> Result<Batch, Error> {
    let lengths = Vec::from_iter(paragraphs.iter().map(|paragraph| paragraph.words.len()));
    let mut words = vec![0; paragraphs.len() * MOST_WORDS];
    for (row, paragraph) in words.chunks_mut(MOST_WORDS).zip(paragraphs) {
        row[..paragraph.words.len()].copy_from_slice(&paragraph.words);
    }
    let novels = Vec::from_iter(paragraphs.iter().map(|paragraph| paragraph.novel));
    Ok(Batch {
        words: Tensor::from_data(TensorData::new(words, [paragraphs.len(), MOST_WORDS]), device),
        documents: Documents::from_padded_lengths(&lengths, MOST_WORDS)?,
        novels: Tensor::from_data(&novels[..], device),
    })
}

fn words<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    let words = lines.iter().flat_map(|line| line.split(|c: char| !c.is_alphabetic()));
    words.filter(|word| !word.is_empty()).take(MOST_WORDS).collect()
}

fn vocabulary<'a>(words: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, i32> {
    let mut counts = BTreeMap::new();
    words.for_each(|word| *counts.entry(word).or_insert(0) += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts.into_iter().map(|(word, _)| word).zip(1..VOCABULARY as i32).collect()
}
