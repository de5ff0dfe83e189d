use std::array::from_fn;

use burn::{
    module::{Module, Param},
    tensor::Tensor,
};

use super::{
    init::{Fill, Init},
    pass::{Pass, split_heads},
};
use crate::{Error, ops::check_widths};

/// A short causal convolution of each channel, then SiLU.
#[derive(Module, Debug)]
pub struct ShortConv {
    /// `[channels, width]`, oldest tap first.
    weight: Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
}

impl ShortConv {
    /// One that covers `width` tokens, from 2 to 16. The weight, and the bias if there is one, start from `fill`.
    pub fn new(init: &mut Init, channels: usize, width: usize, bias: bool, fill: Fill) -> Self {
        Self {
            weight: init.tensor([channels, width], fill),
            bias: bias.then(|| init.tensor([channels], fill)),
        }
    }

    /// The shape of one sequence's history: `[width − 1, channels]`.
    pub fn history_dims(&self) -> [usize; 2] {
        let [channels, width] = self.weight.dims();
        [width - 1, channels]
    }

    /// The convolution that this one is of an input whose consecutive `(channels, multiplier)` are scaled first.
    pub(super) fn after_scaling(&self, parts: impl IntoIterator<Item = (usize, f64)>) -> Weights {
        let (weight, mut end) = (self.weight.val(), 0);
        let scaled = parts.into_iter().map(|(channels, multiplier)| {
            end += channels;
            weight.clone().narrow(0, end - channels, channels) * multiplier
        });
        Weights { weight: Tensor::cat(scaled.collect(), 0), ..self.weights() }
    }

    pub(super) fn weights(&self) -> Weights {
        Weights { weight: self.weight.val(), bias: self.bias.as_ref().map(Param::val) }
    }

    pub(super) fn check(&self, pass: &Pass) -> Result<(), Error> {
        pass.check_conv(self.weight.dims())
    }

    /// Convolves `[batch, time, channels]` within the pass's documents. Returns the output, cut into parts of
    /// these `(heads, head size)`, and the new history. A GPU's backward computes the output again, unless the weight is frozen.
    pub fn forward<const N: usize>(
        &self,
        pass: &Pass,
        x: Tensor<3>,
        history: Option<Tensor<3>>,
        parts: [(usize, usize); N],
    ) -> Result<([Tensor<4>; N], Tensor<3>), Error> {
        self.weights().forward(pass, x, history, parts)
    }

    /// As [`forward`](Self::forward), but the backward keeps the output, which is faster and takes more memory.
    pub fn forward_and_keep<const N: usize>(
        &self,
        pass: &Pass,
        x: Tensor<3>,
        history: Option<Tensor<3>>,
        parts: [(usize, usize); N],
    ) -> Result<([Tensor<4>; N], Tensor<3>), Error> {
        self.weights().forward_and_keep(pass, x, history, parts)
    }
}

/// What a [`ShortConv`] convolves with in one pass.
#[derive(Clone)]
pub(super) struct Weights {
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
}

impl Weights {
    pub fn forward<const N: usize>(
        self,
        pass: &Pass,
        x: Tensor<3>,
        history: Option<Tensor<3>>,
        parts: [(usize, usize); N],
    ) -> Result<([Tensor<4>; N], Tensor<3>), Error> {
        if !self.weight.is_tracked() {
            // A frozen model has no gradients or moments to hold, so time counts for more than memory.
            return self.forward_and_keep(pass, x, history, parts);
        }
        let Self { weight, bias } = self.clone();
        let plain = Self { weight: weight.without_autodiff(), bias: bias.map(Tensor::without_autodiff) };
        let plain_x = x.clone().without_autodiff();
        let plain_history = history.clone().map(Tensor::without_autodiff);
        let (y, history) = self.forward_and_keep(pass, x, history, parts)?;
        let again = move |pass: &Pass| Ok(plain.forward_and_keep(pass, plain_x, plain_history, parts)?.0);
        Ok((pass.recomputed(y, again), history))
    }

    fn forward_and_keep<const N: usize>(
        self,
        pass: &Pass,
        x: Tensor<3>,
        history: Option<Tensor<3>>,
        parts: [(usize, usize); N],
    ) -> Result<([Tensor<4>; N], Tensor<3>), Error> {
        let (Self { weight, bias }, widths) = (self, parts.map(|(heads, size)| heads.saturating_mul(size)));
        check_widths(pass.name(), "parts", &widths, weight.dims()[0])?;
        let call =
            pass.conv(x, pass.wide(weight)).with_bias(bias.map(|bias| pass.wide(bias))).with_silu(true);
        let (channels, history) = call.with_state(history).run_in_parts(widths)?;
        Ok((from_fn(|part| split_heads(channels[part].clone(), parts[part].1)), history))
    }
}
