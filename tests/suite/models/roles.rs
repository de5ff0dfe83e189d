//! `ClippedAdamW` on a user's module: declared roles and tied parameters.

use burn::{
    module::{Module, Param},
    nn::{Linear, LinearConfig},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Error,
    blocks::{LearnedStart, Role, Rwkv7TimeMix, Rwkv7TimeMixConfig, WithRole},
    train::{ClippedAdamW, ClippedAdamWConfig},
};

use crate::{
    blocks::harness::{leaves, refused, set_weights, weights},
    support::{Array, Arrays, backward, devices},
};

const RATE: f64 = 0.125;
const DECAY: f64 = 0.5;

#[derive(Module, Debug)]
struct Pair {
    up: Linear,
}

#[derive(Module, Debug)]
struct Users {
    /// Named as ours is, but without a role.
    decay_low_rank: Pair,
    mixer: LearnedStart<Rwkv7TimeMix>,
    slow: WithRole<Rwkv7TimeMix>,
    table: WithRole<Param<Tensor<2>>>,
    scale: WithRole<Param<Tensor<1>>>,
    after: Linear,
}

fn users(device: &Device) -> Users {
    let block = || Rwkv7TimeMixConfig::new(4).with_head_size(4).init(device);
    let module = Users {
        decay_low_rank: Pair { up: LinearConfig::new(2, 3).init(device) },
        mixer: LearnedStart::new(block(), 4).unwrap(),
        slow: WithRole::new(block(), Role::new().with_rate_factor(0.25)),
        table: WithRole::new(Param::from_tensor(Tensor::ones([2, 2], device)), Role::NO_DECAY),
        scale: WithRole::new(Param::from_tensor(Tensor::ones([2], device)), Role::new().with_decay(true)),
        after: LinearConfig::new(2, 3).init(device),
    };
    let ones = filled(&module, 1.0);
    set_weights(module, &ones, DType::F32)
}

fn filled(module: &impl Module, value: f64) -> Arrays {
    weights(module).into_iter().map(|(name, array)| (name, array.map(|_| value))).collect()
}

fn optimizer() -> ClippedAdamW {
    ClippedAdamWConfig::new().with_weight_decay(DECAY).with_max_gradient_norm(None).init().unwrap()
}

/// A step in which each place of a parameter has the gradient that `slope` gives for its name.
fn step<M: Module>(
    optimizer: &mut ClippedAdamW,
    module: &mut M,
    slope: impl Fn(&str) -> f64,
) -> Result<f64, Error> {
    let (device, arrays) = (module.devices().remove(0).without_autodiff(), weights(module));
    let pair =
        |(name, leaf): (String, _)| (leaf, arrays[&name].map(|_| slope(&name)).upload(&device, DType::F32));
    let gradients = backward(leaves(module).into_iter().map(pair).collect());
    Ok(Array::from_tensor(optimizer.step(RATE, module, gradients)?).values[0])
}

#[test]
fn roles_decide_and_outlast_what_burn_does_to_a_module() {
    // The name, the rate factor, and whether it decays.
    let cases = [
        ("decay_low_rank.up.weight", 1.0, true),
        ("decay_low_rank.up.bias", 1.0, false),
        ("mixer.recurrent", 1.0, false),
        ("mixer.history", 1.0, false),
        ("mixer.block.key.weight", 1.0, true),
        ("mixer.block.gate_low_rank.down.weight", 1.0, false),
        ("mixer.block.decay_low_rank.up.weight", 1.0, false),
        ("mixer.block.decay_low_rank.up.bias", 2.0, false),
        ("mixer.block.rate_low_rank.up.bias", 1.0, false),
        ("slow.key.weight", 0.25, true),
        ("slow.decay_low_rank.up.weight", 0.25, false),
        ("slow.decay_low_rank.up.bias", 0.5, false),
        ("table", 1.0, false),
        ("scale", 1.0, true),
        ("after.weight", 1.0, true),
    ];
    let cpu = Device::flex().autodiff();
    for (device_name, device) in devices() {
        let device = device.autodiff();
        let variants = [
            ("cloned", users(&device).clone()),
            ("loaded", users(&device).load_record(users(&device).into_record())),
            ("moved", users(&cpu).fork(&device)),
            ("validated", users(&device).valid().train()),
        ];
        for (variant, mut module) in variants {
            step(&mut optimizer(), &mut module, |_| 1.0).unwrap();
            let after = weights(&module);
            for (name, factor, decays) in cases {
                // Adam's first step has the size of the rate.
                let want = 1.0 - RATE * factor * if decays { 1.0 + DECAY } else { 1.0 };
                let got = after[name].values[0];
                assert!((got - want).abs() < 1e-5, "{name}, {variant} on {device_name}: {got}, not {want}");
            }
        }
    }
}

#[test]
fn a_role_changes_no_name_in_a_record() {
    let device = Device::flex();
    let plain = vec![LinearConfig::new(2, 3).init(&device)];
    let declared = vec![WithRole::new(LinearConfig::new(2, 3).init(&device), Role::NO_DECAY)];
    let loaded = declared.load_record(plain.clone().into_record());
    assert_eq!(weights(&loaded), weights(&plain));
}

#[test]
fn tied_parameters_take_one_update_from_their_summed_gradient() {
    for (device_name, device) in devices() {
        let device = device.autodiff();
        let layer = LinearConfig::new(2, 3).init(&device);
        let tied = || vec![layer.clone(), layer.clone()];
        // The sum changes sign where neither term does, and Adam's later steps depend on its size.
        let slopes = [[1.0, -3.0], [2.0, -0.5], [0.25, -1.0]];
        let (mut single, mut alone) = (layer.clone(), optimizer());
        let norms = slopes.map(|[first, second]| step(&mut alone, &mut single, |_| first + second).unwrap());

        let variants = [
            ("cloned", tied()),
            ("loaded", tied().load_record(tied().into_record())),
            ("forked", tied().fork(&device)),
            ("validated", tied().valid().train()),
        ];
        for (variant, mut module) in variants {
            let mut together = optimizer();
            let got = slopes.map(|[first, second]| {
                let slope = |name: &str| if name.starts_with('0') { first } else { second };
                step(&mut together, &mut module, slope).unwrap()
            });
            assert_eq!(got, norms, "{variant} on {device_name}");
            for place in &module {
                assert_eq!(weights(place), weights(&single), "{variant} on {device_name}");
            }
        }
    }
}

#[test]
fn a_frozen_clone_stays_as_it_was() {
    let layer = LinearConfig::new(2, 3).init(&Device::flex().autodiff());
    let before = weights(&layer);
    let mut module = vec![layer.clone(), layer.no_grad()];
    step(&mut optimizer(), &mut module, |_| 1.0).unwrap();
    assert_ne!(weights(&module[0]), before);
    assert_eq!(weights(&module[1]), before);
}

#[test]
fn ties_that_cannot_hold_and_bad_factors_are_refused() {
    fn refusal(mut module: impl Module, words: &[&str]) {
        let before = weights(&module);
        refused(step(&mut optimizer(), &mut module, |_| 1.0), words);
        assert_eq!(weights(&module), before);
    }

    let device = Device::flex().autodiff();
    let new = || Param::from_tensor(Tensor::<2>::ones([2, 2], &device));
    let param = new();
    refusal((param.clone(), WithRole::new(param, Role::NO_DECAY)), &["`1` to `0`", "roles differ"]);
    let param = new();
    let other = param.clone().map(|value| (value * 2.0).detach().require_grad());
    refusal((param, other), &["`1` to `0`", "values differ"]);
    let param = new();
    refusal((param.clone(), param.map(Tensor::transpose)), &["computed from `0`"]);
    let param = new();
    refusal((param.clone(), Param::from_tensor(param.val())), &["`1` from the tensor of another"]);
    for factor in [-1.0, f64::NAN, 1e300] {
        refusal(vec![WithRole::new(new(), Role::new().with_rate_factor(factor))], &["`0` a rate factor"]);
    }
}
