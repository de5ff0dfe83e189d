//! [LoRA](https://arxiv.org/abs/2106.09685), as one of Burn's reparameterizations.
//!
//! Burn's own adapter forms the whole matrix in each pass, so the backward keeps that copy and finds its
//! gradient, and its product may go through the autotuner. This one is applied beside the matrix.

use burn::{
    module::{Module, Param, Reparameterization},
    nn::Linear,
    tensor::{DType, Tensor},
};

use super::{
    init::{Fill, Init},
    pass::Pass,
};
use crate::{Error, ops};

/// Adds `scale down up` to a matrix.
#[derive(Module, Debug)]
pub(crate) struct Adapter {
    /// `[inputs, rank]`
    down: Param<Tensor<2>>,
    /// `[rank, outputs]`
    up: Param<Tensor<2>>,
    scale: f64,
}

impl Adapter {
    /// One that adds nothing yet.
    pub fn new(init: &mut Init, [inputs, outputs]: [usize; 2], rank: usize, scale: f64) -> Self {
        let down = init.tensor([inputs, rank], Fill::fan_in(inputs));
        Self { down, up: init.tensor([rank, outputs], Fill::Constant(0.0)), scale }
    }

    fn scaled_up(&self) -> Tensor<2> {
        self.up.val() * self.scale
    }
}

impl Reparameterization for Adapter {
    const NAME: &'static str = "lora";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        merged(base, self.down.val(), self.scaled_up())
    }
}

/// `base + down up`. A base in half precision is widened, since it would round most of the change away.
pub(crate) fn merged<const D: usize>(base: Tensor<D>, down: Tensor<2>, up: Tensor<2>) -> Tensor<D> {
    let base = if ops::is_frozen_half(&base) { base.cast(DType::F32) } else { base };
    let (change, shape) = (ops::linear_unchecked(down.cast(base.dtype()).unsqueeze(), up), base.shape());
    base + change.reshape(shape)
}

pub(super) fn is_adapted(layer: &Linear) -> bool {
    layer.weight.reparameterization::<Adapter>().is_some()
}

/// The layer's matrices, for a kernel that takes them all.
#[cfg(feature = "cuda")]
pub(super) fn matrices(pass: &Pass, layer: &Linear) -> ops::Layer {
    let adapter = layer.weight.reparameterization::<Adapter>();
    ops::Layer {
        weight: pass.operand(if adapter.is_some() { layer.weight.base() } else { layer.weight.val() }),
        adapter: adapter.map(|adapter| ([adapter.down.val(), adapter.up.val()], adapter.scale)),
    }
}

/// `x` times the layer's weight, with its adapter if it has one.
pub(super) fn project(pass: &Pass, x: Tensor<3>, layer: &Linear) -> Result<Tensor<3>, Error> {
    let Some(adapter) = layer.weight.reparameterization::<Adapter>() else {
        return pass.product(x, layer.weight.val());
    };
    let x = pass.for_products(x);
    #[cfg(feature = "cuda")]
    if let Some([y]) = ops::project_layers(pass.name(), &x, [matrices(pass, layer)])? {
        return Ok(y);
    }
    let narrow = pass.product(x.clone(), adapter.down.val())?;
    Ok(pass.product(x, layer.weight.base())? + pass.product(narrow, adapter.scaled_up())?)
}
