//! Cuts a corpus into batches. Each row is a function of the corpus, the settings, the step and its number.

mod mixture;
mod packing;
mod permutation;
mod prefetch;
mod rows;

use std::{ops::Range, sync::Arc};

pub use mixture::Mixture;
use packing::{Packing, Placed};
pub(super) use permutation::mix;
use permutation::permute;
pub use prefetch::Prefetch;
pub use rows::Rows;
use rows::Window;

use super::{
    Corpus,
    corpus::Places,
    error::{DataError, Result},
    marks::Record,
    summary::count,
};

/// Keeps a batch within what [`Documents`](crate::Documents) can describe.
const MAX_BATCH_TOKENS: usize = 1 << 30;

/// Configures a [`Loader`].
#[derive(Clone, Copy, Debug)]
pub struct LoaderConfig {
    rows: usize,
    context: usize,
    seed: u64,
    windows: usize,
    max_context: usize,
    skips_long_records: bool,
}

impl LoaderConfig {
    /// Each step has `rows` rows of `context` tokens, over all ranks and micro-batches together.
    pub fn new(rows: usize, context: usize) -> Self {
        Self { rows, context, seed: 0, windows: 1, max_context: context, skips_long_records: false }
    }

    /// Sets the order. The default is 0.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many windows a row reads in turn, carrying its state, before it jumps elsewhere. With the
    /// default of 1, no state is carried. A short corpus gives as many as it holds, and a corpus of answers
    /// no more than its longest record needs.
    pub fn with_windows(self, windows: usize) -> Self {
        Self { windows, ..self }
    }

    /// Lets a record be longer than the context, up to this many tokens. It then gets a row of its own, and
    /// only the batch with that row is longer. So a few long records leave the number of steps as it was.
    pub fn with_max_context(self, max_context: usize) -> Self {
        Self { max_context, ..self }
    }

    /// Whether [`shuffled`](Self::shuffled) leaves out the records that are too long for it. By default they
    /// are an error. A warning in the log counts them, and names the longest.
    pub fn with_skip_long_records(self, skips_long_records: bool) -> Self {
        Self { skips_long_records, ..self }
    }

    /// For training. Each epoch cuts the corpus into passages from a new place, and reads them in a
    /// new order. It leaves out less than one passage.
    ///
    /// A corpus of answers is packed into passages of whole records, and an epoch reads each record once.
    /// One that is longer than both a passage and the [longest row](Self::with_max_context) is an error.
    pub fn shuffled(&self, corpus: &Corpus) -> Result<Loader> {
        self.shuffled_with(corpus, |_| true)
    }

    /// A passage's number of windows must be `is_allowed`, as 1 and the configured number must.
    fn shuffled_with(&self, corpus: &Corpus, is_allowed: impl Fn(u64) -> bool) -> Result<Loader> {
        self.validate()?;
        if let Some(records) = corpus.records() {
            let (context, longest_row) = (self.context as u64, self.max_context.max(self.context) as u64);
            let records = &self.fitting(
                corpus,
                records,
                longest_row.max(context.saturating_mul(self.windows as u64)),
            )?;
            let longest = records.iter().map(Record::length).max().unwrap_or(0);
            let fewest = if longest <= longest_row { 1 } else { longest.div_ceil(context) };
            let windows = (fewest..self.windows as u64).find(|&windows| is_allowed(windows));
            let windows = windows.unwrap_or(self.windows as u64);
            Self { context: longest.div_ceil(windows).max(1) as usize, ..*self }.validate()?;
            let packing = Packing::tight(records, windows * context, self.seed);
            let (most_records, packing) = (Some(packing.fullest_window(context)), Some(Arc::new(packing)));
            return Ok(Loader { packing, most_records, ..self.loader(corpus, windows, Some(self.seed)) });
        }
        let most = (self.windows as u64).min(corpus.tokens() / self.context as u64);
        let Some(windows) = (1..=most).rfind(|&windows| is_allowed(windows)) else {
            let reason = format!(
                "has {}, too few for a context of {}: add data or shorten the context",
                count(corpus.tokens(), "token"),
                self.context
            );
            return Err(DataError::unusable(&corpus.summary().name, reason));
        };
        Ok(self.loader(corpus, windows, Some(self.seed)))
    }

    /// For validation. Each row reads one piece of the corpus from start to end, carrying its state,
    /// so that an epoch predicts every token exactly once. Places past the end have no target.
    ///
    /// Of a corpus of answers, it predicts every answer once, behind all of its prompt.
    pub fn in_order(&self, corpus: &Corpus) -> Result<Loader> {
        self.validate()?;
        if let Some(records) = corpus.records() {
            let packing = Packing::in_order(records, self.rows, self.context as u64);
            let windows = packing.length().div_ceil(self.context as u64).max(1);
            return Ok(Loader { packing: Some(Arc::new(packing)), ..self.loader(corpus, windows, None) });
        }
        Ok(self.loader(corpus, corpus.tokens().div_ceil((self.rows * self.context) as u64), None))
    }

    /// The records that take no more than `room`.
    fn fitting(&self, corpus: &Corpus, records: &[Record], room: u64) -> Result<Vec<Record>> {
        let fitting = Vec::from_iter(records.iter().filter(|record| record.length() <= room).cloned());
        let excess = (records.len() - fitting.len()) as u64;
        let Some((longest, name)) = corpus.notes().longest.as_ref().filter(|_| excess > 0) else {
            return Ok(fitting);
        };
        let found = format!("{} longer than a row's {}", count(excess, "record"), count(room, "token"));
        if !self.skips_long_records || fitting.is_empty() {
            let reason = format!("has {found}: a context of {longest} holds the longest, which is {name}");
            return Err(DataError::unusable(&corpus.summary().name, reason));
        }
        log::warn!("skipped {found}, such as {name}");
        Ok(fitting)
    }

    fn validate(&self) -> Result<()> {
        let Self { rows, context, windows, .. } = *self;
        let refuse = |reason: String| Err(DataError::unusable("LoaderConfig", reason));
        for (name, value) in [("rows", rows), ("context", context), ("windows", windows)] {
            if value == 0 {
                return refuse(format!("`{name}` is 0, but needs to be at least 1"));
            }
        }
        if rows.saturating_mul(context) > MAX_BATCH_TOKENS {
            return refuse(format!(
                "{rows} rows of {context} tokens are past the limit of {MAX_BATCH_TOKENS}"
            ));
        }
        Ok(())
    }

    fn loader(&self, corpus: &Corpus, windows: u64, seed: Option<u64>) -> Loader {
        Loader {
            corpus: corpus.clone(),
            rows: self.rows,
            context: self.context,
            windows,
            seed,
            packing: None,
            most_records: None,
        }
    }
}

/// An endless supply of [`Rows`]. It has no state: the place in the data is the step's number.
#[derive(Clone, Debug)]
pub struct Loader {
    corpus: Corpus,
    rows: usize,
    context: usize,
    /// In each passage.
    windows: u64,
    /// Without one, the passages are in order.
    seed: Option<u64>,
    /// The passages of a corpus of answers.
    packing: Option<Arc<Packing>>,
    /// In any one row, if those passages are shuffled.
    most_records: Option<usize>,
}

impl Loader {
    /// The steps that read the corpus once.
    pub fn steps_per_epoch(&self) -> u64 {
        self.passages().div_ceil(self.rows as u64) * self.windows
    }

    /// These rows of a step's batch. Steps count from 0. A record that is longer than the context makes the
    /// rows that are read with it as long.
    ///
    /// # Panics
    ///
    /// If `rows` is empty or reaches past the batch.
    pub fn read(&self, step: u64, rows: Range<usize>) -> Rows {
        check_rows(&rows, self.rows);
        let Some(packing) = &self.packing else {
            return Rows::new(&self.corpus, self.context, rows.map(|row| self.window(step, row)));
        };
        let read = self.read_before(step);
        let passages = rows.map(|row| self.passage(step, row).0);
        let longest = passages.clone().map(|passage| packing.end_of(passage)).max().unwrap_or(0);
        let places = match longest > self.passage_length() {
            true => 0..longest,
            false => read..read + self.context as u64,
        };
        let records = passages.map(|passage| packing.within(passage, places.clone()));
        Rows::of_records(&self.corpus, places.clone(), records).with_most_records(self.most_records)
    }

    /// Reads ahead on a thread of its own, from `first_step` on. Each item is a step, with [`Rows`]
    /// for each of the ranges.
    ///
    /// # Panics
    ///
    /// If a range is empty or reaches past the batch.
    pub fn prefetch(&self, first_step: u64, ranges: impl IntoIterator<Item = Range<usize>>) -> Prefetch {
        let loader = self.clone();
        Prefetch::new(first_step, ranges, self.rows, move |step, rows| loader.read(step, rows))
    }

    /// The part of the corpus that the first steps read, in the corpus's own order.
    pub fn read_by(&self, steps: u64) -> Corpus {
        let (context, all) = (self.context as u64, self.corpus.tokens());
        let mut places = Vec::new();
        for (step, row) in (0..steps).flat_map(|step| (0..self.rows).map(move |row| (step, row))) {
            if let Some(packing) = &self.packing {
                let read = self.read_before(step);
                places.extend(
                    packing
                        .within(self.passage(step, row).0, read..read + context)
                        .iter()
                        .map(Placed::tokens),
                );
            } else {
                let Window { start, tokens, .. } = self.window(step, row);
                places.extend([start..all.min(start + tokens), 0..(start + tokens).saturating_sub(all)]);
            }
        }
        self.corpus.sample_at(&Places::sorted(places))
    }

    fn passage_length(&self) -> u64 {
        self.windows * self.context as u64
    }

    fn passages(&self) -> u64 {
        match (&self.packing, self.seed) {
            (Some(packing), _) => packing.passages(),
            (None, Some(_)) => self.corpus.tokens() / self.passage_length(),
            (None, None) => self.rows as u64,
        }
    }

    /// How much of its passage each row has read before this step.
    fn read_before(&self, step: u64) -> u64 {
        step % self.windows * self.context as u64
    }

    /// The passage that a row reads, and the key of a shuffled epoch.
    fn passage(&self, step: u64, row: usize) -> (u64, Option<u64>) {
        let Some(seed) = self.seed else { return (row as u64, None) };
        let drawn = u128::from(step / self.windows) * self.rows as u128 + row as u128;
        let passages = u128::from(self.passages());
        let key = mix(mix(seed) ^ (drawn / passages) as u64);
        (permute((drawn % passages) as u64, passages as u64, key), Some(key))
    }

    fn window(&self, step: u64, row: usize) -> Window {
        let (tokens, context, read) = (self.corpus.tokens(), self.context as u64, self.read_before(step));
        let (passage, key) = self.passage(step, row);
        let start = passage * self.passage_length() + read;
        match key {
            Some(key) => {
                Window { start: (key % tokens + start) % tokens, tokens: context, follows: read > 0 }
            }
            None => {
                let start = start.min(tokens);
                Window { start, tokens: context.min(tokens - start), follows: read > 0 }
            }
        }
    }
}

fn check_rows(rows: &Range<usize>, all: usize) {
    assert!(!rows.is_empty() && rows.end <= all, "Loader: rows {rows:?} are not among {all}");
}
