//! The residual stream's sums and norms, at widths that share a row among a GPU's units in every way.

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    blocks::{GatedMlpConfig, Precision},
    models::{Architecture, LanguageModel, LanguageModelConfig, NormKind},
};

use super::{stack::oracle_of, tokens, with_random_weights};
use crate::{
    blocks::harness::{leaves, set_weights, weights},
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
    for (norm, width) in
        [(NormKind::Layer, 21), (NormKind::Layer, 2056), (NormKind::Rms, 264), (NormKind::Rms, 261)]
    {
        let block = GatedMlpConfig::new(width).with_hidden_width(Some(8)).into();
        let config =
            LanguageModelConfig::new(Architecture::Mamba2, VOCABULARY, width, vec![block]).with_norm(norm);
        for (name, device) in devices() {
            let model = with_random_weights(&config, &device.clone().autodiff(), DType::F32);
            let run =
                || results(model.forward(tokens(1, ids.clone(), &device), None).0, &Tensors(leaves(&model)));
            let (case, first) = (format!("{norm:?} of width {width}"), run());
            report.compare(&case, name, &first, &expected(&model, &ids), |_| Tolerance::F32);
            (1..5).for_each(|_| report.compare(&case, name, &run(), &first, |_| Tolerance::Identical));
        }
    }
}

/// The backward reads the stream in bf16 there. A layer norm's rounding must not grow with the stream's mean.
#[test]
fn gradients_in_bf16_follow_the_oracle() {
    let (mut report, ids) = (Report::default(), Vec::from_iter((0..19).map(|place| place * place % 5)));
    for (norm, offset) in [(NormKind::Rms, 0.0), (NormKind::Layer, 300.0)] {
        let block = GatedMlpConfig::new(64).into();
        let config = LanguageModelConfig::new(Architecture::Mamba2, VOCABULARY, 64, vec![block]);
        let config = config.with_norm(norm).with_precision(Precision::Bf16);
        for (name, device) in devices().into_iter().filter(|(name, _)| *name != "wgpu") {
            let model = with_random_weights(&config, &device.clone().autodiff(), DType::F32);
            let mut shifted = weights(&model);
            let embedding = shifted.get_mut("embedding.weight").unwrap();
            *embedding = embedding.map(|value| value + offset);
            let model = set_weights(model, &shifted, DType::F32);
            let got =
                results(model.forward(tokens(1, ids.clone(), &device), None).0, &Tensors(leaves(&model)));
            report
                .compare(format!("{norm:?}"), name, &got, &expected(&model, &ids), |_| Tolerance::Rms(0.02));
        }
    }
}
