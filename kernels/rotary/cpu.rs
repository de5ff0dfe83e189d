//! Tasks are sequences or tokens. They share no sums, so the thread count changes no result.

use std::{f64::consts::TAU, iter::zip, marker::PhantomData, sync::Arc};

use burn::{backend::flex::FlexTensor, tensor::DType};
use rayon::prelude::*;

use super::{Angles, Heads};
use crate::common::{
    Kernel, Spec,
    cpu::{
        float::{Float, add_scaled, dot},
        memory::zeros,
        tensor::{Rows, carve, finish, finish_like, sum_rows},
    },
};

pub fn angles(problem: Angles) -> Arc<dyn Kernel<FlexTensor>> {
    match problem.dtype {
        DType::F64 => Arc::new(OnCpu::<_, f64>(problem, PhantomData)),
        _ => Arc::new(OnCpu::<_, f32>(problem, PhantomData)),
    }
}

pub fn heads(problem: Heads) -> Arc<dyn Kernel<FlexTensor>> {
    match problem.dtype {
        DType::F64 => Arc::new(OnCpu::<_, f64>(problem, PhantomData)),
        _ => Arc::new(OnCpu::<_, f32>(problem, PhantomData)),
    }
}

#[derive(Debug)]
struct OnCpu<P, F>(P, PhantomData<F>);

/// A tensor's values in order. One that is absent has none.
struct Values<F>(Option<Rows<F>>);

impl<F: Float> Values<F> {
    fn of<const N: usize>(tensors: &[Option<FlexTensor>]) -> [Self; N] {
        let in_order = |tensor: &FlexTensor| Rows::new(Some(&tensor.to_contiguous()), 1);
        std::array::from_fn(|index| Self(tensors[index].as_ref().map(in_order)))
    }

    /// The row of this index, which is empty if the tensor is absent.
    fn row(&self, index: usize, size: usize) -> &[F] {
        self.0
            .as_ref()
            .map_or(&[], |rows| &rows.dense().expect("it was made contiguous")[index * size..][..size])
    }
}

impl<F: Float> Kernel<FlexTensor> for OnCpu<Angles, F> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, _: bool) -> Vec<FlexTensor> {
        let (Angles { sequences, heads, turns, .. }, specs) = (&self.0, self.0.results());
        let ([rates, steps, start], width) = (Values::<F>::of(&inputs), heads * turns);
        let [mut angles, mut ends] = specs.each_ref().map(|spec| zeros::<F>(spec.elements()));
        let tasks = Vec::from_iter(zip(carve(&mut angles, width, sequences.spans()), ends.chunks_mut(width)));
        tasks.into_par_iter().enumerate().for_each(|(sequence, (rows, angles))| {
            add_scaled(angles, F::one(), start.row(sequence, width));
            for (token, row) in zip(sequences.span(sequence), rows.chunks_mut(width)) {
                for (angles, &step) in zip(angles.chunks_mut(*turns), steps.row(token, *heads)) {
                    zip(angles, rates.row(token, *turns))
                        .for_each(|(angle, &rate)| *angle = centred(*angle + rate * step));
                }
                zip(row, &*angles).for_each(|(stored, &angle)| *stored = wrapped(angle));
            }
            if !sequences.span(sequence).is_empty() {
                angles.iter_mut().for_each(|angle| *angle = wrapped(*angle));
            }
        });
        vec![finish(angles, &specs[0]), finish(ends, &specs[1])]
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        _: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        _: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let &Angles { ref sequences, heads, turns, .. } = &self.0;
        let ([rates, steps], [angle_grads, end_grads]) =
            (Values::<F>::of(&inputs), Values::<F>::of(&output_grads));
        let (tokens, width) = (sequences.tokens(), heads * turns);
        let mut grads = [tokens * turns, tokens * heads, sequences.count() * width].map(zeros::<F>);
        let [rate_grads, step_grads, start_grads] = &mut grads;
        let by_token =
            zip(carve(rate_grads, turns, sequences.spans()), carve(step_grads, heads, sequences.spans()));
        let tasks = Vec::from_iter(zip(by_token, start_grads.chunks_mut(width)));
        tasks.into_par_iter().enumerate().for_each(|(sequence, ((rate_grads, step_grads), sums))| {
            add_scaled(sums, F::one(), end_grads.row(sequence, width));
            let rows = zip(rate_grads.chunks_mut(turns), step_grads.chunks_mut(heads));
            for (token, (rate_grads, step_grads)) in zip(sequences.span(sequence), rows).rev() {
                add_scaled(sums, F::one(), angle_grads.row(token, width));
                for ((sums, step_grad), &step) in
                    zip(zip(sums.chunks(turns), step_grads), steps.row(token, heads))
                {
                    *step_grad = dot(sums, rates.row(token, turns));
                    add_scaled(rate_grads, step, sums);
                }
            }
        });
        zip(grads, &inputs).map(|(grad, input)| Some(finish_like(grad, input.as_ref()?))).collect()
    }
}

/// From about −π to π. A running sum stays so, or a step back past 0 would round it as 2π is.
fn centred<F: Float>(angle: F) -> F {
    angle - (angle / F::of(TAU) + F::of(0.5)).floor() * F::of(TAU)
}

/// From 0 to just below 2π.
fn wrapped<F: Float>(angle: F) -> F {
    let (zero, turn) = (F::zero(), F::of(TAU));
    let angle = angle - (angle / turn).floor() * turn;
    if angle < zero || angle >= turn { zero } else { angle }
}

impl<F: Float> Kernel<FlexTensor> for OnCpu<Heads, F> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, _: bool) -> Vec<FlexTensor> {
        let (Heads { dims: [.., groups, size], heads, turns, .. }, spec) = (self.0, self.0.result());
        let ([x, bias, angles], mut result) = (Values::<F>::of(&inputs), zeros::<F>(spec.elements()));
        result.par_chunks_mut(heads * size).enumerate().for_each(|(token, row)| {
            for (head, vector) in row.chunks_mut(size).enumerate() {
                vector.copy_from_slice(x.row(token * groups + head / (heads / groups), size));
                add_scaled(vector, F::one(), bias.row(head, size));
                turn(vector, angles.row(token * heads + head, turns), F::one());
            }
        });
        vec![finish(result, &spec)]
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        _: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        _: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let (Heads { dims: [.., groups, size], heads, turns, .. }, tokens) = (self.0, self.0.tokens());
        let ([x, bias, angles], [grads]) = (Values::<F>::of(&inputs), Values::<F>::of(&output_grads));
        // Without angles, each token still needs a row of their gradients.
        let widths = [heads * size, groups * size, (heads * turns).max(1)];
        let [mut unturned, mut x_grads, mut angle_grads] = widths.map(|width| zeros::<F>(tokens * width));
        let rows = unturned.par_chunks_mut(widths[0]).zip(x_grads.par_chunks_mut(widths[1]));
        rows.zip(angle_grads.par_chunks_mut(widths[2])).enumerate().for_each(
            |(token, ((row, x_grads), angle_grads))| {
                for (head, grad) in row.chunks_mut(size).enumerate() {
                    let (group, item) = (head / (heads / groups), token * heads + head);
                    grad.copy_from_slice(grads.row(item, size));
                    turn(grad, angles.row(item, turns), -F::one());
                    add_scaled(&mut x_grads[group * size..][..size], F::one(), grad);
                    let (x, bias) = (x.row(token * groups + group, size), bias.row(head, size));
                    let before =
                        |channel: usize| x[channel] + bias.get(channel).copied().unwrap_or(F::zero());
                    for (pair, angle_grad) in angle_grads[head * turns..][..turns].iter_mut().enumerate() {
                        *angle_grad =
                            grad[2 * pair + 1] * before(2 * pair) - grad[2 * pair] * before(2 * pair + 1);
                    }
                }
            },
        );
        let [bias_spec, angles_spec] = self.0.wide_grads();
        vec![
            Some(finish(x_grads, &Spec::new(self.0.dims, self.0.dtype))),
            inputs[1].as_ref().map(|_| finish(sum_rows(&unturned, heads * size), &bias_spec)),
            inputs[2].as_ref().map(|_| finish(angle_grads, &angles_spec)),
        ]
    }
}

/// `direction` is 1, or −1 to turn back.
fn turn<F: Float>(vector: &mut [F], angles: &[F], direction: F) {
    for ([first, second], angle) in zip(vector.as_chunks_mut().0, angles) {
        let (sine, cosine) = angle.sin_cos();
        let sine = sine * direction;
        (*first, *second) = (*first * cosine - *second * sine, *first * sine + *second * cosine);
    }
}
