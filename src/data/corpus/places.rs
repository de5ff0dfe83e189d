//! Which tokens of a corpus belong to a part of it.

use std::ops::Range;

/// Ranges of tokens, in the order in which they are read. None is empty, and neighbours that touch are joined.
#[derive(Clone, Debug, Default)]
pub struct Places(Vec<Range<u64>>);

impl Places {
    /// The tokens of these ranges in the corpus's own order, each once.
    pub fn sorted(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let (mut ranges, mut reached) = (Vec::from_iter(ranges), 0);
        ranges.sort_by_key(|range| range.start);
        let unseen = |range: Range<u64>| {
            let start = range.start.max(reached);
            reached = reached.max(range.end);
            start..range.end
        };
        ranges.into_iter().map(unseen).collect()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().cloned()
    }

    pub fn tokens(&self) -> u64 {
        self.ranges().map(|range| range.end - range.start).sum()
    }

    /// The others among a corpus's `tokens`. These must be sorted.
    pub fn complement(&self, tokens: u64) -> Self {
        let starts = [0].into_iter().chain(self.ranges().map(|range| range.end));
        let ends = self.ranges().map(|range| range.start).chain([tokens]);
        starts.zip(ends).map(|(start, end)| start..end).collect()
    }

    /// Turns places in this part into places in the corpus.
    pub fn outward(&self, inner: &Self) -> Self {
        let of_range = |wanted: Range<u64>| {
            self.ranges().scan(0, move |before, Range { start, end }| {
                let moved = |place: u64| (start + place.saturating_sub(*before)).min(end);
                let shared = moved(wanted.start)..moved(wanted.end);
                *before += end - start;
                Some(shared)
            })
        };
        inner.ranges().flat_map(of_range).collect()
    }

    /// Turns places in the corpus into places in this part, without those that it lacks. These must be sorted.
    pub fn inward(&self, outer: &Self) -> Self {
        let before = |place: u64| -> u64 {
            self.ranges().map(|range| place.clamp(range.start, range.end) - range.start).sum()
        };
        outer.ranges().map(|range| before(range.start)..before(range.end)).collect()
    }
}

impl FromIterator<Range<u64>> for Places {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut joined = Vec::<Range<u64>>::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            match joined.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => joined.push(range),
            }
        }
        Self(joined)
    }
}

impl From<Range<u64>> for Places {
    fn from(range: Range<u64>) -> Self {
        [range].into_iter().collect()
    }
}
