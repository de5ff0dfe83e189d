use burn::{
    module::{Module, Param},
    tensor::{DType, Tensor},
};

use super::{
    Precision,
    init::{Fill, Init},
    pass::Pass,
};
use crate::ops::{Formula, Value};

/// An RMS norm or, with a bias, a layer norm, of each group of channels.
///
/// Burn's norms narrow f64 and do not widen bf16. This one computes in the pass's wide dtype.
#[derive(Module, Debug)]
pub(crate) struct Norm {
    /// `[channels]`, or `[group_size]` if the groups share it.
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    group_size: usize,
    epsilon: f64,
}

impl Norm {
    pub fn rms(init: &mut Init, channels: usize, group_size: usize, epsilon: f64) -> Self {
        Self { weight: init.tensor([channels], Fill::Constant(1.0)), bias: None, group_size, epsilon }
    }

    pub fn layer(init: &mut Init, channels: usize, group_size: usize, epsilon: f64, weight: f64) -> Self {
        let [weight, bias] = [weight, 0.0].map(|value| init.tensor([channels], Fill::Constant(value)));
        Self { weight, bias: Some(bias), group_size, epsilon }
    }

    /// Starts a formula whose sums cover this norm's groups.
    pub fn formula(&self, pass: &Pass) -> Formula {
        pass.formula().in_groups(self.group_size)
    }

    /// The norm of `x`, within a formula that [`formula`](Self::formula) started.
    pub fn of<'f>(&self, formula: &'f Formula, x: Value<'f>) -> Value<'f> {
        let mean = |x: Value<'f>| x.sum() * (self.group_size as f64).recip();
        let x = if self.bias.is_some() { x - mean(x) } else { x };
        let scaled =
            x * (mean(x.square()) + self.epsilon).inverse_root() * formula.weights(self.weight.val());
        self.bias.iter().fold(scaled, |scaled, bias| scaled + formula.weights(bias.val()))
    }

    /// The result has the wide dtype.
    pub fn forward(&self, pass: &Pass, x: Tensor<3>) -> Tensor<3> {
        self.after_adding(pass, x, None, Precision::Input).1
    }

    /// Has the backward compute `normal`, which is the norm of `x`, again.
    pub fn recomputed(&self, pass: &Pass, x: &Tensor<3>, normal: Tensor<3>) -> Tensor<3> {
        let (norm, x, dtype) = (self.valid(), x.clone().without_autodiff(), normal.dtype());
        let [normal] = pass.recomputed([normal], move |pass| {
            let formula = norm.formula(pass);
            formula.run([norm.of(&formula, formula.tokens(x)).stored(dtype)])
        });
        normal
    }

    /// Adds a block's output to the residual stream. Returns the sum, and its norm for a reader of
    /// this precision.
    pub fn after_adding(
        &self,
        pass: &Pass,
        stream: Tensor<3>,
        addend: Option<Tensor<3>>,
        precision: Precision,
    ) -> (Tensor<3>, Tensor<3>) {
        let formula = self.formula(pass);
        let sum = addend.into_iter().fold(formula.tokens(stream), |sum, addend| sum + formula.tokens(addend));
        let dtype = if precision == Precision::Bf16 { DType::BF16 } else { pass.wide_dtype };
        formula.run([sum.stored(pass.wide_dtype).kept(), self.of(&formula, sum).stored(dtype)]).into()
    }
}
