//! Runs a [`Recurrence`] over tensors, as one task for each value head of each sequence.
//!
//! The forward saves the state before each chunk, and what each token probed. The backward visits the chunks
//! in reverse.

mod step;

use std::{array, iter::zip, marker::PhantomData, ops::Range};

use burn::backend::flex::FlexTensor;
use rayon::prelude::*;

use super::{
    chunk::{CHUNK, Chunk},
    pass::{Adjoint, Pass},
    rule::Recurrence,
};
use crate::{
    common::{
        Kernel, Spec,
        cpu::{
            float::{Float, add_scaled, vectorised},
            matrix::Panels,
            memory::zeros,
            tensor::{Line, Rows, carve, fetch, finish, finish_like, rows_by_head, sum_rows},
        },
    },
    recurrence::{Form, InputShape, Problem},
};

#[derive(Debug)]
pub struct Scan<F, R, const N: usize> {
    problem: Problem,
    recurrence: R,
    float: PhantomData<F>,
}

/// The buffers that a thread reuses from task to task.
struct Worker<F, P> {
    chunk: Chunk<F>,
    pass: P,
}

impl<F: Float, P: Pass<F>> Worker<F, P> {
    fn new(form: Form, sizes: [usize; 2], backward: bool) -> Self {
        Self { chunk: Chunk::new(form, sizes), pass: P::new(form, sizes, backward) }
    }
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
        let sizes = [*key_size, *value_size];
        tasks.into_par_iter().enumerate().for_each_init(
            || (Worker::new(R::FORM, sizes, false), Panels::new(sizes)),
            |(worker, state), (task, (mut output, final_state, saved))| {
                state.load(self.state_of(&start, task), R::TRANSPOSED);
                self.forward_head(self.inputs_of(&inputs, task), worker, state, &mut output, saved);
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

        // Every task writes its own gradient rows, even for shared inputs, which are summed afterwards.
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
        let sizes = [*key_size, *value_size];
        tasks.into_par_iter().enumerate().for_each_init(
            || (Worker::new(R::FORM, sizes, true), Adjoint::new(R::FORM, sizes)),
            |(worker, adjoint), (task, (saved, mut rows, start_grad))| {
                adjoint.state_grad.load(self.state_of(&final_grad, task), R::TRANSPOSED);
                let output_grad = output_grad.tokens(sequences, task / value_heads, task % value_heads);
                self.backward_head(
                    self.inputs_of(&inputs, task),
                    saved,
                    output_grad,
                    worker,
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
        Worker { chunk, pass }: &mut Worker<F, R::Pass>,
        state: &mut Panels<F>,
        output: &mut [&mut [F]],
        saved: Option<&mut [F]>,
    ) {
        let Problem { key_size, value_size, .. } = self.problem;
        let mut records = saved.unwrap_or_default().chunks_mut(self.record_size(CHUNK));
        for (index, output) in output.chunks_mut(CHUNK).enumerate() {
            let probed = records.next().map_or(Default::default(), |record| {
                let (start, probed) = record.split_at_mut(key_size * value_size);
                state.save(start);
                probed
            });
            self.load(&inputs, index * CHUNK..index * CHUNK + output.len(), &[], chunk);
            pass.forward(chunk, output.len(), state);
            for (t, output) in output.iter_mut().enumerate() {
                output.copy_from_slice(chunk.output.row(t + 1));
            }
            for (t, probed) in probed.chunks_exact_mut(value_size).enumerate() {
                probed.copy_from_slice(chunk.probed.row(t + 1));
            }
        }
    }

    fn backward_head(
        &self,
        inputs: [Line<F>; N],
        saved: &[F],
        output_grad: Line<F>,
        Worker { chunk, pass }: &mut Worker<F, R::Pass>,
        adjoint: &mut Adjoint<F>,
        input_grads: &mut [Vec<&mut [F]>; N],
    ) {
        let Problem { key_size, value_size, .. } = self.problem;
        for (index, record) in saved.chunks(self.record_size(CHUNK)).enumerate().rev() {
            let tokens = index * CHUNK..input_grads[0].len().min((index + 1) * CHUNK);
            let (start, probed) = record.split_at(key_size * value_size);
            adjoint.transposed_state.load_saved_transpose(start);
            adjoint.transposed_grad.load_transpose(&adjoint.state_grad);
            self.load(&inputs, tokens.clone(), probed, chunk);
            fetch(tokens.clone().map(|token| output_grad.row(token)));
            for (t, token) in tokens.clone().enumerate() {
                adjoint.grads.output.row_mut(t + 1).copy_from_slice(output_grad.row(token));
            }
            adjoint.grads.close(tokens.len());
            pass.backward(chunk, tokens.len(), adjoint);
            self.store_grads(&inputs, tokens, &adjoint.grads, input_grads);
        }
    }

    fn store_grads(
        &self,
        inputs: &[Line<F>; N],
        tokens: Range<usize>,
        grads: &Chunk<F>,
        input_grads: &mut [Vec<&mut [F]>; N],
    ) {
        vectorised(
            #[inline(always)]
            || {
                for (t, token) in tokens.enumerate() {
                    let mut rows: [&mut [F]; N] = array::from_fn(|_| Default::default());
                    for (row, all) in zip(&mut rows, &mut *input_grads) {
                        *row = all[token];
                    }
                    self.recurrence.step_backward(rows_at(inputs, token), grads.token(t + 1), rows);
                }
            },
        );
    }

    /// Fills `chunk` with `tokens`, and with what they `probed` if that is known.
    fn load(&self, inputs: &[Line<F>; N], tokens: Range<usize>, probed: &[F], chunk: &mut Chunk<F>) {
        for input in inputs {
            fetch(tokens.clone().map(|token| input.row(token)));
        }
        let mut probed_rows = probed.chunks_exact(self.problem.value_size);
        vectorised(
            #[inline(always)]
            || {
                for (t, token) in tokens.clone().enumerate() {
                    let step = chunk.token_mut(t + 1);
                    step.output.fill(F::zero());
                    if let Some(probed) = probed_rows.next() {
                        step.probed.copy_from_slice(probed);
                    }
                    self.recurrence.step(rows_at(inputs, token), step);
                }
            },
        );
        chunk.close(tokens.len());
    }

    /// The size of what one head saves for this many tokens: for each chunk, a state and then anything
    /// probed.
    fn record_size(&self, tokens: usize) -> usize {
        let values = if R::FORM == Form::Linear { 0 } else { tokens };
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

    fn size(&self, input: InputShape) -> usize {
        match input {
            InputShape::Key => self.problem.key_size,
            InputShape::Value => self.problem.value_size,
            InputShape::Gate | InputShape::Parameter => 1,
        }
    }

    fn input_rows(&self, tensors: &[Option<FlexTensor>]) -> [Rows<F>; N] {
        array::from_fn(|index| Rows::new(tensors[index].as_ref(), self.size(R::INPUTS[index])))
    }

    fn inputs_of<'a>(&self, inputs: &'a [Rows<F>; N], task: usize) -> [Line<'a, F>; N] {
        let Problem { sequences, value_heads, .. } = &self.problem;
        let (sequence, head) = (task / value_heads, task % value_heads);
        array::from_fn(|index| match R::INPUTS[index] {
            InputShape::Key => inputs[index].tokens(sequences, sequence, self.problem.key_head(head)),
            InputShape::Value | InputShape::Gate => inputs[index].tokens(sequences, sequence, head),
            InputShape::Parameter => inputs[index].along(0, [head, 0, 0]).repeated(),
        })
    }

    fn state_rows(&self, state: &Option<FlexTensor>) -> Rows<F> {
        Rows::new(state.as_ref(), self.problem.state().shape[3])
    }

    fn state_of<'a>(&self, states: &'a Rows<F>, task: usize) -> Line<'a, F> {
        states.along(2, [task / self.problem.value_heads, task % self.problem.value_heads, 0])
    }

    /// Sums a `[tokens, value heads, size]` gradient over the tokens or heads that share the input.
    fn sum_shared(&self, grad: Vec<F>, input: InputShape) -> Vec<F> {
        let Problem { key_heads, value_heads, key_size, .. } = self.problem;
        match input {
            InputShape::Parameter => sum_rows(&grad, value_heads),
            InputShape::Key if key_heads < value_heads => {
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

#[inline(always)]
fn rows_at<'a, F, const N: usize>(inputs: &[Line<'a, F>; N], token: usize) -> [&'a [F]; N] {
    let mut rows: [&[F]; N] = [&[]; N];
    for (row, input) in zip(&mut rows, inputs) {
        *row = input.row(token);
    }
    rows
}
