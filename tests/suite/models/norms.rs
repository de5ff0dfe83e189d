//! The residual stream's sums and norms, at widths that share a row among a GPU's units in every way.

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    blocks::GatedMlpConfig,
    models::{Architecture, LanguageModel, LanguageModelConfig},
};

use super::{stack::oracle_of, tokens, with_random_weights};
use crate::{
    blocks::harness::{leaves, weights},
    ops::harness::Tensors,
    support::{Array, Arrays, Random, Report, Tolerance, backward, devices, gradient, track},
};

const VOCABULARY: usize = 5;

fn results(logits: Tensor<3>, weights: &Tensors) -> Arrays {
    let cotangent = Random::new(0).normal(&logits.dims());
    let cotangent = cotangent.upload(&logits.device().without_autodiff(), logits.dtype());
    let gradients = backward(vec![(logits.clone().into_dispatch(), cotangent)]);
    let named =
        weights.0.iter().map(|(name, x)| (name.clone(), Array::download(gradient(x, &gradients).unwrap())));
    named.chain([("logits".into(), Array::from_tensor(logits))]).collect()
}

fn expected(model: &LanguageModel, ids: &[i32]) -> Arrays {
    let leaf =
        |(name, array): (String, Array)| (name, track(array.upload(&Device::flex().autodiff(), DType::F64)));
    let weights = Tensors(weights(model).into_iter().map(leaf).collect());
    results(oracle_of(model.config(), &weights, ids), &weights)
}

#[test]
fn norms_and_their_gradients_follow_the_oracle_and_repeat() {
    let (mut report, ids) = (Report::default(), Vec::from_iter((0..19).map(|place| place * place % 5)));
    // Part of a plane, several planes with spare lanes, and more than a cube of vectors or of single numbers.
    let layer_norms = [(Architecture::Rwkv7, 21), (Architecture::Rwkv7, 2056)];
    for (architecture, width) in
        layer_norms.into_iter().chain([264, 261].map(|width| (Architecture::Mamba2, width)))
    {
        let block = GatedMlpConfig::new(width).with_hidden_width(Some(8)).into();
        let config = LanguageModelConfig::new(architecture, VOCABULARY, width, vec![block]);
        for (name, device) in devices() {
            let model = with_random_weights(&config, &device.clone().autodiff(), DType::F32);
            let run =
                || results(model.forward(tokens(1, ids.clone(), &device), None).0, &Tensors(leaves(&model)));
            let (case, first) = (format!("{architecture} of width {width}"), run());
            report.compare(&case, name, &first, &expected(&model, &ids), |_| Tolerance::F32);
            (1..5).for_each(|_| report.compare(&case, name, &run(), &first, |_| Tolerance::Identical));
        }
    }
}
