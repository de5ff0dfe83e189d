//! The causal convolution, as one task for each segment of each sequence.

mod block;
mod step;

use std::{iter::zip, marker::PhantomData, ops::Range};

use burn::{backend::flex::FlexTensor, tensor::DType};
use rayon::prelude::*;

use self::block::{Backward, Blocks, CHANNELS, Filter, Forward, TOKENS, place};
use super::Problem;
use crate::common::{
    Kernel, Planned, Spec,
    cpu::{
        float::{Float, add_scaled, vectorised},
        memory::zeros,
        tensor::{Line, Rows, carve, finish, finish_like, sum_rows},
    },
    stepping,
};

/// The tokens in a task. It is fixed, since it sets the order of the weights' sums.
const SEGMENT: usize = 128;

pub fn plan(problem: &Problem) -> Planned<FlexTensor> {
    Ok(match problem.dtype {
        DType::F64 => stepping(&problem.sequences, || Conv::<f64>::new(problem)),
        _ => stepping(&problem.sequences, || Conv::<f32>::new(problem)),
    })
}

#[derive(Debug)]
struct Conv<F> {
    problem: Problem,
    float: PhantomData<F>,
}

/// Some tokens of a sequence, counted from its start.
struct Segment {
    sequence: usize,
    tokens: Range<usize>,
}

struct Operands<F> {
    x: Rows<F>,
    history: Rows<F>,
    /// The taps and then the bias, each at its [`place`].
    weights: Vec<F>,
}

/// One sequence's history followed by its tokens.
struct Window<'a, F> {
    history: Line<'a, F>,
    x: Line<'a, F>,
    kept: usize,
}

impl<'a, F> Window<'a, F> {
    fn rows(&self, indices: Range<usize>) -> Vec<&'a [F]> {
        indices.map(|index| self.row(index)).collect()
    }

    fn row(&self, index: usize) -> &'a [F] {
        if index < self.kept { self.history.row(index) } else { self.x.row(index - self.kept) }
    }
}

impl<F: Float> Kernel<FlexTensor> for Conv<F> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, _: bool) -> Vec<FlexTensor> {
        let (operands, channels) = (self.operands(&inputs), self.problem.channels);
        let specs = [self.problem.output(), self.problem.state()];
        let [mut output, mut state] = specs.each_ref().map(|spec| zeros(spec.elements()));

        self.segments(&mut output).into_par_iter().for_each(|(segment, output)| {
            let window = self.window(&operands, segment.sequence);
            let rows = window.rows(segment.tokens.start..segment.tokens.end + self.problem.width - 1);
            let mut outputs: Vec<_> = output.chunks_exact_mut(channels).collect();
            for (group, outputs) in outputs.chunks_mut(TOKENS).enumerate() {
                let mut work =
                    Forward { filter: self.filter(&operands), window: &rows[group * TOKENS..], outputs };
                vectorised(
                    #[inline(always)]
                    || work.run(channels),
                );
            }
        });
        for (sequence, state) in state.chunks_exact_mut((self.problem.width - 1) * channels).enumerate() {
            let (window, length) =
                (self.window(&operands, sequence), self.problem.sequences.span(sequence).len());
            for (index, row) in state.chunks_exact_mut(channels).enumerate() {
                row.copy_from_slice(window.row(length + index));
            }
        }
        vec![finish(output, &specs[0]), finish(state, &specs[1])]
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        _: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        _: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let (operands, channels, width) = (self.operands(&inputs), self.problem.channels, self.problem.width);
        let output_grads = [0, 1].map(|index| Rows::new(output_grads[index].as_ref(), channels));
        let [mut x_grad, mut history_grad] =
            [self.problem.output(), self.problem.state()].map(|spec| zeros(spec.elements()));

        let mut histories = history_grad.chunks_exact_mut((width - 1) * channels);
        let tasks: Vec<_> = (self.segments(&mut x_grad).into_iter())
            .map(|(segment, x_grad)| {
                let history_grad = if segment.tokens.start == 0 { histories.next() } else { None };
                (segment, [history_grad.unwrap_or_default(), x_grad])
            })
            .collect();
        let mut partial_sums = zeros(tasks.len() * operands.weights.len());
        tasks.into_par_iter().zip(partial_sums.par_chunks_exact_mut(operands.weights.len())).for_each(
            |((segment, window_grad), sums)| {
                self.backward_segment(&operands, &output_grads, segment, window_grad, sums)
            },
        );

        let sums = sum_rows(&partial_sums, operands.weights.len());
        let sum = |row, channel| sums[place([width + 1, channels], row, channel)];
        let weight_grad = (0..channels * width).map(|index| sum(index % width, index / width)).collect();
        let bias_grad = (0..channels).map(|channel| sum(width, channel)).collect();
        zip([x_grad, weight_grad, bias_grad, history_grad], &inputs)
            .map(|(grad, input)| Some(finish_like(grad, input.as_ref()?)))
            .collect()
    }
}

impl<F: Float> Conv<F> {
    fn new(problem: &Problem) -> Self {
        Self { problem: problem.clone(), float: PhantomData }
    }

    /// Sets the gradients of the segment's rows of the window, and adds its share to the weights'.
    fn backward_segment(
        &self,
        operands: &Operands<F>,
        [output_grad, state_grad]: &[Rows<F>; 2],
        Segment { sequence, tokens }: Segment,
        [history_grad, x_grad]: [&mut [F]; 2],
        weight_grads: &mut [F],
    ) {
        let (sequences, channels, width) =
            (&self.problem.sequences, self.problem.channels, self.problem.width);
        let (window, length) = (self.window(operands, sequence), sequences.span(sequence).len());
        let output_grad = output_grad.tokens(sequences, sequence, 0);
        let state_grad = state_grad.along(1, [sequence, 0, 0]);
        // The steps run on past the segment, until its last token's row has met all of its readers.
        let steps = tokens.start..tokens.end + width - 1;
        let read = tokens.start..steps.end.min(length);
        let rows = window.rows(read.start..read.end + width - 1);
        let output_grads: Vec<_> = read.map(|token| output_grad.row(token)).collect();
        let owned = history_grad.chunks_exact_mut(channels).chain(x_grad.chunks_exact_mut(channels));
        let skipped = if tokens.start == 0 { 0 } else { width - 1 };
        let mut row_grads: Vec<_> = (0..skipped).map(|_| None).chain(owned.map(Some)).collect();
        let (mut carried, mut recent) =
            (zeros((width - 1) * channels), zeros((width - 1 + TOKENS) * CHANNELS));

        for (group, row_grads) in row_grads.chunks_mut(TOKENS).enumerate() {
            let first = group * TOKENS;
            let mut work = Backward {
                filter: self.filter(operands),
                window: rows.get(first..).unwrap_or_default(),
                output_grads: output_grads.get(first..).unwrap_or_default(),
                counted: tokens.len().saturating_sub(first).min(TOKENS),
                weight_grads,
                row_grads,
                carried: &mut carried,
                recent: &mut recent,
            };
            vectorised(
                #[inline(always)]
                || work.run(channels),
            );
        }
        for (index, row_grad) in zip(steps, row_grads) {
            if let Some(row_grad) = row_grad.filter(|_| index >= length) {
                add_scaled(row_grad, F::one(), state_grad.row(index - length));
            }
        }
    }

    fn filter<'a>(&self, operands: &'a Operands<F>) -> Filter<'a, F> {
        Filter { weights: &operands.weights, width: self.problem.width, silu: self.problem.silu }
    }

    fn operands(&self, inputs: &[Option<FlexTensor>]) -> Operands<F> {
        let channels = self.problem.channels;
        let [x, bias, history] = [0, 2, 3].map(|index| Rows::new(inputs[index].as_ref(), channels));
        let weight = Rows::new(inputs[1].as_ref(), self.problem.width);
        let (taps, bias) = (weight.along(0, [0; 3]), bias.along(0, [0; 3]).row(0));
        let mut weights = zeros((self.problem.width + 1) * channels);
        for (channel, bias) in bias.iter().enumerate() {
            for (row, &weight) in taps.row(channel).iter().chain([bias]).enumerate() {
                weights[place([self.problem.width + 1, channels], row, channel)] = weight;
            }
        }
        Operands { x, history, weights }
    }

    fn window<'a>(&self, operands: &'a Operands<F>, sequence: usize) -> Window<'a, F> {
        Window {
            history: operands.history.along(1, [sequence, 0, 0]),
            x: operands.x.tokens(&self.problem.sequences, sequence, 0),
            kept: self.problem.width - 1,
        }
    }

    /// Every segment, with its rows of a `[tokens, channels]` buffer. An empty sequence has one too.
    fn segments<'a>(&self, buffer: &'a mut [F]) -> Vec<(Segment, &'a mut [F])> {
        let (sequences, channels) = (&self.problem.sequences, self.problem.channels);
        let mut segments = Vec::new();
        for (sequence, rows) in carve(buffer, channels, sequences.spans()).enumerate() {
            let length = rows.len() / channels;
            let ranges = (0..length.max(1)).step_by(SEGMENT).map(|start| start..length.min(start + SEGMENT));
            segments.extend(zip(
                ranges.clone().map(|tokens| Segment { sequence, tokens }),
                carve(rows, channels, ranges),
            ));
        }
        segments
    }
}
