use std::sync::Arc;

use burn::{backend::DispatchDevice, tensor::Tensor};

use super::backend::{AnyKernel, apply};
use crate::kernels::{
    Spec,
    split::{Split, with_channels},
};

/// Cuts the last axis into consecutive parts of these widths, which are views where a device allows.
pub(crate) fn split_channels<const D: usize, const N: usize>(
    x: Tensor<D>,
    widths: [usize; N],
) -> [Tensor<D>; N] {
    let mut end = 0;
    let ranges = widths.map(|width| {
        end += width;
        end - width..end
    });
    assert_eq!(end, x.dims()[D - 1], "the parts must cover the channels");
    let split = Arc::new(Split(ranges.to_vec()));
    let kernel = match x.device().without_autodiff().as_dispatch() {
        DispatchDevice::Flex(_) => AnyKernel::Flex(split),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => AnyKernel::Cube(split),
        _ => return ranges.map(|range| x.clone().narrow(D - 1, range.start, range.len())),
    };
    let parts = widths.map(|width| Spec::new(with_channels(x.shape(), width), x.dtype()));
    apply(kernel, vec![Some(x.into_dispatch())], parts).map(Tensor::from_dispatch)
}
