//! Attention, its cache and rotary positions, one sequence at a time and with every score in memory.

use std::iter::zip;

use burn::tensor::{Bool, DType, Tensor, TensorData, activation::softmax};
use kernels::{
    attention::{Problem, Rotation, Spans},
    common::Sequences,
};

pub fn attend(problem: &Problem, inputs: [Tensor<4>; 3]) -> Tensor<4> {
    let ([q, k, v], spans) = (inputs.map(|x| x.cast(problem.wide_dtype())), &problem.spans);
    let output = |sequence: usize| {
        let queries = tokens_of(&q, &spans.queries, sequence)?.swap_dims(0, 1);
        let for_query_heads = |x: &Tensor<4>| {
            let x = tokens_of(x, &spans.keys, sequence)?.swap_dims(0, 1);
            let [heads, length, size] = x.dims();
            Some(x.unsqueeze_dim::<4>(1).expand([heads, problem.group(), length, size]).flatten::<3>(0, 1))
        };
        let scores = queries.matmul(for_query_heads(&k)?.transpose()) * problem.scale;
        let dims @ [_, rows, columns] = scores.dims();
        let is_later = (0..rows * columns).map(|at| at % columns > spans.past(sequence) + at / columns);
        let is_later = TensorData::new(Vec::from_iter(is_later), [1, rows, columns]);
        let is_later = Tensor::<3, Bool>::from_data(is_later, &scores.device()).expand(dims);
        let weights = softmax(scores.mask_fill(is_later, f64::NEG_INFINITY), 2);
        Some(weights.matmul(for_query_heads(&v)?).swap_dims(0, 1))
    };
    laid_out(&q, &spans.queries, output).cast(problem.dtype)
}

/// The sequences of `old` lie at `before`.
pub fn append(new: Tensor<4>, old: Tensor<4>, before: &Sequences, spans: &Spans) -> Tensor<4> {
    laid_out(&new, &spans.keys, |sequence| {
        let parts = [tokens_of(&old, before, sequence), tokens_of(&new, &spans.queries, sequence)];
        parts.into_iter().flatten().reduce(|old, new| Tensor::cat(vec![old, new], 0))
    })
}

pub fn rotate(x: Tensor<4>, &Rotation { ref spans, pairs, theta }: &Rotation) -> Tensor<4> {
    let dtype = x.dtype();
    let x = x.cast(if dtype == DType::F64 { DType::F64 } else { DType::F32 });
    let turned = laid_out(&x, &spans.queries, |sequence| {
        let x = tokens_of(&x, &spans.queries, sequence)?;
        let [length, _, size] = x.dims();
        let angle = |at: usize| {
            (spans.past(sequence) + at / pairs) as f64 / theta.powf((at % pairs) as f64 / pairs as f64)
        };
        let [cosine, sine] = [f64::cos, f64::sin].map(|function| {
            let values = Vec::from_iter((0..length * pairs).map(angle).map(function));
            Tensor::<3>::from_data(TensorData::new(values, [length, 1, pairs]), (&x.device(), x.dtype()))
        });
        let [first, second] = [0, pairs].map(|start| x.clone().narrow(2, start, pairs));
        let turned =
            [first.clone() * cosine.clone() - second.clone() * sine.clone(), second * cosine + first * sine];
        let rest = (size > 2 * pairs).then(|| x.narrow(2, 2 * pairs, size - 2 * pairs));
        Some(Tensor::cat(turned.into_iter().chain(rest).collect(), 2))
    });
    turned.cast(dtype)
}

/// A sequence's `[length, heads, size]`, unless it is empty.
fn tokens_of(x: &Tensor<4>, sequences: &Sequences, sequence: usize) -> Option<Tensor<3>> {
    let span = sequences.span(sequence);
    (!span.is_empty()).then(|| x.clone().flatten(0, 1).narrow(0, span.start, span.len()))
}

/// Each sequence's tokens at its place, and zeros between, with the heads and the dtype of `like`.
fn laid_out(
    like: &Tensor<4>,
    sequences: &Sequences,
    tokens: impl Fn(usize) -> Option<Tensor<3>>,
) -> Tensor<4> {
    let [_, _, heads, size] = like.dims();
    let gap =
        |length| (length > 0).then(|| Tensor::zeros([length, heads, size], (&like.device(), like.dtype())));
    let (mut parts, mut end) = (Vec::new(), 0);
    for (span, tokens) in zip(sequences.spans(), (0..).map(tokens)) {
        parts.extend(gap(span.start - end).into_iter().chain(tokens));
        end = span.end;
    }
    parts.extend(gap(sequences.tokens() - end));
    Tensor::cat(parts, 0).reshape([sequences.batch, sequences.time, heads, size])
}
