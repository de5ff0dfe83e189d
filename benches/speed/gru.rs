//! A whole GRU layer, as a function of its input and its weights: ours, or Burn's own.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};

use burn::{
    backend::{DispatchTensor, TensorMetadata},
    module::{Module, Param, ParamId},
    nn::{self, GateController, Linear},
    tensor::{DType, Device, Distribution, Tensor},
};
use burn_recurrent::{
    blocks::{Gru, GruConfig},
    ops::Path,
};

use crate::{
    blocks::Replace,
    cases::{Head, Named},
};

/// The f32 weight and bias of the layer on the input, and then those of the layer on the state.
pub fn weights(Head { key_size: inputs, value_size: size }: Head, device: &Device) -> Vec<Named> {
    let bound = (size as f64).powf(-0.5);
    let (values, place) = (Distribution::Uniform(-bound, bound), (device, DType::F32));
    let layer = |rows| {
        let (weight, bias) = (
            Tensor::<2>::random([rows, 3 * size], values, place),
            Tensor::<1>::random([3 * size], values, place),
        );
        [("weights", weight.into_dispatch()), ("biases", bias.into_dispatch())]
    };
    [inputs, size].into_iter().flat_map(layer).collect()
}

/// The block with these [`weights`].
pub fn block(weights: Vec<DispatchTensor>, path: Option<Path>) -> Gru {
    // Drawing one of the right size would take longer than the timed call.
    static BLOCKS: Mutex<BTreeMap<[usize; 2], Gru>> = Mutex::new(BTreeMap::new());
    let sizes @ [inputs, size] = [0, 2].map(|index| weights[index].shape()[0]);
    let mut blocks = BLOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    let block = blocks
        .entry(sizes)
        .or_insert_with(|| GruConfig::new(inputs, size).init_with_seed(0, &Device::flex()));
    block.clone().map(&mut Replace(weights.into_iter())).with_path(path)
}

/// Burn's module with these [`weights`]. `TryFrom` would cut them from their gradients.
pub fn burns(weights: &[DispatchTensor]) -> nn::Gru {
    let size = weights[2].shape()[0];
    let [reset_gate, update_gate, new_gate] = [0, 1, 2].map(|gate| {
        let layer = |first: usize| Linear {
            weight: part(&weights[first], gate * size, size),
            bias: Some(part(&weights[first + 1], gate * size, size)),
        };
        GateController { input_transform: layer(0), hidden_transform: layer(2) }
    });
    nn::Gru { reset_gate, update_gate, new_gate, ..nn::GruConfig::new(1, size, true).init(&Device::flex()) }
}

fn part<const D: usize>(tensor: &DispatchTensor, first: usize, size: usize) -> Param<Tensor<D>> {
    Param::initialized(ParamId::new(), Tensor::<D>::from_dispatch(tensor.clone()).narrow(D - 1, first, size))
}
