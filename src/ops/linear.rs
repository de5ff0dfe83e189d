//! The blocks' matrix product.

use burn::tensor::Tensor;

/// `x weight`, in the dtype of `x`, beside which `weight` may be f32.
///
/// # Shapes
///
/// - `x`: `[batch, time, inputs]`
/// - `weight`: `[inputs, outputs]`
/// - result: `[batch, time, outputs]`
pub(crate) fn linear(x: Tensor<3>, weight: Tensor<2>) -> Tensor<3> {
    let ([batch, time, inputs], [_, outputs]) = (x.dims(), weight.dims());
    let weight = if weight.dtype() == x.dtype() { weight } else { weight.cast(x.dtype()) };
    x.reshape([batch * time, inputs]).matmul(weight).reshape([batch, time, outputs])
}
