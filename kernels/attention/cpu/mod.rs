//! Attention, as one task for each block of a head's queries or keys.
//!
//! A task packs its own block once, with a token in each column. The tokens that it meets are read where
//! they lie, as the left operand of each product, so a softmax never adds across a vector.

mod backward;
mod forward;
mod step;
mod tokens;

use std::{iter::zip, marker::PhantomData, sync::Arc};

use burn::{backend::flex::FlexTensor, tensor::DType};
use rayon::prelude::*;

use self::backward::Backward;
use super::Problem;
use crate::common::{
    Kernel, Sequences, Spec,
    cpu::{
        float::{Float, set_scaled},
        matrix::Matrix,
        memory::zeros,
        tensor::{Line, Rows, finish, rows_by_head},
    },
};

/// The tokens of a block. It is fixed, since it sets the order of the sums.
const BLOCK: usize = 64;

pub fn plan(problem: &Problem) -> Arc<dyn Kernel<FlexTensor>> {
    match problem.wide_dtype() {
        DType::F64 => Arc::new(Attention::<f64>(problem.clone(), PhantomData)),
        _ => Arc::new(Attention::<f32>(problem.clone(), PhantomData)),
    }
}

#[derive(Debug)]
struct Attention<F>(Problem, PhantomData<F>);

impl<F: Float> Kernel<FlexTensor> for Attention<F> {
    fn saved(&self) -> Vec<Spec> {
        vec![self.0.queries(), self.0.logsumexps()]
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, save: bool) -> Vec<FlexTensor> {
        let (problem, operands) = (&self.0, Operands::<F>::new(&self.0, &inputs));
        let specs = [problem.queries(), problem.logsumexps()];
        let [mut y, mut logsumexps] = specs.each_ref().map(|spec| zeros(spec.elements()));
        if problem.is_step() {
            operands.step(&mut y, &mut logsumexps);
        } else {
            let results = [(&mut y[..], problem.size), (&mut logsumexps[..], 1)];
            for_each_block(&problem.spans.queries, problem.query_heads, results, |block, results| {
                operands.attend(block, results)
            });
        }
        let y = finish(y, &specs[0]);
        if save { vec![y.clone(), y, finish(logsumexps, &specs[1])] } else { vec![y] }
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        saved: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let problem @ Problem { spans, size, .. } = &self.0;
        let backward = Backward::<F>::new(Operands::new(problem, &inputs), &saved, output_grads[0].as_ref());
        let mut grads = vec![None; 3];
        if wanted[0] {
            let mut grad = zeros(problem.queries().elements());
            for_each_block(&spans.queries, problem.query_heads, [(&mut grad[..], *size)], |block, [grad]| {
                backward.of_queries(block, grad)
            });
            grads[0] = Some(finish(grad, &problem.queries()));
        }
        if wanted[1] || wanted[2] {
            let mut pair = [(); 2].map(|()| zeros(problem.keys().elements()));
            let results = pair.each_mut().map(|grad| (&mut grad[..], *size));
            for_each_block(&spans.keys, problem.key_heads, results, |block, grads| {
                backward.of_keys(block, grads)
            });
            zip(&mut grads[1..], pair).for_each(|(slot, grad)| *slot = Some(finish(grad, &problem.keys())));
        }
        grads
    }
}

struct Operands<'a, F> {
    problem: &'a Problem,
    scale: F,
    q: Rows<F>,
    k: Rows<F>,
    v: Rows<F>,
}

impl<'a, F: Float> Operands<'a, F> {
    fn new(problem: &'a Problem, inputs: &[Option<FlexTensor>]) -> Self {
        let [q, k, v] = [0, 1, 2].map(|index| Rows::new(inputs[index].as_ref(), problem.size));
        Self { problem, scale: F::of(problem.scale), q, k, v }
    }

    fn queries(&self, sequence: usize, head: usize) -> Line<'_, F> {
        self.q.tokens(&self.problem.spans.queries, sequence, head)
    }

    fn keys_and_values(&self, sequence: usize, key_head: usize) -> [Line<'_, F>; 2] {
        [&self.k, &self.v].map(|rows| rows.tokens(&self.problem.spans.keys, sequence, key_head))
    }
}

/// Up to [`BLOCK`] tokens of one head, counted from the start of their sequence's queries or keys.
#[derive(Clone, Copy)]
struct Block {
    sequence: usize,
    head: usize,
    first: usize,
    count: usize,
}

/// A block's row of some result for each of its tokens.
type Results<'a, 'b, F> = &'a mut [&'b mut [F]];

impl Block {
    /// This block's rows of a sequence's, as columns.
    fn columns<F: Float>(self, tokens: Line<F>, size: usize) -> Matrix<F> {
        let mut columns = Matrix::new(size, self.count);
        columns.load_columns(tokens.skip(self.first), self.count);
        columns
    }

    /// Writes each column, times its factor, to its token's row.
    fn store<F: Float>(self, columns: &Matrix<F>, factor: impl Fn(usize) -> F, results: Results<F>) {
        let size = results[0].len();
        let mut rows = Matrix::new(self.count, size);
        rows.load_columns(columns.line(0), size);
        for (token, result) in results.iter_mut().enumerate() {
            set_scaled(result, factor(token), rows.row(token));
        }
    }
}

/// Deals out `[tokens, heads, size]` buffers, each with its size, to a task for each block.
fn for_each_block<F: Float, const N: usize>(
    sequences: &Sequences,
    heads: usize,
    buffers: [(&mut [F], usize); N],
    work: impl Fn(Block, [Results<F>; N]) + Sync,
) {
    let mut lists =
        buffers.map(|(buffer, size)| Vec::from_iter(rows_by_head(buffer, sequences, [heads, size])));
    let mut parts = lists.each_mut().map(|lists| lists.iter_mut().flat_map(|rows| rows.chunks_mut(BLOCK)));
    let mut tasks = Vec::new();
    for (sequence, span) in sequences.spans().enumerate() {
        for head in 0..heads {
            for first in (0..span.len()).step_by(BLOCK) {
                let block = Block { sequence, head, first, count: BLOCK.min(span.len() - first) };
                tasks.push((block, parts.each_mut().map(|part| part.next().expect("each block has rows"))));
            }
        }
    }
    // Blocks differ widely in their work, so any of them may be stolen.
    tasks.into_par_iter().with_max_len(1).for_each(|(block, results)| work(block, results));
}
