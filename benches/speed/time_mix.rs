//! A middle layer's whole RWKV-7 time-mix block, as a function of its inputs and its weights.

use std::sync::LazyLock;

use anyhow::Result;
use burn::{
    backend::DispatchTensor,
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{DType, Device, Distribution, Tensor},
};
use burn_recurrent::{
    blocks::{Rwkv7TimeMix, Rwkv7TimeMixConfig},
    ops::Path,
};

use crate::cases::Named;

pub const WIDTH: usize = 768;

static BLOCK: LazyLock<Rwkv7TimeMix> = LazyLock::new(|| {
    Rwkv7TimeMixConfig::new(WIDTH).with_layer(1).with_layers(12).init_with_seed(0, &Device::flex())
});

/// The block's f32 start values, with noise in place of zeros, which would make the timed data zeros.
pub fn weights(device: &Device) -> Vec<Named> {
    let mut upload = Upload { device, weights: Vec::new() };
    BLOCK.visit(&mut upload);
    upload.weights
}

/// The block with these [`weights`].
pub fn block(weights: impl Iterator<Item = DispatchTensor>, path: Option<Path>) -> Rwkv7TimeMix {
    BLOCK.clone().map(&mut Replace(weights)).with_path(path)
}

pub fn forward(block: &Rwkv7TimeMix, [x, v_first]: [Tensor<3>; 2]) -> Result<DispatchTensor> {
    Ok(block.try_forward_with_v_first(x, Some(v_first), None, None)?.0.into_dispatch())
}

struct Upload<'a> {
    device: &'a Device,
    weights: Vec<Named>,
}

impl ModuleVisitor for Upload<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (data, place) = (param.val().into_data(), (self.device, DType::F32));
        let weight = if data.iter::<f32>().all(|value| value == 0.0) {
            Tensor::<D>::random(param.dims(), Distribution::Normal(0.0, 0.02), place)
        } else {
            Tensor::from_data(data, place)
        };
        self.weights.push(("weights", weight.into_dispatch()));
    }
}

/// Gives a module these weights, in order.
pub struct Replace<I>(pub I);

impl<I: Iterator<Item = DispatchTensor>> ModuleMapper for Replace<I> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        Param::initialized(param.id, Tensor::from_dispatch(self.0.next().expect("the case made this weight")))
    }
}
