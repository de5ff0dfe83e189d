use burn::{
    module::{Module, Param},
    tensor::{DType, Tensor},
};

use super::{
    Precision,
    init::{Fill, Init},
    multipliers::times,
    pass::Pass,
};
use crate::{
    Error,
    ops::{Formula, Value},
};

/// An RMS norm or, with a bias, a layer norm, of each group of channels.
///
/// Burn's norms narrow f64 and do not widen bf16. This one computes in the pass's wide dtype.
#[derive(Module, Debug)]
pub struct Norm {
    /// `[channels]`, or `[group_size]` if the groups share it.
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    group_size: usize,
    epsilon: f64,
}

impl Norm {
    pub(crate) fn dtype(&self) -> burn::tensor::DType {
        self.weight.dtype()
    }

    /// An RMS norm, whose weight starts at 1. `channels` is the weight's length: that of the input, or
    /// `group_size` for one weight that the groups share.
    pub fn rms(init: &mut Init, channels: usize, group_size: usize, epsilon: f64) -> Self {
        Self { weight: init.tensor([channels], Fill::Constant(1.0)), bias: None, group_size, epsilon }
    }

    /// A layer norm, whose weight starts at `weight` and whose bias at 0. The sizes are as for [`rms`](Self::rms).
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
        self.of_centred(formula, self.centred(x))
    }

    fn mean<'f>(&self, x: Value<'f>) -> Value<'f> {
        x.sum() * (self.group_size as f64).recip()
    }

    /// All that the norm's backward reads of `x`.
    fn centred<'f>(&self, x: Value<'f>) -> Value<'f> {
        if self.bias.is_some() { x - self.mean(x) } else { x }
    }

    fn of_centred<'f>(&self, formula: &'f Formula, x: Value<'f>) -> Value<'f> {
        if formula.group() != self.group_size {
            formula.refuse(
                "group",
                format!("is {}", formula.group()),
                format!("{}, as the norm has", self.group_size),
            );
        }
        if !(self.epsilon > 0.0 && self.epsilon.is_finite()) {
            formula.refuse("epsilon", format!("is {}", self.epsilon), "to be positive and finite");
        }
        let scaled =
            x * (self.mean(x.square()) + self.epsilon).inverse_root() * formula.weights(self.weight.val());
        self.bias.iter().fold(scaled, |scaled, bias| scaled + formula.weights(bias.val()))
    }

    /// The norm of `[batch, time, channels]` as a kernel of its own. The result has the wide dtype.
    pub fn forward(&self, pass: &Pass, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        Ok(self.after_adding(pass, x, None, Precision::Input)?.1)
    }

    /// Returns `normal`, which must be the norm of `x`. A GPU's backward computes it again in place of keeping it.
    pub fn recomputed(&self, pass: &Pass, x: &Tensor<3>, normal: Tensor<3>) -> Tensor<3> {
        let (norm, x, dtype) = (self.valid(), x.clone().without_autodiff(), normal.dtype());
        let [normal] = pass.recomputed([normal], move |pass| {
            let formula = norm.formula(pass);
            formula.run([norm.of(&formula, formula.tokens(x)).stored(dtype)])
        });
        normal
    }

    /// Adds a block's output to the residual stream and takes the norm, in one kernel. Returns the sum, and its norm for a reader of
    /// this precision.
    pub fn after_adding(
        &self,
        pass: &Pass,
        stream: Tensor<3>,
        addend: Option<Tensor<3>>,
        precision: Precision,
    ) -> Result<(Tensor<3>, Tensor<3>), Error> {
        add_to_stream(
            pass,
            stream,
            addend.map(|addend| (addend, 1.0)),
            Some((self, 1.0)),
            precision,
            Kept::Sum,
        )
    }
}

/// What the backward of a norm on the stream reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kept {
    Sum,
    /// For a reader in bf16, a copy in bf16, which takes half the memory. The norm's gradient is rounded as much.
    Rounded,
}

/// [`Norm::after_adding`], with a multiplier for the addend and one for the norm. Without a norm, the reader gets the sum.
pub(crate) fn add_to_stream(
    pass: &Pass,
    stream: Tensor<3>,
    addend: Option<(Tensor<3>, f64)>,
    norm: Option<(&Norm, f64)>,
    precision: Precision,
    kept: Kept,
) -> Result<(Tensor<3>, Tensor<3>), Error> {
    let is_narrow = precision == Precision::Bf16 && !precision.rounds_operands_on(&stream.device());
    let formula = norm.map_or_else(|| pass.formula(), |(norm, _)| norm.formula(pass));
    let has_backward = stream.is_tracked() || addend.iter().any(|(addend, _)| addend.is_tracked());
    let stream = formula.tokens(stream);
    let sum =
        addend.map_or(stream, |(addend, multiplier)| stream + times(formula.tokens(addend), multiplier));
    let centred = norm.map_or(sum, |(norm, _)| norm.centred(sum));
    let read = norm.map_or(sum, |(norm, multiplier)| times(norm.of_centred(&formula, centred), multiplier));
    let dtype = if is_narrow { DType::BF16 } else { pass.wide_dtype() };
    let (sum, read) = (sum.stored(pass.wide_dtype()), read.stored(dtype));
    if kept == Kept::Rounded && dtype == DType::BF16 && norm.is_some() && has_backward {
        let [sum, read, _] = formula.run([sum, read, centred.stored(dtype).kept()])?;
        return Ok((sum, read));
    }
    formula.run([sum.kept(), read]).map(Into::into)
}
