//! The blocks' matrix product.

use burn::{
    backend::DispatchDevice,
    tensor::{DType, Device, Tensor},
};

use super::{
    backend::{AnyKernel, apply},
    split_channels,
};
use crate::kernels::{Spec, cpu};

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
        use crate::kernels::cube::check_fits;

        let name = format!("a projection of {tokens} tokens from {inputs} to {outputs} channels");
        check_fits(device, &name, &Spec::new([tokens, inputs.max(outputs)], dtype), 1)?;
    }
    Ok(())
}

/// `x weight`, in the dtype of `x`, beside which `weight` may be f32. The sizes must pass [`check_linear`].
///
/// On a GPU this never reaches Burn's autotuner, whose choices change the order of sums between runs.
///
/// # Shapes
///
/// - `x`: `[batch, time, inputs]`
/// - `weight`: `[inputs, outputs]`
/// - result: `[batch, time, outputs]`
pub(crate) fn linear(x: Tensor<3>, weight: Tensor<2>) -> Tensor<3> {
    let [y] = linears(x, [weight]);
    y
}

/// [`linear`] of one `x` with each of `weights`. On Hopper up to four are one product, and their
/// results are views of its rows.
pub(crate) fn linears<const N: usize>(x: Tensor<3>, weights: [Tensor<2>; N]) -> [Tensor<3>; N] {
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
            let [y] = run(AnyKernel::Flex(cpu::linear(x.dtype())), x.clone(), [weight]);
            return y;
        }
        let weight = if weight.dtype() == x.dtype() { weight } else { weight.cast(x.dtype()) };
        x.clone().reshape([batch * time, inputs]).matmul(weight).reshape([batch, time, outputs])
    })
}

/// [`linear`], cut into consecutive parts of these widths.
pub(crate) fn linear_in_parts<const N: usize>(
    x: Tensor<3>,
    weight: Tensor<2>,
    widths: [usize; N],
) -> [Tensor<3>; N] {
    #[cfg(feature = "gpu")]
    if planning_device(&x).is_some_and(|device| planned::can_join(&device, &x, &weight, widths)) {
        // The weight's gradient is then put together from parts, in place of the far larger result's.
        return linears(x, split_channels(weight, widths));
    }
    split_channels(linear(x, weight), widths)
}

/// The device of `x`, if its products have fixed plans.
#[cfg(feature = "gpu")]
fn planning_device(x: &Tensor<3>) -> Option<burn_cubecl::CubeDevice> {
    let is_planned = matches!(x.dtype(), DType::F32 | DType::BF16 | DType::F16) && !x.dims().contains(&0);
    match x.device().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) if is_planned => Some(device.clone()),
        _ => None,
    }
}

#[cfg(feature = "gpu")]
mod planned {
    use burn::tensor::Tensor;
    use burn_cubecl::CubeDevice;

    use super::{AnyKernel, Spec, run};
    use crate::kernels::matmul;

    pub fn can_join<const N: usize>(
        device: &CubeDevice,
        x: &Tensor<3>,
        weight: &Tensor<2>,
        widths: [usize; N],
    ) -> bool {
        let parts = widths.map(|width| Spec::new([weight.dims()[0], width], weight.dtype()));
        matmul::joined(device, &Spec::new(x.dims(), x.dtype()), &parts).is_some()
    }

    pub fn products<const N: usize>(
        device: &CubeDevice,
        x: Tensor<3>,
        weights: [Tensor<2>; N],
    ) -> [Tensor<3>; N] {
        let spec = |weight: &Tensor<2>| Spec::new(weight.dims(), weight.dtype());
        let input = Spec::new(x.dims(), x.dtype());
        if let Some(kernel) = matmul::joined(device, &input, &weights.each_ref().map(spec)) {
            return run(AnyKernel::Cube(kernel), x, weights);
        }
        weights.map(|weight| {
            let kernel = AnyKernel::Cube(matmul::single(device, &input, spec(&weight)));
            let [y] = run(kernel, x.clone(), [weight]);
            y
        })
    }
}

fn run<const N: usize>(kernel: AnyKernel, x: Tensor<3>, weights: [Tensor<2>; N]) -> [Tensor<3>; N] {
    let [batch, time, _] = x.dims();
    let results = weights.each_ref().map(|weight| Spec::new([batch, time, weight.dims()[1]], x.dtype()));
    let tensors = [x.into_dispatch()].into_iter().chain(weights.map(Tensor::into_dispatch));
    apply(kernel, tensors.map(Some).collect(), results).map(Tensor::from_dispatch)
}
