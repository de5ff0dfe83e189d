//! The public gradient checker passes what is right, and names what is wrong.

use burn::{
    module::{Module, Param},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{Block, State},
    check::GradientCheck,
};

use super::{WIDTH, for_each_block, input, mamba2};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// The weight's gradient is a fifth too small.
    Weight,
    /// No gradient reaches the start state.
    State,
    /// The output is 1% too large, and the backward follows it.
    Forward,
    NotANumber,
    NoReference,
}

/// `y = scale (state + running sum of tanh(weight x))`
#[derive(Module, Debug)]
struct RunningSum {
    weight: Param<Tensor<1>>,
    scale: Param<Tensor<1>>,
    #[module(skip)]
    fault: Fault,
}

impl RunningSum {
    fn new(fault: Fault) -> Self {
        let full = |value| Param::from_tensor(Tensor::full([WIDTH], value, &Device::flex()));
        Self { weight: full(0.5), scale: full(0.0), fault }
    }
}

impl Block for RunningSum {
    fn try_forward(
        &self,
        x: Tensor<3>,
        _: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (mut weight, mut start) = (self.weight.val(), state.and_then(|state| state.hidden().cloned()));
        let mut scale = self.scale.val();
        match self.fault {
            Fault::None | Fault::NoReference => {}
            Fault::Weight => weight = weight.clone() * 0.8 + weight.without_autodiff().autodiff() * 0.2,
            Fault::State => start = start.map(|start| start.without_autodiff().autodiff()),
            Fault::Forward => scale = scale * 1.01,
            Fault::NotANumber => scale = scale * f64::NAN,
        }
        let sums = start.into_iter().fold((x * weight.unsqueeze()).tanh().cumsum(1), Tensor::add);
        let last = sums.clone().narrow(1, sums.dims()[1] - 1, 1);
        Ok((sums * scale.unsqueeze(), State::default().with_hidden(last)))
    }

    fn into_reference(self) -> Option<Self> {
        (self.fault != Fault::NoReference).then_some(Self { fault: Fault::None, ..self })
    }
}

#[test]
fn every_block_passes() {
    fn check<B: Block>(block: B) {
        let check = GradientCheck::new().with_documents(Documents::from_padded_lengths(&[3, 5], 5).unwrap());
        for dtype in [DType::F64, DType::F32] {
            let x = input([2, 5], &Device::flex()).cast(dtype);
            for report in [check.finite_differences(&block, x.clone()), check.against_reference(&block, x)] {
                let report = report.unwrap();
                assert!(report.passed(), "{} in {dtype:?}: {report}", std::any::type_name::<B>());
            }
        }
    }
    for_each_block!(&Device::flex(), check);
}

#[test]
fn nan_in_the_padding_fails_no_block() {
    let check = GradientCheck::new().with_documents(Documents::from_padded_lengths(&[3, 5], 5).unwrap());
    let (block, x) = (mamba2(&Device::flex()), input([2, 5], &Device::flex()));
    let x = x.slice_fill([0..1, 3..5, 0..WIDTH], f32::NAN).cast(DType::F64);
    for report in [check.finite_differences(&block, x.clone()), check.against_reference(&block, x)] {
        let report = report.unwrap();
        assert!(report.passed(), "{report}");
    }
}

#[test]
fn a_wrong_gradient_is_named() {
    for dtype in [DType::F64, DType::F32] {
        let (check, x) = (GradientCheck::new(), input([2, 5], &Device::flex()).cast(dtype));
        for (fault, wrong) in [
            (Fault::None, &[][..]),
            (Fault::Weight, &["grad.weight"]),
            (Fault::State, &["grad.state.hidden"]),
        ] {
            let block = RunningSum::new(fault);
            for report in
                [check.finite_differences(&block, x.clone()), check.against_reference(&block, x.clone())]
            {
                let report = report.unwrap();
                assert_eq!(Vec::from_iter(report.failures()), wrong, "{fault:?} in {dtype:?}: {report}");
            }
        }
    }
}

#[test]
fn only_the_reference_shows_a_wrong_forward() {
    let (check, x) = (GradientCheck::new(), input([2, 5], &Device::flex()));
    let block = RunningSum::new(Fault::Forward);
    assert!(check.finite_differences(&block, x.clone()).unwrap().passed());
    let report = check.against_reference(&block, x.clone()).unwrap();
    assert!(report.to_string().contains("FAIL   1.00e-2  fresh.y"), "{report}");
    assert!(check.with_tolerance(0.02).against_reference(&block, x).unwrap().passed());
}

#[test]
fn a_nan_fails_and_bad_settings_are_refused() {
    let (check, x) = (GradientCheck::new(), input([2, 5], &Device::flex()));
    let block = RunningSum::new(Fault::NotANumber);
    assert!(!check.finite_differences(&block, x.clone()).unwrap().passed());
    assert!(!check.against_reference(&block, x.clone()).unwrap().passed());
    for (result, message) in [
        (check.finite_differences(&block, x.clone().cast(DType::BF16)), "`x` is bf16, but needs f64 or f32"),
        (check.against_reference(&RunningSum::new(Fault::NoReference), x.clone()), "has no reference"),
        (check.with_tolerance(f64::NAN).against_reference(&block, x), "`tolerance` is NaN"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
