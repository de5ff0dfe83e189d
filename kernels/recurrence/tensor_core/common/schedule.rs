//! Cuts sequences into chunks, and into the segments that scans walk in parallel.

use std::cmp::Reverse;

use crate::common::{Sequences, gpu::tables::words, tile::SIDE};

/// Shorter segments would not repay their summaries' launch.
const SHORTEST_SEGMENT: usize = 4;
/// Two segments gain nothing, since the second waits for the summary of the first.
const FEWEST_SEGMENTS: usize = 3;

/// The words of a segment's entry in the table: see [`Schedule::table`].
pub const SEGMENT_ENTRY: u32 = 7;
pub const CHUNK_ENTRY: u32 = 5;
pub const PLACE_ENTRY: u32 = 3;
/// In a segment's entry, the sequence of one that only fills a capacity.
pub const NO_SEQUENCE: u32 = u32::MAX;

/// All that a schedule depends on besides the sequences.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The segments that the device can walk at a time.
    pub parallel_segments: usize,
    /// Nothing is split unless the longest sequence is this many times an even share of the chunks.
    pub least_gain: usize,
    /// A state is saved for each interval: a run of up to this many chunks of one segment.
    pub interval_chunks: usize,
}

/// Under a capacity, each count is the most that any packing needs.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub rules: Rules,
    pub chunks: usize,
    pub intervals: usize,
    pub segments: usize,
    /// The chunks of each segment but a sequence's last.
    pub segment_chunks: usize,
    /// The segments of the sequences that have more than one.
    pub summaries: usize,
}

impl Schedule {
    pub fn new(sequences: &Sequences, rules: Rules) -> Self {
        let (side, parallel) = (SIDE as usize, rules.parallel_segments.max(1));
        let [chunks, intervals] = [side, side * rules.interval_chunks].map(|length| sequences.chunks(length));
        let longest = sequences.longest().div_ceil(side);
        let whole = Self {
            rules,
            chunks,
            intervals,
            segments: sequences.count(),
            segment_chunks: longest.max(1),
            summaries: 0,
        };
        let gains = |even_share: usize, share: usize| {
            longest.div_ceil(share) >= FEWEST_SEGMENTS && longest >= rules.least_gain * even_share
        };
        if let Some(capacity) = sequences.capacity() {
            // A packing gains most from a split if it has a whole row, and as few chunks as it can.
            let even_share = sequences.tokens().div_ceil(side).div_ceil(parallel);
            let may_split = match capacity.has_padding {
                true => parallel >= FEWEST_SEGMENTS && gains(1, SHORTEST_SEGMENT),
                false => gains(even_share, even_share.max(SHORTEST_SEGMENT)),
            };
            // All segments but a sequence's last have at least an even share.
            let full = if may_split { parallel } else { 0 };
            return Self { segments: whole.segments + full, summaries: 2 * full, ..whole };
        }
        // Each segment joins the summaries of all before it, so there are no more segments than chunks in one.
        let even_share = chunks.div_ceil(parallel);
        let share =
            even_share.max(longest.isqrt()).max(SHORTEST_SEGMENT).next_multiple_of(rules.interval_chunks);
        if !gains(even_share, share) {
            return whole;
        }
        let counts = || sequences.spans().map(|span| span.len().div_ceil(side * share).max(1));
        let summaries = counts().filter(|&count| count > 1).sum();
        Self { segments: counts().sum(), segment_chunks: share, summaries, ..whole }
    }

    /// Whether a sequence has more than one segment, or under a capacity may have.
    pub fn is_split(&self) -> bool {
        self.summaries > 0
    }

    /// Describes packed sequences to the device.
    ///
    /// First, longest first so that none is left to run alone, each segment: its first chunk, its
    /// tokens, its sequence, its summary, how many segments of that sequence lie before and after it,
    /// and its first token. Then each chunk: its first token, its length, its sequence, and how many chunks of that lie
    /// before and after it. Then, if intervals are longer than a chunk,
    /// each chunk again: its interval, and how many chunks of that lie before and after it.
    /// Entries that only fill a capacity have [no sequence](NO_SEQUENCE), or no tokens.
    pub fn table(&self, sequences: &Sequences) -> Vec<u32> {
        let (side, interval_chunks) = (SIDE as usize, self.rules.interval_chunks);
        let (segment_chunks, mut summaries) = (Self::new(sequences, self.rules).segment_chunks, 0);
        let (mut segments, mut chunks) =
            (Vec::<[usize; SEGMENT_ENTRY as usize]>::new(), Vec::<[usize; CHUNK_ENTRY as usize]>::new());
        let (mut places, mut intervals) = (Vec::<[usize; PLACE_ENTRY as usize]>::new(), 0);
        for (sequence, span) in sequences.spans().enumerate() {
            let length = span.len().div_ceil(side);
            let count = length.div_ceil(segment_chunks).max(1);
            for before in 0..count {
                let skipped = before * segment_chunks;
                let start = span.start + skipped * side;
                let tokens = (span.end - start).min(segment_chunks * side);
                segments.push([
                    chunks.len() + skipped,
                    tokens,
                    sequence,
                    summaries + before,
                    before,
                    count - 1 - before,
                    start,
                ]);
            }
            summaries += if count > 1 { count } else { 0 };
            chunks.extend((0..length).map(|before| {
                let start = span.start + before * side;
                [start, side.min(span.end - start), sequence, before, length - 1 - before]
            }));
            if interval_chunks > 1 {
                places.extend((0..length).map(|offset| {
                    let before = offset % interval_chunks;
                    let after = (interval_chunks - before).min(length - offset) - 1;
                    [intervals + offset / interval_chunks, before, after]
                }));
            }
            intervals += length.div_ceil(interval_chunks);
        }
        segments.sort_by_key(|segment| Reverse(segment[1]));
        assert!(summaries <= self.summaries && intervals <= self.intervals, "{self:?} is too small");
        let segments = words(segments, self.segments, [0, 0, NO_SEQUENCE as usize, 0, 0, 0, 0]);
        let places = words(places, if interval_chunks > 1 { self.chunks } else { 0 }, [0; _]);
        segments.chain(words(chunks, self.chunks, [0; _])).chain(places).collect()
    }
}
