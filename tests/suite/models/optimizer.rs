use burn::{
    module::{Module, Param, ParamGroup},
    tensor::{DType, Device, Gradients, Tensor},
};
use burn_recurrent::{
    models::{Architecture, LanguageModel},
    train::ClippedAdamWConfig,
};

use super::{hybrid, with_random_weights};
use crate::{
    blocks::harness::{leaves, refused, weights},
    support::{Arrays, Random, Report, Tolerance, backward, devices},
};

/// Gradients with these values, for each parameter that has one.
fn given(model: &LanguageModel, gradients: &Arrays, device: &Device) -> Gradients {
    let leaves = leaves(model);
    backward(
        gradients
            .iter()
            .map(|(name, values)| (leaves[name].clone(), values.upload(device, DType::F32)))
            .collect(),
    )
}

#[test]
fn follows_plain_loops() {
    let (rate, config, mut report) =
        (0.05, ClippedAdamWConfig::recipe(Architecture::Rwkv7), Report::default());
    for (device_name, device) in devices() {
        let mut model = with_random_weights(&hybrid(10, 8), &device.clone().autodiff(), DType::F32);
        let (mut optimizer, mut want, mut random) = (config.init().unwrap(), weights(&model), Random::new(1));
        let zeros: Arrays = want.iter().map(|(name, array)| (name.clone(), array.map(|_| 0.0))).collect();
        let (mut means, mut squares) = (zeros.clone(), zeros.clone());
        // The first and the last are clipped, each by its own factor.
        for (step, size) in (1..).zip([1.0, 0.01, 0.1]) {
            let mut gradients = zeros.clone();
            gradients.values_mut().for_each(|array| *array = random.normal(&array.shape).map(|x| x * size));
            let uploaded = given(&model, &gradients, &device);
            optimizer.step(rate, &mut model, uploaded).unwrap();

            let norm = gradients.values().map(|array| array.dot(array)).sum::<f64>().sqrt();
            assert_eq!(norm > 1.0, step != 2);
            for (name, weight) in &mut want {
                let gradient = gradients[name].map(|x| x / norm.max(1.0));
                let mean = means[name].zip(&gradient, |mean, x| 0.9 * mean + 0.1 * x);
                let square = squares[name].zip(&gradient, |square, x| 0.99 * square + 0.01 * x * x);
                let unbiased = |mean: f64, square: f64| {
                    mean / (1.0 - 0.9f64.powi(step)) / (square / (1.0 - 0.99f64.powi(step))).sqrt()
                };
                let decay = if weight.shape.len() == 2 && !name.contains("low_rank") { 0.1 } else { 0.0 };
                let rate = if name.ends_with("decay_low_rank.up.bias") { 2.0 * rate } else { rate };
                *weight = weight
                    .zip(&mean.zip(&square, unbiased), |weight, x| weight - rate * (x + decay * weight));
                means.insert(name.clone(), mean);
                squares.insert(name.clone(), square);
            }
        }
        report.compare("three steps", device_name, &weights(&model), &want, |_| Tolerance::F32);
    }
}

#[test]
fn frozen_parameters_stay_and_misuse_is_named() {
    let device = Device::flex();
    let whole = with_random_weights(&hybrid(10, 8), &device.clone().autodiff(), DType::F32);
    let (before, mut optimizer) = (weights(&whole), ClippedAdamWConfig::new().init().unwrap());
    let frozen = whole.clone().freeze_group(ParamGroup::from_predicate("blocks.1."));
    let mut stepped = frozen.clone();
    optimizer.step(0.1, &mut stepped, given(&frozen, &before, &device)).unwrap();
    for (name, after) in weights(&stepped) {
        assert_eq!(after == before[&name], name.starts_with("blocks.1."), "{name}");
    }

    let step = |rate, model: &LanguageModel, of| {
        let mut kept = model.clone();
        let result = optimizer.clone().step(rate, &mut kept, given(of, &before, &device));
        assert!(weights(&kept) == weights(model), "a refused step changed the model");
        result
    };
    refused(step(f64::NAN, &stepped, &stepped), &["`learning_rate` is NaN"]);
    refused(step(0.1, &stepped, &frozen), &["`gradients` reach no"]);
    refused(step(0.1, &whole, &whole), &["other trainable parameters"]);
    refused(ClippedAdamWConfig::new().with_beta_2(1.0).init(), &["`beta_2` is 1"]);
    refused(
        ClippedAdamWConfig::new().with_max_gradient_norm(Some(0.0)).init(),
        &["`max_gradient_norm` is 0"],
    );
}

/// Together these pass the 128 MiB that WebGPU guarantees for a buffer.
#[test]
fn a_large_module_is_clipped_by_one_norm() {
    let lengths = [3, 9_000_000, 5_000_000, 2_000_001, 9_000_000, 9_000_000, 5];
    let slope = |index: usize| index as f64 - 2.5;
    let norm = (0..7).map(|index| lengths[index] as f64 * slope(index).powi(2)).sum::<f64>().sqrt();
    for (name, device) in devices() {
        let tracked = device.clone().autodiff();
        let mut module =
            lengths.map(|length| Param::from_tensor(Tensor::<1>::zeros([length], &tracked))).to_vec();
        let pairs = module.iter().enumerate().map(|(index, param)| {
            let gradient = Tensor::<1>::full(param.dims(), slope(index), &device);
            (param.val().into_dispatch(), gradient.into_dispatch())
        });
        let gradients = backward(pairs.collect());
        // A large epsilon keeps the update in proportion to the clipped gradient.
        let mut optimizer = ClippedAdamWConfig::new().with_epsilon(1.0).init().unwrap();
        optimizer.step(1.0, &mut module, gradients).unwrap();

        for (index, param) in module.iter().enumerate() {
            let want = -slope(index) / (slope(index).abs() + norm);
            for place in [0, lengths[index] - 1] {
                let got: f32 = param.val().inner().narrow(0, place, 1).into_scalar();
                assert!((f64::from(got) / want - 1.0).abs() < 1e-4, "{index} on {name}: {got}, not {want}");
            }
        }
    }
}
