//! The blocks' matrix product.

use burn::{
    backend::{DispatchDevice, DispatchTensor},
    tensor::{DType, Device, Tensor},
};
use kernels::{common::Spec, matmul::cpu};

use super::{
    backend::{AnyKernel, apply},
    split_channels,
};
use crate::Error;

/// Refuses a [`linear`] whose input or result, for this many tokens in `dtype`, is past the device's limits.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU has limits"))]
pub(crate) fn check_linear(
    device: &Device,
    tokens: usize,
    [inputs, outputs]: [usize; 2],
    dtype: DType,
) -> Result<(), String> {
    #[cfg(feature = "gpu")]
    if let DispatchDevice::Cube(device) = device.clone().without_autodiff().as_dispatch() {
        use kernels::common::gpu::cube::check_fits;

        let name = format!("a projection of {tokens} tokens from {inputs} to {outputs} channels");
        check_fits(device, &name, &Spec::new([tokens, inputs.max(outputs)], dtype), 1)?;
    }
    Ok(())
}

/// `x weight`, in the dtype of `x`. `weight` may also be f32 or, if it is frozen, bf16 or f16. In a block, use
/// [`Pass::project`](crate::blocks::parts::Pass::project), which also follows the precision and LoRA.
///
/// On a GPU this never reaches Burn's autotuner, whose choices change the order of sums between runs.
///
/// # Shapes
///
/// - `x`: `[batch, time, inputs]`
/// - `weight`: `[inputs, outputs]`
/// - result: `[batch, time, outputs]`
pub fn linear(x: Tensor<3>, weight: Tensor<2>) -> Result<Tensor<3>, Error> {
    let [y] = linears_for("linear", x, [weight])?;
    Ok(y)
}

/// [`linear`] of one `x` with each of `weights`. On Hopper up to four are one product, and their
/// results are views of its rows.
pub fn linears<const N: usize>(x: Tensor<3>, weights: [Tensor<2>; N]) -> Result<[Tensor<3>; N], Error> {
    linears_for("linears", x, weights)
}

/// [`linears`], whose errors name this `context`.
pub(crate) fn linears_for<const N: usize>(
    context: &'static str,
    x: Tensor<3>,
    weights: [Tensor<2>; N],
) -> Result<[Tensor<3>; N], Error> {
    check_operands(context, &x, &weights)?;
    Ok(multiply(x, weights))
}

/// [`linear`] of operands that the caller has checked.
pub(crate) fn linear_unchecked(x: Tensor<3>, weight: Tensor<2>) -> Tensor<3> {
    let [y] = multiply(x, [weight]);
    y
}

/// Whether a product reads this weight in half precision, where it lies.
pub(crate) fn is_frozen_half<const D: usize>(weight: &Tensor<D>) -> bool {
    matches!(weight.dtype(), DType::BF16 | DType::F16) && !weight.is_tracked()
}

pub(super) fn check_operands(
    context: &'static str,
    x: &Tensor<3>,
    weights: &[Tensor<2>],
) -> Result<(), Error> {
    let invalid = |name, found: String, needed: String| Err(Error::invalid(context, name, found, needed));
    let (dims @ [batch, time, inputs], dtype, device) = (x.dims(), x.dtype(), x.device().without_autodiff());
    if dims.contains(&0) {
        return invalid("x", format!("has shape {dims:?}"), "no empty dimension".into());
    }
    if !matches!(dtype, DType::F64 | DType::F32 | DType::BF16 | DType::F16) {
        return invalid("x", format!("is {}", dtype.name()), "f64, f32, bf16 or f16".into());
    }
    if weights.is_empty() {
        return invalid("weights", "is empty".into(), "at least one".into());
    }
    for weight in weights {
        let shape @ [rows, outputs] = weight.dims();
        if rows != inputs || outputs == 0 {
            let needed = format!("[{inputs}, at least 1] to multiply a tensor of shape {dims:?}");
            return invalid("weight", format!("has shape {shape:?}"), needed);
        }
        let stays_half = is_frozen_half(weight) && dtype != DType::F64;
        if ![dtype, DType::F32].contains(&weight.dtype()) && !stays_half {
            let needed = format!("f32 or the dtype of `x`, which is {}", dtype.name());
            return invalid("weight", format!("is {}", weight.dtype().name()), needed);
        }
        if weight.device().without_autodiff() != device {
            return invalid(
                "weight",
                format!("is on {:?}", weight.device()),
                format!("{device:?}, where `x` is"),
            );
        }
        check_linear(&device, batch * time, shape, dtype)
            .map_err(|reason| Error::unsupported(context, reason))?;
    }
    Ok(())
}

fn multiply<const N: usize>(x: Tensor<3>, weights: [Tensor<2>; N]) -> [Tensor<3>; N] {
    for weight in &weights {
        assert_eq!(x.dims()[2], weight.dims()[0], "the width of `x` must be the number of rows of `weight`");
        assert_eq!(x.device(), weight.device(), "`x` and `weight` must be on one device");
    }
    #[cfg(feature = "gpu")]
    if let Some(device) = planning_device(&x) {
        return planned::products(&device, x, weights);
    }
    let [batch, time, inputs] = x.dims();
    let is_flex = matches!(x.device().without_autodiff().as_dispatch(), DispatchDevice::Flex(_));
    weights.map(|weight| {
        let outputs = weight.dims()[1];
        if is_flex && ![batch, time, inputs, outputs].contains(&0) {
            let [y] =
                run(AnyKernel::Flex(cpu::linear(x.dtype())), x.clone(), [weight.into_dispatch()], [outputs]);
            return y;
        }
        let weight = if weight.dtype() == x.dtype() { weight } else { weight.cast(x.dtype()) };
        x.clone().reshape([batch * time, inputs]).matmul(weight).reshape([batch, time, outputs])
    })
}

/// [`linear`], cut into consecutive parts of these widths, which must cover it.
pub(crate) fn linear_in_parts<const N: usize>(
    context: &'static str,
    x: Tensor<3>,
    weight: Tensor<2>,
    widths: [usize; N],
) -> Result<[Tensor<3>; N], Error> {
    check_operands(context, &x, std::slice::from_ref(&weight))?;
    #[cfg(feature = "gpu")]
    if let Some(parts) =
        planning_device(&x).and_then(|device| planned::in_parts(&device, &x, &weight, widths))
    {
        return Ok(parts);
    }
    Ok(split_channels(linear_unchecked(x, weight), widths))
}

/// The device of `x`, if its products have fixed plans.
#[cfg(feature = "gpu")]
pub(super) fn planning_device(x: &Tensor<3>) -> Option<burn_cubecl::CubeDevice> {
    let is_planned = matches!(x.dtype(), DType::F32 | DType::BF16 | DType::F16) && !x.dims().contains(&0);
    match x.device().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) if is_planned => Some(device.clone()),
        _ => None,
    }
}

#[cfg(feature = "gpu")]
pub(super) mod planned {
    use std::{slice, sync::Arc};

    use burn::tensor::Tensor;
    use burn_cubecl::{CubeDevice, tensor::CubeTensor};
    use kernels::{common::Kernel, matmul::gpu as matmul};

    use super::{AnyKernel, Spec, split_channels};
    use crate::ops::{accumulation::Claim, backend::MAX_INPUTS};

    fn spec<const D: usize>(tensor: &Tensor<D>) -> Spec {
        Spec::new(tensor.dims(), tensor.dtype())
    }

    /// The parts of a product, if its backward can read their gradients where they lie.
    pub fn in_parts<const N: usize>(
        device: &CubeDevice,
        x: &Tensor<3>,
        weight: &Tensor<2>,
        widths: [usize; N],
    ) -> Option<[Tensor<3>; N]> {
        if let Some(kernel) = matmul::joined(device, &spec(x), &[spec(weight)], &widths) {
            return Some(run(kernel, x.clone(), slice::from_ref(weight), widths));
        }
        // The weight's gradient is then put together from parts, in place of the far larger result's.
        let parts = widths.map(|width| Spec::new([weight.dims()[0], width], weight.dtype()));
        let kernel = matmul::joined(device, &spec(x), &parts, &widths)?;
        Some(run(kernel, x.clone(), &split_channels(weight.clone(), widths), widths))
    }

    pub fn products<const N: usize>(
        device: &CubeDevice,
        x: Tensor<3>,
        weights: [Tensor<2>; N],
    ) -> [Tensor<3>; N] {
        let (input, widths) = (spec(&x), weights.each_ref().map(|weight| weight.dims()[1]));
        let is_plain = N < MAX_INPUTS && !x.is_tracked() && !weights.iter().any(Tensor::is_tracked);
        let joined = || matmul::joined(device, &input, &weights.each_ref().map(spec), &widths);
        if let Some(kernel) = matmul::step(&input).filter(|_| is_plain).or_else(joined) {
            return run(kernel, x, &weights, widths);
        }
        weights.map(|weight| {
            let (kernel, width) = (matmul::single(device, &input, spec(&weight)), weight.dims()[1]);
            let [y] = run(kernel, x.clone(), &[weight], [width]);
            y
        })
    }

    /// Runs a kernel of `x` and `weights`, or the one that sums their gradients for a trainer.
    pub fn run<const N: usize>(
        kernel: Arc<dyn Kernel<CubeTensor>>,
        x: Tensor<3>,
        weights: &[Tensor<2>],
        widths: [usize; N],
    ) -> [Tensor<3>; N] {
        match x.is_tracked().then(|| Claim::new(&spec(&x), weights, &widths)).flatten() {
            Some(claim) => super::run(AnyKernel::Cube(claim.kernel.clone()), x, claim.operands(), widths),
            None => super::run(
                AnyKernel::Cube(kernel),
                x,
                weights.iter().cloned().map(Tensor::into_dispatch),
                widths,
            ),
        }
    }
}

fn run<const N: usize>(
    kernel: AnyKernel,
    x: Tensor<3>,
    operands: impl IntoIterator<Item = DispatchTensor>,
    widths: [usize; N],
) -> [Tensor<3>; N] {
    let [batch, time, _] = x.dims();
    let results = widths.map(|width| Spec::new([batch, time, width], x.dtype()));
    let tensors = [x.into_dispatch()].into_iter().chain(operands);
    apply(kernel, tensors.map(Some).collect(), results).map(Tensor::from_dispatch)
}
