//! The gradients. Blocks of queries and blocks of keys each find the weights again, so no two share a sum.

use std::iter::{repeat, zip};

use burn::backend::flex::FlexTensor;
use rayon::prelude::*;

use super::{BLOCK, Block, Operands, Results};
use crate::common::cpu::{
    float::{Float, dot, vectorised},
    matrix::Matrix,
    product::{Product, Shape},
    tensor::{Line, Rows},
};

pub struct Backward<'a, F> {
    operands: Operands<'a, F>,
    y_grad: Rows<F>,
    /// For each token and query head.
    summaries: Vec<Summary<F>>,
}

/// What the gradient of a score needs to know of all the query's keys.
#[derive(Clone, Copy)]
struct Summary<F> {
    logsumexp: F,
    /// The weighted mean of the weights' gradients, which is `y · y_grad`.
    mean_grad: F,
}

/// Some tokens in the rows, against a block's own in the columns.
struct Pairs<F> {
    /// The block's queries or keys.
    own: Matrix<F>,
    /// The gradients of its outputs, or its values.
    own_values: Matrix<F>,
    weights: Matrix<F>,
    score_grads: Matrix<F>,
}

impl<F: Float> Pairs<F> {
    fn new(block: Block, lines: [Line<F>; 2], size: usize) -> Self {
        let [own, own_values] = lines.map(|line| block.columns(line, size));
        let [weights, score_grads] = [(); 2].map(|()| Matrix::new(BLOCK, block.count));
        Self { own, own_values, weights, score_grads }
    }

    /// Leaves the unscaled scores and the weights' gradients for [`finish_row`](Self::finish_row).
    fn meet(&mut self, [others, other_values]: [Product<F>; 2]) {
        others.set(self.weights.grid_mut(0), self.own.grid(0));
        other_values.set(self.score_grads.grid_mut(0), self.own_values.grid(0));
    }

    /// Returns the row's weights and their scores' gradients, for the caller to mask.
    #[inline(always)]
    fn finish_row(
        &mut self,
        row: usize,
        scale: F,
        summaries: impl Iterator<Item = Summary<F>>,
    ) -> [&mut [F]; 2] {
        let (weights, grads) = (self.weights.row_mut(row), self.score_grads.row_mut(row));
        for ((weight, grad), summary) in zip(zip(&mut *weights, &mut *grads), summaries) {
            *weight = (*weight * scale - summary.logsumexp).exp_flushed();
            *grad = (*weight * (*grad - summary.mean_grad)).flushed();
        }
        [weights, grads]
    }
}

impl<'a, F: Float> Backward<'a, F> {
    pub(super) fn new(operands: Operands<'a, F>, saved: &[FlexTensor], y_grad: Option<&FlexTensor>) -> Self {
        let problem = operands.problem;
        let (time, heads) = (problem.spans.queries.time, problem.query_heads);
        let [y, y_grad] = [Some(&saved[0]), y_grad].map(|tensor| Rows::new(tensor, problem.size));
        let logsumexps = Rows::new(Some(&saved[1]), heads);
        let summary = |index: usize| {
            let (token, head) = (index / heads, index % heads);
            let [y, y_grad] =
                [&y, &y_grad].map(|rows| rows.along(2, [token / time, token % time, 0]).row(head));
            Summary { logsumexp: logsumexps.along(0, [0; 3]).row(token)[head], mean_grad: dot(y, y_grad) }
        };
        let summaries = (0..problem.logsumexps().elements()).into_par_iter().map(summary).collect();
        Self { operands, y_grad, summaries }
    }

    pub(super) fn of_queries(&self, block: Block, results: Results<F>) {
        let (Operands { problem, scale, .. }, Block { sequence, head, first, count }) =
            (&self.operands, block);
        let (size, position) = (problem.size, problem.spans.past(sequence) + first);
        let lines = self.operands.keys_and_values(sequence, head / problem.group());
        let summaries =
            Vec::from_iter((first..first + count).map(|query| self.summary(sequence, head, query)));
        let mut pairs = Pairs::new(block, self.queries_and_grads(sequence, head), size);
        let mut grad = Matrix::new(size, count);
        for start in (0..position + count).step_by(BLOCK) {
            let met = BLOCK.min(position + count - start);
            let [keys, values] = lines.map(|line| Product::of(line.skip(start), [met, size], Shape::Full));
            pairs.meet([keys, values]);
            vectorised(
                #[inline(always)]
                || {
                    for key in 0..met {
                        let [_, grads] = pairs.finish_row(key, *scale, summaries.iter().copied());
                        grads[..(start + key).saturating_sub(position)].fill(F::zero());
                    }
                },
            );
            keys.transposed().add(grad.grid_mut(0), pairs.score_grads.grid(0));
        }
        block.store(&grad, |_| *scale, results);
    }

    /// Sets the gradients of the block's keys and values.
    pub(super) fn of_keys(&self, block: Block, [key_results, value_results]: [Results<F>; 2]) {
        let (Operands { problem, scale, .. }, Block { sequence, first, count, .. }) = (&self.operands, block);
        let (size, past) = (problem.size, problem.spans.past(sequence));
        let length = problem.spans.queries.span(sequence).len();
        let mut pairs = Pairs::new(block, self.operands.keys_and_values(sequence, block.head), size);
        let [mut key_grad, mut value_grad] = [(); 2].map(|()| Matrix::new(size, count));
        for head in block.head * problem.group()..(block.head + 1) * problem.group() {
            let lines = self.queries_and_grads(sequence, head);
            for start in (first.saturating_sub(past)..length).step_by(BLOCK) {
                let met = BLOCK.min(length - start);
                let [queries, y_grads] =
                    lines.map(|line| Product::of(line.skip(start), [met, size], Shape::Full));
                pairs.meet([queries, y_grads]);
                vectorised(
                    #[inline(always)]
                    || {
                        for row in 0..met {
                            let seen = count.min(past + start + row + 1 - first);
                            let summary = self.summary(sequence, head, start + row);
                            for part in pairs.finish_row(row, *scale, repeat(summary)) {
                                part[seen..].fill(F::zero());
                            }
                        }
                    },
                );
                queries.transposed().add(key_grad.grid_mut(0), pairs.score_grads.grid(0));
                y_grads.transposed().add(value_grad.grid_mut(0), pairs.weights.grid(0));
            }
        }
        block.store(&key_grad, |_| *scale, key_results);
        block.store(&value_grad, |_| F::one(), value_results);
    }

    fn queries_and_grads(&self, sequence: usize, head: usize) -> [Line<'_, F>; 2] {
        let queries = &self.operands.problem.spans.queries;
        [self.operands.queries(sequence, head), self.y_grad.tokens(queries, sequence, head)]
    }

    #[inline(always)]
    fn summary(&self, sequence: usize, head: usize, query: usize) -> Summary<F> {
        let problem = self.operands.problem;
        self.summaries[(problem.spans.queries.span(sequence).start + query) * problem.query_heads + head]
    }
}
