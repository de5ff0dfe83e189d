use burn::{
    module::{Module, Param},
    tensor::Tensor,
};

use super::{
    init::{Fill, Init},
    pass::{Pass, join_heads, split_heads},
};

/// An RMS norm or, with a bias, a layer norm, of each group of channels.
///
/// Burn's norms narrow f64 and do not widen bf16. This one computes in the pass's wide dtype.
#[derive(Module, Debug)]
pub(crate) struct Norm {
    /// `[channels]`, or `[group_size]` if the groups share it.
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    group_size: usize,
    epsilon: f64,
}

impl Norm {
    pub fn rms(init: &mut Init, channels: usize, group_size: usize, epsilon: f64) -> Self {
        Self { weight: init.tensor([channels], Fill::Constant(1.0)), bias: None, group_size, epsilon }
    }

    pub fn layer(init: &mut Init, channels: usize, group_size: usize, epsilon: f64, weight: f64) -> Self {
        let [weight, bias] = [weight, 0.0].map(|value| init.tensor([channels], Fill::Constant(value)));
        Self { weight, bias: Some(bias), group_size, epsilon }
    }

    /// The result has the wide dtype.
    pub fn forward(&self, pass: &Pass, x: Tensor<3>) -> Tensor<3> {
        let [_, _, channels] = x.dims();
        let mut weight = self.weight.val();
        if weight.dims() != [channels] {
            weight = weight.expand([channels / self.group_size, self.group_size]).reshape([channels]);
        }
        let weight = pass.per_token(weight);
        let bias = self.bias.as_ref().map(|bias| pass.per_token(bias.val()));

        let normal = if channels == self.group_size {
            self.normalise(pass.wide(x))
        } else {
            join_heads(self.normalise(pass.wide(split_heads(x, self.group_size))))
        };
        bias.into_iter().fold(normal * weight, Tensor::add)
    }

    fn normalise<const D: usize>(&self, mut x: Tensor<D>) -> Tensor<D> {
        let size = self.group_size as f64;
        if self.bias.is_some() {
            x = x.clone() + x.sum_dim(D - 1) / -size;
        }
        x.clone() * (x.square().sum_dim(D - 1) / size + self.epsilon).powf_scalar(-0.5)
    }
}
