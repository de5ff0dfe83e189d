use burn::{
    backend::{Dispatch, DispatchTensor, ops::FloatTensorOps},
    tensor::{DType, Device, Slice},
};

use super::Array;

/// How a tensor lies in memory. An axis past the tensor's rank stands for its last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Contiguous,
    /// Part of a tensor that has this many NaNs before and after it along `axis`.
    Slice {
        axis: usize,
        before: usize,
        after: usize,
    },
    /// Stored with these two axes swapped.
    Transpose(usize, usize),
    /// Stored once for this whole axis.
    Broadcast(usize),
}

impl Layout {
    /// The values that a tensor uploaded from `array` has.
    pub fn values(self, array: &Array) -> Array {
        let Self::Broadcast(axis) = self else { return array.clone() };
        let axis = axis.min(array.shape.len() - 1);
        Array::concat(&vec![&array.slice(axis, 0..1); array.shape[axis]], axis)
    }

    pub fn upload(self, array: &Array, device: &Device, dtype: DType) -> DispatchTensor {
        let last = array.shape.len() - 1;
        match self {
            Self::Contiguous => array.upload(device, dtype),
            Self::Slice { axis, before, after } => {
                let axis = axis.min(last);
                let margin = |size| {
                    let mut shape = array.shape.clone();
                    shape[axis] = size;
                    Array::full(&shape, f64::NAN)
                };
                let stored = Array::concat(&[&margin(before), array, &margin(after)], axis);
                let mut slices: Vec<_> = array.shape.iter().map(|&size| Slice::from(0..size)).collect();
                slices[axis] = Slice::from(before..before + array.shape[axis]);
                Dispatch::float_slice(stored.upload(device, dtype), &slices)
            }
            Self::Transpose(first, second) => {
                let (first, second) = (first.min(last), second.min(last));
                let swapped = |index: &[usize]| {
                    let mut index = index.to_vec();
                    index.swap(first, second);
                    index
                };
                let stored = Array::from_fn(&swapped(&array.shape), |index| array.at(&swapped(index)));
                Dispatch::float_swap_dims(stored.upload(device, dtype), first, second)
            }
            Self::Broadcast(axis) => {
                let stored = array.slice(axis.min(last), 0..1);
                Dispatch::float_expand(stored.upload(device, dtype), array.shape.clone().into())
            }
        }
    }
}
