//! `ClippedAdamW` in a file of its own.

use std::fs;

use burn::{
    module::{Module, Param},
    nn::{Linear, LinearConfig},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::train::{ClippedAdamW, ClippedAdamWConfig};

use crate::{
    blocks::harness::{refused, set_weights, weights},
    support::{Arrays, Tolerance, devices},
};

fn layer(device: &Device) -> Linear {
    let weight = Tensor::from_data([[0.5, -1.0], [0.25, 2.0]], device);
    Linear { weight: Param::from_tensor(weight), bias: Some(Param::from_tensor(Tensor::ones([2], device))) }
}

fn train(optimizer: &mut ClippedAdamW, layer: &mut Linear, steps: usize) -> Arrays {
    for _ in 0..steps {
        let x = Tensor::<2>::from_data([[1.0, -2.0]], &layer.weight.device());
        let gradients = layer.forward(x).square().sum().backward();
        optimizer.step(0.3, layer, gradients).unwrap();
    }
    weights(layer)
}

#[test]
fn a_loaded_optimizer_goes_on_exactly() {
    let (config, folder) = (ClippedAdamWConfig::new(), tempfile::tempdir().unwrap());
    let path = folder.path().join("optimizer.safetensors");
    for (name, device) in devices() {
        let device = device.autodiff();
        let want = train(&mut config.init().unwrap(), &mut layer(&device), 5);
        for steps in [0, 3] {
            let (mut optimizer, mut first) = (config.init().unwrap(), layer(&device));
            let so_far = train(&mut optimizer, &mut first, steps);
            optimizer.save(&first, &path).unwrap();
            // Its parameters have new ids, as they do in a new process.
            let mut second = set_weights(layer(&device), &so_far, DType::F32);
            let mut loaded = config.load(&second, &path).unwrap();
            assert_eq!(train(&mut loaded, &mut second, 5 - steps), want, "after {steps} steps on {name}");
        }
    }
}

/// The file was saved after three steps of `train`.
#[test]
fn format_1_still_loads() {
    let (config, mut layer) = (ClippedAdamWConfig::new(), layer(&Device::flex().autodiff()));
    let mut optimizer = config.init().unwrap();
    train(&mut optimizer, &mut layer, 3);
    let mut loaded = config.load(&layer, "tests/suite/models/optimizer_1.safetensors").unwrap();
    let [got, want] = [&mut loaded, &mut optimizer].map(|optimizer| train(optimizer, &mut layer.clone(), 2));
    for (name, want) in &want {
        Tolerance::F32.check(&got[name], want).unwrap();
    }
}

#[test]
fn other_modules_and_files_are_refused() {
    let (config, folder, device) =
        (ClippedAdamWConfig::new(), tempfile::tempdir().unwrap(), Device::flex().autodiff());
    let (path, other) = (folder.path().join("optimizer.safetensors"), folder.path().join("notes.txt"));
    let (mut optimizer, mut trained) = (config.init().unwrap(), layer(&device));
    train(&mut optimizer, &mut trained, 1);
    optimizer.save(&trained, &path).unwrap();

    refused(
        config.load(&LinearConfig::new(2, 3).init(&device), &path),
        &["`adamw.mean.weight` has shape [2, 2]"],
    );
    refused(
        config.load(&Linear { bias: None, ..layer(&device) }, &path),
        &["unknown tensor `adamw.mean.bias`"],
    );
    refused(config.load(&trained.valid(), &path), &["no trainable parameter"]);
    refused(config.load(&set_weights(layer(&device), &weights(&trained), DType::F64), &path), &["is f64"]);
    refused(
        config.load(&trained, "tests/suite/composition/states_1.safetensors"),
        &["not an optimizer's file"],
    );
    refused(optimizer.save(&layer(&device), &path), &["other trainable parameters"]);

    fs::write(&other, "mine").unwrap();
    refused(optimizer.save(&trained, &other), &["exists"]);
    assert_eq!(fs::read_to_string(&other).unwrap(), "mine");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    assert!(config.load(&trained, &path).is_err(), "a damaged file was loaded");
}
