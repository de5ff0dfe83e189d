//! The blocks' matrix products, through the block that is little else.

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::blocks::{GatedMlpConfig, Precision};

use crate::support::{Array, Arrays, Logs, Random, Report, Tolerance, backward, devices, in_fresh_process};

/// `[batch, time, width, hidden width]`
type Sizes = [usize; 4];

/// Gives a block random weights that every dtype holds exactly, and keeps them.
struct Weights {
    random: Random,
    leaves: Vec<Tensor<2>>,
}

impl ModuleMapper for Weights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let scale = (old.dims()[0] as f64).sqrt();
            let values = self.random.normal(&old.dims()).map(|value| value / scale).rounded(DType::BF16);
            let leaf = values.to_tensor::<D>(&old.device(), DType::F32).require_grad();
            self.leaves.push(Tensor::from_dispatch(leaf.clone().into_dispatch()));
            leaf
        })
    }
}

/// Draws a block and its inputs, and returns a function that runs them forward and backward.
fn prepare(sizes: Sizes, device: &Device, precision: Precision) -> impl Fn() -> Arrays {
    prepare_in(DType::F32, sizes, device, precision)
}

/// `dtype` is the input's.
fn prepare_in(
    dtype: DType,
    [batch, time, width, hidden]: Sizes,
    device: &Device,
    precision: Precision,
) -> impl Fn() -> Arrays {
    let tracked = device.clone().autodiff();
    let config = GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).with_precision(precision);
    let mut weights = Weights { random: Random::new(7), leaves: Vec::new() };
    let block = config.init(&tracked).map(&mut weights);
    let mut draw = |device| {
        weights.random.normal(&[batch, time, width]).rounded(DType::BF16).to_tensor::<3>(device, dtype)
    };
    let (x, cotangent) = (draw(&tracked).require_grad(), draw(device));

    move || {
        let y = block.forward(x.clone());
        let gradients = backward(vec![(y.clone().into_dispatch(), cotangent.clone().into_dispatch())]);
        let weight_grads =
            weights.leaves.iter().map(|leaf| Array::from_tensor(leaf.grad(&gradients).unwrap()));
        let arrays = [y, x.grad(&gradients).unwrap()].map(Array::from_tensor).into_iter().chain(weight_grads);
        ["y", "grad.x", "grad.gate", "grad.up", "grad.down"]
            .map(String::from)
            .into_iter()
            .zip(arrays)
            .collect()
    }
}

/// bf16 where the device has it, and f32 everywhere.
fn precisions(device_name: &str) -> Vec<Precision> {
    if device_name == "wgpu" { vec![Precision::Input] } else { vec![Precision::Input, Precision::Bf16] }
}

/// Sizes of one, odd sizes, several tiles, and weight gradients in 1, 3 and 4 pieces.
/// Each way in which widths are aligned compiles its own kernels, so all but two are multiples of 8.
#[test]
fn products_match_the_cpu() {
    let mut report = Report::default();
    for sizes in [[1, 1, 64, 64], [2, 50, 1, 24], [3, 343, 7, 392], [2, 512, 64, 128], [1, 521, 136, 72]] {
        let want = prepare(sizes, &Device::flex(), Precision::Input)();
        for (name, device) in devices() {
            for precision in precisions(name) {
                // TF32 would be off by about 5e-4. In bf16 a result has been rounded up to ten times,
                // each by 2e-3 of itself.
                let tolerance = match precision {
                    Precision::Input if name == "cpu" => continue,
                    Precision::Input => Tolerance::OfLargest(1e-5),
                    _ => Tolerance::Rms(0.01),
                };
                let (case, target) = (format!("{sizes:?}"), format!("{name} in {precision:?}"));
                report.compare(case, target, &prepare(sizes, &device, precision)(), &want, |_| tolerance);
            }
        }
    }
}

/// Hopper's own product: each width of task, more tasks than cubes, several bands, and ragged edges.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn large_products_match_the_cpu() {
    let mut report = Report::default();
    for (name, device) in devices().into_iter().filter(|(name, _)| *name == "cuda") {
        for sizes in [[3, 3001, 120, 1000], [1, 300, 1032, 4104]] {
            let want = prepare(sizes, &Device::flex(), Precision::Input)();
            for dtype in [DType::BF16, DType::F16] {
                let got = prepare_in(dtype, sizes, &device, Precision::Input)();
                report.compare(format!("{sizes:?}"), format!("{name} in {dtype:?}"), &got, &want, |_| {
                    Tolerance::Rms(0.01)
                });
            }
        }
    }
}

/// The weights' gradients are 32×16384×32 products, which are split over the tokens.
#[test]
fn long_products_repeat_bit_for_bit() {
    let mut report = Report::default();
    for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        for precision in precisions(name) {
            let once = prepare([4, 4096, 32, 32], &device, precision);
            let (first, target) = (once(), format!("{name} in {precision:?}"));
            for repeat in 1..5 {
                report.compare(format_args!("repeat {repeat}"), &target, &once(), &first, |_| {
                    Tolerance::Identical
                });
            }
        }
    }
}

/// Leaving the tensor cores is a warning, which is given once.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn aligned_products_stay_on_the_tensor_cores() {
    in_fresh_process(concat!(module_path!(), "::aligned_products_stay_on_the_tensor_cores"), || {
        let logs = Logs::capture();
        for (_, device) in devices().into_iter().filter(|(name, _)| *name == "cuda") {
            prepare([2, 512, 128, 128], &device, Precision::Bf16)();
            let warnings = logs.take_warnings();
            assert!(!warnings.iter().any(|warning| warning.contains("matrix product")), "{warnings:?}");
        }
        String::new()
    });
}
