use std::iter::zip;

use burn::{
    backend::{TensorMetadata, flex::FlexTensor},
    tensor::DType,
};
use rayon::prelude::*;

use crate::common::{
    Kernel, Spec,
    cpu::{
        dense::{TASK_VALUES, dense},
        float::{add_scaled, vectorised},
        memory::zeros,
        tensor::{finish, finish_like},
    },
    present,
};

/// `weight, tokens` to each token's row. One outside the vocabulary gives NaN, and takes no gradient.
#[derive(Debug)]
pub struct Lookup;

impl Kernel<FlexTensor> for Lookup {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, _: bool) -> Vec<FlexTensor> {
        let [weight, tokens] = present(inputs).map(dense);
        let ([vocabulary, width], [batch, time]) = (weight.shape().dims(), tokens.shape().dims());
        let (table, mut rows) = (weight.storage::<f32>(), zeros::<f32>(batch * time * width));
        let tasks = rows.par_chunks_mut(width).zip(tokens.storage::<f32>());
        tasks.with_min_len(TASK_VALUES.div_ceil(width)).for_each(|(row, &token)| {
            match (0.0..vocabulary as f32).contains(&token) {
                true => row.copy_from_slice(&table[token as usize * width..][..width]),
                false => row.fill(f32::NAN),
            }
        });
        vec![finish(rows, &Spec::new([batch, time, width], DType::F32))]
    }

    fn backward(
        &self,
        inputs: Vec<Option<FlexTensor>>,
        _: Vec<FlexTensor>,
        output_grads: Vec<Option<FlexTensor>>,
        _: &[bool],
    ) -> Vec<Option<FlexTensor>> {
        let ([weight, tokens], [grad]) = (present(inputs).map(dense), present(output_grads).map(dense));
        let [vocabulary, width] = weight.shape().dims();
        let (mut sums, task_rows) =
            (zeros::<f32>(vocabulary * width), vocabulary.div_ceil(rayon::current_num_threads()));
        // Each task walks every token in order, and adds those of its own rows.
        sums.par_chunks_mut(task_rows * width).enumerate().for_each(|(task, sums)| {
            let first = task * task_rows;
            let own = first as f32..(first + sums.len() / width) as f32;
            vectorised(
                #[inline(always)]
                || {
                    for (token, row) in zip(tokens.storage::<f32>(), grad.storage().chunks_exact(width)) {
                        if own.contains(token) {
                            add_scaled(&mut sums[(*token as usize - first) * width..], 1.0, row);
                        }
                    }
                },
            );
        });
        vec![Some(finish_like(sums, &weight)), None]
    }
}
