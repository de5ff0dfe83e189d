use std::iter::zip;

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    module::Param,
    tensor::{DType, Device, Tensor},
};
use rand::rngs::StdRng;

use super::values::Values;
use crate::{
    Documents, Error,
    blocks::{Block, State},
    models::names::{NamedMapper, map_named},
};

/// A block's two calls as a function of tensors on the host.
#[derive(Clone)]
pub(super) struct Trial<'a, B> {
    block: B,
    documents: Option<&'a Documents>,
    /// With autodiff.
    device: Device,
    /// Of `x`.
    dtype: DType,
    /// Only its form is used.
    start: State,
    /// `x`, the weights and the start state's parts.
    pub inputs: Vec<Values>,
    /// What each output is weighted by in the loss.
    cotangents: Vec<Values>,
}

/// The tensors on the device that stand for the inputs, and the outputs with their names.
type Graph = (Vec<Tensor<1>>, Vec<(String, DispatchTensor)>);

impl<'a, B: Block> Trial<'a, B> {
    pub fn new(
        block: B,
        x: Tensor<3>,
        documents: Option<&'a Documents>,
        weight_noise: f64,
        rng: &mut StdRng,
    ) -> Result<Self, Error> {
        let (device, dtype) = (x.device().without_autodiff().autodiff(), x.dtype());
        let mut inputs = vec![Values::download("x".into(), x.into_dispatch())];
        let mut note_weight = |name: &str, weight: DispatchTensor| {
            let values = Values::download(name.into(), weight.clone());
            let noise = values.noise(weight_noise, rng);
            inputs.push(values.plus(1.0, &noise).rounded(DType::F32));
            weight
        };
        let block = map_named(block.train(), &mut EachWeight(&mut note_weight));
        let (start, cotangents) = Default::default();
        let mut trial = Self { block, documents, device, dtype, start, inputs, cotangents };

        let (block, x, ..) = trial.upload();
        trial.start = block.try_forward(x, documents, None)?.1.detach();
        let parts = trial.start.parts().into_iter();
        trial.inputs.extend(parts.map(|(name, part)| Values::download(format!("state.{name}"), part)));
        let outputs = trial.download(&trial.run()?.1);
        trial.cotangents = outputs.iter().map(|output| output.noise(1.0, rng).rounded(DType::BF16)).collect();
        trial.cotangents = trial.without_padding(trial.cotangents.clone());
        Ok(trial)
    }

    /// The same calls of another block with the same weights.
    pub fn for_block(&self, block: B, device: &Device, dtype: DType) -> Self {
        let device = device.clone().autodiff();
        Self { block: block.train().fork(&device), device, dtype, ..self.clone() }
    }

    pub fn moved(&self, input: usize, distance: f64, direction: &Values) -> Self {
        let mut moved = self.clone();
        moved.inputs[input] = self.inputs[input].clone().plus(distance, direction);
        moved
    }

    /// Summed on the host, where it loses nothing.
    pub fn loss(&self) -> Result<f64, Error> {
        Ok(zip(self.download(&self.run()?.1), &self.cotangents)
            .map(|(output, weights)| output.dot(weights))
            .sum())
    }

    /// Returns the outputs, and each input's gradient.
    pub fn differentiate(&self) -> Result<(Vec<Values>, Vec<Values>), Error> {
        let (leaves, outputs) = self.run()?;
        let term = |((_, output), cotangent): (&(String, DispatchTensor), &Values)| {
            let flat = |tensor: DispatchTensor| {
                let shape = [tensor.shape().num_elements()].into();
                Tensor::<1>::from_dispatch(Dispatch::float_reshape(tensor, shape)).cast(self.wide_dtype())
            };
            (flat(output.clone()) * flat(cotangent.upload(&self.device, self.wide_dtype()))).sum()
        };
        let loss = zip(&outputs, &self.cotangents).map(term).reduce(Tensor::add);
        let gradients = loss.filter(Tensor::is_tracked).map(|loss| loss.backward());
        let gradient = |(leaf, input): (Tensor<1>, &Values)| {
            let name = format!("grad.{}", input.name);
            match gradients.as_ref().and_then(|gradients| leaf.grad(gradients)) {
                Some(gradient) => Values::download(name, gradient.into_dispatch()),
                None => input.zeros(name),
            }
        };
        Ok((self.download(&outputs), zip(leaves, &self.inputs).map(gradient).collect()))
    }

    fn run(&self) -> Result<Graph, Error> {
        let (block, x, start, leaves) = self.upload();
        let mut outputs = Vec::new();
        for (call, start) in [("fresh", None), ("carried", Some(start))] {
            let (y, end) = block.try_forward(x.clone(), self.documents, start)?;
            outputs.push((format!("{call}.y"), y.into_dispatch()));
            outputs
                .extend(end.parts().into_iter().map(|(name, part)| (format!("{call}.state.{name}"), part)));
        }
        Ok((leaves, outputs))
    }

    /// Returns the block, `x` and the start state, and all of their tensors in the order of the inputs.
    fn upload(&self) -> (B, Tensor<3>, State, Vec<Tensor<1>>) {
        let mut leaves = Vec::new();
        let mut next = |dtype| {
            let leaf = Tensor::<1>::from_dispatch(self.inputs[leaves.len()].upload(&self.device, dtype));
            leaves.push(leaf.require_grad());
            leaves[leaves.len() - 1].clone().into_dispatch()
        };
        let dtype_for = |old: DispatchTensor| if self.dtype == DType::F64 { DType::F64 } else { old.dtype() };
        let x = Tensor::from_dispatch(next(self.dtype));
        let block = map_named(self.block.clone(), &mut EachWeight(&mut |_: &str, old| next(dtype_for(old))));
        let start = self.start.clone().map_parts(|_, old| next(dtype_for(old)));
        (block, x, start, leaves)
    }

    fn download(&self, outputs: &[(String, DispatchTensor)]) -> Vec<Values> {
        let outputs = outputs.iter().cloned().map(|(name, output)| Values::download(name, output));
        self.without_padding(outputs.collect())
    }

    fn without_padding(&self, mut outputs: Vec<Values>) -> Vec<Values> {
        if let Some(documents) = self.documents {
            let mut is_padding = vec![true; documents.dims().iter().product()];
            documents.spans().for_each(|span| is_padding[span].fill(false));
            let of_tokens = outputs.iter_mut().filter(|output| output.name.ends_with(".y"));
            of_tokens.for_each(|output| output.clear_tokens(&is_padding));
        }
        outputs
    }

    fn wide_dtype(&self) -> DType {
        if self.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }
}

struct EachWeight<'a>(&'a mut dyn FnMut(&str, DispatchTensor) -> DispatchTensor);

impl NamedMapper for EachWeight<'_> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| Tensor::from_dispatch(self.0(name, weight.into_dispatch())))
    }
}
