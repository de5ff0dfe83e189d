//! One token for each sequence, which reads the taps as they are stored.

use std::iter::zip;

use burn::backend::flex::FlexTensor;

use super::Conv;
use crate::common::{
    SingleStep,
    cpu::{
        float::{Float, sigmoid, vectorised},
        memory::zeros,
        tensor::{Rows, finish},
    },
};

/// The width of every published model, for which the loop over channels is vectorised.
const USUAL_WIDTH: usize = 4;

impl<F: Float> SingleStep<FlexTensor> for Conv<F> {
    const NAME: &str = "convolution";

    fn step(&self, inputs: Vec<Option<FlexTensor>>) -> Vec<FlexTensor> {
        let (channels, width) = (self.problem.channels, self.problem.width);
        let [x, bias, history] = [0, 2, 3].map(|index| Rows::new(inputs[index].as_ref(), channels));
        let weight = inputs[1].as_ref().map(|weight| weight.reshape([channels * width].into()));
        let weight = Rows::new(weight.as_ref(), channels * width);
        let [taps, bias] = [&weight, &bias].map(|weights| weights.along(0, [0; 3]).row(0));
        let specs = [self.problem.output(), self.problem.state()];
        let [mut output, mut state] = specs.each_ref().map(|spec| zeros::<F>(spec.elements()));

        let results = zip(output.chunks_exact_mut(channels), state.chunks_exact_mut((width - 1) * channels));
        for (sequence, (output, state)) in results.enumerate() {
            let [history, x] = [&history, &x].map(|rows| rows.along(1, [sequence, 0, 0]));
            let window = Vec::from_iter((0..width - 1).map(|index| history.row(index)).chain([x.row(0)]));
            zip(state.chunks_exact_mut(channels), &window[1..])
                .for_each(|(new, old)| new.copy_from_slice(old));
            output.copy_from_slice(bias);
            vectorised(
                #[inline(always)]
                || {
                    add_window(output, taps, &window);
                    if self.problem.silu {
                        for sum in output {
                            *sum *= sigmoid(*sum);
                        }
                    }
                },
            );
        }
        vec![finish(output, &specs[0]), finish(state, &specs[1])]
    }
}

/// Adds each channel's taps times its column of the window, oldest first.
#[inline(always)]
fn add_window<F: Float>(sums: &mut [F], taps: &[F], window: &[&[F]]) {
    if let &[a, b, c, d] = window {
        let columns = zip(zip(a, b), zip(c, d));
        for ((sum, taps), ((&a, &b), (&c, &d))) in zip(zip(sums, taps.as_chunks::<USUAL_WIDTH>().0), columns)
        {
            *sum = *sum + taps[0] * a + taps[1] * b + taps[2] * c + taps[3] * d;
        }
        return;
    }
    for (channel, (sum, taps)) in zip(sums, taps.chunks_exact(window.len())).enumerate() {
        *sum = zip(taps, window).fold(*sum, |sum, (&tap, row)| sum + tap * row[channel]);
    }
}
