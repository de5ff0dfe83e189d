//! Makes a corpus of some of another's tokens. Stored runs depend on the tokens and the fingerprints that this gives.

use std::{ops::Range, sync::Arc};

use super::{Corpus, Origin, Places};
use crate::data::{
    Summary,
    marks::Record,
    stream::{hash, hex},
};

impl Corpus {
    /// The rest of the corpus, and these sorted places of it. Only the latter are read.
    pub(super) fn divide(&self, held: &Places) -> (Self, Self) {
        let held_out = self.part("held-out", held);
        let ends = self.origins.iter().zip(&*held_out.origins);
        let ends = ends.map(|(all, held)| all.documents.saturating_sub(held_out.count_ends(&held.places)));
        (self.part_with("training", &held.complement(self.tokens()), ends), held_out)
    }

    /// A part whose rows read as they would in the whole corpus, wherever they start afresh.
    pub(in crate::data) fn sample_at(&self, places: &Places) -> Self {
        let (mut leads, mut before) = (Vec::new(), 0);
        for range in places.ranges() {
            let mut input = Vec::new();
            self.read_inputs(range.start..range.start + 1, &mut input);
            leads.push((before, input[0]));
            before += range.end - range.start;
        }
        Self { leads: leads.into(), ..self.part("sampled", places) }
    }

    /// A corpus for each of the [sources](Self::sources) that has tokens, under that source's name.
    pub fn by_source(&self) -> Vec<Self> {
        let whole = |origin: &Origin| {
            let mut source = self.part("source", &Places::sorted(origin.places.ranges()));
            Arc::make_mut(&mut source.summary).name = origin.name.clone();
            source
        };
        self.origins.iter().filter(|origin| origin.places.tokens() > 0).map(whole).collect()
    }

    /// These sorted places, which hold whole records if the corpus has any.
    fn part(&self, role: &str, places: &Places) -> Self {
        let part = self.select(places);
        let ends = self.origins.iter().map(|origin| part.count_ends(&places.inward(&origin.places)));
        self.part_with(role, places, ends)
    }

    /// The places of `part`, if that describes a part of these very tokens.
    pub(super) fn places_of(&self, part: &Summary) -> Option<Places> {
        let places = Places::sorted(part.places.as_ref()?.iter().map(|&[start, end]| start..end));
        let is_inside = places.ranges().last()?.end <= self.tokens();
        (is_inside && self.fingerprint_of(&places) == part.fingerprint).then_some(places)
    }

    /// The tokens and the records at these places, in their order. Of the summary, only the tokens are counted anew.
    pub(super) fn select(&self, places: &Places) -> Self {
        let (mut records, mut cuts, mut before) = (Vec::new(), Vec::new(), 0);
        for range in places.ranges() {
            let moved = |place: u64| before + place - range.start;
            records.extend(self.records_within(&range).iter().map(|record| Record {
                tokens: moved(record.tokens.start)..moved(record.tokens.end),
                ..*record
            }));
            cuts.push(before);
            cuts.extend(self.cuts.iter().filter(|cut| range.contains(cut)).map(|&cut| moved(cut)));
            before = moved(range.end);
        }
        let part = Self {
            stream: Arc::new(self.stream.select(places.ranges())),
            cuts: cuts.into(),
            leads: Arc::default(),
            summary: Arc::new(Summary { tokens: before, ..Summary::clone(&self.summary) }),
            ..self.clone()
        };
        if self.records.is_some() { part.with_records(records) } else { part }
    }

    /// `ends` says for each source how many of its documents end in the part.
    fn part_with(&self, role: &str, places: &Places, ends: impl Iterator<Item = u64>) -> Self {
        let mut part = self.select(places);
        let origin = |(whole, ends): (&Origin, u64)| {
            let places = places.inward(&whole.places);
            let is_cut = |range: &Range<u64>| {
                part.records.is_none() && part.count_ends(&(range.end - 1..range.end).into()) == 0
            };
            let documents = ends + places.ranges().filter(is_cut).count() as u64;
            Origin { name: whole.name.clone(), places, documents }
        };
        let origins: Arc<[_]> = self.origins.iter().zip(ends).map(origin).collect();
        let summary = Arc::make_mut(&mut part.summary);
        summary.name = format!("{} ({role} part)", summary.name);
        summary.documents = origins.iter().map(|origin| origin.documents).sum();
        summary.fingerprint = self.fingerprint_of(places);
        summary.places = Some(places.ranges().map(|range| [range.start, range.end]).collect());
        Self { origins, ..part }
    }

    fn fingerprint_of(&self, places: &Places) -> String {
        let bounds = places.ranges().flat_map(|range| [range.start, range.end]);
        let whole = self.summary.fingerprint.as_bytes().to_vec();
        hex(hash([whole].into_iter().chain(bounds.map(|bound| bound.to_le_bytes().to_vec()))))
    }

    /// The documents that end in these places.
    fn count_ends(&self, places: &Places) -> u64 {
        let end = self.tokenizer.end_token();
        let count = |range: Range<u64>| match self.records {
            Some(_) => self.records_within(&range).len(),
            None => self.read_stored(range).into_iter().filter(|&token| token == end).count(),
        };
        places.ranges().map(count).sum::<usize>() as u64
    }

    fn records_within(&self, range: &Range<u64>) -> &[Record] {
        let all = self.records().unwrap_or_default();
        let all = &all[all.partition_point(|record| record.tokens.start < range.start)..];
        &all[..all.partition_point(|record| record.tokens.end <= range.end)]
    }
}
