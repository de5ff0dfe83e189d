use burn::tensor::{DType, Device, Tensor};
use burn_recurrent::train::CrossEntropy;

use super::tokens;
use crate::{
    blocks::harness::refused,
    support::{Array, Arrays, Random, Report, Tolerance, devices},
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
        let (loss, gradient) = run(CrossEntropy::new(), &logits, &[8; 303], 1.0, &device);
        assert!(loss.is_nan() && gradient.values.iter().all(|slope| slope.is_nan()), "on {name}");
    }
}

#[test]
fn the_logit_penalty_scales_with_the_loss_and_is_not_reported() {
    // Of equal top logits, the first takes the penalty.
    let logits = Array::from_fn(&[1, 1, 264], |at| if [9, 10, 140].contains(&at[2]) { 5.0 } else { 1.0 });
    for (name, device) in devices() {
        let [(plain, without), (reported, with)] = [0.0, 1e-4]
            .map(|factor| run(CrossEntropy::new().with_logit_penalty(factor), &logits, &[1], 0.25, &device));
        assert!((plain - reported).abs() < 1e-6, "on {name}");
        let extra = Array::from_fn(&[1, 1, 264], |at| if at[2] == 9 { 1.25e-4 } else { 0.0 });
        Tolerance::Mixed { absolute: 1e-7, relative: 0.0 }
            .check(&with.zip(&without, |a, b| a - b), &extra)
            .unwrap();
    }
}

const PENALTY: f64 = 1e-2;

/// The loss of `x weight`, and the gradients of `scale` times it, by plain loops.
fn head_by_loops(x: &Array, weight: &Array, targets: &[i32], scale: f64, penalty: f64) -> Arrays {
    let (width, vocabulary) = (weight.shape[0], weight.shape[1]);
    let counted = targets.iter().filter(|&&target| target >= 0).count() as f64;
    let (mut loss, mut x_grad, mut weight_grad) = (0.0, x.map(|_| 0.0), weight.map(|_| 0.0));
    for (place, &target) in targets.iter().enumerate().filter(|(_, target)| **target >= 0) {
        let logit = |token| {
            (0..width).map(|i| x.values[place * width + i] * weight.values[i * vocabulary + token]).sum()
        };
        let logits: Vec<f64> = (0..vocabulary).map(logit).collect();
        let (top, sum) =
            (logits.iter().copied().fold(f64::MIN, f64::max), logits.iter().map(|x| x.exp()).sum::<f64>());
        loss += (sum.ln() - logits[target as usize]) / counted;
        for (token, &logit) in logits.iter().enumerate() {
            let slope = logit.exp() / sum - f64::from(token as i32 == target)
                + f64::from(logit == top) * penalty * top;
            for i in 0..width {
                x_grad.values[place * width + i] +=
                    scale * slope / counted * weight.values[i * vocabulary + token];
                weight_grad.values[i * vocabulary + token] +=
                    scale * slope / counted * x.values[place * width + i];
            }
        }
    }
    [("loss".into(), Array::full(&[1], loss)), ("x".into(), x_grad), ("weight".into(), weight_grad)].into()
}

#[test]
fn a_head_and_its_loss_follow_plain_loops_and_repeat() {
    let (mut report, loss) = (Report::default(), CrossEntropy::new().with_logit_penalty(PENALTY));
    // Uneven chunks of tokens, several rounds of a cube, and rows that are padded, outgrow shared memory, or take a whole SM.
    for ([batch, time], vocabulary, scale) in
        [([2, 4101], 8, 4096.0), ([1, 24], 4104, 1.0), ([1, 7], 60_001, 0.25), ([1, 3], 140_000, 1.0)]
    {
        let mut random = Random::new(0);
        let x = random.normal(&[batch, time, 8]).rounded(DType::BF16);
        let weight = random.normal(&[8, vocabulary]).map(|x| x / 4.0).rounded(DType::BF16);
        let target =
            |place| if place % 5 == 1 { -1 } else { (vocabulary - 1 - place * 37 % vocabulary) as i32 };
        let targets = Vec::from_iter((0..batch * time).map(target));
        let (case, want) =
            (format!("{time} tokens of {vocabulary}"), head_by_loops(&x, &weight, &targets, scale, PENALTY));
        for (name, device) in devices() {
            let dtypes = [(DType::F32, true), (DType::BF16, name != "wgpu"), (DType::F64, name == "cpu")];
            for (dtype, _) in dtypes.into_iter().filter(|&(_, is_there)| is_there) {
                let (target, tracked) = (format!("{name}/{}", dtype.name()), device.clone().autodiff());
                let x = x.to_tensor::<3>(&tracked, dtype).require_grad();
                let weight = weight
                    .to_tensor::<2>(&tracked, if dtype == DType::F64 { dtype } else { DType::F32 })
                    .require_grad();
                let mean = |x, weight| {
                    loss.mean_of_head(x, weight, tokens(batch, targets.clone(), &device)).unwrap()
                };
                let run = || {
                    let mean = mean(x.clone(), weight.clone());
                    let gradients = (mean.clone() * scale).backward();
                    let (x, weight) = (x.grad(&gradients).unwrap(), weight.grad(&gradients).unwrap());
                    let results =
                        [Array::from_tensor(mean), Array::from_tensor(x), Array::from_tensor(weight)];
                    Arrays::from_iter(["loss", "x", "weight"].map(String::from).into_iter().zip(results))
                };
                let first = run();
                report.compare(&case, &target, &first, &want, |tensor| match (dtype, tensor) {
                    (DType::F64, _) => Tolerance::F64,
                    (DType::F32, _) => Tolerance::F32,
                    (_, "loss") => Tolerance::Rms(0.005),
                    _ => Tolerance::Rms(0.008),
                });
                (1..5).for_each(|_| report.compare(&case, &target, &run(), &first, |_| Tolerance::Identical));
                let untracked = Array::from_tensor(mean(x.clone().inner(), weight.clone().inner()));
                assert_eq!(untracked, first["loss"], "{case} on {target}, without gradients");
            }
        }
    }
}

#[test]
fn a_scaled_loss_keeps_small_f16_gradients() {
    let (mut random, mut report, scale) = (Random::new(0), Report::default(), 16384.0);
    // Unscaled, most of the logits' gradient is below the least f16.
    let (time, vocabulary) = (4096, 1024);
    let x = random.normal(&[1, time, 8]).rounded(DType::F16);
    let weight = random.normal(&[8, vocabulary]).rounded(DType::F16);
    let targets = Vec::from_iter((0..time).map(|place| (place * 37 % vocabulary) as i32));
    // The penalty would go to whichever of two close logits is rounded up.
    let want = head_by_loops(&x, &weight, &targets, scale, 0.0);
    for (name, device) in devices().into_iter().filter(|(name, _)| *name != "wgpu") {
        let tracked = device.clone().autodiff();
        let x = x.to_tensor::<3>(&tracked, DType::F16).require_grad();
        let weight = weight.to_tensor::<2>(&tracked, DType::F32).require_grad();
        let mean = CrossEntropy::new()
            .mean_of_head(x.clone(), weight.clone(), tokens(1, targets.clone(), &device))
            .unwrap();
        let gradients = (mean.clone() * scale).backward();
        let got = Arrays::from([
            ("loss".into(), Array::from_tensor(mean)),
            ("x".into(), Array::from_tensor(x.grad(&gradients).unwrap())),
            ("weight".into(), Array::from_tensor(weight.grad(&gradients).unwrap())),
        ]);
        report.compare("f16", name, &got, &want, |_| Tolerance::Rms(0.002));
    }
}

#[test]
fn shared_logits_outlast_their_gradient() {
    let logits = Random::new(0).normal(&[1, 3, 8]).rounded(DType::F32);
    for (name, device) in devices() {
        let leaf = logits.to_tensor::<3>(&device.clone().autodiff(), DType::F32).require_grad();
        let losses = CrossEntropy::new().each(leaf.clone(), tokens(1, [1, 2, 3], &device)).unwrap();
        let gradient = Array::from_tensor(leaf.grad(&losses.narrow(1, 1, 1).backward()).unwrap());
        let is_reached = |place| gradient.slice(1, place..place + 1).values.iter().any(|&slope| slope != 0.0);
        assert_eq!([0, 1, 2].map(is_reached), [false, true, false], "on {name}");
        assert_eq!(Array::from_tensor(leaf), logits, "on {name}");
    }
}

#[test]
fn bad_arguments_are_named() {
    let device = Device::flex();
    let logits = || Tensor::zeros([2, 3, 4], &device);
    refused(CrossEntropy::new().mean(logits(), tokens(3, 0..6, &device)), &["`targets`", "[3, 2]", "[2, 3]"]);
    refused(CrossEntropy::new().with_logit_penalty(-1.0).mean(logits(), tokens(2, 0..6, &device)), &["-1"]);
    let head = |weight| CrossEntropy::new().mean_of_head(logits(), weight, tokens(2, 0..6, &device));
    refused(head(Tensor::zeros([5, 9], &device)), &["`weight`", "[5, 9]", "[4, vocabulary]"]);
    refused(head(Tensor::zeros([4, 9], (&device, DType::BF16))), &["`weight` is bf16"]);
    for (_, other) in devices().iter().filter(|(_, other)| *other != device) {
        refused(CrossEntropy::new().mean(logits(), tokens(2, 0..6, other)), &["`targets` is on"]);
    }
}

/// With a head this large, Hopper adds each chunk's share of its gradient in the product's store.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_large_head_in_chunks_equals_one_product() {
    for (_, device) in devices().into_iter().filter(|(name, _)| *name == "cuda") {
        let (tracked, [time, width, vocabulary]) = (device.clone().autodiff(), [8400, 264, 50_304]);
        let mut random = Random::new(0);
        let x = random.normal(&[1, time, width]).to_tensor::<3>(&tracked, DType::BF16).require_grad();
        let weight = random.normal(&[width, vocabulary]).map(|x| x / 16.0);
        let weight = weight.to_tensor::<2>(&tracked, DType::F32).require_grad();
        let targets = || tokens(1, (0..time).map(|place| (place * 37 % vocabulary) as i32), &device);
        let [want, got] = [false, true].map(|is_chunked| {
            let (loss, own_x, own_weight) = (CrossEntropy::new(), x.clone(), weight.clone());
            let mean = match is_chunked {
                true => loss.mean_of_head(own_x, own_weight, targets()),
                false => loss.mean(burn_recurrent::ops::linear(own_x, own_weight).unwrap(), targets()),
            };
            let gradients = mean.unwrap().backward();
            [
                Array::from_tensor(x.grad(&gradients).unwrap()),
                Array::from_tensor(weight.grad(&gradients).unwrap()),
            ]
        });
        for (got, want) in got.iter().zip(&want) {
            Tolerance::Rms(0.01).check(got, want).unwrap();
        }
    }
}

/// The targets end at once, within the first chunk, just after it, and nowhere.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn a_head_that_skips_tokens_equals_one_product() {
    let mut report = Report::needing(&["cuda"]);
    for (name, device) in devices().into_iter().filter(|(name, _)| *name == "cuda") {
        let (tracked, time, mut random) = (device.clone().autodiff(), 4300, Random::new(0));
        // The last has too few columns for a cluster of cubes.
        for (width, vocabulary, is_tied, dtype, learns) in [
            (264, 2600, true, DType::F32, true),
            (264, 2600, false, DType::F32, true),
            (264, 2600, false, DType::BF16, true),
            (264, 2600, true, DType::F32, false),
            (72, 1000, true, DType::F32, true),
        ] {
            let x = random.normal(&[1, time, width]).to_tensor::<3>(&tracked, DType::BF16).require_grad();
            let shape = if is_tied { [vocabulary, width] } else { [width, vocabulary] };
            let stored = random.normal(&shape).map(|x| x / 16.0).to_tensor::<2>(&tracked, dtype);
            let stored = stored.set_require_grad(learns);
            for counted in [0, 700, 2177, time] {
                let target = |place: usize| match place * 11 % time < counted {
                    true => (place * 37 % vocabulary) as i32,
                    false => -1,
                };
                let run = |skips: bool| {
                    let (loss, targets) = (CrossEntropy::new(), tokens(1, (0..time).map(target), &device));
                    let weight = if is_tied { stored.clone().transpose() } else { stored.clone() };
                    // What the products leave unwritten then holds NaNs.
                    let spoilt = Tensor::<2>::full([time, vocabulary], f32::NAN, (&device, DType::BF16));
                    drop(spoilt.narrow(0, 0, 1).into_data());
                    let mean = match skips {
                        true => loss.with_sparse_targets(true).mean_of_head(x.clone(), weight, targets),
                        false => loss.mean(burn_recurrent::ops::linear(x.clone(), weight).unwrap(), targets),
                    };
                    let (gradients, mean) = mean.map(|mean| (mean.clone().backward(), mean)).unwrap();
                    let mut results = Arrays::from([
                        ("loss".into(), Array::from_tensor(mean)),
                        ("x".into(), Array::from_tensor(x.grad(&gradients).unwrap())),
                    ]);
                    results
                        .extend(learns.then(|| {
                            ("weight".into(), Array::from_tensor(stored.grad(&gradients).unwrap()))
                        }));
                    results
                };
                let case = format!("{counted} targets for {shape:?} in {dtype:?}, learning: {learns}");
                let got = run(true);
                report.compare(&case, name, &got, &run(false), |_| Tolerance::Rms(0.01));
                report.compare(&case, name, &run(true), &got, |_| Tolerance::Identical);
            }
        }
    }
}
