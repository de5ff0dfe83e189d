//! Tokens as little-endian bytes, and a corpus as runs of them in several files.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

/// How a token is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Width {
    U8,
    U16,
    U32,
}

impl Width {
    pub fn for_vocabulary(vocabulary: usize) -> Self {
        match vocabulary {
            ..=0x100 => Self::U8,
            0x101..=0x1_0000 => Self::U16,
            _ => Self::U32,
        }
    }

    pub fn bytes(self) -> u64 {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::U32 => 4,
        }
    }

    fn pack(self, tokens: &[u32]) -> Vec<u8> {
        match self {
            Self::U8 => tokens.iter().map(|&token| token as u8).collect(),
            Self::U16 => tokens.iter().flat_map(|&token| (token as u16).to_le_bytes()).collect(),
            Self::U32 => tokens.iter().flat_map(|&token| token.to_le_bytes()).collect(),
        }
    }

    pub fn unpack(self, bytes: &[u8], tokens: &mut Vec<u32>) {
        match self {
            Self::U8 => tokens.extend(bytes.iter().map(|&byte| u32::from(byte))),
            Self::U16 => {
                tokens.extend(bytes.as_chunks().0.iter().map(|&two| u32::from(u16::from_le_bytes(two))))
            }
            Self::U32 => tokens.extend(bytes.as_chunks().0.iter().map(|&four| u32::from_le_bytes(four))),
        }
    }
}

/// Some tokens in the narrowest width that their vocabulary allows.
pub struct Packed {
    pub bytes: Vec<u8>,
    pub width: Width,
    pub tokens: u64,
    pub ends: u64,
    ends_document: bool,
}

impl Packed {
    pub fn new(tokens: &[u32], width: Width, end: u32) -> Self {
        Self::counting(tokens, width, |token| token == end)
    }

    /// Each document has one token that `counts`.
    pub fn counting(tokens: &[u32], width: Width, counts: impl Fn(u32) -> bool) -> Self {
        Self {
            bytes: width.pack(tokens),
            width,
            tokens: tokens.len() as u64,
            ends: tokens.iter().filter(|&&token| counts(token)).count() as u64,
            ends_document: tokens.last().is_some_and(|&token| counts(token)),
        }
    }
}

/// What identifies a corpus. It depends on the tokens alone, not on the files that they came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Totals {
    pub tokens: u64,
    pub documents: u64,
    pub fingerprint: String,
}

/// Works out the [`Totals`] of the tokens that it is shown.
#[derive(Default)]
pub struct Tally {
    tokens: u64,
    documents: u64,
    hasher: XxHash3_128,
    pub is_inside_document: bool,
}

impl Tally {
    pub fn add(&mut self, packed: &Packed) {
        self.tokens += packed.tokens;
        self.documents += packed.ends;
        self.hasher.write(&packed.bytes);
        if packed.tokens > 0 {
            self.is_inside_document = !packed.ends_document;
        }
    }

    pub fn totals(&self) -> Totals {
        Totals { tokens: self.tokens, documents: self.documents, fingerprint: hex(self.hasher.finish_128()) }
    }
}

/// A hash of several parts, which differs wherever they are cut differently.
pub fn hash(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> u128 {
    let mut hasher = XxHash3_128::new();
    for part in parts {
        hasher.write(&(part.as_ref().len() as u64).to_le_bytes());
        hasher.write(part.as_ref());
    }
    hasher.finish_128()
}

pub fn hex(hash: u128) -> String {
    format!("{hash:032x}")
}

/// A mapped file, or a vector.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Tokens that lie end to end in one file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Run {
    pub offset: u64,
    pub width: Width,
    pub tokens: u64,
}

impl Run {
    /// The offset of the byte after the last token.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.tokens.saturating_mul(self.width.bytes()))
    }
}

/// Runs in a row, read as one sequence.
#[derive(Default)]
pub struct Stream {
    /// Each with the place of its first token.
    runs: Vec<(u64, Run, Bytes)>,
    tokens: u64,
}

impl Stream {
    pub fn push(&mut self, run: Run, bytes: Bytes) {
        self.runs.push((self.tokens, run, bytes));
        self.tokens += run.tokens;
    }

    pub fn read(&self, places: Range<u64>, tokens: &mut Vec<u32>) {
        for (run, bytes) in self.within(places) {
            run.width.unpack(&(**bytes).as_ref()[run.offset as usize..run.end() as usize], tokens);
        }
    }

    /// The tokens at these places as a stream of their own. None is copied.
    pub fn select(&self, places: impl Iterator<Item = Range<u64>>) -> Self {
        let mut selected = Self::default();
        places
            .flat_map(|places| self.within(places))
            .for_each(|(run, bytes)| selected.push(run, bytes.clone()));
        selected
    }

    /// What each run has of these places.
    fn within(&self, places: Range<u64>) -> impl Iterator<Item = (Run, &Bytes)> {
        let Range { start: from, end: to } = places;
        let first = self.runs.partition_point(|(start, run, _)| start + run.tokens <= from);
        self.runs[first..].iter().take_while(move |(start, ..)| *start < to).map(
            move |(start, run, bytes)| {
                let [from, to] = [from, to].map(|place| place.saturating_sub(*start).min(run.tokens));
                (
                    Run {
                        offset: run.offset + from * run.width.bytes(),
                        width: run.width,
                        tokens: to - from,
                    },
                    bytes,
                )
            },
        )
    }
}
