//! One new token against its cache. Each task takes a segment of the keys for all heads, so it reads one
//! run of memory once, and the segments are joined in order.

use std::iter::zip;

use rayon::prelude::*;

use super::Operands;
use crate::common::cpu::float::{Float, add_scaled, dot, vectorised};

/// The keys of a segment. It is fixed, since it sets the order of the sums.
const SEGMENT: usize = 256;

/// What each query head found in one segment.
struct Segment<F> {
    largest: Vec<F>,
    /// `Σ exp(score − largest)`
    totals: Vec<F>,
    /// `Σ exp(score − largest) value`
    sums: Vec<F>,
}

impl<F: Float> Operands<'_, F> {
    pub(super) fn step(&self, y: &mut [F], logsumexps: &mut [F]) {
        let (spans, heads, size) = (&self.problem.spans, self.problem.query_heads, self.problem.size);
        let of_sequence = |sequence: usize| {
            let length =
                if spans.queries.span(sequence).is_empty() { 0 } else { spans.keys.span(sequence).len() };
            let segment =
                |index| self.segment(sequence, index * SEGMENT, SEGMENT.min(length - index * SEGMENT));
            (0..length.div_ceil(SEGMENT)).into_par_iter().map(segment).collect()
        };
        let segments: Vec<Vec<Segment<F>>> =
            (0..spans.queries.count()).into_par_iter().map(of_sequence).collect();
        for (span, segments) in zip(spans.queries.spans(), segments).filter(|(span, _)| !span.is_empty()) {
            for head in 0..heads {
                let index = span.start * heads + head;
                let largest =
                    segments.iter().map(|segment| segment.largest[head]).fold(F::min_value(), F::max);
                let kept = |segment: &Segment<F>| (segment.largest[head] - largest).exp_flushed();
                let total = segments
                    .iter()
                    .fold(F::zero(), |total, segment| total + kept(segment) * segment.totals[head]);
                for segment in &segments {
                    add_scaled(
                        &mut y[index * size..][..size],
                        kept(segment) / total,
                        &segment.sums[head * size..],
                    );
                }
                logsumexps[index] = largest + total.ln();
            }
        }
    }

    fn segment(&self, sequence: usize, first: usize, count: usize) -> Segment<F> {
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
        Segment { largest, totals, sums }
    }
}
