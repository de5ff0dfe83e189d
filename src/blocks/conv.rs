use std::array::from_fn;

use burn::{
    module::{Module, Param},
    tensor::Tensor,
};

use super::{
    init::{Fill, Init},
    methods::or_panic,
    pass::{Pass, split_heads},
};
use crate::{Error, ops::split_channels};

/// A short causal convolution of each channel, then SiLU.
#[derive(Module, Debug)]
pub(super) struct ShortConv {
    /// `[channels, width]`, oldest tap first.
    weight: Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
}

impl ShortConv {
    pub fn new(init: &mut Init, channels: usize, width: usize, bias: bool, fill: Fill) -> Self {
        Self {
            weight: init.tensor([channels, width], fill),
            bias: bias.then(|| init.tensor([channels], fill)),
        }
    }

    /// The shape of one sequence's history.
    pub fn history_dims(&self) -> [usize; 2] {
        let [channels, width] = self.weight.dims();
        [width - 1, channels]
    }

    pub fn check(&self, pass: &Pass) -> Result<(), Error> {
        pass.check_conv(self.weight.dims())
    }

    /// Returns the output, cut into parts of these `(heads, head size)`, and the new history.
    pub fn forward<const N: usize>(
        &self,
        pass: &Pass,
        x: Tensor<3>,
        history: Option<Tensor<3>>,
        parts: [(usize, usize); N],
    ) -> Result<([Tensor<4>; N], Tensor<3>), Error> {
        let run = move |conv: &Self, pass: &Pass, x, history| {
            let bias = conv.bias.as_ref().map(|bias| pass.wide(bias.val()));
            let call = pass.conv(x, pass.wide(conv.weight.val())).with_bias(bias).with_silu(true);
            let (y, history) = call.with_state(history).run()?;
            let channels = split_channels(y, parts.map(|(heads, size)| heads * size));
            Ok((from_fn(|part| split_heads(channels[part].clone(), parts[part].1)), history))
        };
        let (conv, plain_x) = (self.valid(), x.clone().without_autodiff());
        let plain_history = history.clone().map(Tensor::without_autodiff);
        let (y, history) = run(self, pass, x, history)?;
        let again = move |pass: &Pass| or_panic(run(&conv, pass, plain_x, plain_history)).0;
        Ok((pass.recomputed(y, again), history))
    }
}
