use burn::{
    backend::TensorMetadata,
    module::{Module, Param, ParamGroup},
    tensor::{DType, Device, Gradients, Tensor},
};
use burn_recurrent::{
    models::{Architecture, LanguageModel},
    train::{ClippedAdamW, ClippedAdamWConfig},
};

use super::{hybrid, with_random_weights};
use crate::{
    blocks::harness::{leaves, refused, weights},
    support::{Array, Arrays, Random, Report, Tolerance, backward, devices},
};

/// Gradients with these values, for each parameter that has one.
fn given(model: &LanguageModel, gradients: &Arrays, device: &Device) -> Gradients {
    let leaves = leaves(model);
    backward(
        gradients
            .iter()
            .map(|(name, values)| (leaves[name].clone(), values.upload(device, leaves[name].dtype())))
            .collect(),
    )
}

#[test]
fn follows_plain_loops() {
    let (rate, config, mut report) =
        (0.05, ClippedAdamWConfig::recipe(Architecture::Rwkv7), Report::default());
    // f64 takes the reference, which is Burn's tensor operations.
    let kernels = devices().into_iter().map(|(name, device)| (name, device, DType::F32));
    for (device_name, device, dtype) in kernels.chain([("cpu in f64", Device::flex(), DType::F64)]) {
        let mut model = with_random_weights(&hybrid(10, 8), &device.clone().autodiff(), dtype);
        let (mut optimizer, mut want, mut random) = (config.init().unwrap(), weights(&model), Random::new(1));
        let zeros: Arrays = want.iter().map(|(name, array)| (name.clone(), array.map(|_| 0.0))).collect();
        let (mut means, mut squares) = (zeros.clone(), zeros.clone());
        // The first and the last are clipped, each by its own factor.
        for (step, size) in (1..).zip([1.0, 0.01, 0.1]) {
            let mut gradients = zeros.clone();
            gradients.values_mut().for_each(|array| *array = random.normal(&array.shape).map(|x| x * size));
            let uploaded = given(&model, &gradients, &device);
            let reported = Array::from_tensor(optimizer.step(rate, &mut model, uploaded).unwrap());

            let norm = gradients.values().map(|array| array.dot(array)).sum::<f64>().sqrt();
            Tolerance::F32.check(&reported, &Array::full(&[1], norm)).unwrap();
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
fn clones_stay_as_they_were_and_repeat_the_step() {
    for (name, device) in devices() {
        // Some weights take several cubes or tasks.
        let mut model = with_random_weights(&hybrid(300, 64), &device.clone().autodiff(), DType::F32);
        let (slopes, mut optimizer) = (weights(&model), ClippedAdamWConfig::new().init().unwrap());
        let step = |model: &mut LanguageModel, optimizer: &mut ClippedAdamW| {
            let gradients = given(model, &slopes, &device);
            (Array::from_tensor(optimizer.step(0.1, model, gradients).unwrap()), weights(model))
        };
        let (_, before) = step(&mut model, &mut optimizer);
        let of_clones = [(); 4].map(|()| step(&mut model.clone(), &mut optimizer.clone()));
        assert!(weights(&model) == before, "a clone's step changed the model on {name}");
        let in_place = step(&mut model, &mut optimizer);
        assert!(in_place.1 != before && of_clones.iter().all(|run| *run == in_place), "on {name}");
    }
}

#[test]
fn gradients_that_are_not_finite_change_nothing() {
    let kernels = devices().into_iter().map(|(name, device)| (name, device, DType::F32));
    for (name, device, dtype) in kernels.chain([("cpu in f64", Device::flex(), DType::F64)]) {
        let start = with_random_weights(&hybrid(10, 8), &device.clone().autodiff(), dtype);
        let train = |spoilers: &[f64]| {
            let (mut model, mut optimizer) = (start.clone(), ClippedAdamWConfig::new().init().unwrap());
            for &spoiler in spoilers {
                let mut slopes = weights(&start);
                slopes.get_mut("head.weight").unwrap().values[3] = spoiler;
                let gradients = given(&model, &slopes, &device);
                let norm = Array::from_tensor(optimizer.step(0.1, &mut model, gradients).unwrap());
                assert_eq!(norm.values[0].is_finite(), spoiler.is_finite(), "{spoiler} on {name}");
            }
            weights(&model)
        };
        assert!(train(&[f64::NAN, 1.0, f64::NEG_INFINITY, -2.0]) == train(&[1.0, -2.0]), "on {name}");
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
