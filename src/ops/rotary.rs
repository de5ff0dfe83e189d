//! Rotations whose angles depend on the data, and vectors that several heads share. Errors name `context`.

use burn::{backend::DispatchDevice, tensor::Tensor};
use kernels::rotary::{self, Angles, Heads};

use super::{
    Sequences,
    backend::{AnyKernel, apply},
};
use crate::Error;

const NO_KERNEL: &str = "this build has no kernels for this backend and dtype";

/// The angles of each token and head, and those after each sequence. See [`Angles`].
pub(super) fn running_angles(
    context: &'static str,
    sequences: &Sequences,
    [rates, steps]: [Tensor<3>; 2],
    start: Option<Tensor<3>>,
) -> Result<(Tensor<4>, Tensor<3>), Error> {
    let (heads, turns, dtype) = (steps.dims()[2], rates.dims()[2], rates.dtype());
    let problem = Angles { sequences: sequences.clone(), heads, turns, dtype };
    let results = problem.results();
    let kernel = match rates.device().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => Ok(AnyKernel::Flex(rotary::cpu::angles(problem))),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device) => rotary::portable::angles(problem, device).map(AnyKernel::Cube),
        _ => Err(NO_KERNEL.to_owned()),
    };
    let inputs = [Some(rates), Some(steps), start].map(|input| input.map(Tensor::into_dispatch));
    let [angles, end] =
        apply(kernel.map_err(|reason| Error::unsupported(context, reason))?, inputs.into(), results);
    Ok((Tensor::from_dispatch(angles), Tensor::from_dispatch(end)))
}

/// A vector for each head, from those of the groups. See [`Heads`].
pub(super) fn turned_heads(
    context: &'static str,
    x: Tensor<4>,
    heads: usize,
    bias: Option<Tensor<2>>,
    angles: Option<Tensor<4>>,
) -> Result<Tensor<4>, Error> {
    let turns = angles.as_ref().map_or(0, |angles| angles.dims()[3]);
    let problem = Heads { dims: x.dims(), heads, turns, dtype: x.dtype() };
    let kernel = match x.device().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => Ok(AnyKernel::Flex(rotary::cpu::heads(problem))),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(device) => rotary::portable::heads(problem, device).map(AnyKernel::Cube),
        _ => Err(NO_KERNEL.to_owned()),
    };
    let inputs =
        vec![Some(x.into_dispatch()), bias.map(Tensor::into_dispatch), angles.map(Tensor::into_dispatch)];
    let [result] =
        apply(kernel.map_err(|reason| Error::unsupported(context, reason))?, inputs, [problem.result()]);
    Ok(Tensor::from_dispatch(result))
}

/// Gives consecutive heads the vector of their group. Unlike that of Burn's `expand`, the gradient is summed in a
/// fixed order wherever our kernels run.
pub(crate) fn repeat_heads(context: &'static str, x: Tensor<4>, heads: usize) -> Result<Tensor<4>, Error> {
    let [batch, time, groups, size] = x.dims();
    let has_kernel = match x.device().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => true,
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => x.dtype() != burn::tensor::DType::F64,
        _ => false,
    };
    match has_kernel {
        _ if groups == heads => Ok(x),
        true => turned_heads(context, x, heads, None, None),
        false => {
            let copies = x.unsqueeze_dim::<5>(3).expand([batch, time, groups, heads / groups, size]);
            Ok(copies.reshape([batch, time, heads, size]))
        }
    }
}
