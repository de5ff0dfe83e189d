//! Weights under the names of `torch.nn.GRU` and `torch.nn.RNN`, whose gates are in our order.

use burn::{
    module::Param,
    nn::Linear,
    tensor::{DType, Device, Tensor, TensorData},
};

use super::Design;
use crate::Error;

/// The end of each direction's names.
const SUFFIXES: [&str; 2] = ["", "_reverse"];

impl Design {
    /// The layer on the input and the layer on the state.
    pub(super) fn pytorch_layers(
        &self,
        layer: usize,
        mut tensors: impl FnMut(&str) -> Option<TensorData>,
        device: &Device,
    ) -> Result<[Linear; 2], Error> {
        let (outputs, channels) = (self.cell.gates() * self.hidden_size, self.channels());
        let mut linear = |side: &str, inputs: usize| {
            let mut read = |kind: &str, shape: &[usize], directions| {
                self.read(&mut tensors, &format!("{kind}_{side}_l{layer}"), shape, directions)
            };
            let weight = read("weight", &[outputs, inputs], self.directions)?;
            let bias = read("bias", &[outputs], if self.bias { self.directions } else { 0 })?;
            let transposed = (0..weight.len()).map(|at| weight[at % channels * inputs + at / channels]);
            Ok(Linear {
                weight: param(transposed.collect(), [inputs, channels], device),
                bias: self.bias.then(|| param(bias, [channels], device)),
            })
        };
        Ok([linear("ih", self.input_size)?, linear("hh", self.hidden_size)?])
    }

    /// The values of a tensor that exactly the first `directions` have, one after the other.
    fn read(
        &self,
        tensors: &mut impl FnMut(&str) -> Option<TensorData>,
        stem: &str,
        shape: &[usize],
        directions: usize,
    ) -> Result<Vec<f32>, Error> {
        let mut values = Vec::new();
        for (direction, suffix) in SUFFIXES.into_iter().enumerate() {
            let name = format!("{stem}{suffix}");
            let invalid =
                |found, needed: &str| Err(Error::invalid(self.config_name(), "tensors", found, needed));
            match (tensors(&name), direction < directions) {
                (None, false) => {}
                (None, true) => {
                    return invalid(format!("lacks `{name}`"), &format!("it, of shape {shape:?}"));
                }
                (Some(_), false) => {
                    let setting = if directions == 0 { "bias" } else { "bidirectional" };
                    return invalid(format!("has `{name}`"), &format!("`with_{setting}(true)` to use it"));
                }
                (Some(data), true) if data.shape()[..] != *shape => {
                    return invalid(
                        format!("has `{name}` of shape {:?}", &data.shape()[..]),
                        &format!("{shape:?}"),
                    );
                }
                (Some(data), true) if !data.dtype().is_float() => {
                    return invalid(format!("has `{name}` in {}", data.dtype().name()), "floats");
                }
                (Some(data), true) => values.extend(data.iter::<f32>()),
            }
        }
        Ok(values)
    }
}

fn param<const D: usize>(values: Vec<f32>, dims: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Param::from_tensor(Tensor::from_data(TensorData::new(values, dims), (device, DType::F32)))
}
