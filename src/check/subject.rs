//! What both checks do to a block: hold its inputs on the host, run it on them, and take the gradients.

use std::{collections::HashMap, iter::zip};

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    module::{Param, ParamId},
    tensor::{DType, Device, Tensor},
};
use rand::rngs::StdRng;

use super::{report::Line, values::Values};
use crate::{
    Documents, Error,
    blocks::{
        Block,
        names::{NamedMapper, map_named},
    },
};

/// Tensors on the device, with their names.
pub(super) type Outputs = Vec<(String, DispatchTensor)>;

/// The settings that both checks have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub seed: u64,
    pub weight_noise: f64,
    pub tolerance: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { seed: 0, weight_noise: 0.1, tolerance: None }
    }
}

impl Settings {
    pub fn validate(&self, context: &'static str) -> Result<(), Error> {
        for (name, value) in
            [("weight_noise", self.weight_noise), ("tolerance", self.tolerance.unwrap_or(0.0))]
        {
            if !(value.is_finite() && value >= 0.0) {
                return Err(Error::invalid(
                    context,
                    name,
                    format!("is {value}"),
                    "to be finite and at least 0",
                ));
            }
        }
        Ok(())
    }
}

/// A block as a function of tensors on the host.
#[derive(Clone)]
pub(super) struct Subject<B> {
    block: B,
    /// With autodiff.
    device: Device,
    /// Of `x`.
    pub dtype: DType,
    /// `x`, then each weight once, then whatever a check adds.
    pub inputs: Vec<Values>,
    /// Each parameter's name and input, in order. Tied ones share theirs, and a running statistic has none.
    slots: Vec<(String, Option<usize>)>,
}

impl<B: Block> Subject<B> {
    pub fn new(block: B, x: Tensor<3>, weight_noise: f64, rng: &mut StdRng) -> Self {
        let (device, dtype) = (x.device().without_autodiff().autodiff(), x.dtype());
        let (mut inputs, mut slots) = (vec![Values::download("x".into(), x.into_dispatch())], Vec::new());
        let mut known = HashMap::new();
        let mut note_weight = |name: &str, id: ParamId, weight: Tensor<1>| {
            let add = || {
                let values = Values::download(name.into(), weight.clone().into_dispatch());
                let noise = values.noise(weight_noise, rng);
                inputs.push(values.plus(1.0, &noise).rounded(DType::F32));
                inputs.len() - 1
            };
            let input = weight.is_require_grad().then(|| *known.entry(id).or_insert_with(add));
            slots.push((name.to_owned(), input));
            weight
        };
        let block = map_named(repeatable(block), &mut EachWeight(&mut note_weight));
        Self { block, device, dtype, inputs, slots }
    }

    /// Another block with the same weights.
    pub fn for_block(&self, block: B, device: &Device, dtype: DType) -> Self {
        let device = device.clone().autodiff();
        Self { block: repeatable(block).fork(&device), device, dtype, ..self.clone() }
    }

    /// Returns the block, `x`, and the tensors that stand for `x` and the weights.
    pub fn upload(&self) -> (B, Tensor<3>, Vec<Tensor<1>>) {
        let (mut leaves, mut slots) = (vec![self.leaf(0, self.dtype)], self.slots.iter());
        let mut replace = |_: &str, _, old: Tensor<1>| match slots.next().and_then(|slot| slot.1) {
            Some(input) => {
                if input == leaves.len() {
                    leaves.push(self.leaf(input, old.dtype()));
                }
                leaves[input].clone()
            }
            None => old.clone().cast(self.dtype_for(old.dtype())),
        };
        let block = map_named(self.block.clone(), &mut EachWeight(&mut replace));
        (block, Tensor::from_dispatch(leaves[0].clone().into_dispatch()), leaves)
    }

    /// An input on the device, in place of a tensor of this dtype. The rank in its type means nothing.
    pub fn leaf(&self, input: usize, dtype: DType) -> Tensor<1> {
        Tensor::from_dispatch(self.inputs[input].upload(&self.device, self.dtype_for(dtype))).require_grad()
    }

    /// Each input's gradient, for the loss that weights the outputs by the cotangents.
    pub fn gradients(&self, leaves: &[Tensor<1>], outputs: &Outputs, cotangents: &[Values]) -> Vec<Values> {
        let wide = self.dtype_for(DType::F32);
        let flat = |tensor: DispatchTensor| {
            let shape = [tensor.shape().num_elements()].into();
            Tensor::<1>::from_dispatch(Dispatch::float_reshape(tensor, shape)).cast(wide)
        };
        let terms = zip(outputs, cotangents).map(|((_, output), weights)| {
            (flat(output.clone()) * flat(weights.upload(&self.device, wide))).sum()
        });
        let gradients = terms.reduce(Tensor::add).filter(Tensor::is_tracked).map(|loss| loss.backward());
        let gradient = |(leaf, input): (&Tensor<1>, &Values)| {
            let name = format!("grad.{}", input.name);
            match gradients.as_ref().and_then(|gradients| leaf.grad(gradients)) {
                Some(gradient) => Values::download(name, gradient.into_dispatch()),
                None => input.zeros(name),
            }
        };
        zip(leaves, &self.inputs).map(gradient).collect()
    }

    /// Repeats the line of each tied weight under its other names.
    pub fn with_tied_names(&self, mut lines: Vec<Line>) -> Vec<Line> {
        for (name, input) in &self.slots {
            let Some(first) = input.map(|input| &self.inputs[input].name).filter(|first| *first != name)
            else {
                continue;
            };
            let first = format!("grad.{first}");
            let error = lines.iter().find(|line| line.0 == first).map(|line| line.1);
            lines.extend(error.map(|error| (format!("grad.{name}"), error)));
        }
        lines
    }

    /// Refuses a block whose output changes from call to call, which no comparison could judge.
    pub fn check_repeats(
        &self,
        context: &'static str,
        documents: Option<&Documents>,
        tolerance: f64,
    ) -> Result<(), Error> {
        let (block, x, _) = self.upload();
        let run = || {
            Ok::<_, Error>(Values::download(
                "y".into(),
                block.try_forward(x.clone(), documents, None)?.0.into_dispatch(),
            ))
        };
        if run()?.error_from(&run()?, f64::MIN_POSITIVE) > tolerance {
            let needed =
                "to be deterministic for a check to judge it: turn off whatever draws random numbers";
            return Err(Error::invalid(context, "block", "gives two outputs for one input", needed));
        }
        Ok(())
    }

    fn dtype_for(&self, dtype: DType) -> DType {
        if self.dtype == DType::F64 { DType::F64 } else { dtype }
    }
}

pub(super) fn download(outputs: &Outputs) -> Vec<Values> {
    outputs.iter().cloned().map(|(name, output)| Values::download(name, output)).collect()
}

/// With a gradient for every weight. `freeze` is what clears the training flags of dropout and batch norms.
fn repeatable<B: Block>(block: B) -> B {
    block.train().freeze().set_require_grad(true)
}

/// Hands each weight to a closure, as a tensor whose type's rank means nothing.
struct EachWeight<'a>(&'a mut dyn FnMut(&str, ParamId, Tensor<1>) -> Tensor<1>);

impl NamedMapper for EachWeight<'_> {
    fn map<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        param.map(|weight| {
            Tensor::from_dispatch(
                self.0(name, id, Tensor::from_dispatch(weight.into_dispatch())).into_dispatch(),
            )
        })
    }
}
