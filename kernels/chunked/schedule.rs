//! Cuts sequences into chunks, and into the pieces that scans walk in parallel.

use std::cmp::Reverse;

use super::tile::SIDE;
use crate::kernels::Sequences;

/// Shorter pieces would not repay their summaries' launch.
const SHORTEST_PIECE: usize = 4;
/// Summarising pieces costs about half as much again as walking them, so splitting pays only when
/// it shortens the longest walk by this factor.
const LEAST_GAIN: usize = 3;

/// The words of a piece's entry in the table: see [`Schedule::table`].
pub const PIECE_ENTRY: u32 = 6;

#[derive(Debug)]
pub struct Schedule {
    pub chunks: usize,
    pub pieces: usize,
    /// The chunks of each piece but a sequence's last.
    pub piece_chunks: usize,
    /// Whether any sequence has more than one piece.
    pub is_split: bool,
}

impl Schedule {
    /// A scan runs `cubes_per_piece` cubes for each piece, and the device `slots` at a time.
    pub fn new(sequences: &Sequences, cubes_per_piece: usize, slots: usize) -> Self {
        let lengths = || sequences.spans().map(|span| span.len().div_ceil(SIDE as usize));
        let (chunks, longest) = (lengths().sum::<usize>(), lengths().max().unwrap_or(0));
        // Each piece joins the summaries of all before it, so there are no more pieces than chunks in one.
        let even_share = chunks.div_ceil((slots / cubes_per_piece).max(1));
        let share = even_share.max(longest.isqrt()).max(SHORTEST_PIECE);
        let is_split = longest >= LEAST_GAIN * share;
        let piece_chunks = if is_split { share } else { longest.max(1) };
        let pieces = lengths().map(|length| length.div_ceil(piece_chunks).max(1)).sum();
        Self { chunks, pieces, piece_chunks, is_split }
    }

    /// Describes packed sequences to the device.
    ///
    /// First, longest first so that none is left to run alone, each piece: its first chunk, its
    /// chunks, its sequence, its number, and how many pieces of that sequence lie before and after
    /// it. Then each chunk's first token and length.
    pub fn table(&self, sequences: &Sequences) -> Vec<u32> {
        let side = SIDE as usize;
        let (mut pieces, mut chunks) = (Vec::<[usize; PIECE_ENTRY as usize]>::new(), Vec::new());
        for (sequence, span) in sequences.spans().enumerate() {
            let length = span.len().div_ceil(side);
            let count = length.div_ceil(self.piece_chunks).max(1);
            for before in 0..count {
                let skipped = before * self.piece_chunks;
                let own = self.piece_chunks.min(length - skipped);
                pieces.push([
                    chunks.len() + skipped,
                    own,
                    sequence,
                    pieces.len(),
                    before,
                    count - 1 - before,
                ]);
            }
            chunks.extend(span.clone().step_by(side).map(|start| [start, side.min(span.end - start)]));
        }
        pieces.sort_by_key(|piece| Reverse(piece[1]));
        pieces.as_flattened().iter().chain(chunks.as_flattened()).map(|&word| word as u32).collect()
    }
}
