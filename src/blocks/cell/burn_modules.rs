//! Conversions to and from Burn's modules, which have a pair of layers for each gate.
//!
//! The result has new, trainable parameters. A setting that would change the function is refused.

use burn::{
    module::Param,
    nn::{
        self, GateController, Linear,
        activation::{Activation, Relu, Sigmoid, Tanh},
    },
    tensor::Tensor,
};
use kernels::rnn::{CANDIDATE, RESET, UPDATE};

use super::{Design, Gru, GruConfig, Network, Nonlinearity, Rnn, RnnConfig};
use crate::{Error, blocks::limits::Limits, ops::Cell};

const GRU: Limits = Limits("Gru");
const RNN: Limits = Limits("Rnn");

impl TryFrom<&nn::Gru> for Gru {
    type Error = Error;

    fn try_from(module: &nn::Gru) -> Result<Self, Error> {
        our_gru(&[module])
    }
}

impl TryFrom<&nn::BiGru> for Gru {
    type Error = Error;

    fn try_from(module: &nn::BiGru) -> Result<Self, Error> {
        check_batch_first(&GRU, module.batch_first)?;
        our_gru(&[&module.forward, &module.reverse])
    }
}

impl TryFrom<&nn::Rnn> for Rnn {
    type Error = Error;

    fn try_from(module: &nn::Rnn) -> Result<Self, Error> {
        our_rnn(&[module])
    }
}

impl TryFrom<&nn::BiRnn> for Rnn {
    type Error = Error;

    fn try_from(module: &nn::BiRnn) -> Result<Self, Error> {
        check_batch_first(&RNN, module.batch_first)?;
        our_rnn(&[&module.forward, &module.reverse])
    }
}

impl TryFrom<&Gru> for nn::Gru {
    type Error = Error;

    fn try_from(block: &Gru) -> Result<Self, Error> {
        block.network().each_direction(Network::burn_gru).map(|[module]| module)
    }
}

impl TryFrom<&Gru> for nn::BiGru {
    type Error = Error;

    fn try_from(block: &Gru) -> Result<Self, Error> {
        let [forward, reverse] = block.network().each_direction(Network::burn_gru)?;
        Ok(Self { d_hidden: forward.d_hidden, forward, reverse, batch_first: true })
    }
}

impl TryFrom<&Rnn> for nn::Rnn {
    type Error = Error;

    fn try_from(block: &Rnn) -> Result<Self, Error> {
        block.network().each_direction(Network::burn_rnn).map(|[module]| module)
    }
}

impl TryFrom<&Rnn> for nn::BiRnn {
    type Error = Error;

    fn try_from(block: &Rnn) -> Result<Self, Error> {
        let [forward, reverse] = block.network().each_direction(Network::burn_rnn)?;
        Ok(Self { d_hidden: forward.d_hidden, forward, reverse, batch_first: true })
    }
}

fn our_gru(directions: &[&nn::Gru]) -> Result<Gru, Error> {
    let (first, mut gates) = (directions[0], Vec::new());
    for module in directions {
        let nn::Gru { gate_activation: gate, hidden_activation: hidden, reset_after, .. } = module;
        GRU.require("gate_activation", gate, matches!(gate, Activation::Sigmoid(_)), || {
            "the sigmoid".into()
        })?;
        GRU.require("hidden_activation", hidden, matches!(hidden, Activation::Tanh(_)), || "tanh".into())?;
        GRU.require("reset_after", reset_after, *reset_after == first.reset_after, alike)?;
        check_clip(&GRU, module.clip)?;
        gates.extend([&module.reset_gate, &module.update_gate, &module.new_gate]);
    }
    let layers = joined(&GRU, &gates, first.d_hidden)?;
    let config = GruConfig::new(layers[0].weight.dims()[0], first.d_hidden)
        .with_bidirectional(directions.len() == 2)
        .with_bias(layers[0].bias.is_some())
        .with_reset_after(first.reset_after);
    config.validate().map(|()| config.with_layers(layers))
}

fn our_rnn(directions: &[&nn::Rnn]) -> Result<Rnn, Error> {
    let nonlinearity = |module: &nn::Rnn| match module.hidden_activation {
        Activation::Tanh(_) => Some(Nonlinearity::Tanh),
        Activation::Relu(_) => Some(Nonlinearity::Relu),
        _ => None,
    };
    let first = directions[0];
    for module in directions {
        let (activation, own) = (&module.hidden_activation, nonlinearity(module));
        RNN.require("hidden_activation", activation, own.is_some(), || "tanh or ReLU".into())?;
        RNN.require("hidden_activation", activation, own == nonlinearity(first), alike)?;
        check_clip(&RNN, module.clip)?;
    }
    // Burn reads neither of these for a second direction.
    check_batch_first(&RNN, first.batch_first)?;
    RNN.require("reverse", first.reverse, !first.reverse, || {
        "to be false: flip the input and the output".into()
    })?;

    let gates: Vec<_> = directions.iter().map(|module| &module.gate).collect();
    let layers = joined(&RNN, &gates, first.d_hidden)?;
    let config = RnnConfig::new(layers[0].weight.dims()[0], first.d_hidden)
        .with_bidirectional(directions.len() == 2)
        .with_bias(layers[0].bias.is_some())
        .with_nonlinearity(nonlinearity(first).unwrap_or_default());
    config.validate().map(|()| config.with_layers(layers))
}

fn alike() -> String {
    "to be the same in both directions".into()
}

fn check_clip(limits: &Limits, clip: Option<f64>) -> Result<(), Error> {
    limits.require("clip", clip, clip.is_none(), || "to be unset".into())
}

fn check_batch_first(limits: &Limits, batch_first: bool) -> Result<(), Error> {
    limits.require("batch_first", batch_first, batch_first, || {
        "to be true: set it, and swap the first two axes of the input and the output".into()
    })
}

/// The gates' layers side by side. If any has a bias, the others get zeros.
fn joined(limits: &Limits, gates: &[&GateController], size: usize) -> Result<[Linear; 2], Error> {
    let inputs: Vec<_> = gates.iter().map(|gate| &gate.input_transform).collect();
    let hidden: Vec<_> = gates.iter().map(|gate| &gate.hidden_transform).collect();
    let has_bias = inputs.iter().chain(&hidden).any(|layer| layer.bias.is_some());
    let join = |name, layers: &[&Linear], rows: usize| {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for layer in layers {
            let weight = layer.weight.val();
            let zeros = || Tensor::zeros([size], (&weight.device(), weight.dtype()));
            let bias = layer.bias.as_ref().map_or_else(zeros, Param::val);
            let shapes = (weight.dims(), bias.dims());
            let needed = || format!("a weight and a bias of shapes {:?}", ([rows, size], [size]));
            limits.require(name, shapes, shapes == ([rows, size], [size]), needed)?;
            weights.push(weight);
            biases.push(bias);
        }
        Ok(Linear {
            weight: param(Tensor::cat(weights, 1)),
            bias: has_bias.then(|| param(Tensor::cat(biases, 0))),
        })
    };
    Ok([
        join("input_transform", &inputs, inputs[0].weight.dims()[0])?,
        join("hidden_transform", &hidden, size)?,
    ])
}

fn param<const D: usize>(values: Tensor<D>) -> Param<Tensor<D>> {
    Param::from_tensor(values.detach())
}

impl Network<'_> {
    fn each_direction<T, const N: usize>(&self, module: fn(&Self, usize) -> T) -> Result<[T; N], Error> {
        let directions = self.design.directions;
        Limits(self.design.block_name()).require(
            "bidirectional",
            directions == 2,
            directions == N,
            || format!("to be {} for this module of Burn's", N == 2),
        )?;
        Ok(std::array::from_fn(|direction| module(self, direction)))
    }

    fn burn_gru(&self, direction: usize) -> nn::Gru {
        nn::Gru {
            reset_gate: self.gate(direction, RESET),
            update_gate: self.gate(direction, UPDATE),
            new_gate: self.gate(direction, CANDIDATE),
            d_hidden: self.design.hidden_size,
            reset_after: self.design.cell == Cell::Gru,
            gate_activation: Activation::Sigmoid(Sigmoid),
            hidden_activation: Activation::Tanh(Tanh),
            clip: None,
        }
    }

    fn burn_rnn(&self, direction: usize) -> nn::Rnn {
        let is_relu = self.design.cell == Cell::Relu;
        nn::Rnn {
            gate: self.gate(direction, 0),
            d_hidden: self.design.hidden_size,
            batch_first: true,
            reverse: false,
            clip: None,
            hidden_activation: if is_relu { Activation::Relu(Relu) } else { Activation::Tanh(Tanh) },
        }
    }

    fn gate(&self, direction: usize, gate: usize) -> GateController {
        let Design { cell, hidden_size: size, .. } = self.design;
        let first = (direction * cell.gates() + gate) * size;
        let part = |layer: &Linear| Linear {
            weight: param(layer.weight.val().narrow(1, first, size)),
            bias: layer.bias.as_ref().map(|bias| param(bias.val().narrow(0, first, size))),
        };
        GateController { input_transform: part(self.input), hidden_transform: part(self.hidden) }
    }
}
