//! Products on Vulkan's cooperative matrices. Software Vulkan has them for f16, and only some GPUs for bf16.

use std::iter::zip;

use burn::tensor::{DType, Device, Int, Tensor};
use burn_recurrent::{
    blocks::{Precision, parts::Setup},
    device::has_bf16,
    train::CrossEntropy,
};

use super::{Form, prepare_in};
use crate::support::{Array, Arrays, Random, Report, Tolerance, backward, devices, in_fresh_process_with};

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

/// The copies are padded, so any width is taken. The last input gradient is summed in slices.
#[test]
fn rounded_products_match_the_cpu() {
    let mut report = Report::needing(&["wgpu"]);
    let [some, all] = [[true, false, true], [true; 3]].map(Form::FrozenWeights);
    for device in adapters() {
        for sizes in [[2, 600, 263, 333], [1, 130, 7, 6], [2, 555, 136, 260], [2, 35, 20, 8203]] {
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

/// `y`, and the gradients of `x` and the weight.
fn linear(device: &Device, [x, weight, y_grad]: [&Array; 3], is_transposed: bool) -> [Array; 3] {
    let tracked = device.clone().autodiff();
    let weight = match is_transposed {
        true => transposed(weight).to_tensor::<2>(&tracked, DType::F32).transpose().detach(),
        false => weight.to_tensor::<2>(&tracked, DType::F32),
    };
    let (x, weight) = (x.to_tensor::<2>(&tracked, DType::F32).require_grad(), weight.require_grad());
    let (setup, tokens) = (Setup::new("test", x.dims()[1], tracked), x.clone().unsqueeze::<3>());
    let pass = setup.with_precision(Precision::Bf16).begin(&tokens, None).unwrap();
    let y = pass.product(tokens, weight.clone()).unwrap().squeeze_dim::<2>(0);
    let gradients = backward(vec![(y.clone().into_dispatch(), y_grad.upload(device, DType::F32))]);
    [y, x.grad(&gradients).unwrap(), weight.grad(&gradients).unwrap()].map(Array::from_tensor)
}

fn transposed(matrix: &Array) -> Array {
    Array::from_fn(&[matrix.shape[1], matrix.shape[0]], |at| matrix.at(&[at[1], at[0]]))
}

/// Checks each sum of `left right` against the bound in `docs/portable.md`. One with a NaN among its terms must be NaN.
fn check_sums(got: &Array, left: &Array, right: &Array) -> Result<(), String> {
    for (flat, &got) in got.values.iter().enumerate() {
        let (row, column) = (flat / right.shape[1], flat % right.shape[1]);
        let [a, b] =
            [left.slice(0, row..row + 1), right.slice(1, column..column + 1)].map(|line| line.values);
        let error_of = |line: &[f64]| {
            let largest = line.iter().fold(0.0, |largest, value| value.abs().max(largest));
            move |value: f64| (value.abs() * 2f64.powi(-10)).max(largest * 2f64.powi(-28))
        };
        let (a_error, b_error) = (error_of(&a), error_of(&b));
        let want: f64 = zip(&a, &b).map(|(a, b)| a * b).sum();
        let bound: f64 =
            zip(a.clone(), b.clone()).map(|(a, b)| a_error(a) * b.abs() + a.abs() * b_error(b)).sum();
        if !((got - want).abs() <= bound || want.is_nan() && got.is_nan()) {
            return Err(format!("[{row}, {column}] is {got:e}, not {want:e} ± {bound:e}"));
        }
    }
    Ok(())
}

/// f16 alone reaches from 6e-8 to 65,504, and one factor for a whole tensor would lose its small tokens or channels.
#[test]
fn operands_in_f16_may_have_any_size() {
    let test = concat!(module_path!(), "::operands_in_f16_may_have_any_size");
    in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", "vulkan-f16")], || {
        fn spread(index: usize) -> f64 {
            10f64.powi(index as i32 % 7 * 5 - 15)
        }
        /// Of `x`, the weight and the gradient of `y`, by row and column.
        type Factors = [fn(&[usize]) -> f64; 3];
        let cases: [(&str, Factors); 6] = [
            ("tokens of all sizes", [|at| spread(at[0]), |_| 1.0, |at| spread(at[0] + 3)]),
            ("channels of all sizes", [|at| spread(at[1]), |at| spread(at[1] + 1), |at| spread(at[1] + 2)]),
            ("a huge input", [|_| 1e37, |_| 1e-30, |_| 1e-3]),
            ("a tiny input", [|_| 1e-33, |_| 1e35, |_| 10.0]),
            ("lines of zeros", [|at| (at[0] % 2) as f64, |at| (at[1] % 2) as f64, |at| (at[1] % 3) as f64]),
            ("a NaN", [|at| if at == [5, 3] { f64::NAN } else { 1e6 }, |_| 1.0, |_| 1e-9]),
        ];
        let mut report = Report::needing(&["wgpu"]);
        for device in adapters() {
            for ([tokens, inputs, outputs], is_transposed) in [([70, 140, 36], false), ([1100, 7, 13], true)]
            {
                for (name, factors) in cases {
                    let shapes = [[tokens, inputs], [inputs, outputs], [tokens, outputs]];
                    let [x, weight, y_grad] = [0, 1, 2].map(|index| {
                        let sizes = Array::from_fn(&shapes[index], factors[index]);
                        let draws = Random::new(index as u64).normal(&shapes[index]);
                        draws.zip(&sizes, |draw, size| draw * size).rounded(DType::F32)
                    });
                    let [y, x_grad, weight_grad] = linear(&device, [&x, &weight, &y_grad], is_transposed);
                    let case = format!("{name}, in {tokens} tokens");
                    report.verify(&case, "y", || check_sums(&y, &x, &weight));
                    report.verify(&case, "grad.x", || check_sums(&x_grad, &y_grad, &transposed(&weight)));
                    report
                        .verify(&case, "grad.weight", || check_sums(&weight_grad, &transposed(&x), &y_grad));
                }
            }
        }
        String::new()
    });
}

/// Two chunks of tokens, and a vocabulary that needs padding.
#[test]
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
