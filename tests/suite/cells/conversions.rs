//! Burn's modules as a second oracle, through the conversions in both directions.

use burn::{
    module::Module,
    nn::{self, RnnState, activation::ActivationConfig},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Error,
    blocks::{Block, Gru, GruConfig, Rnn, State},
    checkpoints::read_tensors,
};

use super::blocks::{Trial, weights};
use crate::support::{Array, Report, Tolerance, devices};

const SIZES: [usize; 4] = [3, 6, 5, 7];

/// Our block must give the module's results, and convert back to a module that gives them too.
fn check<Ours, Theirs>(
    module: Theirs,
    directions: usize,
    forward: impl Fn(&Theirs, Tensor<3>, Tensor<3>) -> (Tensor<3>, Tensor<3>),
) where
    Ours: Block + for<'a> TryFrom<&'a Theirs, Error = Error>,
    Theirs: Module + for<'a> TryFrom<&'a Ours, Error = Error>,
{
    let (trial, mut report) = (Trial::random(SIZES, directions), Report::default());
    let results = |module: Theirs| {
        let (results, gradients) =
            trial.run_module(module, DType::F32, |module, x, start| forward(module, x, start.unwrap()));
        results.into_iter().chain(weights(&Ours::try_from(&gradients).unwrap())).collect()
    };
    let (name, ours) = (std::any::type_name::<Theirs>(), Ours::try_from(&module).unwrap());
    let (back, want) = (results(Theirs::try_from(&ours).unwrap()), results(module));
    report.compare(name, "the way back", &back, &want, |_| Tolerance::OfLargest(1e-6));
    for (device_name, device) in devices() {
        let got = trial.run(ours.clone().fork(&device.autodiff()), DType::F32);
        report.compare(name, device_name, &got, &want, |_| Tolerance::F32);
    }
}

#[test]
fn grus() {
    let ([_, time, inputs, size], device) = (SIZES, Device::flex().autodiff());
    for (reset_after, bias) in [(true, true), (false, true), (true, false)] {
        let one = nn::GruConfig::new(inputs, size, bias).with_reset_after(reset_after).init(&device);
        check::<Gru, _>(one, 1, |module: &nn::Gru, x, start| {
            let y = module.forward(x, Some(start.squeeze_dim(1)));
            (y.clone(), y.narrow(1, time - 1, 1))
        });
        let both = nn::BiGruConfig::new(inputs, size, bias).with_reset_after(reset_after).init(&device);
        check::<Gru, _>(both, 2, |module: &nn::BiGru, x, start| {
            let (y, end) = module.forward(x, Some(start.swap_dims(0, 1)));
            (y, end.swap_dims(0, 1))
        });
    }
}

#[test]
fn elman_networks() {
    let ([_, _, inputs, size], device) = (SIZES, Device::flex().autodiff());
    for (activation, bias) in [(ActivationConfig::Tanh, false), (ActivationConfig::Relu, true)] {
        let one =
            nn::RnnConfig::new(inputs, size, bias).with_hidden_activation(activation.clone()).init(&device);
        check::<Rnn, _>(one, 1, |module: &nn::Rnn, x, start| {
            let (y, end) = module.forward(x, Some(RnnState::new(start.squeeze_dim(1))));
            (y, end.hidden.unsqueeze_dim(1))
        });
        let both = nn::BiRnnConfig::new(inputs, size, bias).with_hidden_activation(activation).init(&device);
        check::<Rnn, _>(both, 2, |module: &nn::BiRnn, x, start| {
            let (y, end) = module.forward(x, Some(RnnState::new(start.swap_dims(0, 1))));
            (y, end.hidden.swap_dims(0, 1))
        });
    }
}

#[test]
fn a_missing_bias_becomes_zeros() {
    let mut module = nn::RnnConfig::new(2, 3, true).init(&Device::flex());
    module.gate.input_transform.bias = None;
    let block = Rnn::try_from(&module).unwrap();
    assert!(block.config().bias);
    assert_eq!(weights(&block)["weight 1"].values, [0.0; 3]);
    assert_eq!(weights(&block)["weight 3"], weights(&module)["weight 2"]);
}

#[test]
fn pytorchs_weights_load_from_a_file() {
    let mut tensors = read_tensors("tests/fixtures/ops/gru_t150_bidirectional.safetensors").unwrap();
    let (device, [x, start, want]) =
        (Device::flex(), ["in.x", "in.state", "out.y"].map(|name| tensors[name].clone()));
    let config = GruConfig::new(x.shape()[2], start.shape()[2]).with_bidirectional(true);
    let block =
        config.init_from_pytorch(0, |name| tensors.remove(&format!("param.{name}")), &device).unwrap();
    let state = State::default().with_hidden(Tensor::from_data(start, &device));
    let (y, _) = block.forward(Tensor::from_data(x, &device), Some(state));
    Tolerance::F32.check(&Array::from_tensor(y), &Array::from_data(&want)).unwrap();
}
