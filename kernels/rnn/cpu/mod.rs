//! The GRU and the Elman cell on the CPU. A task scans a few sequences in one direction in lockstep, so that
//! they share each load of the weights.

mod backward;
mod forward;

use std::{cmp::Reverse, marker::PhantomData, sync::Arc};

use burn::{
    backend::{Flex, flex::FlexTensor, ops::FloatTensorOps},
    tensor::DType,
};
use rayon::prelude::*;

use super::{Cell, Problem};
use crate::{
    common::{
        Kernel, Planned, Spec,
        cpu::{
            float::Float,
            matrix::{Matrix, Panels},
            memory::zeros,
            product::{Product, Shape},
            tensor::{Line, Rows, finish, rows_by_head, sum_rows},
        },
    },
    matmul::cpu::linear,
};

/// A product holds this many rows in registers, or half as many.
const ROWS_IN_A_BLOCK: usize = 8;
const MAX_SCANS_PER_TASK: usize = 32;

/// The vectors saved for each token: the state before it, and then each gate's value.
const PREVIOUS: usize = 0;
const FIRST_GATE: usize = 1;
/// A GRU also saves `q_n` if it resets after the product, and `r h` if before.
const EXTRA: usize = 4;

pub fn plan(problem: &Problem) -> Planned<FlexTensor> {
    Ok(match problem.dtype {
        DType::F64 => Arc::new(Rnn::<f64>::new(problem)),
        _ => Arc::new(Rnn::<f32>::new(problem)),
    })
}

#[derive(Debug)]
struct Rnn<F> {
    problem: Problem,
    float: PhantomData<F>,
}

/// One sequence in one direction.
struct Scan<'a, F> {
    sequence: usize,
    direction: usize,
    length: usize,
    /// The outputs and the saved vectors in the forward, or the gradients of `x` and of `q` in the backward.
    /// Each list has a row for each token, or is empty if not needed.
    results: [Vec<&'a mut [F]>; 2],
    /// Receives the final state, or the gradient of the start state.
    end: &'a mut [F],
}

impl<F> Scan<'_, F> {
    /// The token that the forward takes at this step, counted from the sequence's start.
    #[inline(always)]
    fn token(&self, step: usize) -> usize {
        if self.direction == 0 { step } else { self.length - 1 - step }
    }
}

/// How many of a task's scans are long enough to have this step. They come first, as the longest do.
fn scans_at<F>(scans: &[Scan<F>], step: usize) -> usize {
    scans.partition_point(|scan| scan.length > step)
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

        self.for_each_task([&mut y, &mut saved], &mut state, |scans| {
            let direction = scans[0].direction;
            let bias = &bias.along(0, [0; 3]).row(0)[direction * self.problem.cell.gates() * self.size()..];
            self.scan_forward(scans, &weights[direction], bias, &x, &start);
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
        let (weight, directions) = (weight_of(&inputs), self.problem.directions);
        let weights = self.squares(weight, true);
        let saved_rows = Rows::new(Some(&saved[0]), directions * self.saved_vectors() * self.size());
        let y_grad = Rows::new(output_grads[0].as_ref(), directions * self.size());
        let end_grad = Rows::new(output_grads[1].as_ref(), self.size());
        let spec = self.per_token(self.problem.cell.gates());
        let (mut x_grad, mut start_grad) = (zeros(spec.elements()), zeros(self.problem.state().elements()));
        // In the other cells `q` is only added to `x`, so they have one gradient.
        let has_q_grad = self.problem.cell == Cell::Gru && (wanted[1] || wanted[2]);
        let mut q_grad = zeros(if has_q_grad { spec.elements() } else { 0 });

        self.for_each_task([&mut x_grad, &mut q_grad], &mut start_grad, |scans| {
            self.scan_backward(scans, &weights[scans[0].direction], &saved_rows, &y_grad, &end_grad);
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
    fn new(problem: &Problem) -> Self {
        Self { problem: problem.clone(), float: PhantomData }
    }

    fn size(&self) -> usize {
        self.problem.hidden_size
    }

    fn channels(&self) -> usize {
        self.problem.directions * self.problem.cell.gates() * self.size()
    }

    fn saved_vectors(&self) -> usize {
        FIRST_GATE + self.problem.cell.gates() + usize::from(self.problem.cell.is_gru())
    }

    /// A tensor with this many vectors for each token and direction.
    fn per_token(&self, vectors: usize) -> Spec {
        let Problem { sequences, directions, .. } = &self.problem;
        Spec::new([sequences.batch, sequences.time, directions * vectors * self.size()], F::DTYPE)
    }

    /// A scan's rows of a [`per_token`](Self::per_token) tensor. Each starts at its direction's vectors, and
    /// may extend beyond them.
    fn rows_of<'a>(&self, tensor: &'a Rows<F>, vectors: usize, scan: &Scan<F>) -> Line<'a, F> {
        let rows = tensor.tokens(&self.problem.sequences, scan.sequence, 0);
        rows.skip_columns(scan.direction * vectors * self.size())
    }

    /// The square matrix of each direction and gate.
    fn squares(&self, weight: &FlexTensor, transposed: bool) -> Vec<Vec<Panels<F>>> {
        let (size, gates) = (self.size(), self.problem.cell.gates());
        let square = |index: usize| {
            let rows = Rows::new(Some(&weight.narrow(1, index * size, size)), size);
            let mut panels = Panels::new([size, size]);
            panels.load(rows.along(0, [0; 3]), transposed);
            panels
        };
        let squares = |direction| (direction * gates..(direction + 1) * gates).map(square).collect();
        (0..self.problem.directions).map(squares).collect()
    }

    /// Divides the scans among tasks. A task has one direction, and its longest scan comes first. A product's
    /// rows are independent, so the division changes no result.
    fn for_each_task(&self, results: [&mut [F]; 2], ends: &mut [F], task: impl Fn(&mut [Scan<F>]) + Sync) {
        let (sequences, directions) = (&self.problem.sequences, self.problem.directions);
        let mut lists = results.map(|buffer| {
            let size = buffer.len() / (sequences.tokens() * directions);
            (size > 0).then(|| rows_by_head(buffer, sequences, [directions, size])).into_iter().flatten()
        });
        let scans = ends.chunks_exact_mut(self.size()).enumerate().map(|(index, end)| {
            let (sequence, direction) = (index / directions, index % directions);
            let results = lists.each_mut().map(|lists| lists.next().unwrap_or_default());
            Scan { sequence, direction, length: sequences.span(sequence).len(), results, end }
        });
        let mut scans: Vec<_> = scans.collect();
        scans.sort_by_key(|scan| (scan.direction, Reverse(scan.length)));

        let share = scans.len().div_ceil(rayon::current_num_threads()).min(MAX_SCANS_PER_TASK);
        let share = if share > ROWS_IN_A_BLOCK / 2 { share.next_multiple_of(ROWS_IN_A_BLOCK) } else { share };
        let tasks: Vec<_> =
            scans.chunks_mut(sequences.count()).flat_map(|own| own.chunks_mut(share)).collect();
        tasks.into_par_iter().with_max_len(1).for_each(&task);
    }

    /// Each stage of each direction is a linear layer, over all tokens at once.
    fn weight_grad(&self, weight: &FlexTensor, saved: &FlexTensor, q_grad: &FlexTensor) -> FlexTensor {
        let (tokens, size) = (self.problem.sequences.tokens(), self.size());
        let saved = saved.reshape([tokens, self.problem.directions * self.saved_vectors() * size].into());
        let q_grad = q_grad.reshape([tokens, self.channels()].into());
        let mut parts = Vec::new();
        for direction in 0..self.problem.directions {
            for gates in self.problem.cell.stages() {
                let read = direction * self.saved_vectors() + if gates.start == 0 { PREVIOUS } else { EXTRA };
                let first = (direction * self.problem.cell.gates() + gates.start) * size;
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
