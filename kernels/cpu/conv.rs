//! The causal convolution, as one task for each piece of each sequence, a whole token at a time.

use std::{iter::zip, marker::PhantomData, ops::Range};

use burn::backend::flex::FlexTensor;
use pulp::Arch;
use rayon::prelude::*;

use super::{
    float::{Float, add_product, add_scaled},
    tensor::{Line, Rows, carve, finish, finish_like, sum_rows, zeros},
};
use crate::kernels::{Kernel, Problem, Spec};

/// The tokens in a task. It is fixed, since it sets the order of the weights' sums.
const PIECE: usize = 128;

#[derive(Debug)]
pub struct Conv<F> {
    problem: Problem,
    width: usize,
    silu: bool,
    float: PhantomData<F>,
}

/// Some tokens of a sequence, counted from its start.
struct Piece {
    sequence: usize,
    tokens: Range<usize>,
}

struct Operands<F> {
    x: Rows<F>,
    history: Rows<F>,
    /// `[width + 1, channels]`: the taps, and then the bias.
    weights: Vec<F>,
}

/// One sequence's history followed by its tokens.
struct Window<'a, F> {
    history: Line<'a, F>,
    x: Line<'a, F>,
    kept: usize,
}

impl<F> Window<'_, F> {
    #[inline(always)]
    fn row(&self, index: usize) -> &[F] {
        if index < self.kept { self.history.row(index) } else { self.x.row(index - self.kept) }
    }
}

impl<F: Float> Kernel<FlexTensor> for Conv<F> {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn forward(&self, inputs: Vec<Option<FlexTensor>>, _: bool) -> Vec<FlexTensor> {
        let (operands, channels) = (self.operands(&inputs), self.problem.value_size);
        let specs = [self.problem.output(), self.problem.state()];
        let [mut output, mut state] = specs.each_ref().map(|spec| zeros(spec.elements()));

        self.pieces(&mut output).into_par_iter().for_each(|(piece, output)| {
            let window = self.window(&operands, piece.sequence);
            Arch::new().dispatch(
                #[inline(always)]
                || {
                    for (token, y) in zip(piece.tokens, output.chunks_exact_mut(channels)) {
                        convolve(&operands.weights, &window, token, y);
                        if self.silu {
                            for y in y {
                                *y *= sigmoid(*y);
                            }
                        }
                    }
                },
            );
        });
        for (sequence, state) in state.chunks_exact_mut((self.width - 1) * channels).enumerate() {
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
        let (operands, channels, width) = (self.operands(&inputs), self.problem.value_size, self.width);
        let output_grads = [0, 1].map(|index| Rows::new(output_grads[index].as_ref(), channels));
        let [mut x_grad, mut history_grad] =
            [self.problem.output(), self.problem.state()].map(|spec| zeros(spec.elements()));

        let mut histories = history_grad.chunks_exact_mut((width - 1) * channels);
        let tasks: Vec<_> = (self.pieces(&mut x_grad).into_iter())
            .map(|(piece, x_grad)| {
                let history_grad = if piece.tokens.start == 0 { histories.next() } else { None };
                (piece, [history_grad.unwrap_or_default(), x_grad])
            })
            .collect();
        let mut partial_sums = zeros(tasks.len() * operands.weights.len());
        tasks.into_par_iter().zip(partial_sums.par_chunks_exact_mut(operands.weights.len())).for_each(
            |((piece, window_grad), sums)| {
                Arch::new().dispatch(
                    #[inline(always)]
                    || self.backward_piece(&operands, &output_grads, piece, window_grad, sums),
                )
            },
        );

        let mut taps = sum_rows(&partial_sums, operands.weights.len());
        let bias_grad = taps.split_off(width * channels);
        let weight_grad =
            (0..taps.len()).map(|index| taps[index % width * channels + index / width]).collect();
        zip([x_grad, weight_grad, bias_grad, history_grad], &inputs)
            .map(|(grad, input)| Some(finish_like(grad, input.as_ref()?)))
            .collect()
    }
}

impl<F: Float> Conv<F> {
    pub fn new(problem: &Problem, width: usize, silu: bool) -> Self {
        Self { problem: problem.clone(), width, silu, float: PhantomData }
    }

    /// Sets the gradients of the piece's rows of the window, and adds its share to the weights'.
    #[inline(always)]
    fn backward_piece(
        &self,
        operands: &Operands<F>,
        [output_grad, state_grad]: &[Rows<F>; 2],
        Piece { sequence, tokens }: Piece,
        [history_grad, x_grad]: [&mut [F]; 2],
        weight_grads: &mut [F],
    ) {
        let (sequences, channels, width) = (&self.problem.sequences, self.problem.value_size, self.width);
        let (window, length) = (self.window(operands, sequence), sequences.span(sequence).len());
        let output_grad = output_grad.tokens(sequences, sequence, 0);
        let state_grad = state_grad.along(1, [sequence, 0, 0]);
        let mut row_grads = history_grad.chunks_exact_mut(channels).chain(x_grad.chunks_exact_mut(channels));
        let (tap_grads, bias_grad) = weight_grads.split_at_mut(width * channels);
        // A ring of the last `width` tokens' gradients before the activation.
        let mut recent = zeros::<F>(width * channels);

        // Row `index` of the window is read by tokens `index + 1 − width..=index`.
        for index in tokens.start..tokens.end + width - 1 {
            let grad = &mut recent[index % width * channels..][..channels];
            if index >= length {
                grad.fill(F::zero());
            } else if self.silu {
                convolve(&operands.weights, &window, index, grad);
                for (x, &dy) in zip(&mut *grad, output_grad.row(index)) {
                    let gate = sigmoid(*x);
                    *x = dy * gate * (F::one() + *x * (F::one() - gate));
                }
            } else {
                grad.copy_from_slice(output_grad.row(index));
            }

            if index < tokens.end {
                for (tap, tap_grad) in tap_grads.chunks_exact_mut(channels).enumerate() {
                    add_product(tap_grad, grad, window.row(index + tap));
                }
                add_scaled(bias_grad, F::one(), grad);
            }

            if tokens.start == 0 || index >= tokens.start + width - 1 {
                let row_grad = row_grads.next().expect("the piece owns this row");
                if index >= length {
                    row_grad.copy_from_slice(state_grad.row(index - length));
                }
                for (tap, weight) in operands.weights.chunks_exact(channels).take(width).enumerate() {
                    add_product(row_grad, weight, &recent[(index + width - tap) % width * channels..]);
                }
            }
        }
    }

    fn operands(&self, inputs: &[Option<FlexTensor>]) -> Operands<F> {
        let channels = self.problem.value_size;
        let [x, bias, history] = [0, 2, 3].map(|index| Rows::new(inputs[index].as_ref(), channels));
        let weight = Rows::new(inputs[1].as_ref(), self.width);
        let weight = weight.along(0, [0; 3]);
        let taps = (0..self.width).flat_map(|tap| (0..channels).map(move |channel| weight.row(channel)[tap]));
        let weights = taps.chain(bias.along(0, [0; 3]).row(0).iter().copied()).collect();
        Operands { x, history, weights }
    }

    fn window<'a>(&self, operands: &'a Operands<F>, sequence: usize) -> Window<'a, F> {
        Window {
            history: operands.history.along(1, [sequence, 0, 0]),
            x: operands.x.tokens(&self.problem.sequences, sequence, 0),
            kept: self.width - 1,
        }
    }

    /// Every piece, with its rows of a `[tokens, channels]` buffer. An empty sequence has one too.
    fn pieces<'a>(&self, buffer: &'a mut [F]) -> Vec<(Piece, &'a mut [F])> {
        let (sequences, channels) = (&self.problem.sequences, self.problem.value_size);
        let mut pieces = Vec::new();
        for (sequence, rows) in carve(buffer, channels, sequences.spans()).enumerate() {
            let length = rows.len() / channels;
            let ranges = (0..length.max(1)).step_by(PIECE).map(|start| start..length.min(start + PIECE));
            pieces.extend(zip(
                ranges.clone().map(|tokens| Piece { sequence, tokens }),
                carve(rows, channels, ranges),
            ));
        }
        pieces
    }
}

/// A token's output before the activation.
#[inline(always)]
fn convolve<F: Float>(weights: &[F], window: &Window<F>, token: usize, out: &mut [F]) {
    let (taps, bias) = weights.split_at(weights.len() - out.len());
    out.copy_from_slice(bias);
    for (tap, weight) in taps.chunks_exact(bias.len()).enumerate() {
        add_product(out, weight, window.row(token + tap));
    }
}

#[inline(always)]
fn sigmoid<F: Float>(x: F) -> F {
    (F::one() + (-x).exp_flushed()).recip()
}
