//! Lays whole records in rows. An answer without the start of its prompt would teach a model to guess.

use std::{cmp::Reverse, collections::BTreeSet, ops::Range};

use super::permutation::mix;
use crate::data::marks::Record;

/// A record in its passage.
#[derive(Clone, Debug)]
pub(super) struct Placed {
    pub places: Range<u64>,
    /// The place in the corpus of its first token.
    pub first_token: u64,
}

impl Placed {
    /// Its places in the corpus.
    pub fn tokens(&self) -> Range<u64> {
        self.first_token..self.first_token + self.places.end - self.places.start + 1
    }
}

/// For each passage, its records in order. What lies between them is padding.
#[derive(Debug)]
pub(super) struct Packing(Vec<Vec<Placed>>);

impl Packing {
    /// Best fit, longest first, in passages of `length`. A longer record gets a passage of its own.
    /// The seed breaks ties.
    pub fn tight(records: &[Record], length: u64, seed: u64) -> Self {
        let mut order = Vec::from_iter(records);
        order.sort_by_cached_key(|record| (Reverse(record.length()), mix(mix(seed) ^ record.tokens.start)));
        // The room that each passage has left, and its number.
        let (mut packing, mut open) = (Self(Vec::new()), BTreeSet::new());
        for record in order {
            let best = open.range((record.length(), 0)..).next().copied();
            let (room, passage) = best.unwrap_or((length, packing.0.len()));
            open.remove(&(room, passage));
            open.insert((room.saturating_sub(record.length()), passage));
            packing.0.resize_with(packing.0.len().max(passage + 1), Vec::new);
            packing.put(passage, length - room, record);
        }
        packing
    }

    /// Each record in turn goes to the shortest of `rows` passages. Only one that is longer than `context`
    /// crosses from one window into the next.
    pub fn in_order(records: &[Record], rows: usize, context: u64) -> Self {
        let (mut packing, mut ends) =
            (Self(vec![Vec::new(); rows]), BTreeSet::from_iter((0..rows).map(|row| (0u64, row))));
        for record in records {
            let (end, row) = ends.pop_first().expect("there is a row");
            let start =
                if end % context + record.length() > context { end.next_multiple_of(context) } else { end };
            ends.insert((start + record.length(), row));
            packing.put(row, start, record);
        }
        packing
    }

    pub fn passages(&self) -> u64 {
        self.0.len() as u64
    }

    /// The places that records take, in all passages.
    pub fn filled(&self) -> u64 {
        self.0.iter().flatten().map(|record| record.places.end - record.places.start).sum()
    }

    /// The most records that reach into one window of `context` places.
    pub fn fullest_window(&self, context: u64) -> usize {
        let fullest = |passage| {
            let starts = (0..self.end_of(passage)).step_by(context as usize);
            starts.map(|start| self.within(passage, start..start + context).len()).max()
        };
        (0..self.passages()).filter_map(fullest).max().unwrap_or(0)
    }

    /// The length of the longest passage.
    pub fn length(&self) -> u64 {
        (0..self.passages()).map(|passage| self.end_of(passage)).max().unwrap_or(0)
    }

    /// Where a passage's last record ends.
    pub fn end_of(&self, passage: u64) -> u64 {
        self.0[passage as usize].last().map_or(0, |record| record.places.end)
    }

    /// The records that reach into these places of a passage.
    pub fn within(&self, passage: u64, places: Range<u64>) -> &[Placed] {
        let all = &self.0[passage as usize];
        let all = &all[all.partition_point(|record| record.places.end <= places.start)..];
        &all[..all.partition_point(|record| record.places.start < places.end)]
    }

    fn put(&mut self, passage: usize, start: u64, record: &Record) {
        self.0[passage]
            .push(Placed { places: start..start + record.length(), first_token: record.tokens.start });
    }
}
