//! A corpus of answers keeps two marks in the top bits of each token, which no vocabulary reaches.
//!
//! Its records are not cut at end tokens, since a chat model ends every turn with one.

use std::ops::Range;

use super::stream::{Packed, Stream, Width};

/// The token is read, but not predicted.
const PROMPT: u32 = 1 << 31;
/// The token begins a record.
const FIRST: u32 = 1 << 30;
const BLOCK_TOKENS: u64 = 1 << 16;

pub fn token(marked: u32) -> u32 {
    marked & !(PROMPT | FIRST)
}

/// The token, if it is to be predicted.
pub fn target(marked: u32) -> Option<u32> {
    (marked & PROMPT == 0).then_some(marked)
}

/// Adds a prompt and its answer. A prompt that `begins` a record must have a token.
pub fn push(marked: &mut Vec<u32>, begins: bool, prompt: &[u32], answer: &[u32]) {
    let first = marked.len();
    marked.extend(prompt.iter().map(|token| token | PROMPT).chain(answer.iter().copied()));
    if begins {
        marked[first] |= FIRST;
    }
}

pub fn pack(marked: &[u32]) -> Packed {
    Packed::counting(marked, Width::U32, |marked| marked & FIRST != 0)
}

/// The [length](Record::length) of the longest record among these tokens.
pub fn longest(marked: &[u32]) -> u64 {
    marked.split(|marked| marked & FIRST != 0).map(<[u32]>::len).max().unwrap_or(0) as u64
}

/// A sequence that is read from a fresh state, and never cut.
#[derive(Clone, Debug)]
pub struct Record {
    pub tokens: Range<u64>,
    pub answer_tokens: u64,
}

impl Record {
    /// The places that it takes in a row. Its first token is no target, and its last no input.
    pub fn length(&self) -> u64 {
        self.tokens.end - self.tokens.start - 1
    }
}

/// The records among the first `tokens` of a stream.
pub fn records(stream: &Stream, tokens: u64) -> Vec<Record> {
    let (mut records, mut block) = (Vec::<Record>::new(), Vec::new());
    for start in (0..tokens).step_by(BLOCK_TOKENS as usize) {
        block.clear();
        stream.read(start..tokens.min(start + BLOCK_TOKENS), &mut block);
        for (place, &marked) in (start..).zip(&block) {
            match records.last_mut() {
                Some(record) if marked & FIRST == 0 => {
                    record.tokens.end += 1;
                    record.answer_tokens += u64::from(target(marked).is_some());
                }
                _ => records.push(Record { tokens: place..place + 1, answer_tokens: 0 }),
            }
        }
    }
    records
}
