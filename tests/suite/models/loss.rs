use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::train::CrossEntropy;

use super::tokens;
use crate::{
    blocks::harness::refused,
    support::{Array, Random, Tolerance, devices},
};

/// The loss, and the gradient of `scale` times it.
fn run(loss: CrossEntropy, logits: &Array, targets: &[i32], scale: f64, device: &Device) -> (f64, Array) {
    let leaf = logits.to_tensor::<3>(&device.clone().autodiff(), DType::F32).require_grad();
    let loss = loss.mean(leaf.clone(), tokens(logits.shape[0], targets.to_vec(), device)).unwrap();
    let gradients = (loss.clone() * scale).backward();
    (Array::from_tensor(loss).values[0], Array::from_tensor(leaf.grad(&gradients).unwrap()))
}

#[test]
fn follows_plain_loops_and_skips_ignored_targets() {
    // More tokens than one stage of the sum takes, and logits whose exponentials overflow.
    let logits = Random::new(0).normal(&[3, 101, 8]).map(|x| 3.0 * x + 100.0).rounded(DType::F32);
    let targets = Vec::from_iter((0..303).map(|place| if place % 5 == 0 { -100 } else { place % 8 }));
    let counted = targets.iter().filter(|&&target| target >= 0).count() as f64;
    let (mut want, mut slopes) = (0.0, logits.map(|_| 0.0));
    for (place, &target) in targets.iter().enumerate().filter(|(_, target)| **target >= 0) {
        let row = &logits.values[8 * place..][..8];
        let sum: f64 = row.iter().map(|logit| logit.exp()).sum();
        want += (sum.ln() - row[target as usize]) / counted;
        for (token, logit) in row.iter().enumerate() {
            slopes.values[8 * place + token] =
                (logit.exp() / sum - f64::from(token as i32 == target)) / counted;
        }
    }
    for (name, device) in devices() {
        let (loss, gradient) = run(CrossEntropy::new(), &logits, &targets, 1.0, &device);
        assert!((loss - want).abs() < 1e-5 * want, "{loss} is not {want} on {name}");
        Tolerance::F32.check(&gradient, &slopes).unwrap();
        assert_eq!(run(CrossEntropy::new(), &logits, &[-1; 303], 1.0, &device).0, 0.0);
        assert!(run(CrossEntropy::new(), &logits, &[8; 303], 1.0, &device).0.is_nan(), "on {name}");
    }
}

#[test]
fn the_logit_penalty_scales_with_the_loss_and_is_not_reported() {
    let logits = Array::new(&[1, 1, 4], vec![1.0, 5.0, 4.0, 0.0]);
    for (name, device) in devices() {
        let [(plain, without), (reported, with)] = [0.0, 1e-4]
            .map(|factor| run(CrossEntropy::new().with_logit_penalty(factor), &logits, &[1], 0.25, &device));
        assert!((plain - reported).abs() < 1e-6, "on {name}");
        let extra = Array::new(&[1, 1, 4], vec![0.0, 1.25e-4, 0.0, 0.0]);
        Tolerance::Mixed { absolute: 1e-7, relative: 0.0 }
            .check(&with.zip(&without, |a, b| a - b), &extra)
            .unwrap();
    }
}

#[test]
fn bad_arguments_are_named() {
    let device = Device::flex();
    let logits = || Tensor::zeros([2, 3, 4], &device);
    refused(CrossEntropy::new().mean(logits(), tokens(3, 0..6, &device)), &["`targets`", "[3, 2]", "[2, 3]"]);
    refused(CrossEntropy::new().with_logit_penalty(-1.0).mean(logits(), tokens(2, 0..6, &device)), &["-1"]);
    for (_, other) in devices().iter().filter(|(_, other)| *other != device) {
        refused(CrossEntropy::new().mean(logits(), tokens(2, 0..6, other)), &["`targets` is on"]);
    }
}
