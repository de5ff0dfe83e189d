//! Finite differences pass no wrong gradient and fail no right one, whatever a user's block holds.

use burn::{
    module::{Module, Param},
    nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, RmsNorm, RmsNormConfig},
    tensor::{
        DType, Device, Distribution, Tensor,
        activation::{relu, softmax},
    },
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Block, State},
    check::{GradientCheck, Report},
};

use super::{WIDTH, input, mamba2, users_blocks::Pair};
use crate::support::{Array, Random};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layer {
    Tanh,
    Relu,
    /// It computes in f32, whatever its input.
    RmsNorm,
    Dropout,
    BatchNorm,
    /// Shifting every logit changes nothing, so the true gradient of `gain` is zero.
    Softmax,
    /// `gain` moves the output by a hundredth of its size.
    WeakGain,
    /// Too little for f32 to see.
    FaintGain,
    TinyOutput,
    Bf16,
    Noise,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// The gradients of `gain` and of the matrix are a fifth too large.
    TooLarge,
    /// That of one element of the matrix is missing.
    OneElement,
    /// That of `gain` is.
    Missing,
}

/// `y = layer(linear(x), gain)`
#[derive(Module, Debug)]
struct Tokenwise {
    linear: Linear,
    gain: Param<Tensor<3>>,
    rms_norm: Option<RmsNorm>,
    batch_norm: Option<BatchNorm>,
    dropout: Dropout,
    #[module(skip)]
    layer: Layer,
    #[module(skip)]
    fault: Fault,
}

impl Tokenwise {
    fn new(layer: Layer, fault: Fault) -> Self {
        let device = Device::flex().autodiff();
        let weight = Random::new(3).normal(&[WIDTH, WIDTH]).map(|x| 0.3 * x).to_tensor(&device, DType::F32);
        Self {
            linear: Linear { weight: Param::from_tensor(weight), bias: None },
            gain: Param::from_tensor(Tensor::ones([1, 1, 1], &device)),
            rms_norm: (layer == Layer::RmsNorm).then(|| RmsNormConfig::new(WIDTH).init(&device)),
            batch_norm: (layer == Layer::BatchNorm).then(|| BatchNormConfig::new(WIDTH).init(&device)),
            dropout: DropoutConfig::new(if layer == Layer::Dropout { 0.3 } else { 0.0 }).init(),
            layer,
            fault,
        }
    }

    fn check(&self, dtype: DType, seed: u64) -> Report {
        let x = input([2, 5], &Device::flex()).cast(dtype);
        GradientCheck::new().with_seed(seed).finite_differences(self, x).unwrap()
    }
}

/// The same values, with the gradient multiplied by `factors`.
fn with_gradient_times<const D: usize>(x: Tensor<D>, factors: Tensor<D>) -> Tensor<D> {
    let constant = x.clone().without_autodiff().autodiff();
    constant.clone() + (x - constant) * factors
}

impl Block for Tokenwise {
    fn try_forward(
        &self,
        x: Tensor<3>,
        _: Option<&Documents>,
        _: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (weight, gain) = (self.linear.weight.val(), self.gain.val());
        let (of_weight, of_gain) = match (self.fault, weight.ones_like(), gain.ones_like()) {
            (Fault::None, weight, gain) => (weight, gain),
            (Fault::TooLarge, weight, gain) => (weight * 1.2, gain * 1.2),
            (Fault::OneElement, weight, gain) => (weight.slice_fill([2..3, 5..6], 0.0), gain),
            (Fault::Missing, weight, gain) => (weight, gain * 0.0),
        };
        let (weight, gain) = (with_gradient_times(weight, of_weight), with_gradient_times(gain, of_gain));
        let (dtype, hidden) = (x.dtype(), self.dropout.forward(x.matmul(weight.unsqueeze())));
        let y = match self.layer {
            Layer::Tanh | Layer::Dropout => (hidden * gain).tanh(),
            Layer::Relu => relu(hidden + gain * 0.1),
            Layer::RmsNorm => self.rms_norm.as_ref().unwrap().forward(hidden + gain),
            Layer::BatchNorm => {
                self.batch_norm.as_ref().unwrap().forward((hidden * gain).swap_dims(1, 2)).swap_dims(1, 2)
            }
            Layer::Softmax => softmax(hidden + gain, 2),
            Layer::WeakGain => hidden.clone() + hidden.sin() * gain * 1e-2,
            Layer::FaintGain => hidden.clone() + hidden.sin() * gain * 1e-9,
            Layer::TinyOutput => (hidden * gain).tanh() * 1e-9,
            Layer::Bf16 => (hidden * gain).cast(DType::BF16).cast(dtype),
            Layer::Noise => hidden.random_like(Distribution::Default) * hidden * gain,
        };
        Ok((y, State::default()))
    }

    fn into_reference(self) -> Option<Self> {
        Some(Self { fault: Fault::None, ..self })
    }
}

const JUDGED: [Layer; 7] = [
    Layer::Tanh,
    Layer::Relu,
    Layer::RmsNorm,
    Layer::Dropout,
    Layer::BatchNorm,
    Layer::WeakGain,
    Layer::TinyOutput,
];

#[test]
fn a_right_block_passes_whatever_layers_it_holds() {
    for (layer, dtype) in JUDGED
        .into_iter()
        .chain([Layer::Softmax])
        .flat_map(|layer| [(layer, DType::F64), (layer, DType::F32)])
    {
        let block = Tokenwise::new(layer, Fault::None);
        for seed in 0..10 {
            let report = block.check(dtype, seed);
            assert!(report.passed(), "{layer:?} in {dtype:?} with seed {seed}: {report}");
        }
    }
}

#[test]
fn a_recurrent_block_passes_behind_an_rms_norm_or_dropout() {
    for layer in [Layer::RmsNorm, Layer::Dropout] {
        let block = Pair { first: Tokenwise::new(layer, Fault::None), second: mamba2(&Device::flex()) };
        let (check, x) = (GradientCheck::new(), input([2, 5], &Device::flex()).cast(DType::F64));
        let report = check.finite_differences(&block, x.clone()).unwrap();
        assert!(report.passed(), "{layer:?}: {report}");
        let report = check.against_reference(&block.first, x).unwrap();
        assert!(report.passed(), "{layer:?}: {report}");
    }
}

#[test]
fn a_gradient_that_is_a_fifth_too_large_never_passes_in_f32() {
    let block = Tokenwise::new(Layer::Tanh, Fault::TooLarge);
    for seed in 0..100 {
        let report = block.check(DType::F32, seed);
        assert!(report.failures().eq(["grad.linear.weight", "grad.gain"]), "seed {seed}: {report}");
    }
}

#[test]
fn each_fault_is_named_whatever_layers_the_block_holds() {
    for (layer, dtype) in JUDGED.into_iter().flat_map(|layer| [(layer, DType::F64), (layer, DType::F32)]) {
        for (fault, wrong) in [
            (Fault::TooLarge, &["grad.linear.weight", "grad.gain"][..]),
            (Fault::OneElement, &["grad.linear.weight"]),
            (Fault::Missing, &["grad.gain"]),
        ] {
            let (block, x) = (Tokenwise::new(layer, fault), input([2, 5], &Device::flex()).cast(dtype));
            for report in [block.check(dtype, 0), GradientCheck::new().against_reference(&block, x).unwrap()]
            {
                assert_eq!(
                    Vec::from_iter(report.failures()),
                    wrong,
                    "{fault:?}, {layer:?}, {dtype:?}: {report}"
                );
            }
        }
    }
}

#[test]
fn what_rounding_hides_is_neither_passed_nor_failed() {
    for fault in [Fault::None, Fault::TooLarge] {
        let report = Tokenwise::new(Layer::FaintGain, fault).check(DType::F32, 0);
        assert!(!report.passed() && report.unjudged().eq(["grad.gain"]), "{report}");
        assert!(report.to_string().contains("1 cannot be judged: the block's rounding"), "{report}");
        let report = Tokenwise::new(Layer::FaintGain, fault).check(DType::F64, 0);
        assert_eq!(report.passed(), fault == Fault::None, "{report}");
    }
    for (dtype, seed) in (0..5).flat_map(|seed| [(DType::F64, seed), (DType::F32, seed)]) {
        let report = Tokenwise::new(Layer::Bf16, Fault::None).check(dtype, seed);
        assert_eq!(report.failures().count(), 0, "{dtype:?} with seed {seed}: {report}");
        assert!(!Tokenwise::new(Layer::Bf16, Fault::TooLarge).check(dtype, seed).passed());
    }
}

#[test]
fn a_block_that_draws_random_numbers_is_refused() {
    let (block, x) = (Tokenwise::new(Layer::Noise, Fault::None), input([2, 5], &Device::flex()));
    let check = GradientCheck::new();
    for result in [check.finite_differences(&block, x.clone()), check.against_reference(&block, x)] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("gives two outputs for one input"), "{error}");
    }
}

#[test]
fn running_statistics_are_left_as_they_were() {
    let block = Tokenwise::new(Layer::BatchNorm, Fault::None);
    assert!(block.check(DType::F64, 0).passed());
    let variance = block.batch_norm.unwrap().running_var.value_sync();
    assert_eq!((variance.dtype(), Array::from_tensor(variance)), (DType::F32, Array::full(&[WIDTH], 1.0)));
}
