//! The GRU and the Elman cell. A task takes a few sequences through one direction in step, so that
//! they share each load of the weights.

mod backward;
mod forward;

use std::{cmp::Reverse, marker::PhantomData};

use burn::backend::{Flex, flex::FlexTensor, ops::FloatTensorOps};
use rayon::prelude::*;

use super::{
    float::Float,
    linear,
    matrix::{Matrix, Panels},
    memory::zeros,
    product::{Product, Shape},
    tensor::{Line, Rows, finish, rows_by_head, sum_rows},
};
use crate::kernels::{Cell, Kernel, Problem, Spec};

/// A product holds this many rows in registers, or half as many.
const ROWS_IN_A_BLOCK: usize = 8;
const MOST_WALKS_IN_A_TASK: usize = 32;

/// What is saved of a token: the state before it, and then each gate's value.
const PREVIOUS: usize = 0;
const FIRST_GATE: usize = 1;
/// A GRU also saves `q_n` if it resets after the product, and `r h` if before.
const EXTRA: usize = 4;

#[derive(Debug)]
pub struct Rnn<F> {
    problem: Problem,
    cell: Cell,
    float: PhantomData<F>,
}

/// One sequence in one direction. The lists have a row for each token, or are empty if not needed.
struct Walk<'a, F> {
    sequence: usize,
    direction: usize,
    length: usize,
    /// Forwards, the outputs and what is saved. Backwards, the gradients of `x` and of `q`.
    results: [Vec<&'a mut [F]>; 2],
    /// Receives the final state, or the gradient of the start state.
    end: &'a mut [F],
}

impl<F> Walk<'_, F> {
    /// The token that the forward takes at this step, counted from the sequence's start.
    #[inline(always)]
    fn token(&self, step: usize) -> usize {
        if self.direction == 0 { step } else { self.length - 1 - step }
    }
}

/// How many of a task's walks, which are the first, have this step.
fn walks_at<F>(walks: &[Walk<F>], step: usize) -> usize {
    walks.partition_point(|walk| walk.length > step)
}

fn weight_of(inputs: &[Option<FlexTensor>]) -> &FlexTensor {
    inputs[1].as_ref().expect("the op's check supplies the weight")
}

/// The first `rows` rows of a matrix, to be multiplied by a square one.
fn left_operand<F: Float>(matrix: &Matrix<F>, rows: usize) -> Product<'_, F> {
    Product::of(matrix.line(0), [rows, matrix.row(0).len()], Shape::Full)
}

impl<F: Float> Kernel<FlexTensor> for Rnn<F> {
    fn saved(&self) -> Vec<Spec> {
        vec![self.per_token(self.saved_vectors())]
    }

    fn keeps(&self, input: usize) -> bool {
        input == 1
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, save: bool) -> Vec<FlexTensor> {
        let (weights, channels) = (self.squares(weight_of(&inputs), false), self.channels());
        let [x, bias] = [0, 2].map(|index| Rows::new(inputs[index].as_ref(), channels));
        let start = Rows::new(inputs[3].as_ref(), self.size());
        let specs = [self.problem.output(), self.problem.state(), self.per_token(self.saved_vectors())];
        let [mut y, mut state] = [0, 1].map(|index| zeros(specs[index].elements()));
        let mut saved = zeros(if save { specs[2].elements() } else { 0 });

        self.for_each_task([&mut y, &mut saved], &mut state, |walks| {
            let direction = walks[0].direction;
            let bias = &bias.along(0, [0; 3]).row(0)[direction * self.cell.gates() * self.size()..];
            self.walk_forward(walks, &weights[direction], bias, &x, &start);
        });
        let results = [y, state].into_iter().chain(save.then_some(saved));
        results.zip(&specs).map(|(values, spec)| finish(values, spec)).collect()
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        saved: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let (weight, directions) = (weight_of(&inputs), self.problem.value_heads);
        let weights = self.squares(weight, true);
        let saved_rows = Rows::new(Some(&saved[0]), directions * self.saved_vectors() * self.size());
        let y_grad = Rows::new(output_grads[0].as_ref(), directions * self.size());
        let end_grad = Rows::new(output_grads[1].as_ref(), self.size());
        let spec = self.per_token(self.cell.gates());
        let (mut x_grad, mut start_grad) = (zeros(spec.elements()), zeros(self.problem.state().elements()));
        // In the other cells `q` is only added to `x`, so they have one gradient.
        let has_q_grad = self.cell == Cell::Gru && (wanted[1] || wanted[2]);
        let mut q_grad = zeros(if has_q_grad { spec.elements() } else { 0 });

        self.for_each_task([&mut x_grad, &mut q_grad], &mut start_grad, |walks| {
            self.walk_backward(walks, &weights[walks[0].direction], &saved_rows, &y_grad, &end_grad);
        });
        let bias_grad =
            wanted[2].then(|| sum_rows(if has_q_grad { &q_grad } else { &x_grad }, self.channels()));
        let x_grad = finish(x_grad, &spec);
        let q_grad = if has_q_grad { finish(q_grad, &spec) } else { x_grad.clone() };
        vec![
            wanted[0].then(|| Flex::float_cast(x_grad, self.problem.dtype.into())),
            wanted[1].then(|| self.weight_grad(weight, &saved[0], &q_grad)),
            bias_grad.map(|values| finish(values, &Spec::new([self.channels()], F::DTYPE))),
            Some(finish(start_grad, &self.problem.state())),
        ]
    }
}

impl<F: Float> Rnn<F> {
    pub fn new(problem: &Problem, cell: Cell) -> Self {
        Self { problem: problem.clone(), cell, float: PhantomData }
    }

    fn size(&self) -> usize {
        self.problem.value_size
    }

    fn channels(&self) -> usize {
        self.problem.value_heads * self.cell.gates() * self.size()
    }

    fn saved_vectors(&self) -> usize {
        FIRST_GATE + self.cell.gates() + usize::from(self.cell.is_gru())
    }

    /// A tensor with this many vectors for each token and direction.
    fn per_token(&self, vectors: usize) -> Spec {
        let Problem { sequences, value_heads, .. } = &self.problem;
        Spec::new([sequences.batch, sequences.time, value_heads * vectors * self.size()], F::DTYPE)
    }

    /// A walk's rows of a [`per_token`](Self::per_token) tensor, which go on past its direction's vectors.
    fn rows_of<'a>(&self, tensor: &'a Rows<F>, vectors: usize, walk: &Walk<F>) -> Line<'a, F> {
        let rows = tensor.tokens(&self.problem.sequences, walk.sequence, 0);
        rows.skip_columns(walk.direction * vectors * self.size())
    }

    /// The square matrix of each direction and gate.
    fn squares(&self, weight: &FlexTensor, transposed: bool) -> Vec<Vec<Panels<F>>> {
        let (size, gates) = (self.size(), self.cell.gates());
        let square = |index: usize| {
            let rows = Rows::new(Some(&weight.narrow(1, index * size, size)), size);
            let mut panels = Panels::new([size, size]);
            panels.load(rows.along(0, [0; 3]), transposed);
            panels
        };
        let squares = |direction| (direction * gates..(direction + 1) * gates).map(square).collect();
        (0..self.problem.value_heads).map(squares).collect()
    }

    /// Deals the walks out to tasks, each of one direction with its longest walk first. A row of a
    /// product does not depend on the others, so the dealing changes no result.
    fn for_each_task(&self, results: [&mut [F]; 2], ends: &mut [F], task: impl Fn(&mut [Walk<F>]) + Sync) {
        let (sequences, directions) = (&self.problem.sequences, self.problem.value_heads);
        let mut lists = results.map(|buffer| {
            let size = buffer.len() / (sequences.tokens() * directions);
            (size > 0).then(|| rows_by_head(buffer, sequences, [directions, size])).into_iter().flatten()
        });
        let walks = ends.chunks_exact_mut(self.size()).enumerate().map(|(index, end)| {
            let (sequence, direction) = (index / directions, index % directions);
            let results = lists.each_mut().map(|lists| lists.next().unwrap_or_default());
            Walk { sequence, direction, length: sequences.span(sequence).len(), results, end }
        });
        let mut walks: Vec<_> = walks.collect();
        walks.sort_by_key(|walk| (walk.direction, Reverse(walk.length)));

        let share = walks.len().div_ceil(rayon::current_num_threads()).min(MOST_WALKS_IN_A_TASK);
        let share = if share > ROWS_IN_A_BLOCK / 2 { share.next_multiple_of(ROWS_IN_A_BLOCK) } else { share };
        let tasks: Vec<_> =
            walks.chunks_mut(sequences.count()).flat_map(|own| own.chunks_mut(share)).collect();
        tasks.into_par_iter().with_max_len(1).for_each(&task);
    }

    /// Each stage of each direction is a linear layer, over all tokens at once.
    fn weight_grad(&self, weight: &FlexTensor, saved: &FlexTensor, q_grad: &FlexTensor) -> FlexTensor {
        let (tokens, size) = (self.problem.sequences.tokens(), self.size());
        let saved = saved.reshape([tokens, self.problem.value_heads * self.saved_vectors() * size].into());
        let q_grad = q_grad.reshape([tokens, self.channels()].into());
        let mut parts = Vec::new();
        for direction in 0..self.problem.value_heads {
            for gates in self.cell.stages() {
                let read = direction * self.saved_vectors() + if gates.start == 0 { PREVIOUS } else { EXTRA };
                let first = (direction * self.cell.gates() + gates.start) * size;
                let [weight, q_grad] =
                    [weight, &q_grad].map(|all| Some(all.narrow(1, first, gates.len() * size)));
                let inputs = vec![Some(saved.narrow(1, read * size, size)), weight];
                parts.extend(
                    linear(F::DTYPE).backward(inputs, Vec::new(), vec![q_grad], &[false, true]).remove(1),
                );
            }
        }
        Flex::float_cat(parts, 1)
    }
}
