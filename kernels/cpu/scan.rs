//! Runs a [`Recurrence`] over tensors, as one task for each value head of each sequence.
//!
//! The forward saves the state before each chunk, and the values that feedback has changed. The
//! backward takes the chunks last first and recomputes the states inside each.

use std::{array, iter::zip, marker::PhantomData, ops::Range};

use burn::backend::flex::FlexTensor;
use rayon::prelude::*;

use super::{
    chunk::{CHUNK, Chunk, Matrix, Panels},
    float::{Float, add_scaled},
    pass::{Adjoint, Pass},
    recurrence::{Input, Recurrence, Terms},
    sweep::lanes,
    tensor::{Line, Rows, carve, fetch, finish, finish_like, rows_by_head, sum_rows, zeros},
};
use crate::kernels::{Kernel, Problem, Spec};

#[derive(Debug)]
pub struct Scan<F, R, const N: usize> {
    problem: Problem,
    recurrence: R,
    float: PhantomData<F>,
}

impl<F: Float, R: Recurrence<F, N>, const N: usize> Kernel<FlexTensor> for Scan<F, R, N> {
    fn saved(&self) -> Vec<Spec> {
        vec![Spec::new([self.saved_ranges().last().map_or(0, |range| range.end).max(1)], F::DTYPE)]
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, save: bool) -> Vec<FlexTensor> {
        let Problem { sequences, value_heads, key_size, value_size, .. } = &self.problem;
        let (start, inputs) = (self.state_rows(&inputs[N]), self.input_rows(&inputs));
        let mut specs = vec![self.problem.output(), self.problem.state()];
        specs.extend(if save { self.saved() } else { Vec::new() });
        let mut results: [Vec<F>; 3] =
            array::from_fn(|index| zeros(specs.get(index).map_or(0, Spec::elements)));

        let [output, final_state, saved] = &mut results;
        let mut saved = save.then(|| carve(saved, 1, self.saved_ranges()));
        let tasks: Vec<_> = rows_by_head(output, sequences, [*value_heads, *value_size])
            .zip(final_state.chunks_exact_mut(key_size * value_size))
            .map(|(output, final_state)| (output, final_state, saved.as_mut().and_then(Iterator::next)))
            .collect();
        drop(saved);
        let (sizes, lanes) = ([*key_size, *value_size], lanes::<F>());
        tasks.into_par_iter().enumerate().for_each_init(
            || (Chunk::new(sizes, lanes), Panels::new(sizes, lanes)),
            |(chunk, state), (task, (mut output, final_state, saved))| {
                state.load(self.state_of(&start, task), R::TRANSPOSED);
                self.forward_head(self.inputs_of(&inputs, task), chunk, state, &mut output, saved);
                state.store(final_state, R::TRANSPOSED);
            },
        );
        zip(results, &specs).map(|(values, spec)| finish(values, spec)).collect()
    }

    fn backward(
        &self,
        tensors: Vec<Option<FlexTensor>>,
        saved: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        wanted: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let Problem { sequences, value_heads, key_size, value_size, .. } = &self.problem;
        let inputs = self.input_rows(&tensors);
        let saved = Rows::new(saved.first(), self.saved()[0].elements());
        let saved = saved.along(0, [0; 3]).row(0);
        let output_grad = Rows::new(output_grads[0].as_ref(), *value_size);
        let final_grad = self.state_rows(&output_grads[1]);

        // Every task has rows of its own, even for inputs that it shares.
        let mut grads = R::INPUTS.map(|input| zeros(sequences.tokens() * value_heads * self.size(input)));
        let mut start_grad = zeros(if wanted[N] { self.problem.state().elements() } else { 0 });
        let mut start_grads = start_grad.chunks_exact_mut(key_size * value_size);
        let mut rows: Vec<_> = zip(&mut grads, R::INPUTS)
            .map(|(grad, input)| rows_by_head(grad, sequences, [*value_heads, self.size(input)]))
            .collect();
        let tasks: Vec<_> = self
            .saved_ranges()
            .map(|range| {
                let rows = array::from_fn(|input| rows[input].next().expect("each task has rows"));
                (&saved[range], rows, start_grads.next())
            })
            .collect();
        drop(rows);
        let (sizes, lanes) = ([*key_size, *value_size], lanes::<F>());
        let workspace = || {
            let adjoint = Adjoint {
                grads: Chunk::new(sizes, lanes),
                state_grad: Panels::new(sizes, lanes),
                transposed_grad: Panels::new([*value_size, *key_size], lanes),
                transposed_state: Panels::new([*value_size, *key_size], lanes),
                history: Matrix::new(CHUNK + 1, value_size * lanes, lanes),
            };
            (Chunk::new(sizes, lanes), adjoint)
        };
        tasks.into_par_iter().enumerate().for_each_init(
            workspace,
            |(chunk, adjoint), (task, (saved, mut rows, start_grad))| {
                adjoint.state_grad.load(self.state_of(&final_grad, task), R::TRANSPOSED);
                adjoint.transposed_grad.load(self.state_of(&final_grad, task), !R::TRANSPOSED);
                let output_grad = output_grad.tokens(sequences, task / value_heads, task % value_heads);
                self.backward_head(
                    self.inputs_of(&inputs, task),
                    saved,
                    output_grad,
                    chunk,
                    adjoint,
                    &mut rows,
                );
                if let Some(start_grad) = start_grad {
                    adjoint.state_grad.store(start_grad, R::TRANSPOSED);
                }
            },
        );

        let grads =
            zip(grads, R::INPUTS).map(|(grad, input)| self.sum_shared(grad, input)).chain([start_grad]);
        zip(grads, zip(&tensors, wanted))
            .map(|(grad, (tensor, &wanted))| Some(finish_like(grad, tensor.as_ref().filter(|_| wanted)?)))
            .collect()
    }
}

impl<F: Float, R: Recurrence<F, N>, const N: usize> Scan<F, R, N> {
    pub fn new(problem: &Problem, recurrence: R) -> Self {
        Self { problem: problem.clone(), recurrence, float: PhantomData }
    }

    fn forward_head(
        &self,
        inputs: [Line<F>; N],
        chunk: &mut Chunk<F>,
        state: &mut Panels<F>,
        output: &mut [&mut [F]],
        saved: Option<&mut [F]>,
    ) {
        let Problem { key_size, value_size, .. } = self.problem;
        let mut records = saved.unwrap_or_default().chunks_mut(self.record_size(CHUNK));
        for (index, output) in output.chunks_mut(CHUNK).enumerate() {
            let values = records.next().map_or(Default::default(), |record| {
                let (start, values) = record.split_at_mut(key_size * value_size);
                state.store(start, false);
                values
            });
            self.load(&inputs, index * CHUNK, output.len(), chunk);
            Pass::Forward(chunk, state).run(R::TERMS, output.len());
            for (t, output) in output.iter_mut().enumerate() {
                output.copy_from_slice(chunk.output.row(t + 1));
            }
            for (t, value) in values.chunks_exact_mut(value_size).enumerate() {
                value.copy_from_slice(chunk.value.row(t + 1));
            }
        }
    }

    fn backward_head(
        &self,
        inputs: [Line<F>; N],
        saved: &[F],
        output_grad: Line<F>,
        chunk: &mut Chunk<F>,
        adjoint: &mut Adjoint<F>,
        input_grads: &mut [Vec<&mut [F]>; N],
    ) {
        let Problem { key_size, value_size, .. } = self.problem;
        for (index, record) in saved.chunks(self.record_size(CHUNK)).enumerate().rev() {
            let first = index * CHUNK;
            let length = CHUNK.min(input_grads[0].len() - first);
            let (start, values) = record.split_at(key_size * value_size);
            adjoint.transposed_state.load(Line::dense(start, value_size), true);
            self.load(&inputs, first, length, chunk);
            for (t, value) in values.chunks_exact(value_size).enumerate() {
                chunk.value.row_mut(t + 1).copy_from_slice(value);
            }
            fetch((first..first + length).map(|token| output_grad.row(token)));
            for t in 0..length {
                adjoint.grads.output.row_mut(t + 1).copy_from_slice(output_grad.row(first + t));
            }
            adjoint.grads.close(length);
            Pass::Backward(chunk, adjoint).run(R::TERMS, length);
            for t in 0..length {
                self.recurrence.step_backward(
                    inputs.each_ref().map(|input| input.row(first + t)),
                    chunk.token(t + 1),
                    adjoint.grads.token(t + 1),
                    input_grads.each_mut().map(|rows| &mut *rows[first + t]),
                );
            }
        }
    }

    fn load(&self, inputs: &[Line<F>; N], first: usize, length: usize, chunk: &mut Chunk<F>) {
        for input in inputs {
            fetch((first..first + length).map(|token| input.row(token)));
        }
        for t in 0..length {
            let step = chunk.token_mut(t + 1);
            step.value.fill(F::zero());
            step.output.fill(F::zero());
            self.recurrence.step(inputs.each_ref().map(|input| input.row(first + t)), step);
        }
        chunk.close(length);
    }

    /// What is saved for this many tokens of one head: for each chunk, a state and then any values.
    fn record_size(&self, tokens: usize) -> usize {
        let values = if R::TERMS == Terms::OneWrite { 0 } else { tokens };
        (tokens.div_ceil(CHUNK) * self.problem.key_size + values) * self.problem.value_size
    }

    /// Each task's part of the saved tensor.
    fn saved_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let sizes = self.problem.sequences.spans().map(|span| self.record_size(span.len()));
        sizes.flat_map(|size| std::iter::repeat_n(size, self.problem.value_heads)).scan(0, |end, size| {
            *end += size;
            Some(*end - size..*end)
        })
    }

    fn size(&self, input: Input) -> usize {
        match input {
            Input::Key => self.problem.key_size,
            Input::Value => self.problem.value_size,
            Input::Gate | Input::Parameter => 1,
        }
    }

    fn input_rows(&self, tensors: &[Option<FlexTensor>]) -> [Rows<F>; N] {
        array::from_fn(|index| Rows::new(tensors[index].as_ref(), self.size(R::INPUTS[index])))
    }

    fn inputs_of<'a>(&self, inputs: &'a [Rows<F>; N], task: usize) -> [Line<'a, F>; N] {
        let Problem { sequences, value_heads, .. } = &self.problem;
        let (sequence, head) = (task / value_heads, task % value_heads);
        array::from_fn(|index| match R::INPUTS[index] {
            Input::Key => inputs[index].tokens(sequences, sequence, self.problem.key_head(head)),
            Input::Value | Input::Gate => inputs[index].tokens(sequences, sequence, head),
            Input::Parameter => inputs[index].along(0, [head, 0, 0]).repeated(),
        })
    }

    fn state_rows(&self, state: &Option<FlexTensor>) -> Rows<F> {
        Rows::new(state.as_ref(), self.problem.state().shape[3])
    }

    fn state_of<'a>(&self, states: &'a Rows<F>, task: usize) -> Line<'a, F> {
        states.along(2, [task / self.problem.value_heads, task % self.problem.value_heads, 0])
    }

    /// Sums a `[tokens, value heads, size]` gradient over the tokens or heads that share the input.
    fn sum_shared(&self, grad: Vec<F>, input: Input) -> Vec<F> {
        let Problem { key_heads, value_heads, key_size, .. } = self.problem;
        match input {
            Input::Parameter => sum_rows(&grad, value_heads),
            Input::Key if key_heads < value_heads => {
                let mut sums = zeros(self.problem.sequences.tokens() * key_heads * key_size);
                let tokens = grad.par_chunks_exact(value_heads * key_size);
                sums.par_chunks_exact_mut(key_heads * key_size).zip(tokens).for_each(|(sums, token)| {
                    for (head, row) in token.chunks_exact(key_size).enumerate() {
                        add_scaled(&mut sums[self.problem.key_head(head) * key_size..], F::one(), row);
                    }
                });
                sums
            }
            _ => grad,
        }
    }
}
