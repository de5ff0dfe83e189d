use burn::tensor::Tensor;

use super::{
    Call, HeadMapping,
    arguments::{Arguments, Checked},
};
use crate::{
    Error,
    kernels::{Operation, Problem},
};

const OP: &str = "causal_conv";
/// The kernels keep a window in registers.
pub(crate) const MAX_WIDTH: usize = 16;

/// The tensors that [`causal_conv`] needs.
#[derive(Clone, Debug)]
pub struct CausalConvInputs {
    /// The input: `[batch, time, channels]`.
    pub x: Tensor<3>,
    /// Each channel's taps, oldest first: `[channels, width]`, with a width from 2 to 16.
    pub weight: Tensor<2>,
}

/// Marks a [`Call`] of [`causal_conv`].
#[derive(Clone, Debug)]
pub struct CausalConv {
    inputs: CausalConvInputs,
    bias: Option<Tensor<1>>,
    silu: bool,
}

/// A short causal convolution of each channel by itself. Its state is the inputs that came before,
/// oldest first:
///
/// ```text
/// u = concat(state, x)
/// output[t] = activation(bias + Σ_j weight[j] u[t + j])
/// state = the last width − 1 rows of u
/// ```
///
/// # Shapes
///
/// - output: `[batch, time, channels]`
/// - state: `[sequences, width − 1, channels]`
pub fn causal_conv(inputs: CausalConvInputs) -> Call<CausalConv, 3> {
    Call::new(CausalConv { inputs, bias: None, silu: false }, check)
}

impl Call<CausalConv, 3> {
    /// Adds a `[channels]` bias.
    pub fn with_bias(mut self, bias: impl Into<Option<Tensor<1>>>) -> Self {
        self.op.bias = bias.into();
        self
    }

    /// Sets whether the activation is SiLU. There is none otherwise.
    pub fn with_silu(mut self, silu: bool) -> Self {
        self.op.silu = silu;
        self
    }
}

fn check(call: &Call<CausalConv, 3>) -> Result<Checked, Error> {
    let CausalConv { inputs: CausalConvInputs { x, weight }, bias, silu } = &call.op;
    let mut arguments = Arguments::new(OP, "x", x, call.documents.as_ref())?;
    let (channels, width) = (x.dims()[2], weight.dims()[1]);
    if !(2..=MAX_WIDTH).contains(&width) {
        return Err(Error::invalid(OP, "weight", format!("has width {width}"), format!("2 to {MAX_WIDTH}")));
    }
    arguments.activation("x", x, x.dims())?;
    arguments.wide("weight", Some(weight), &[channels, width])?;
    arguments.wide("bias", bias.as_ref(), &[channels])?;
    let problem = Problem {
        operation: Operation::CausalConv { width, silu: *silu },
        sequences: arguments.sequences(),
        key_heads: 1,
        value_heads: 1,
        head_mapping: HeadMapping::Consecutive,
        key_size: 1,
        value_size: channels,
        dtype: arguments.dtype(),
    };
    arguments.finish(problem, call.state.as_ref())
}
