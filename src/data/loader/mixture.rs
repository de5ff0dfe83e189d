//! Rows from several corpora, each in its own share. Stored runs depend on which row goes to which.

use std::{iter::zip, ops::Range};

use super::{Loader, LoaderConfig, Prefetch, Rows, check_rows};
use crate::data::{
    Corpus,
    error::{DataError, Result},
};

/// Shares of the rows are whole numbers of these, so that every machine deals the rows alike.
const PARTS: f64 = 1e9;

/// Like a [`Loader`], for several corpora with a weight each. Texts and conversations can be mixed.
///
/// A row comes from one corpus. The rows are dealt out in a fixed pattern, so any run of steps has each corpus's
/// share to within a few rows. Each corpus is shuffled on its own, and repeated whenever it runs out.
///
/// ```
/// use burn_recurrent::data::{Corpus, LoaderConfig, Tokenizer};
///
/// let text = |text: &str| Corpus::from_texts("notes", &[&text.repeat(999)], &Tokenizer::bytes());
/// let mixture = LoaderConfig::new(4, 10).mixed([(&text("a")?, 3.0), (&text("b")?, 1.0)])?;
/// assert_eq!(mixture.read(0, 0..4).dims(), [4, 10]);
/// assert_eq!(mixture.epochs(100), [3.0, 1.0]);
/// # Ok::<(), burn_recurrent::data::DataError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mixture {
    sources: Vec<Source>,
    rows: usize,
    /// The steps for which a row stays with one corpus. Each corpus's passages divide it.
    windows: u64,
}

#[derive(Clone, Debug)]
struct Source {
    /// With one row to a step.
    loader: Loader,
    parts: u64,
    /// The turns that it starts behind. A turn is one row for the mixture's `windows`.
    skipped: u64,
}

impl LoaderConfig {
    /// For training on corpora of one tokenizer. Each one's share of the tokens is its share of the weights, which
    /// must be positive. A prompt's tokens count, and padding does not. A lone corpus gives the rows of
    /// [`shuffled`](Self::shuffled).
    ///
    /// If several corpora carry their state over [windows](Self::with_windows), no record gets a longer row.
    pub fn mixed<'a>(&self, corpora: impl IntoIterator<Item = (&'a Corpus, f64)>) -> Result<Mixture> {
        self.validate()?;
        let corpora = Vec::from_iter(corpora);
        check(&corpora)?;
        let (is_alone, windows) = (corpora.len() == 1, self.windows as u64);
        // The padding of a longer batch would enter the state that its other rows carry.
        let max_context = if is_alone || windows == 1 { self.max_context } else { self.context };
        let single = Self { rows: 1, max_context, ..*self };
        let open = |(corpus, _): &(&Corpus, f64)| {
            single.shuffled_with(corpus, |own| is_alone || windows.is_multiple_of(own))
        };
        let loaders = corpora.iter().map(open).collect::<Result<Vec<_>>>()?;

        let heaviest = corpora.iter().map(|&(_, weight)| weight).fold(0.0, f64::max);
        let rows = Vec::from_iter(
            zip(&corpora, &loaders).map(|((_, weight), loader)| weight / heaviest / loader.fill()),
        );
        let all: f64 = rows.iter().sum();
        let windows = if is_alone { loaders[0].windows } else { windows };
        let source = |(loader, rows): (Loader, f64)| Source {
            loader,
            parts: ((rows / all * PARTS).round() as u64).max(1),
            skipped: 0,
        };
        Ok(Mixture { sources: zip(loaders, rows).map(source).collect(), rows: self.rows, windows })
    }
}

fn check(corpora: &[(&Corpus, f64)]) -> Result<()> {
    let Some((first, _)) = corpora.first() else {
        return Err(DataError::unusable("LoaderConfig", "a mixture needs at least one corpus"));
    };
    for (corpus, weight) in corpora {
        let (name, tokenizers) = (&corpus.summary().name, [corpus, first].map(|corpus| corpus.tokenizer()));
        if !(*weight > 0.0 && weight.is_finite()) {
            return Err(DataError::unusable(
                name,
                format!("its weight is {weight}, but needs to be positive and finite"),
            ));
        }
        if tokenizers[0].fingerprint() != tokenizers[1].fingerprint() {
            let reason = format!(
                "has the tokenizer {}, but the mixture's first corpus has {}",
                tokenizers[0], tokenizers[1]
            );
            return Err(DataError::unusable(name, reason));
        }
    }
    Ok(())
}

impl Mixture {
    /// Starts each corpus behind this many places of its order, rounded up to whole passages. A run that branches
    /// from another can so go on where that one stopped reading.
    ///
    /// # Panics
    ///
    /// Unless there is a number for each corpus.
    pub fn skipping(mut self, places: &[u64]) -> Self {
        assert_eq!(places.len(), self.sources.len(), "Mixture: each corpus needs a number of places");
        for (source, places) in zip(&mut self.sources, places) {
            source.skipped = places.div_ceil(self.windows * source.loader.context as u64);
        }
        self
    }

    /// Each corpus's share of the rows. One whose rows have padding needs more of them for its share of the tokens.
    pub fn row_shares(&self) -> Vec<f64> {
        self.sources.iter().map(|source| source.parts as f64 / self.parts() as f64).collect()
    }

    /// How often this many steps read each corpus.
    pub fn epochs(&self, steps: u64) -> Vec<f64> {
        let rows = steps as f64 * self.rows as f64;
        zip(&self.sources, self.row_shares())
            .map(|(source, share)| rows * share / source.loader.steps_per_epoch() as f64)
            .collect()
    }

    /// How often the rows that are [skipped](Self::skipping) would have read each corpus.
    pub fn skipped_epochs(&self) -> Vec<f64> {
        let epochs = |source: &Source| {
            source.skipped as f64 * self.windows as f64 / source.loader.steps_per_epoch() as f64
        };
        self.sources.iter().map(epochs).collect()
    }

    /// The steps that read as many rows as all corpora have together.
    pub fn steps_per_epoch(&self) -> u64 {
        let rows: u64 = self.sources.iter().map(|source| source.loader.steps_per_epoch()).sum();
        rows.div_ceil(self.rows as u64 * self.windows) * self.windows
    }

    /// As [`Loader::read`].
    pub fn read(&self, step: u64, rows: Range<usize>) -> Rows {
        check_rows(&rows, self.rows);
        let single = |row: usize| {
            let (source, turn) = self.deal(u128::from(step / self.windows) * self.rows as u128 + row as u128);
            let first_step = source.skipped.wrapping_add(turn as u64).wrapping_mul(self.windows);
            source.loader.read(first_step.wrapping_add(step % self.windows), 0..1)
        };
        let most_records = self.sources.iter().filter_map(|source| source.loader.most_records).max();
        Rows::stacked(&Vec::from_iter(rows.map(single))).with_most_records(most_records)
    }

    /// As [`Loader::prefetch`].
    pub fn prefetch(&self, first_step: u64, ranges: impl IntoIterator<Item = Range<usize>>) -> Prefetch {
        let mixture = self.clone();
        Prefetch::new(first_step, ranges, self.rows, move |step, rows| mixture.read(step, rows))
    }

    fn parts(&self) -> u64 {
        self.sources.iter().map(|source| source.parts).sum()
    }

    /// The corpus that has this turn of the mixture, and how many it has had before. Each in turn takes evenly
    /// spaced ones of those that are left.
    fn deal(&self, mut turn: u128) -> (&Source, u128) {
        let mut left = u128::from(self.parts());
        for source in &self.sources {
            let taken = |turns: u128| (turns * u128::from(source.parts) + left / 2) / left;
            if taken(turn + 1) > taken(turn) {
                return (source, taken(turn));
            }
            (turn, left) = (turn - taken(turn), left - u128::from(source.parts));
        }
        unreachable!("the last corpus takes all that are left")
    }
}

impl Loader {
    /// The tokens of a row on average, as a share of the context.
    fn fill(&self) -> f64 {
        let places = (self.passages() * self.passage_length()) as f64;
        self.packing.as_ref().map_or(1.0, |packing| packing.filled() as f64 / places)
    }
}
