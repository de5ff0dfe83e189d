//! Chooses what is held out. A run stores the choice, so these rules may change between releases.

use std::sync::Arc;

use super::{Corpus, Origin, Places};
use crate::data::{
    Summary,
    error::{DataError, Result},
    loader::mix,
    summary::count,
};

/// A split holds out one token in this many, up to the maximum.
const HELD_OUT_PARTS: u64 = 20;
const MAX_HELD_OUT: u64 = 500_000;
/// A sample takes one token in this many, and at least the minimum.
const SAMPLE_PARTS: u64 = 16;
const MIN_SAMPLE: u64 = 1 << 15;
/// A source with fewer documents cannot spare a whole one.
const MANY_DOCUMENTS: u64 = HELD_OUT_PARTS;
/// Such a source is tiny if it also has fewer records, or fewer tokens of text, than these.
const TINY_RECORDS: u64 = 10;
const TINY_TOKENS: u64 = 1000;
/// A source gives its documents from at most this many places, which keeps the stored list short.
const MAX_STRATA: u64 = 64;
const SCAN_TOKENS: u64 = 256;

impl Corpus {
    /// Returns a part to train on, and a part to hold out: about a twentieth, up to about 500,000 tokens.
    ///
    /// Each [source](Self::sources) gives its share, as whole documents from all along it. One with fewer than
    /// 20 documents gives its end, and a tiny one nothing, unless all are tiny. Records stay whole. The choice
    /// depends on neither a seed nor the order of the paths.
    pub fn split(&self) -> Result<(Self, Self)> {
        let mut held = self.choose(self.tokens().div_ceil(HELD_OUT_PARTS).min(MAX_HELD_OUT), false);
        if held.tokens() == 0 {
            held = self.choose_among_tiny()?;
        }
        Ok(self.divide(&held))
    }

    /// Splits as was done for `training`, the [stored](crate::run::SavedRun::corpus) summary of a training part.
    /// If that is no part of these tokens, it [splits](Self::split) anew, and a resume then says what differs.
    pub fn split_as(&self, training: &Summary) -> Result<(Self, Self)> {
        match self.places_of(training) {
            Some(places) => Ok(self.divide(&places.complement(self.tokens()))),
            None => self.split(),
        }
    }

    /// A part for frequent validations, with a share of every source: a sixteenth, or about 32,768 tokens if
    /// that is more. A corpus of up to twice as many is returned whole.
    pub fn sample(&self) -> Self {
        if self.tokens() <= 2 * MIN_SAMPLE {
            return self.clone();
        }
        self.sample_at(&self.choose(self.tokens().div_ceil(SAMPLE_PARTS).max(MIN_SAMPLE), true))
    }

    /// The sample that has this stored summary, or a [new one](Self::sample) if it is not of these tokens.
    pub fn sample_as(&self, sample: &Summary) -> Self {
        match self.places_of(sample) {
            Some(places) => self.sample_at(&places),
            None if sample.fingerprint == self.summary.fingerprint => self.clone(),
            None => self.sample(),
        }
    }

    /// About this many tokens, from each source in proportion. A tiny source gives all or nothing.
    fn choose(&self, tokens: u64, takes_tiny: bool) -> Places {
        let mut chosen = Vec::new();
        for origin in self.origins.iter().filter(|origin| origin.places.tokens() > 0) {
            let source = self.source(origin);
            let all = source.tokens();
            let share = (u128::from(all) * u128::from(tokens)).div_ceil(self.tokens().into()) as u64;
            let share = share.max(all.min(TINY_TOKENS) / HELD_OUT_PARTS);
            let places = match source.spread(share) {
                Some(documents) => documents,
                None if !source.is_tiny() => source.end(share),
                None if takes_tiny => (0..all).into(),
                None => continue,
            };
            chosen.extend(origin.places.outward(&places).ranges());
        }
        Places::sorted(chosen)
    }

    /// The end of the largest source that can be divided, or else all of the smallest.
    fn choose_among_tiny(&self) -> Result<Places> {
        let mut origins = Vec::from_iter(self.origins.iter().filter(|origin| origin.places.tokens() > 0));
        origins.sort_by_key(|&origin| (origin.places.tokens(), &origin.name));
        let has_records = self.records.is_some();
        let units = |origin: &Origin| if has_records { origin.documents } else { origin.places.tokens() };
        if let Some(origin) = origins.iter().rfind(|origin| units(origin) > 1) {
            let end = self.source(origin).end(origin.places.tokens().div_ceil(HELD_OUT_PARTS));
            return Ok(Places::sorted(origin.places.outward(&end).ranges()));
        }
        if let [smallest, _, ..] = origins[..] {
            return Ok(Places::sorted(smallest.places.ranges()));
        }
        let size = count(1, if has_records { "record" } else { "token" });
        Err(DataError::unusable(&self.summary.name, format!("has {size}, too few to hold any out")))
    }

    fn source(&self, origin: &Origin) -> Self {
        let mut source = self.select(&origin.places);
        Arc::make_mut(&mut source.summary).documents = origin.documents;
        source
    }

    fn is_tiny(&self) -> bool {
        self.records().map_or(self.tokens() < TINY_TOKENS, |records| (records.len() as u64) < TINY_RECORDS)
    }

    /// Whole documents of about this many tokens in all, if there are enough to choose from.
    ///
    /// The tokens are cut into equal strata, and each gives a few documents in a row. So a sorted file is
    /// represented fairly, and only what is chosen needs to be read.
    fn spread(&self, tokens: u64) -> Option<Places> {
        let (all, documents) = (self.tokens(), self.summary.documents);
        let mean = all.div_ceil(documents.max(1));
        if documents < MANY_DOCUMENTS || mean > MAX_HELD_OUT {
            return None;
        }
        // A longer document would crowd out the others, so it is learnt.
        let longest = tokens.max(2 * mean).min(MAX_HELD_OUT);
        let strata = (tokens / mean).clamp(1, MAX_STRATA);
        let (mut chosen, mut held) = (Vec::new(), 0);
        for stratum in 0..strata {
            let [start, end] = [stratum, stratum + 1].map(|stratum| all * stratum / strata);
            let target = tokens * (stratum + 1) / strata;
            // Short documents beside a very long one must not all be taken to make up its share.
            let most = (2 * target).div_ceil(mean) as usize;
            // A fixed offset could fall in step with data that repeats itself.
            let offset = mix(stratum) % (end - start).saturating_sub(tokens / strata + mean).max(1);
            let limit = (end + longest + 1).min(all);
            let mut place = self.next_document(start + offset, limit);
            while place < end && chosen.len() < most {
                let next = self.next_document(place + 1, limit);
                if next - place <= longest {
                    if held > 0 && held + (next - place) / 2 >= target {
                        break;
                    }
                    held += next - place;
                    chosen.push(place..next);
                }
                place = next;
            }
        }
        (held > 0).then(|| chosen.into_iter().collect())
    }

    /// The last records within this many tokens, but at least one and never all. Of a text, the last tokens:
    /// from a document's start, if one lies in the first half of them.
    fn end(&self, tokens: u64) -> Places {
        let (all, earliest) = (self.tokens(), self.tokens() - tokens);
        let start = match self.records() {
            Some(records) => {
                let first = records.partition_point(|record| record.tokens.start < earliest);
                records[first.clamp(1, records.len() - 1)].tokens.start
            }
            None => {
                let limit = earliest + tokens.div_ceil(2);
                Some(self.next_document(earliest, limit)).filter(|&start| start < limit).unwrap_or(earliest)
            }
        };
        (start..all).into()
    }

    /// The first place from `from` on at which a document begins, or `limit` if none does before that.
    fn next_document(&self, from: u64, limit: u64) -> u64 {
        if let Some(records) = self.records() {
            let next = records.get(records.partition_point(|record| record.tokens.start < from));
            return next.map_or(limit, |record| record.tokens.start.min(limit));
        }
        let Some(before) = from.checked_sub(1) else { return 0 };
        let in_block = |start: u64| {
            let block = self.read_stored(start..(start + SCAN_TOKENS).min(limit));
            Some(start + 1 + block.iter().position(|&token| token == self.tokenizer.end_token())? as u64)
        };
        (before..limit).step_by(SCAN_TOKENS as usize).find_map(in_block).unwrap_or(limit)
    }
}
