//! The blocks' matrix products, through the block that is little else.

use std::hash::{DefaultHasher, Hasher};

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    blocks::{GatedMlpConfig, Precision},
    device::has_bf16,
};

use crate::support::{
    Array, Arrays, GPUS, Logs, Random, Report, Tolerance, backward, devices, in_fresh_process,
    in_fresh_process_with,
};

#[cfg(feature = "vulkan")]
mod cooperative;

const NAMES: [&str; 5] = ["y", "grad.x", "grad.gate", "grad.up", "grad.down"];

/// `[batch, time, width, hidden width]`
type Sizes = [usize; 4];

/// How a block's tensors differ from the usual.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    /// The weights lie column by column, as a tied head's does.
    Transposed,
    /// Of the two weights that share the input, and of the last.
    FrozenWeights([bool; 3]),
    FrozenInput,
}

/// Gives a block random weights that every dtype holds exactly, and keeps them.
struct Weights {
    random: Random,
    form: Form,
    leaves: Vec<Tensor<2>>,
}

impl ModuleMapper for Weights {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let scale = (old.dims()[0] as f64).sqrt();
            let (is_transposed, mut dims) = (self.form == Form::Transposed, old.dims());
            if is_transposed {
                dims.reverse();
            }
            let values = self.random.normal(&dims).map(|value| value / scale).rounded(DType::BF16);
            let values = values.to_tensor::<D>(&old.device(), DType::F32);
            let is_frozen = matches!(self.form, Form::FrozenWeights(frozen) if frozen[self.leaves.len()]);
            let leaf =
                if is_transposed { values.transpose() } else { values }.detach().set_require_grad(!is_frozen);
            self.leaves.push(Tensor::from_dispatch(leaf.clone().into_dispatch()));
            leaf
        })
    }
}

/// Draws a block and its inputs, and returns a function that runs them forward and backward.
fn prepare(sizes: Sizes, device: &Device, precision: Precision) -> impl Fn() -> Arrays {
    prepare_in(DType::F32, Form::Plain, sizes, device, precision)
}

/// `dtype` is the input's.
fn prepare_in(
    dtype: DType,
    form: Form,
    [batch, time, width, hidden]: Sizes,
    device: &Device,
    precision: Precision,
) -> impl Fn() -> Arrays {
    let tracked = device.clone().autodiff();
    let config = GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).with_precision(precision);
    let mut weights = Weights { random: Random::new(7), form, leaves: Vec::new() };
    let block = config.init(&tracked).map(&mut weights);
    let mut draw = |device| {
        weights.random.normal(&[batch, time, width]).rounded(DType::BF16).to_tensor::<3>(device, dtype)
    };
    let (x, cotangent) = (draw(&tracked).set_require_grad(form != Form::FrozenInput), draw(device));

    move || {
        let y = block.forward(x.clone());
        let gradients = backward(vec![(y.clone().into_dispatch(), cotangent.clone().into_dispatch())]);
        let weight_grads = weights.leaves.iter().map(|leaf| leaf.grad(&gradients).map(Array::from_tensor));
        let arrays = [Some(y), x.grad(&gradients)].map(|tensor| tensor.map(Array::from_tensor));
        let named = NAMES.map(String::from).into_iter().zip(arrays.into_iter().chain(weight_grads));
        let present: Arrays = named.filter_map(|(name, array)| Some((name, array?))).collect();
        let frozen = match form {
            Form::FrozenWeights(frozen) => frozen.iter().filter(|&&is_frozen| is_frozen).count(),
            _ => usize::from(form == Form::FrozenInput),
        };
        assert_eq!(present.len(), 5 - frozen, "every tensor that is not frozen has a gradient");
        present
    }
}

/// What [`prepare_in`] computes, by Burn's own products in f64.
fn by_burn(form: Form, [batch, time, width, hidden]: Sizes) -> Arrays {
    let device = Device::flex().autodiff();
    let mut weights = Weights { random: Random::new(7), form, leaves: Vec::new() };
    GatedMlpConfig::new(width).with_hidden_width(Some(hidden)).init(&device).map(&mut weights);
    let [gate, up, down] = [0, 1, 2].map(|index| weights.leaves[index].clone().cast(DType::F64).unsqueeze());
    let mut draw = || weights.random.normal(&[batch, time, width]).rounded(DType::BF16);
    let [x, cotangent] = [draw(), draw()].map(|values| values.to_tensor::<3>(&device, DType::F64));
    let x = x.require_grad();
    let y = (burn::tensor::activation::silu(x.clone().matmul(gate)) * x.clone().matmul(up)).matmul(down);
    let gradients = (y.clone() * cotangent).sum().backward();
    let weight_grads = weights.leaves.iter().map(|leaf| Array::from_tensor(leaf.grad(&gradients).unwrap()));
    let arrays = [y, x.grad(&gradients).unwrap()].map(Array::from_tensor).into_iter().chain(weight_grads);
    NAMES.map(String::from).into_iter().zip(arrays).collect()
}

/// bf16 where the device has it, and f32 everywhere.
fn precisions(device: &Device) -> Vec<Precision> {
    if has_bf16(device) { vec![Precision::Input, Precision::Bf16] } else { vec![Precision::Input] }
}

/// Few rows and many, with one tile and several along each side, and ragged edges.
#[test]
fn the_cpus_products_match_burns_on_any_number_of_threads() {
    let mut report = Report::default();
    for sizes in [[1, 1, 1, 1], [1, 1, 70, 2100], [3, 1, 1100, 64], [1, 9, 1, 24], [2, 263, 261, 199]] {
        for form in [Form::Plain, Form::Transposed] {
            let run = |threads| {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                pool.install(|| prepare_in(DType::F32, form, sizes, &Device::flex(), Precision::Input)())
            };
            let (case, alone) = (format!("{sizes:?}, {form:?}"), run(1));
            report.compare(&case, "the CPU", &alone, &by_burn(form, sizes), |_| Tolerance::OfLargest(1e-5));
            report.compare(&case, "5 threads", &run(5), &alone, |_| Tolerance::Identical);
        }
    }
}

#[test]
fn on_the_cpu_a_row_has_the_same_bits_in_any_batch() {
    let device = Device::flex();
    let block = GatedMlpConfig::new(70).with_hidden_width(Some(1088)).init(&device);
    let x = Random::new(3).normal(&[20, 1, 70]).to_tensor::<3>(&device, DType::F32);
    let want = Array::from_tensor(block.forward(x.clone()));
    for rows in [1, 3, 8] {
        assert_eq!(Array::from_tensor(block.forward(x.clone().narrow(0, 0, rows))), want.slice(0, 0..rows));
    }
}

/// Sizes of one, odd sizes, several tiles, and weight gradients in 1, 3 and 4 pieces.
/// Each way in which widths are aligned compiles its own kernels, so all but two are multiples of 8.
#[test]
fn products_match_the_cpu() {
    let mut report = Report::default();
    for sizes in [[1, 1, 64, 64], [2, 50, 1, 24], [3, 343, 7, 392], [2, 512, 64, 128], [1, 521, 136, 72]] {
        let want = prepare(sizes, &Device::flex(), Precision::Input)();
        for (name, device) in devices() {
            for precision in precisions(&device) {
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

/// NVIDIA's cards give a unit twice the sums that other GPUs do.
#[test]
fn both_kinds_of_large_tiles_give_the_same_bits() {
    let test = concat!(module_path!(), "::both_kinds_of_large_tiles_give_the_same_bits");
    let checksum = |plan| {
        in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", plan)], || {
            let mut hasher = DefaultHasher::new();
            for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
                let sizes = [if name == "cuda" { 3 } else { 1 }, 2111, 132, 900];
                let results = prepare_in(DType::F32, Form::Plain, sizes, &device, Precision::Input)();
                results
                    .values()
                    .flat_map(|array| &array.values)
                    .for_each(|value| hasher.write_u64(value.to_bits()));
            }
            hasher.finish().to_string()
        })
    };
    let Some(narrow) = checksum("webgpu") else { return };
    assert_eq!(Some(narrow), checksum("nvidia"));
}

/// Sizes whose tiles of 128 × 128 fill a device: several bands, ragged edges, rows that are whole vectors and rows that
/// are not, and gradients whose last slice is short.
#[test]
fn products_in_large_tiles_match_the_cpu() {
    let mut report = Report::needing(GPUS);
    for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        // CUDA counts its processors, of which a large card has twice as many as wgpu assumes.
        let batch = if name == "cuda" { 3 } else { 1 };
        for (time, hidden, form) in
            [(2111, 900, Form::Plain), (2111, 901, Form::Transposed), (300, 8203, Form::Plain)]
        {
            let sizes = [batch, time, 132, hidden];
            let [got, want] = [&device, &Device::flex()]
                .map(|device| prepare_in(DType::F32, form, sizes, device, Precision::Input)());
            report.compare(format!("{sizes:?}, {form:?}"), name, &got, &want, |_| Tolerance::OfLargest(1e-5));
        }
    }
}

fn check_half_precision(dtypes: &[DType], forms: &[Form], all_sizes: &[Sizes]) {
    let mut report = Report::needing(&["cuda"]);
    for (name, device) in devices().into_iter().filter(|(name, _)| *name == "cuda") {
        for (&sizes, &form) in all_sizes.iter().flat_map(|sizes| forms.iter().map(move |form| (sizes, form)))
        {
            let want = prepare_in(DType::F32, form, sizes, &Device::flex(), Precision::Input)();
            for &dtype in dtypes {
                let got = prepare_in(dtype, form, sizes, &device, Precision::Input)();
                let (case, target) = (format!("{sizes:?}, {form:?}"), format!("{name} in {dtype:?}"));
                report.compare(case, target, &got, &want, |_| Tolerance::Rms(0.01));
            }
        }
    }
}

/// Hopper's own product: lone cubes and clusters, more tasks than either, several bands, and ragged edges.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn large_products_match_the_cpu() {
    let sizes = [[3, 3001, 120, 1000], [1, 300, 1032, 4104], [2, 2100, 264, 328]];
    check_half_precision(&[DType::BF16, DType::F16], &[Form::Plain], &sizes);
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn transposed_and_frozen_tensors() {
    let [some, all] = [[true, false, true], [true; 3]].map(Form::FrozenWeights);
    // The last is large enough for the activation to be an epilogue.
    let sizes = [[2, 600, 263, 333], [1, 130, 7, 6], [3, 1500, 71, 333]];
    check_half_precision(&[DType::BF16], &[Form::Transposed, Form::FrozenInput, some, all], &sizes);
}

/// The product of other cards, with each depth of its pipeline: lone steps, more tasks than SMs, and ragged edges.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs the cuda feature")]
fn products_without_wgmma_match_the_cpu() {
    let test = concat!(module_path!(), "::products_without_wgmma_match_the_cpu");
    for card in ["ada", "ampere"] {
        let answer = in_fresh_process_with(test, &[("BURN_RECURRENT_PLAN_AS", card)], || {
            let dtype = if std::env::var("BURN_RECURRENT_PLAN_AS").unwrap() == "ada" {
                DType::BF16
            } else {
                DType::F16
            };
            let sizes = [[1, 3, 8, 8], [3, 3001, 120, 1000], [1, 300, 1032, 2056], [2, 2100, 264, 328]];
            check_half_precision(&[dtype], &[Form::Plain], &sizes);
            String::new()
        });
        if answer.is_none() {
            return;
        }
    }
}

/// The weights' gradients are 32×16384×32 products, which are split over the tokens.
#[test]
fn long_products_repeat_bit_for_bit() {
    let mut report = Report::needing(GPUS);
    for (name, device) in devices().into_iter().filter(|(name, _)| *name != "cpu") {
        for precision in precisions(&device) {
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
