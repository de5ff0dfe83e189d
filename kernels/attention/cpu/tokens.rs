//! Copies and turns the heads of tokens.

use std::iter::zip;

use burn::{
    backend::{TensorMetadata, flex::FlexTensor},
    tensor::{DType, Element, bf16, f16},
};
use bytemuck::Pod;
use rayon::prelude::*;

use crate::{
    attention::{Appendable, Direction, Rotatable, Rotation, Spans},
    common::{
        Spec,
        cpu::{
            float::Float,
            memory::zeros,
            tensor::{Rows, carve, finish_like},
        },
    },
};

/// The fewest tokens that are worth a task.
const RUN: usize = 32;

impl Appendable for FlexTensor {
    fn zeros_beside(&self, spec: &Spec) -> Self {
        Self::zeros(spec.shape.clone(), spec.dtype)
    }

    fn is_writable(&self) -> bool {
        self.is_unique() && self.is_contiguous() && self.layout().start_offset() == 0
    }

    fn copy_tokens(self, target: &mut Self, spans: &Spans, direction: Direction) {
        let copy = match self.dtype() {
            DType::F64 => copy::<f64>,
            DType::F16 => copy::<f16>,
            DType::BF16 => copy::<bf16>,
            _ => copy::<f32>,
        };
        copy(&self.to_contiguous(), target, spans, direction);
    }
}

fn copy<E: Element + Pod>(source: &FlexTensor, target: &mut FlexTensor, spans: &Spans, direction: Direction) {
    let width = source.shape()[2] * source.shape()[3];
    let (source, target) = (source.storage::<E>(), target.storage_mut::<E>());
    for (sequence, queries) in spans.queries.spans().enumerate() {
        let [queries, keys] =
            [queries, spans.newest(sequence)].map(|span| span.start * width..span.end * width);
        let [from, to] = if direction == Direction::ToKeys { [queries, keys] } else { [keys, queries] };
        target[to].copy_from_slice(&source[from]);
    }
}

impl Rotatable for FlexTensor {
    fn rotated(self, rotation: &Rotation, sign: f32) -> Self {
        if self.dtype() == DType::F64 {
            rotated::<f64>(&self, rotation, sign)
        } else {
            rotated::<f32>(&self, rotation, sign)
        }
    }
}

fn rotated<F: Float>(x: &FlexTensor, rotation: &Rotation, sign: f32) -> FlexTensor {
    let (Rotation { spans, pairs, .. }, [_, _, heads, size]) = (rotation, x.shape().dims());
    let frequencies = Vec::from_iter(rotation.frequencies().map(|frequency| frequency * f64::from(sign)));
    let (rows, mut result) = (Rows::<F>::new(Some(x), size), zeros(x.shape().num_elements()));
    let parts = Vec::from_iter(carve(&mut result, heads * size, spans.queries.spans()));
    parts.into_par_iter().enumerate().for_each(|(sequence, part)| {
        part.par_chunks_exact_mut(heads * size).enumerate().with_min_len(RUN).for_each(|(token, out)| {
            // An f32 angle would be off by a hundredth of a radian at position 100,000.
            let position = (spans.past(sequence) + token) as f64;
            let turns = frequencies.iter().map(|frequency| (position * frequency).sin_cos());
            let turns = Vec::from_iter(turns.map(|(sine, cosine)| (F::of(sine), F::of(cosine))));
            for (head, out) in out.chunks_exact_mut(size).enumerate() {
                out.copy_from_slice(rows.tokens(&spans.queries, sequence, head).row(token));
                let (firsts, seconds) = out.split_at_mut(*pairs);
                for ((first, second), &(sine, cosine)) in zip(zip(firsts, seconds), &turns) {
                    (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
                }
            }
        });
    });
    finish_like(result, x)
}
