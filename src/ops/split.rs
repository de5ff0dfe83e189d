use std::{ops::Range, sync::Arc};

use burn::{backend::DispatchDevice, tensor::Tensor};
use kernels::common::{
    Spec,
    split::{Split, with_channels},
};

use super::backend::{AnyKernel, apply};
use crate::Error;

/// Refuses widths that [`split_channels`] cannot cut these channels into.
pub(crate) fn check_widths(
    context: &'static str,
    argument: &'static str,
    widths: &[usize],
    channels: usize,
) -> Result<(), Error> {
    if !widths.contains(&0) && widths.iter().copied().fold(0, usize::saturating_add) == channels {
        return Ok(());
    }
    let needed = format!("parts that are not empty and add up to the {channels} channels");
    Err(Error::invalid(context, argument, format!("covers {widths:?} channels"), needed))
}

/// Cuts the last axis into consecutive parts of these widths, which are views where a device allows.
pub(crate) fn split_channels<const D: usize, const N: usize>(
    x: Tensor<D>,
    widths: [usize; N],
) -> [Tensor<D>; N] {
    let ranges = ranges_of(widths);
    assert_eq!(widths.iter().sum::<usize>(), x.dims()[D - 1], "the parts must cover the channels");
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

/// `[batch, time, heads × size]` as `[batch, time, heads, size]`.
pub(crate) fn into_heads(x: Tensor<3>, size: usize) -> Tensor<4> {
    let [batch, time, channels] = x.dims();
    let dims = [batch, time, channels / size, size];
    #[cfg(feature = "gpu")]
    if batch * time > 1 && matches!(x.device().without_autodiff().as_dispatch(), DispatchDevice::Cube(_)) {
        let (kernel, result) =
            (Arc::new(kernels::common::split::IntoHeads(size)), Spec::new(dims, x.dtype()));
        let [heads] = apply(AnyKernel::Cube(kernel), vec![Some(x.into_dispatch())], [result]);
        return Tensor::from_dispatch(heads);
    }
    x.reshape(dims)
}

/// Consecutive ranges of these widths, from 0.
pub(super) fn ranges_of<const N: usize>(widths: [usize; N]) -> [Range<usize>; N] {
    let mut end = 0;
    widths.map(|width| {
        end += width;
        end - width..end
    })
}
