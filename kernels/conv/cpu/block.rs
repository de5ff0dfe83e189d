//! The arithmetic on a few channels of a few tokens, with every sum in registers.

use std::iter::zip;

use crate::common::cpu::float::{Float, add_product, add_scaled, sigmoid};

/// The channels in a block. Those left over are blocks of one.
pub const CHANNELS: usize = 32;
/// The tokens that a block's weights serve while they are in the L1 cache. Each is a stream of
/// memory, and a processor foresees only so many.
pub const TOKENS: usize = 8;

/// Where a channel's number `row` lies in a buffer that has `rows` of them for each channel, laid out
/// as `[block, row, channel]`.
pub fn place([rows, channels]: [usize; 2], row: usize, channel: usize) -> usize {
    if channel < channels - channels % CHANNELS {
        (channel / CHANNELS * rows + row) * CHANNELS + channel % CHANNELS
    } else {
        channel * rows + row
    }
}

/// Work on [`TOKENS`] tokens or fewer.
pub trait Blocks {
    /// Does the `N` channels from `first` on.
    fn block<const N: usize>(&mut self, first: usize);

    #[inline(always)]
    fn run(&mut self, channels: usize) {
        let whole = channels - channels % CHANNELS;
        for first in (0..whole).step_by(CHANNELS) {
            self.block::<CHANNELS>(first);
        }
        for first in whole..channels {
            self.block::<1>(first);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Filter<'a, F> {
    /// The taps and then the bias, each at its [`place`].
    pub weights: &'a [F],
    pub width: usize,
    pub silu: bool,
}

impl<F: Float> Filter<'_, F> {
    #[inline(always)]
    fn rows<const N: usize>(&self, first: usize) -> &[[F; N]] {
        &self.weights[first * (self.width + 1)..].as_chunks().0[..=self.width]
    }

    /// The output before the activation, for the token whose rows begin `window`.
    #[inline(always)]
    fn convolve<const N: usize>(&self, window: &[&[F]], first: usize) -> [F; N] {
        let rows = self.rows::<N>(first);
        let mut sums = rows[self.width];
        for (tap, row) in zip(&rows[..self.width], window) {
            add_product(&mut sums, tap, &row[first..][..N]);
        }
        sums
    }
}

pub struct Forward<'a, 'b, F> {
    pub filter: Filter<'a, F>,
    /// The rows that the tokens read, from the first token's oldest on.
    pub window: &'a [&'a [F]],
    pub outputs: &'a mut [&'b mut [F]],
}

impl<F: Float> Blocks for Forward<'_, '_, F> {
    #[inline(always)]
    fn block<const N: usize>(&mut self, first: usize) {
        for (token, output) in self.outputs.iter_mut().enumerate() {
            let mut sums = self.filter.convolve::<N>(&self.window[token..], first);
            if self.filter.silu {
                for sum in &mut sums {
                    *sum *= sigmoid(*sum);
                }
            }
            output[first..][..N].copy_from_slice(&sums);
        }
    }
}

/// Step `i` finds the gradient of token `i` before the activation. That completes the gradient of row
/// `i` of the window, which the tokens `i + 1 − width..=i` read.
pub struct Backward<'a, 'b, F> {
    pub filter: Filter<'a, F>,
    pub window: &'a [&'a [F]],
    /// For the steps that have a token.
    pub output_grads: &'a [&'a [F]],
    /// How many of those tokens count towards `weight_grads`.
    pub counted: usize,
    pub weight_grads: &'a mut [F],
    /// For each step, the row to set, unless another task does.
    pub row_grads: &'a mut [Option<&'b mut [F]>],
    /// The gradients of the `width − 1` tokens before the first, each at its [`place`].
    pub carried: &'a mut [F],
    /// Room for a block of those and of these tokens' own.
    pub recent: &'a mut [F],
}

impl<F: Float> Blocks for Backward<'_, '_, F> {
    #[inline(always)]
    fn block<const N: usize>(&mut self, first: usize) {
        let (filter, kept) = (self.filter, self.filter.width - 1);
        let recent = &mut self.recent.as_chunks_mut::<N>().0[..kept + self.row_grads.len()];
        let carried = &mut self.carried[first * kept..].as_chunks_mut::<N>().0[..kept];
        recent[..kept].copy_from_slice(carried);
        for (step, grad) in recent[kept..].iter_mut().enumerate() {
            let mut grads = [F::zero(); N];
            if let Some(output_grad) = self.output_grads.get(step) {
                grads.copy_from_slice(&output_grad[first..][..N]);
                if filter.silu {
                    let sums = filter.convolve::<N>(&self.window[step..], first);
                    for (grad, &x) in zip(&mut grads, &sums) {
                        let gate = sigmoid(x);
                        *grad = *grad * gate * (F::one() + x * (F::one() - gate));
                    }
                }
            }
            *grad = grads;
        }
        carried.copy_from_slice(&recent[self.row_grads.len()..]);

        let counted = &recent[kept..][..self.counted];
        let weight_grads = self.weight_grads[first * (filter.width + 1)..].as_chunks_mut::<N>().0;
        for (tap, weight_grad) in weight_grads[..=filter.width].iter_mut().enumerate() {
            let mut sums = *weight_grad;
            if tap < filter.width {
                for (grad, row) in zip(counted, self.window.iter().skip(tap)) {
                    add_product(&mut sums, grad, &row[first..][..N]);
                }
            } else {
                for grad in counted {
                    add_scaled(&mut sums, F::one(), grad);
                }
            }
            *weight_grad = sums;
        }

        for (row_grad, readers) in zip(&mut *self.row_grads, recent.windows(filter.width)) {
            let Some(row_grad) = row_grad else { continue };
            let mut sums = [F::zero(); N];
            for (tap, grad) in zip(filter.rows::<N>(first), readers.iter().rev()) {
                add_product(&mut sums, tap, grad);
            }
            row_grad[first..][..N].copy_from_slice(&sums);
        }
    }
}
