use burn::{
    module::{Module, Param},
    tensor::Tensor,
};

use super::{
    init::{Fill, Init},
    pass::Pass,
};
use crate::Error;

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
        pass.check_conv(self.weight.dims(), true, pass.product_dtype)
    }

    /// Returns the output and the new history.
    pub fn forward(
        &self,
        pass: &Pass,
        x: Tensor<3>,
        history: Option<Tensor<3>>,
    ) -> Result<(Tensor<3>, Tensor<3>), Error> {
        let bias = self.bias.as_ref().map(|bias| pass.wide(bias.val()));
        pass.conv(x, pass.wide(self.weight.val())).with_bias(bias).with_silu(true).with_state(history).run()
    }
}
