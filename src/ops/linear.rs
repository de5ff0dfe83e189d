//! The blocks' matrix product.

use burn::tensor::{DType, Device, Tensor};

/// Refuses a [`linear`] whose input or result, for this many tokens in `dtype`, is past the device's limits.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU has limits"))]
pub(crate) fn check_linear(
    device: &Device,
    tokens: usize,
    [inputs, outputs]: [usize; 2],
    dtype: DType,
) -> Result<(), String> {
    #[cfg(feature = "gpu")]
    if let burn::backend::DispatchDevice::Cube(device) = device.clone().without_autodiff().as_dispatch() {
        use crate::kernels::{Spec, cube::check_fits};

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
    let ([batch, time, inputs], [weight_inputs, outputs]) = (x.dims(), weight.dims());
    assert_eq!(inputs, weight_inputs, "the width of `x` must be the number of rows of `weight`");
    assert_eq!(x.device(), weight.device(), "`x` and `weight` must be on one device");
    #[cfg(feature = "gpu")]
    if has_fixed_plan(&x) {
        use std::sync::Arc;

        use super::backend::{AnyKernel, apply};
        use crate::kernels::{Spec, matmul::Linear};

        let kernel = Linear { weight: Spec::new([inputs, outputs], x.dtype()) };
        let result = Spec::new([batch, time, outputs], x.dtype());
        let tensors = vec![Some(x.into_dispatch()), Some(weight.into_dispatch())];
        let [y] = apply(AnyKernel::Cube(Arc::new(kernel)), tensors, [result]);
        return Tensor::from_dispatch(y);
    }
    let weight = if weight.dtype() == x.dtype() { weight } else { weight.cast(x.dtype()) };
    x.reshape([batch * time, inputs]).matmul(weight).reshape([batch, time, outputs])
}

#[cfg(feature = "gpu")]
fn has_fixed_plan(x: &Tensor<3>) -> bool {
    use burn::backend::DispatchDevice;

    matches!(x.device().without_autodiff().as_dispatch(), DispatchDevice::Cube(_))
        && matches!(x.dtype(), DType::F32 | DType::BF16 | DType::F16)
        && !x.dims().contains(&0)
}
