use std::iter::zip;

use burn::{backend::flex::FlexTensor, tensor::DType};
use rayon::prelude::*;

use super::{AdamW, Tensors};
use crate::common::{
    Spec,
    cpu::{
        dense::{TASK_VALUES, dense},
        float::{Float, dot, vectorised},
        tensor::finish,
    },
};

/// Updates what is not shared in place, and returns the gradients' norm too. Each bucket has one member.
pub fn update(
    adam: &AdamW,
    tensors: Tensors<FlexTensor>,
    grads: Vec<FlexTensor>,
) -> (Tensors<FlexTensor>, FlexTensor) {
    let Tensors { mut corrections, weights, mut moments } = tensors;
    let [mut weights, grads] =
        [weights, grads].map(|tensors| tensors.into_iter().map(dense).collect::<Vec<_>>());
    let norm = norm(&grads);
    let reported = finish(vec![norm], &Spec::new([1], DType::F32));
    if !norm.is_finite() {
        return (Tensors { corrections, weights, moments }, reported);
    }
    let scale = adam.max_norm.map_or(1.0, |most| 1.0 / (norm / most).max(1.0));
    let (betas @ [beta_1, beta_2], epsilon) = (adam.betas, adam.epsilon);
    let unbias = [0, 1].map(|index| {
        let correction = &mut corrections.storage_mut::<f32>()[index];
        *correction = betas[index] * *correction + (1.0 - betas[index]);
        1.0 / *correction
    });

    let members = zip(zip(&mut weights, &grads), &mut moments).enumerate();
    let tasks = members.flat_map(|(member, ((weights, grads), [means, squares]))| {
        let [weights, means, squares] =
            [weights, means, squares].map(|tensor| tensor.storage_mut::<f32>().chunks_mut(TASK_VALUES));
        zip(zip(weights, grads.storage::<f32>().chunks(TASK_VALUES)), zip(means, squares))
            .map(move |parts| (member, parts))
    });
    tasks.collect::<Vec<_>>().into_par_iter().for_each(|(member, ((weights, grads), (means, squares)))| {
        let [rate, kept] = adam.rate_and_kept(member);
        vectorised(
            #[inline(always)]
            move || {
                for ((weight, grad), (mean, square)) in zip(zip(weights, grads), zip(means, squares)) {
                    let grad = scale * grad;
                    *mean = (beta_1 * *mean + (1.0 - beta_1) * grad).flushed();
                    *square = beta_2 * *square + (1.0 - beta_2) * grad * grad;
                    *weight = kept * *weight
                        - rate * (*mean * unbias[0] / ((*square * unbias[1]).sqrt() + epsilon));
                }
            },
        );
    });
    (Tensors { corrections, weights, moments }, reported)
}

fn norm(grads: &[FlexTensor]) -> f32 {
    let parts: Vec<_> = grads.iter().flat_map(|grad| grad.storage::<f32>().chunks(TASK_VALUES)).collect();
    let squares = parts.into_par_iter().map(|part| {
        let mut square = 0.0;
        vectorised(
            #[inline(always)]
            || square = dot(part, part),
        );
        f64::from(square)
    });
    squares.collect::<Vec<_>>().iter().sum::<f64>().sqrt() as f32
}
