//! Cuts a corpus into batches. Each row is a function of the corpus, the settings, the step and its number.

mod packing;
mod permutation;
mod prefetch;
mod rows;

use std::{ops::Range, sync::Arc};

use packing::Packing;
use permutation::{mix, permute};
pub use prefetch::Prefetch;
pub use rows::Rows;
use rows::Window;

use super::{
    Corpus,
    error::{DataError, Result},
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
}

impl LoaderConfig {
    /// Each step has `rows` rows of `context` tokens, over all ranks and micro-batches together.
    pub fn new(rows: usize, context: usize) -> Self {
        Self { rows, context, seed: 0, windows: 1 }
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

    /// For training. Each epoch cuts the corpus into passages from a new place, and reads them in a
    /// new order. It leaves out less than one passage.
    ///
    /// A corpus of answers is packed into passages of whole records, and an epoch reads each record once.
    /// One that is longer than a passage is an error.
    pub fn shuffled(&self, corpus: &Corpus) -> Result<Loader> {
        self.validate()?;
        if let Some((records, longest)) = corpus.records().zip(corpus.longest_record()) {
            let (context, windows) = (self.context as u64, longest.div_ceil(self.context as u64).max(1));
            if windows > self.windows as u64 {
                let room = self.windows as u64 * context;
                let reason = format!(
                    "has {} longer than a row's {}: a context of {longest} holds the longest",
                    count(records.iter().filter(|record| record.length() > room).count() as u64, "record"),
                    count(room, "token"),
                );
                return Err(DataError::unusable(&corpus.summary().name, reason));
            }
            let packing = Some(Arc::new(Packing::tight(records, windows * context, self.seed)));
            return Ok(Loader { packing, ..self.loader(corpus, windows, Some(self.seed)) });
        }
        let windows = (self.windows as u64).min(corpus.tokens() / self.context as u64);
        if windows == 0 {
            let reason = format!(
                "has {}, too few for a context of {}: add data or shorten the context",
                count(corpus.tokens(), "token"),
                self.context
            );
            return Err(DataError::unusable(&corpus.summary().name, reason));
        }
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
}

impl Loader {
    /// The steps that read the corpus once.
    pub fn steps_per_epoch(&self) -> u64 {
        self.passages().div_ceil(self.rows as u64) * self.windows
    }

    /// These rows of a step's batch. Steps count from 0.
    ///
    /// # Panics
    ///
    /// If `rows` is empty or reaches past the batch.
    pub fn read(&self, step: u64, rows: Range<usize>) -> Rows {
        self.check(&rows);
        let Some(packing) = &self.packing else {
            return Rows::new(&self.corpus, self.context, rows.map(|row| self.window(step, row)));
        };
        let read = self.read_before(step);
        let places = read..read + self.context as u64;
        let rows = rows.map(|row| packing.within(self.passage(step, row).0, places.clone()));
        Rows::of_records(&self.corpus, places.clone(), rows)
    }

    /// Reads ahead on a thread of its own, from `first_step` on. Each item is a step, with [`Rows`]
    /// for each of the ranges.
    ///
    /// # Panics
    ///
    /// If a range is empty or reaches past the batch.
    pub fn prefetch(&self, first_step: u64, ranges: impl IntoIterator<Item = Range<usize>>) -> Prefetch {
        let (loader, ranges): (_, Vec<_>) = (self.clone(), ranges.into_iter().collect());
        ranges.iter().for_each(|rows| self.check(rows));
        Prefetch::new(first_step, move |step| {
            ranges.iter().map(|rows| loader.read(step, rows.clone())).collect()
        })
    }

    fn check(&self, rows: &Range<usize>) {
        assert!(
            !rows.is_empty() && rows.end <= self.rows,
            "Loader: rows {rows:?} are not among {}",
            self.rows
        );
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
