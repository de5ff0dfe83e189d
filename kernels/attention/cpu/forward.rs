//! A softmax that takes its keys a block at a time.

use std::iter::zip;

use super::{BLOCK, Block, Operands, Results};
use crate::common::cpu::{
    float::{Float, vectorised},
    matrix::Matrix,
    product::{Product, Shape},
};

/// What a block of queries has found in the keys so far. Each column is a query's.
struct Softmax<F> {
    largest: Vec<F>,
    /// `Σ exp(score − largest)`
    totals: Vec<F>,
    /// `Σ exp(score − largest) value`
    sums: Matrix<F>,
}

impl<F: Float> Operands<'_, F> {
    pub(super) fn attend(&self, block: Block, [y, logsumexps]: [Results<F>; 2]) {
        let (problem, Block { sequence, head, count, .. }) = (self.problem, block);
        let (size, position) = (problem.size, problem.spans.past(sequence) + block.first);
        let queries = block.columns(self.queries(sequence, head), size);
        let [keys, values] = self.keys_and_values(sequence, head / problem.group());
        let mut scores = Matrix::new(BLOCK, count);
        let mut softmax = Softmax {
            largest: vec![F::min_value(); count],
            totals: vec![F::zero(); count],
            sums: Matrix::new(size, count),
        };
        for start in (0..position + count).step_by(BLOCK) {
            let dims @ [met, _] = [BLOCK.min(position + count - start), size];
            Product::of(keys.skip(start), dims, Shape::Full).set(scores.grid_mut(0), queries.grid(0));
            vectorised(
                #[inline(always)]
                || {
                    for key in 0..met {
                        let row = scores.row_mut(key);
                        row.iter_mut().for_each(|score| *score *= self.scale);
                        row[..(start + key).saturating_sub(position)].fill(F::neg_infinity());
                    }
                    softmax.weigh(&mut scores, dims);
                },
            );
            let values = Product::of(values.skip(start), dims, Shape::Full).transposed();
            values.add(softmax.sums.grid_mut(0), scores.grid(0));
        }
        block.store(&softmax.sums, |query| softmax.totals[query].recip(), y);
        for (query, logsumexp) in logsumexps.iter_mut().enumerate() {
            logsumexp[0] = softmax.largest[query] + softmax.totals[query].ln();
        }
    }
}

impl<F: Float> Softmax<F> {
    /// Turns the scores of `met` keys into weights, and scales the sums so far to match.
    #[inline(always)]
    fn weigh(&mut self, scores: &mut Matrix<F>, [met, size]: [usize; 2]) {
        let mut kept = [F::zero(); BLOCK];
        kept[..self.largest.len()].copy_from_slice(&self.largest);
        for key in 0..met {
            for (largest, &score) in zip(&mut self.largest, scores.row(key)) {
                *largest = if score > *largest { score } else { *largest };
            }
        }
        for (kept, (&largest, total)) in zip(&mut kept, zip(&self.largest, &mut self.totals)) {
            *kept = (*kept - largest).exp_flushed();
            *total *= *kept;
        }
        for key in 0..met {
            for (score, (&largest, total)) in zip(scores.row_mut(key), zip(&self.largest, &mut self.totals)) {
                *score = (*score - largest).exp_flushed();
                *total += *score;
            }
        }
        for channel in 0..size {
            zip(self.sums.row_mut(channel), &kept).for_each(|(sum, &kept)| *sum *= kept);
        }
    }
}
