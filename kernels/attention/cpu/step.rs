//! One new token against its cache. Each task takes a piece of the keys for all heads, so it reads one
//! stretch of memory once, and the pieces are joined in order.

use std::iter::zip;

use rayon::prelude::*;

use super::Operands;
use crate::kernels::cpu::float::{Float, add_scaled, dot, vectorised};

/// The keys of a piece. It is fixed, since it sets the order of the sums.
const PIECE: usize = 256;

/// What each query head found in one piece.
struct Piece<F> {
    largest: Vec<F>,
    /// `Σ exp(score − largest)`
    totals: Vec<F>,
    /// `Σ exp(score − largest) value`
    sums: Vec<F>,
}

impl<F: Float> Operands<'_, F> {
    pub(super) fn step(&self, y: &mut [F], log_totals: &mut [F]) {
        let (spans, heads, size) = (&self.problem.spans, self.problem.query_heads, self.problem.size);
        let of_sequence = |sequence: usize| {
            let length =
                if spans.queries.span(sequence).is_empty() { 0 } else { spans.keys.span(sequence).len() };
            let piece = |index| self.piece(sequence, index * PIECE, PIECE.min(length - index * PIECE));
            (0..length.div_ceil(PIECE)).into_par_iter().map(piece).collect()
        };
        let pieces: Vec<Vec<Piece<F>>> =
            (0..spans.queries.count()).into_par_iter().map(of_sequence).collect();
        for (span, pieces) in zip(spans.queries.spans(), pieces).filter(|(span, _)| !span.is_empty()) {
            for head in 0..heads {
                let index = span.start * heads + head;
                let largest = pieces.iter().map(|piece| piece.largest[head]).fold(F::min_value(), F::max);
                let kept = |piece: &Piece<F>| (piece.largest[head] - largest).exp_flushed();
                let total =
                    pieces.iter().fold(F::zero(), |total, piece| total + kept(piece) * piece.totals[head]);
                for piece in &pieces {
                    add_scaled(
                        &mut y[index * size..][..size],
                        kept(piece) / total,
                        &piece.sums[head * size..],
                    );
                }
                log_totals[index] = largest + total.ln();
            }
        }
    }

    fn piece(&self, sequence: usize, first: usize, count: usize) -> Piece<F> {
        let (heads, size) = (self.problem.query_heads, self.problem.size);
        let queries = Vec::from_iter((0..heads).map(|head| self.queries(sequence, head).row(0)));
        let lines = (0..heads).map(|head| self.keys_and_values(sequence, head / self.problem.group()));
        let lines = Vec::from_iter(lines.map(|lines| lines.map(|line| line.skip(first))));
        let [mut scores, mut sums] = [count, size].map(|length| vec![F::zero(); heads * length]);
        let (mut largest, mut totals) = (vec![F::min_value(); heads], vec![F::zero(); heads]);
        vectorised(
            #[inline(always)]
            || {
                for key in 0..count {
                    for (head, [keys, _]) in lines.iter().enumerate() {
                        let score = self.scale * dot(queries[head], keys.row(key));
                        scores[head * count + key] = score;
                        largest[head] = largest[head].max(score);
                    }
                }
                for (scores, &largest) in zip(scores.chunks_exact_mut(count), &largest) {
                    for score in scores {
                        *score = (*score - largest).exp_flushed();
                    }
                }
                for key in 0..count {
                    for (head, [_, values]) in lines.iter().enumerate() {
                        let weight = scores[head * count + key];
                        totals[head] += weight;
                        add_scaled(&mut sums[head * size..][..size], weight, values.row(key));
                    }
                }
            },
        );
        Piece { largest, totals, sums }
    }
}
