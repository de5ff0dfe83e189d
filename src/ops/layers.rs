//! Linear layers as one operation on Hopper: with their LoRA adapters, or around an activation.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeDevice;
use kernels::{
    common::Spec,
    elementwise::{Program, gpu::feed_forward::FeedForward},
    matmul::{self, hopper},
};

use super::{
    accumulation::Claim,
    backend::{AnyKernel, apply},
    linear::{check_operands, planned, planning_device},
};
use crate::Error;

/// `weight`, and with an adapter `weight + scale down up`.
pub(crate) struct Layer {
    pub weight: Tensor<2>,
    pub adapter: Option<([Tensor<2>; 2], f64)>,
}

impl Layer {
    fn width(&self) -> usize {
        self.weight.dims()[1]
    }

    /// `None` if its matrices are not where `x` is, or its adapter is not f32.
    fn describe(&self, x: &Tensor<3>) -> Option<hopper::Layer> {
        let is_beside =
            |matrix: &Tensor<2>| matrix.device().without_autodiff() == x.device().without_autodiff();
        let mut pair = self.adapter.iter().flat_map(|(pair, _)| pair);
        let adapter = self
            .adapter
            .as_ref()
            .map(|([down, _], scale)| hopper::Adapter { rank: down.dims()[1], scale: *scale as f32 });
        (is_beside(&self.weight) && pair.all(|matrix| is_beside(matrix) && matrix.dtype() == DType::F32))
            .then(|| hopper::Layer {
                weight: Spec::new(self.weight.dims(), self.weight.dtype()),
                is_frozen: !self.weight.is_tracked(),
                adapter,
            })
    }
}

/// The product of `x` with each layer, if the device has one kernel for all of them.
pub(crate) fn project_layers<const N: usize>(
    context: &'static str,
    x: &Tensor<3>,
    layers: [Layer; N],
) -> Result<Option<[Tensor<3>; N]>, Error> {
    let input = Spec::new(x.dims(), x.dtype());
    let kernel = describe(context, x, &layers)?
        .and_then(|(device, layers)| matmul::gpu::layers(&device, &input, &layers));
    Ok(kernel.map(|kernel| {
        let widths = layers.each_ref().map(Layer::width);
        planned::run(kernel, x.clone(), &matrices(layers), widths)
    }))
}

/// `output(activation(layers(x)))`, likewise.
pub(crate) fn feed_forward<const N: usize>(
    context: &'static str,
    x: &Tensor<3>,
    layers: [Layer; N],
    output: Layer,
    activation: &Program,
) -> Result<Option<Tensor<3>>, Error> {
    let (input, described) =
        (Spec::new(x.dims(), x.dtype()), describe(context, x, &layers)?.zip(output.describe(x)));
    let kernel = described
        .and_then(|((device, first), last)| FeedForward::new(&device, &input, &first, &last, activation));
    Ok(kernel.map(|kernel| {
        let ([batch, time, _], [hidden, width]) = (x.dims(), output.weight.dims());
        let (first, last) = (matrices(layers), matrices([output]));
        let claims = Claim::new(&input, &first, &[hidden; N]).zip(Claim::new(
            &Spec::new([batch, time, hidden], x.dtype()),
            &last,
            &[width],
        ));
        let (kernel, operands) = match claims.filter(|_| x.is_tracked()) {
            Some((first, last)) => (kernel.accumulating(), [first.operands(), last.operands()].concat()),
            None => (kernel, first.into_iter().chain(last).map(Tensor::into_dispatch).collect()),
        };
        let inputs = [x.clone().into_dispatch()].into_iter().chain(operands).map(Some).collect();
        let [y] =
            apply(AnyKernel::Cube(Arc::new(kernel)), inputs, [Spec::new([batch, time, width], x.dtype())]);
        Tensor::from_dispatch(y)
    }))
}

fn describe(
    context: &'static str,
    x: &Tensor<3>,
    layers: &[Layer],
) -> Result<Option<(CubeDevice, Vec<hopper::Layer>)>, Error> {
    check_operands(context, x, &Vec::from_iter(layers.iter().map(|layer| layer.weight.clone())))?;
    Ok(planning_device(x).zip(layers.iter().map(|layer| layer.describe(x)).collect()))
}

fn matrices<const N: usize>(layers: [Layer; N]) -> Vec<Tensor<2>> {
    let (weights, adapters): (Vec<_>, Vec<_>) =
        layers.into_iter().map(|layer| (layer.weight, layer.adapter)).unzip();
    weights.into_iter().chain(adapters.into_iter().flatten().flat_map(|(pair, _)| pair)).collect()
}
