//! Muon, against its equations in plain loops.

use std::collections::BTreeMap;

use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::{
    models::{Architecture, LanguageModelConfig},
    train::{Batch, ClippedAdamWConfig, CrossEntropy, MuonConfig, TrainerConfig},
};

use super::{tokens, with_random_weights};
use crate::{
    blocks::harness::{leaves, refused, weights},
    support::{Array, Tolerance},
};

const RATE: f64 = 0.02;
const MAX_NORM: f64 = 0.5;
/// Wide, square and tall ones.
const PROJECTIONS: [&str; 6] =
    ["0.block.qkv", "0.block.gate", "0.block.output", "1.block.gate", "1.block.up", "1.block.down"];

fn product(left: &Array, right: &Array) -> Array {
    let entry = |at: &[usize]| (0..left.shape[1]).map(|k| left.at(&[at[0], k]) * right.at(&[k, at[1]])).sum();
    Array::from_fn(&[left.shape[0], right.shape[1]], entry)
}

fn newton_schulz(matrix: &Array) -> Array {
    (0..5).fold(matrix.map(|x| x / matrix.dot(matrix).sqrt()), |x, _| {
        let gram = product(&x, &Array::from_fn(&[x.shape[1], x.shape[0]], |at| x.at(&[at[1], at[0]])));
        let cube = product(&gram, &x);
        x.zip(&cube, |x, cube| 3.4445 * x - 4.775 * cube)
            .zip(&product(&gram, &cube), |sum, fifth| sum + 2.0315 * fifth)
    })
}

#[test]
fn projections_follow_muon_and_the_rest_adamw_under_one_clipping() {
    let device = Device::flex().autodiff();
    let model = LanguageModelConfig::preset(Architecture::GatedDelta, 10, 8, 1).with_head_size(4);
    let model = with_random_weights(&model, &device, DType::F32);
    let adamw = ClippedAdamWConfig::new().with_epsilon(1e-2).with_max_gradient_norm(Some(MAX_NORM));
    let config = TrainerConfig::new(adamw);
    let mut trainer = config.clone().with_muon(Some(MuonConfig::new())).init(model.clone()).unwrap();
    let mut momenta = BTreeMap::<String, Array>::new();

    for step in 0..3 {
        let ids =
            |shift: i32| tokens(4, (0..48).map(|place| (place + shift).pow(2) / (3 + step) % 10), &device);
        let before = trainer.model();
        let found = CrossEntropy::new().mean(before.forward(ids(0), None).0, ids(1)).unwrap().backward();
        let gradient = |leaf| Array::from_tensor(Tensor::<1>::from_dispatch(leaf).grad(&found).unwrap());
        let gradients: BTreeMap<_, _> =
            leaves(&before).into_iter().map(|(name, leaf)| (name, gradient(leaf))).collect();
        let norm = gradients.values().map(|gradient| gradient.dot(gradient)).sum::<f64>().sqrt();
        assert!(norm > MAX_NORM, "nothing is clipped");

        let got = trainer.step(RATE, Batch::new(ids(0), ids(1))).unwrap().gradient_norm;
        Tolerance::F32.check(&Array::from_tensor(got), &Array::full(&[1], norm)).unwrap();
        let (before, mut after) = (weights(&before), weights(&trainer.model()));
        for name in PROJECTIONS.map(|name| format!("blocks.{name}.weight")) {
            let clipped = gradients[&name].map(|gradient| gradient * MAX_NORM / norm);
            let blend = |momentum: &Array| {
                momentum.zip(&clipped, |momentum, gradient| 0.95 * momentum + 0.05 * gradient)
            };
            let momentum = momenta.entry(name.clone()).or_insert(clipped.map(|_| 0.0));
            *momentum = blend(momentum);
            let size = 0.2 * (clipped.shape[0].max(clipped.shape[1]) as f64).sqrt();
            let want = newton_schulz(&blend(momentum))
                .zip(&before[&name], |direction, weight| size * direction + 0.1 * weight);
            let got =
                before[&name].zip(&after.remove(&name).unwrap(), |before, after| (before - after) / RATE);
            Tolerance::OfLargest(1e-3).check(&got, &want).unwrap_or_else(|error| panic!("{name} {error}"));
        }
        if step == 0 {
            let mut plain = config.init(model.clone()).unwrap();
            plain.step(RATE, Batch::new(ids(0), ids(1))).unwrap();
            let want = weights(&plain.model());
            for (name, got) in after {
                Tolerance::F32.check(&got, &want[&name]).unwrap_or_else(|error| panic!("{name} {error}"));
            }
        }
    }
    refused(config.with_muon(Some(MuonConfig::new().with_momentum(1.0))).init(model), &["`momentum` is 1.0"]);
}
