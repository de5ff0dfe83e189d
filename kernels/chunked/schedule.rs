//! Cuts sequences into chunks, and into the pieces that scans walk in parallel.

use std::cmp::Reverse;

use crate::kernels::{Sequences, tile::SIDE};

/// Shorter pieces would not repay their summaries' launch.
const SHORTEST_PIECE: usize = 4;
/// Two pieces gain nothing, since the second waits for the summary of the first.
const FEWEST_PIECES: usize = 3;

/// The words of a piece's entry in the table: see [`Schedule::table`].
pub const PIECE_ENTRY: u32 = 7;
pub const CHUNK_ENTRY: u32 = 2;
pub const PLACE_ENTRY: u32 = 3;

#[derive(Debug)]
pub struct Schedule {
    pub chunks: usize,
    /// A state is saved for each stretch: a run of up to `stretch_chunks` chunks of one piece.
    pub stretches: usize,
    pub stretch_chunks: usize,
    pub pieces: usize,
    /// The chunks of each piece but a sequence's last.
    pub piece_chunks: usize,
    /// Whether any sequence has more than one piece.
    pub is_split: bool,
}

impl Schedule {
    /// The device can walk `parallel_pieces` pieces at a time. Nothing is split unless the longest sequence
    /// is `least_gain` times an even share of the chunks.
    pub fn new(
        sequences: &Sequences,
        parallel_pieces: usize,
        least_gain: usize,
        stretch_chunks: usize,
    ) -> Self {
        let lengths = || sequences.spans().map(|span| span.len().div_ceil(SIDE as usize));
        let (chunks, longest) = (lengths().sum::<usize>(), lengths().max().unwrap_or(0));
        // Each piece joins the summaries of all before it, so there are no more pieces than chunks in one.
        let even_share = chunks.div_ceil(parallel_pieces.max(1));
        let share = even_share.max(longest.isqrt()).max(SHORTEST_PIECE).next_multiple_of(stretch_chunks);
        let is_split = longest.div_ceil(share) >= FEWEST_PIECES && longest >= least_gain * even_share;
        let piece_chunks = if is_split { share } else { longest.max(1) };
        let pieces = lengths().map(|length| length.div_ceil(piece_chunks).max(1)).sum();
        let stretches = lengths().map(|length| length.div_ceil(stretch_chunks)).sum();
        Self { chunks, stretches, stretch_chunks, pieces, piece_chunks, is_split }
    }

    /// Describes packed sequences to the device.
    ///
    /// First, longest first so that none is left to run alone, each piece: its first chunk, its
    /// tokens, its sequence, its number, how many pieces of that sequence lie before and after it,
    /// and its first token. Then each chunk: its first token and its length. Then, if stretches are
    /// longer than a chunk, each chunk again: its stretch, and how many chunks of that lie before and after it.
    pub fn table(&self, sequences: &Sequences) -> Vec<u32> {
        let side = SIDE as usize;
        let (mut pieces, mut chunks) =
            (Vec::<[usize; PIECE_ENTRY as usize]>::new(), Vec::<[usize; CHUNK_ENTRY as usize]>::new());
        let (mut places, mut stretches) = (Vec::<[usize; PLACE_ENTRY as usize]>::new(), 0);
        for (sequence, span) in sequences.spans().enumerate() {
            let length = span.len().div_ceil(side);
            let count = length.div_ceil(self.piece_chunks).max(1);
            for before in 0..count {
                let skipped = before * self.piece_chunks;
                let start = span.start + skipped * side;
                let tokens = (span.end - start).min(self.piece_chunks * side);
                pieces.push([
                    chunks.len() + skipped,
                    tokens,
                    sequence,
                    pieces.len(),
                    before,
                    count - 1 - before,
                    start,
                ]);
            }
            chunks.extend(span.clone().step_by(side).map(|start| [start, side.min(span.end - start)]));
            if self.stretch_chunks > 1 {
                places.extend((0..length).map(|offset| {
                    let before = offset % self.stretch_chunks;
                    let after = (self.stretch_chunks - before).min(length - offset) - 1;
                    [stretches + offset / self.stretch_chunks, before, after]
                }));
            }
            stretches += length.div_ceil(self.stretch_chunks);
        }
        pieces.sort_by_key(|piece| Reverse(piece[1]));
        let parts = [pieces.as_flattened(), chunks.as_flattened(), places.as_flattened()];
        parts.into_iter().flatten().map(|&word| word as u32).collect()
    }
}
