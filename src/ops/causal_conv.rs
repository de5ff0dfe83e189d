use burn::tensor::Tensor;
use kernels::conv::Problem;

use super::{
    Call,
    arguments::{Arguments, Checked},
    split_channels,
};
use crate::Error;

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

    /// [`run`](Self::run), with the output cut into consecutive parts of these widths, which must cover it.
    pub(crate) fn run_in_parts<const N: usize>(
        self,
        widths: [usize; N],
    ) -> Result<([Tensor<3>; N], Tensor<3>), Error> {
        #[cfg(feature = "gpu")]
        if let Some((kernel, results)) = self.kernel_in_parts(widths)? {
            let Checked { tensors, .. } = check(&self)?;
            let mut results = super::backend::apply_all(kernel, tensors, results).into_iter();
            let mut next =
                || Tensor::from_dispatch(results.next().expect("the parts and the state come back"));
            return Ok((widths.map(|_| next()), next()));
        }
        let (y, state) = self.run()?;
        Ok((split_channels(y, widths), state))
    }

    /// A GPU's kernel whose backward need not join the parts' gradients, and its results.
    #[cfg(feature = "gpu")]
    fn kernel_in_parts<const N: usize>(
        &self,
        widths: [usize; N],
    ) -> Result<Option<(super::backend::AnyKernel, Vec<kernels::common::Spec>)>, Error> {
        use burn::{backend::DispatchDevice, tensor::DType};
        use kernels::common::{Spec, split::with_channels};

        let CausalConv { inputs: CausalConvInputs { x, weight }, bias, .. } = &self.op;
        let device = x.device().without_autodiff();
        let dtypes =
            [Some(weight.dtype()), bias.as_ref().map(Tensor::dtype), self.state.as_ref().map(Tensor::dtype)];
        let is_wide = dtypes.into_iter().flatten().all(|dtype| dtype == DType::F32);
        let suits = is_wide && self.plan()?.path() == super::Path::Portable;
        let (DispatchDevice::Cube(device), true) = (device.as_dispatch(), suits) else { return Ok(None) };
        let problem = problem(self, &Arguments::new(OP, "x", x, self.documents.as_ref())?);
        let kernel =
            kernels::conv::portable::plan_in_parts(&problem, device, &super::split::ranges_of(widths));
        let parts = widths.map(|width| Spec::new(with_channels(x.shape(), width), x.dtype()));
        let results = parts.into_iter().chain([problem.state()]).collect();
        Ok(kernel.ok().map(|kernel| (super::backend::AnyKernel::Cube(kernel), results)))
    }
}

fn check(call: &Call<CausalConv, 3>) -> Result<Checked, Error> {
    let CausalConv { inputs: CausalConvInputs { x, weight }, bias, .. } = &call.op;
    let mut arguments = Arguments::new(OP, "x", x, call.documents.as_ref())?;
    let (channels, width) = (x.dims()[2], weight.dims()[1]);
    if !(2..=MAX_WIDTH).contains(&width) {
        return Err(Error::invalid(OP, "weight", format!("has width {width}"), format!("2 to {MAX_WIDTH}")));
    }
    arguments.activation("x", x, x.dims())?;
    arguments.wide("weight", Some(weight), &[channels, width])?;
    arguments.wide("bias", bias.as_ref(), &[channels])?;
    let problem = problem(call, &arguments);
    arguments.finish(problem, call.state.as_ref())
}

fn problem(call: &Call<CausalConv, 3>, arguments: &Arguments) -> Problem {
    let ([channels, width], silu) = (call.op.inputs.weight.dims(), call.op.silu);
    Problem { sequences: arguments.sequences(), channels, width, silu, dtype: arguments.dtype() }
}
