use std::{fmt, ops::Range, path::Path, sync::Arc};

use super::{
    Summary, Tokenizer,
    error::{DataError, Result},
    marks::{self, Record},
    pieces::{self, Cutter},
    stream::{Run, Stream, Tally, Totals, hash, hex},
    summary::count,
};

/// A split holds out one token in this many, up to the maximum.
const HELD_OUT_PARTS: u64 = 20;
const MAX_HELD_OUT: u64 = 500_000;

/// Documents as one sequence of tokens, each followed by the tokenizer's end token.
///
/// A corpus of prompts and answers holds records instead. Each is read whole, and only its answers are
/// predicted.
///
/// [`CorpusConfig`](super::CorpusConfig) opens one from files. Clones share the tokens.
#[derive(Clone)]
pub struct Corpus {
    stream: Arc<Stream>,
    /// The place in the stream of this corpus's first token.
    start: u64,
    /// In a corpus of answers, whose tokens are [marked](marks).
    records: Option<Arc<[Record]>>,
    tokenizer: Tokenizer,
    summary: Arc<Summary>,
}

impl Corpus {
    /// Tokenises each text as a document, just as it is, and keeps the tokens in memory.
    pub fn from_texts(name: &str, texts: &[&str], tokenizer: &Tokenizer) -> Result<Self> {
        let (mut bytes, mut tally) = (Vec::new(), Tally::default());
        let mut cutter = Cutter::new(tokenizer, Path::new(name), |batch| {
            for packed in pieces::encode(tokenizer, &batch)? {
                tally.add(&packed);
                bytes.extend(packed.bytes);
            }
            Ok(())
        });
        texts.iter().try_for_each(|text| cutter.document(text))?;
        cutter.flush()?;
        let (totals, mut stream) = (tally.totals(), Stream::default());
        stream.push(Run { offset: 0, width: tokenizer.width(), tokens: totals.tokens }, Arc::new(bytes));
        Self::new(name.into(), stream, totals, tokenizer)
    }

    pub(super) fn new(name: String, stream: Stream, totals: Totals, tokenizer: &Tokenizer) -> Result<Self> {
        let Totals { tokens, documents, fingerprint } = totals;
        if tokens == 0 {
            return Err(DataError::unusable(name, "holds no text"));
        }
        let summary = Summary {
            name,
            tokenizer: tokenizer.to_string(),
            tokenizer_fingerprint: tokenizer.fingerprint().into(),
            tokens,
            documents,
            answer_tokens: None,
            fingerprint,
        };
        Ok(Self {
            stream: Arc::new(stream),
            start: 0,
            records: None,
            tokenizer: tokenizer.clone(),
            summary: Arc::new(summary),
        })
    }

    /// Takes the tokens as marked ones.
    pub(super) fn with_answers(self) -> Self {
        let records = marks::records(&self.stream, self.tokens());
        self.with_records(records)
    }

    /// Returns a part to train on, and a part to hold out: the last twentieth, up to 500,000 tokens.
    /// If a document begins in the first half of that, the held-out part begins there.
    /// Records stay whole, and each part has at least one.
    pub fn split(&self) -> Result<(Self, Self)> {
        if let Some(records) = &self.records {
            return self.split_records(records);
        }
        let (all, end) = (self.tokens(), self.tokenizer.end_token());
        if all < 2 {
            let reason = format!("has {}, too few to hold any out", count(all, "token"));
            return Err(DataError::unusable(&self.summary.name, reason));
        }
        let most = self.most_held_out();
        // Each token that a held-out one may follow.
        let before = self.read(all - most - 1..all - 1);
        let boundary = before[..before.len().div_ceil(2)].iter().position(|&token| token == end);
        let skipped = boundary.unwrap_or(0);
        let cut = all - most + skipped as u64;
        let begun_later = before[skipped..].iter().filter(|&&token| token == end).count() as u64;
        let training = self.part("training", 0..cut, self.summary.documents.saturating_sub(begun_later));
        Ok((training, self.part("held-out", cut..all, begun_later + u64::from(boundary.is_none()))))
    }

    /// The number of tokens, end tokens included.
    pub fn tokens(&self) -> u64 {
        self.summary.tokens
    }

    /// In a corpus of prompts and answers, the tokens of a row that the longest record needs.
    pub fn longest_record(&self) -> Option<u64> {
        self.records()?.iter().map(Record::length).max()
    }

    /// The tokens at these places.
    ///
    /// # Panics
    ///
    /// If the range reaches past the last token.
    pub fn read(&self, places: Range<u64>) -> Vec<u32> {
        let mut tokens = Vec::new();
        self.read_into(places, &mut tokens);
        tokens.into_iter().map(marks::token).collect()
    }

    /// The tokenizer that the tokens belong to.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The corpus's name, size and fingerprint.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub(super) fn records(&self) -> Option<&[Record]> {
        self.records.as_deref()
    }

    /// With their marks, if they have any.
    pub(super) fn read_into(&self, places: Range<u64>, tokens: &mut Vec<u32>) {
        assert!(places.end <= self.tokens(), "Corpus: tokens {places:?} reach past {}", self.summary);
        if !places.is_empty() {
            self.stream.read(self.start + places.start..self.start + places.end, tokens);
        }
    }

    fn most_held_out(&self) -> u64 {
        self.tokens().div_ceil(HELD_OUT_PARTS).min(MAX_HELD_OUT)
    }

    fn split_records(&self, records: &[Record]) -> Result<(Self, Self)> {
        if records.len() < 2 {
            return Err(DataError::unusable(&self.summary.name, "has 1 record, too few to hold any out"));
        }
        let earliest = self.tokens() - self.most_held_out();
        let cut =
            records.partition_point(|record| record.tokens.start < earliest).clamp(1, records.len() - 1);
        let part = |role, records: &[Record]| {
            let (start, end) = (records[0].tokens.start, records[records.len() - 1].tokens.end);
            let moved = records.iter().map(|Record { tokens, answer_tokens }| Record {
                tokens: tokens.start - start..tokens.end - start,
                answer_tokens: *answer_tokens,
            });
            self.part(role, start..end, records.len() as u64).with_records(moved.collect())
        };
        Ok((part("training", &records[..cut]), part("held-out", &records[cut..])))
    }

    fn with_records(mut self, records: Vec<Record>) -> Self {
        let answer_tokens = records.iter().map(|record| record.answer_tokens).sum();
        Arc::make_mut(&mut self.summary).answer_tokens = Some(answer_tokens);
        Self { records: Some(records.into()), ..self }
    }

    fn part(&self, role: &str, places: Range<u64>, documents: u64) -> Self {
        let whole = &*self.summary;
        let [start, end] = [places.start, places.end].map(u64::to_le_bytes);
        let summary = Summary {
            name: format!("{} ({role} part)", whole.name),
            tokens: places.end - places.start,
            documents,
            fingerprint: hex(hash([whole.fingerprint.as_bytes(), &start, &end])),
            ..whole.clone()
        };
        Self { start: self.start + places.start, summary: Arc::new(summary), ..self.clone() }
    }
}

impl fmt::Debug for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Corpus").field(&self.summary).finish()
    }
}
