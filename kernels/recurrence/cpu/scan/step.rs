//! The decoding step: one token for each sequence, in the state's own layout. The state is updated in place
//! if nothing else holds it.

use std::iter::zip;

use burn::{backend::flex::FlexTensor, tensor::TensorData};
use rayon::prelude::*;

use super::{Scan, rows_at};
use crate::{
    common::{
        SingleStep,
        cpu::{
            float::{Float, add_scaled, dot, vectorised},
            memory::zeros,
            tensor::finish,
        },
    },
    recurrence::{
        Form, Problem,
        cpu::rule::{Recurrence, Step},
    },
};

/// The fewest state elements that are worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 14;

impl<F: Float, R: Recurrence<F, N> + 'static, const N: usize> SingleStep<FlexTensor> for Scan<F, R, N> {
    const NAME: &str = "recurrence";

    fn step(&self, mut tensors: Vec<Option<FlexTensor>>) -> Vec<FlexTensor> {
        const { assert!(!R::TRANSPOSED || matches!(R::FORM, Form::Linear)) };
        let Problem { key_size, value_size, .. } = self.problem;
        let (inputs, spec) = (self.input_rows(&tensors), self.problem.state());
        let start = tensors[N].take().unwrap_or_else(|| finish(zeros::<F>(spec.elements()), &spec));
        let (mut states, mut output) =
            (start.into_data().into_bytes(), zeros::<F>(self.problem.output().elements()));

        let heads =
            bytemuck::cast_slice_mut::<u8, F>(&mut states).par_chunks_exact_mut(key_size * value_size);
        let tasks = heads.zip(output.par_chunks_exact_mut(value_size)).enumerate();
        tasks.with_min_len(TASK_ELEMENTS.div_ceil(key_size * value_size)).for_each_init(
            || vec![F::zero(); 1 + 5 * key_size + 2 * value_size],
            |scratch, (task, (state, output))| {
                let inputs = self.inputs_of(&inputs, task);
                vectorised(
                    #[inline(always)]
                    || {
                        self.recurrence.step(rows_at(&inputs, 0), vectors(scratch, key_size, output));
                        let step = vectors(scratch, key_size, output);
                        if R::TRANSPOSED {
                            advance_transposed(step, state)
                        } else {
                            advance(R::FORM, step, state)
                        }
                    },
                )
            },
        );
        let states = FlexTensor::from_data(TensorData::from_bytes(states, spec.shape, spec.dtype));
        vec![finish(output, &self.problem.output()), states]
    }
}

/// Cuts `scratch` into vectors that are long enough for every form.
#[inline(always)]
fn vectors<'a, F>(scratch: &'a mut [F], key_size: usize, output: &'a mut [F]) -> Step<&'a mut [F]> {
    let (strength, scratch) = scratch.split_at_mut(1);
    let (decay, scratch) = scratch.split_at_mut(key_size);
    let (query, scratch) = scratch.split_at_mut(key_size);
    let (key, scratch) = scratch.split_at_mut(key_size);
    let (probe, scratch) = scratch.split_at_mut(key_size);
    let (correction, scratch) = scratch.split_at_mut(key_size);
    let (value, probed) = scratch.split_at_mut(output.len());
    Step { decay, strength, query, key, probe, correction, value, probed, output }
}

/// For a `[key, value]` state.
#[inline(always)]
fn advance<F: Float>(form: Form, step: Step<&mut [F]>, state: &mut [F]) {
    let Step { decay, strength, query, key, probe, correction, value, probed, output } = step;
    probed.fill(F::zero());
    if form != Form::Linear {
        let factors = if form == Form::Delta { &*key } else { &*probe };
        for (row, &factor) in zip(state.chunks_exact(value.len()), factors) {
            add_scaled(probed, factor, row);
        }
    }
    if form == Form::Delta {
        add_scaled(value, -decay[0], probed);
    }
    for (index, row) in state.chunks_exact_mut(value.len()).enumerate() {
        if form == Form::LowRank {
            let (decay, key, correction) = (decay[index], key[index], correction[index]);
            for (x, (&value, &probed)) in zip(&mut *row, zip(&*value, &*probed)) {
                *x = (decay * *x + (key * value + correction * probed)).flushed();
            }
        } else {
            decay_and_add(row, decay[0], strength[0] * key[index], value);
        }
        add_scaled(output, query[index], row);
    }
}

/// For a `[value, key]` state of [`Form::Linear`].
#[inline(always)]
fn advance_transposed<F: Float>(step: Step<&mut [F]>, state: &mut [F]) {
    let Step { decay, strength, query, key, value, output, .. } = step;
    for (row, (&value, output)) in zip(state.chunks_exact_mut(key.len()), zip(&*value, output)) {
        decay_and_add(row, decay[0], strength[0] * value, key);
        *output += dot(row, query);
    }
}

/// `row = decay row + scale added`
#[inline(always)]
fn decay_and_add<F: Float>(row: &mut [F], decay: F, scale: F, added: &[F]) {
    for (x, &added) in zip(row, added) {
        *x = (decay * *x + scale * added).flushed();
    }
}
