//! Cuts a tensor's channels into parts. Burn's own slices would each give a full-size gradient, to be added up.

use std::{
    iter::{repeat_n, zip},
    ops::Range,
};

use burn::{
    backend::{Backend, Flex, TensorMetadata, flex::FlexTensor, ops::FloatTensorOps, tensor::FloatTensor},
    tensor::{Shape, Slice},
};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeBackend, tensor::CubeTensor};

use crate::common::{Kernel, Spec};

/// Consecutive ranges of a tensor's last axis, its channels, which cover them all.
#[derive(Debug)]
pub struct Split(pub Vec<Range<usize>>);

/// A backend's tensor.
pub trait Splittable: TensorMetadata + Sized {
    type Backend: Backend<FloatTensorPrimitive = Self, Device = Self::Device>;

    fn channels(self, range: Range<usize>) -> Self {
        slice::<Self::Backend>(self, range)
    }
}

pub fn with_channels(mut shape: Shape, channels: usize) -> Shape {
    let axis = shape.num_dims() - 1;
    shape[axis] = channels;
    shape
}

fn slice<B: Backend>(tensor: FloatTensor<B>, range: Range<usize>) -> FloatTensor<B> {
    let slices = Vec::from_iter(repeat_n(Slice::full(), tensor.rank() - 1).chain([range.into()]));
    B::float_slice(tensor, &slices)
}

impl Splittable for FlexTensor {
    type Backend = Flex;
}

#[cfg(feature = "gpu")]
impl Splittable for CubeTensor {
    type Backend = CubeBackend;

    fn channels(self, range: Range<usize>) -> Self {
        if range.len() == self.shape()[self.rank() - 1] {
            return self;
        }
        let (shape, strides) = (with_channels(self.shape(), range.len()), self.meta.strides().clone());
        crate::common::gpu::cube::view(&self, range.start * strides[self.rank() - 1], shape, &strides)
            .unwrap_or_else(|| slice::<CubeBackend>(self, range))
    }
}

impl<T: Splittable> Kernel<T> for Split {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, inputs: Vec<Option<T>>, _: bool) -> Vec<T> {
        let whole = inputs[0].as_ref().expect("the only input is present");
        self.0.iter().map(|range| whole.clone().channels(range.clone())).collect()
    }

    fn backward(&self, _: Vec<Option<T>>, _: Vec<T>, grads: Vec<Option<T>>, _: &[bool]) -> Vec<Option<T>> {
        let given = grads.iter().flatten().next().expect("some part has a gradient");
        let (shape, device, dtype) = (given.shape(), given.device(), given.dtype());
        let zeros =
            |width| T::Backend::float_zeros(with_channels(shape.clone(), width), &device, dtype.into());
        let parts = zip(grads, &self.0).map(|(grad, range)| grad.unwrap_or_else(|| zeros(range.len())));
        vec![Some(T::Backend::float_cat(parts.collect(), shape.num_dims() - 1))]
    }
}

/// Cuts the last axis into heads of this size. Burn's reshape copies a view whose batch is 1, and never any other.
#[cfg(feature = "gpu")]
#[derive(Debug)]
pub struct IntoHeads(pub usize);

#[cfg(feature = "gpu")]
impl Kernel<CubeTensor> for IntoHeads {
    fn saved(&self) -> Vec<Spec> {
        Vec::new()
    }

    fn keeps(&self, _: usize) -> bool {
        false
    }

    fn forward(&self, mut inputs: Vec<Option<CubeTensor>>, _: bool) -> Vec<CubeTensor> {
        let (x, size) = (inputs.remove(0).expect("the only input is present"), self.0);
        // Burn's kernels choose their vectors by the heads' stride alone, and would misread rows between two vectors.
        let is_aligned = x.meta.strides()[..2].iter().all(|step| (step * x.dtype.size()).is_multiple_of(16));
        let x = if is_aligned { x } else { crate::common::gpu::dense::contiguous(x) };
        let ([batch, time, channels], steps) = (x.meta.shape().dims(), x.meta.strides());
        let strides = [steps[0], steps[1], size * steps[2], steps[2]];
        Vec::from_iter(crate::common::gpu::cube::view(&x, 0, [batch, time, channels / size, size], &strides))
    }

    fn backward(
        &self,
        _: Vec<Option<CubeTensor>>,
        _: Vec<CubeTensor>,
        mut grads: Vec<Option<CubeTensor>>,
        _: &[bool],
    ) -> Vec<Option<CubeTensor>> {
        let grad = grads.remove(0).expect("the only output has a gradient");
        let [batch, time, heads, size] = grad.meta.shape().dims();
        vec![Some(CubeBackend::float_reshape(grad, [batch, time, heads * size].into()))]
    }
}
