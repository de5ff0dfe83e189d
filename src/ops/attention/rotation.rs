use burn::tensor::Tensor;
use kernels::{attention::Rotation, common::Spec};

use super::beside;
use crate::ops::{Path, backend::apply, reference};

/// Applies rotary positions to `[batch, time, heads, size]`, beside an attention that takes this path.
pub(crate) fn rotate(x: Tensor<4>, rotation: &Rotation, path: Path) -> Tensor<4> {
    if rotation.pairs == 0 {
        return x;
    }
    let Some(kernel) = beside(path, rotation.clone()) else {
        return reference::attention::rotate(x, rotation);
    };
    let result = Spec::new(x.shape(), x.dtype());
    let [turned] = apply(kernel, vec![Some(x.into_dispatch())], [result]);
    Tensor::from_dispatch(turned)
}
