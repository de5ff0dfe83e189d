//! Products on Vulkan's cooperative matrices. Software Vulkan has them for f16, and only some GPUs for bf16.

use burn::tensor::{DType, Device, Int, Tensor};
use burn_recurrent::{
    blocks::{Precision, parts::Setup},
    device::has_bf16,
    train::CrossEntropy,
};

use super::{Form, prepare_in};
use crate::support::{Array, Arrays, Random, Report, Tolerance, devices};

fn adapters() -> impl Iterator<Item = Device> {
    devices().into_iter().filter(|(name, _)| *name == "wgpu").map(|(_, device)| device)
}

/// One fragment, several bands of ragged tiles, and weight gradients whose last slice is short.
#[test]
fn f16_products_match_the_cpu() {
    let mut report = Report::needing(&["wgpu"]);
    for device in adapters() {
        for sizes in [[1, 3, 8, 8], [2, 555, 136, 264]] {
            for form in [Form::Plain, Form::Transposed] {
                let want = prepare_in(DType::F32, form, sizes, &Device::flex(), Precision::Input)();
                let got = prepare_in(DType::F16, form, sizes, &device, Precision::Input)();
                report.compare(format!("{sizes:?}, {form:?}"), "f16", &got, &want, |_| Tolerance::Rms(0.002));
            }
        }
    }
}

/// The copies are padded, so any width is taken.
#[test]
#[ignore = "needs an adapter with cooperative matrices for bf16"]
fn rounded_products_match_the_cpu() {
    let mut report = Report::needing(&["wgpu"]);
    let [some, all] = [[true, false, true], [true; 3]].map(Form::FrozenWeights);
    for device in adapters() {
        for sizes in [[2, 600, 263, 333], [1, 130, 7, 6], [2, 555, 136, 260]] {
            for form in [Form::Plain, Form::Transposed, Form::FrozenInput, some, all] {
                let want = prepare_in(DType::F32, form, sizes, &Device::flex(), Precision::Input)();
                let got = prepare_in(DType::F32, form, sizes, &device, Precision::Bf16)();
                report.compare(format!("{sizes:?}, {form:?}"), "bf16", &got, &want, |_| Tolerance::Rms(0.01));
            }
        }
    }
}

/// A product with the identity shows the rounding alone, at sizes that f16 could not hold too.
#[test]
#[ignore = "needs an adapter with cooperative matrices for bf16"]
fn operands_are_rounded_to_the_nearest_bf16() {
    for device in adapters() {
        assert!(has_bf16(&device));
        for scale in [1.0, 1e30, 1e-30] {
            let values = Random::new(1).normal(&[1, 40, 20]).map(|value| value * scale).rounded(DType::F32);
            let x = values.to_tensor::<3>(&device, DType::F32);
            let pass = Setup::new("test", 20, device.clone()).with_precision(Precision::Bf16).begin(&x, None);
            let y = pass.unwrap().product(x, Tensor::eye(20, &device)).unwrap();
            assert_eq!(Array::from_tensor(y), values.rounded(DType::BF16), "at {scale}");
        }
    }
}

/// Two chunks of tokens, and a vocabulary that needs padding.
#[test]
#[ignore = "needs an adapter with cooperative matrices for bf16"]
fn a_rounded_head_matches_the_cpu() {
    let run = |device: &Device, precision| -> Arrays {
        let ([tokens, width, vocabulary], device) = ([4200, 24, 203], device.clone().autodiff());
        let mut random = Random::new(2);
        let x = random.normal(&[1, tokens, width]).to_tensor::<3>(&device, DType::F32).require_grad();
        let head = random.normal(&[width, vocabulary]).map(|value| value / 5.0);
        let head = head.to_tensor::<2>(&device, DType::F32).require_grad();
        let targets = Tensor::<1, Int>::arange(0..tokens as i64, &device).remainder_scalar(vocabulary as i64);
        let cross_entropy = CrossEntropy::new().with_precision(precision);
        let loss = cross_entropy.mean_of_head(x.clone(), head.clone(), targets.unsqueeze()).unwrap();
        let gradients = loss.backward();
        let arrays = [
            Array::from_tensor(loss),
            Array::from_tensor(x.grad(&gradients).unwrap()),
            Array::from_tensor(head.grad(&gradients).unwrap()),
        ];
        ["loss", "grad.x", "grad.head"].map(String::from).into_iter().zip(arrays).collect()
    };
    let (mut report, want) = (Report::needing(&["wgpu"]), run(&Device::flex(), Precision::Input));
    for device in adapters() {
        let got = run(&device, Precision::Bf16);
        assert_ne!(got, run(&device, Precision::Input), "the precision must reach the products");
        report.compare("the head", "bf16", &got, &want, |_| Tolerance::Rms(0.01));
    }
}
