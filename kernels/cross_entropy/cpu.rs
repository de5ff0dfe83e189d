use std::{iter::zip, sync::Arc};

use burn::{
    backend::{Flex, flex::FlexTensor, ops::FloatTensorOps},
    tensor::DType,
};
use rayon::prelude::*;

use super::{Loss, LossPasses};
use crate::{
    common::{
        Kernel, Spec,
        cpu::{
            dense::{TASK_VALUES, dense},
            float::{Float, vectorised},
            tensor::finish,
        },
    },
    matmul::cpu::linear,
};

/// Sums and maxima are taken in this many interleaved parts, so that they are vectorised.
const LANES: usize = 16;

impl LossPasses for Flex {
    fn losses(loss: Loss, logits: FlexTensor, targets: FlexTensor) -> FlexTensor {
        let (logits, targets) = (dense(logits), dense(targets));
        let rows = logits.storage::<f32>().par_chunks(loss.vocabulary).zip(targets.storage::<f32>());
        let rows = rows.with_min_len(TASK_VALUES.div_ceil(loss.vocabulary));
        vector(rows.map(|(row, &target)| Softmax::of(row).loss(row, target)).collect())
    }

    fn losses_and_grad(
        loss: Loss,
        logits: FlexTensor,
        targets: FlexTensor,
        factors: FlexTensor,
    ) -> [FlexTensor; 2] {
        let dtype = logits.dtype();
        let [mut logits, targets, factors] = [logits, targets, factors].map(dense);
        let factors = factors.storage::<f32>();
        let rows = logits.storage_mut::<f32>().par_chunks_mut(loss.vocabulary).zip(targets.storage::<f32>());
        let rows = rows.enumerate().with_min_len(TASK_VALUES.div_ceil(loss.vocabulary));
        let losses = rows.map(|(token, (row, &target))| {
            let softmax = Softmax::of(row);
            let value = softmax.loss(row, target);
            softmax.replace_by_grad(row, target, factors[token % factors.len()], loss.logit_penalty);
            value
        });
        [vector(losses.collect()), Flex::float_cast(logits, dtype.into())]
    }

    fn per_target(values: Option<FlexTensor>, targets: FlexTensor) -> FlexTensor {
        let count = dense(targets).storage::<f32>().iter().filter(|&&target| target >= 0.0).count();
        let sum =
            values.map_or(1.0, |values| dense(values).storage::<f32>().iter().copied().map(f64::from).sum());
        vector(vec![(sum / count.max(1) as f64) as f32])
    }

    fn scaled(values: FlexTensor, factor: FlexTensor) -> FlexTensor {
        let factor = dense(factor).storage::<f32>()[0];
        if factor == 1.0 { values } else { Flex::float_mul_scalar(values, factor.into()) }
    }

    fn product(x: &FlexTensor, _: &FlexTensor) -> Arc<dyn Kernel<FlexTensor>> {
        linear(x.dtype())
    }
}

/// A row's largest logit, and the sum of the exponentials of the logits less that one.
struct Softmax {
    top: f32,
    sum: f32,
}

impl Softmax {
    fn of(row: &[f32]) -> Self {
        let (mut top, mut sum) = (0.0, 0.0);
        vectorised(
            #[inline(always)]
            || {
                let larger = |top: f32, x: f32| if x > top { x } else { top };
                top = in_lanes(row, f32::MIN, larger).into_iter().fold(f32::MIN, larger);
                sum = in_lanes(
                    row,
                    0.0,
                    #[inline(always)]
                    |sum, x| sum + (x - top).exp_flushed(),
                )
                .iter()
                .sum();
            },
        );
        Self { top, sum }
    }

    fn loss(&self, row: &[f32], target: f32) -> f32 {
        if target < 0.0 {
            return 0.0;
        }
        row.get(target as usize).map_or(f32::NAN, |picked| self.sum.ln() + (self.top - picked))
    }

    fn replace_by_grad(&self, row: &mut [f32], target: f32, factor: f32, penalty: f32) {
        if !(0.0..row.len() as f32).contains(&target) {
            return row.fill(if target < 0.0 { 0.0 } else { f32::NAN });
        }
        let penalised = (penalty != 0.0).then(|| row.iter().position(|&x| x == self.top)).flatten();
        let (top, scale) = (self.top, factor / self.sum);
        vectorised(
            #[inline(always)]
            || {
                for x in row.iter_mut() {
                    *x = (scale * (*x - top).exp_flushed()).flushed();
                }
            },
        );
        row[target as usize] -= factor;
        if let Some(column) = penalised {
            row[column] += factor * penalty * top;
        }
    }
}

#[inline(always)]
fn in_lanes(row: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (mut lanes, (whole, rest)) = ([start; LANES], row.as_chunks::<LANES>());
    for values in whole {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], values[lane]);
        }
    }
    zip(&mut lanes, rest).for_each(|(lane, &x)| *lane = fold(*lane, x));
    lanes
}

fn vector(values: Vec<f32>) -> FlexTensor {
    let spec = Spec::new([values.len()], DType::F32);
    finish(values, &spec)
}
