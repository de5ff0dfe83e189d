//! Products of f32 tensors that round their operands to half precision, for a device that has matrix units but no
//! arithmetic in bf16.

use burn::tensor::{DType, Device, Tensor};
#[cfg(feature = "gpu")]
use kernels::{common::Spec, matmul::cooperative::rounded};

use super::linears_for;
#[cfg(feature = "gpu")]
use super::{
    backend::{AnyKernel, MAX_INPUTS, apply},
    linear::{check_operands, planning_device},
};
use crate::Error;

/// What the operands are rounded to, if this is such a device.
pub(crate) fn rounded_operand_dtype(device: &Device) -> Option<DType> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "gpu")]
        burn::backend::DispatchDevice::Cube(cube) if !device.supports_dtype(DType::BF16) => {
            rounded::operand_dtype(cube)
        }
        _ => None,
    }
}

/// [`linears_for`], on the matrix units unless the call is a single step.
pub(crate) fn rounded_linears_for<const N: usize>(
    context: &'static str,
    x: Tensor<3>,
    weights: [Tensor<2>; N],
) -> Result<[Tensor<3>; N], Error> {
    #[cfg(feature = "gpu")]
    if let Some(device) = planning_device(&x).filter(|_| N < MAX_INPUTS) {
        check_operands(context, &x, &weights)?;
        let [batch, time, _] = x.dims();
        let specs = weights.each_ref().map(|weight| Spec::new(weight.dims(), weight.dtype()));
        let learns = weights.iter().any(Tensor::is_tracked);
        if let Some(kernel) = rounded::linears(&device, &Spec::new(x.dims(), x.dtype()), &specs, learns) {
            let results = specs.map(|weight| Spec::new([batch, time, weight.shape[1]], DType::F32));
            let inputs = [x.into_dispatch()].into_iter().chain(weights.map(Tensor::into_dispatch));
            let outputs = apply(AnyKernel::Cube(kernel), inputs.map(Some).collect(), results);
            return Ok(outputs.map(Tensor::from_dispatch));
        }
    }
    linears_for(context, x, weights)
}
