//! A trainer's tensors on the host, under names that depend on no device.

use std::collections::BTreeMap;

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::Error;

pub(crate) type Stored = BTreeMap<String, Array>;

#[derive(Clone, Debug)]
pub(crate) struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Array {
    pub(super) fn download<const D: usize>(tensor: Tensor<D>) -> Result<Self, Error> {
        let shape = tensor.shape().to_vec();
        let values = tensor.try_into_vec_as::<f32>().map_err(unreadable)?;
        Ok(Self { shape, values })
    }

    pub(super) fn upload<const D: usize>(self, device: &Device) -> Tensor<D> {
        Tensor::from_data(TensorData::new(self.values, self.shape), (device, DType::F32))
    }
}

/// A GPU reports whatever went wrong in its queue when something is read.
pub(super) fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::unsupported("Trainer", format!("the device failed: {error}"))
}

/// Removes an array that must have this shape. The error is the reason alone.
pub(super) fn take(stored: &mut Stored, name: &str, shape: &[usize]) -> Result<Array, String> {
    match stored.remove(name) {
        Some(array) if array.shape == shape => Ok(array),
        Some(array) => Err(format!("`{name}` has shape {:?}, but needs {shape:?}", array.shape)),
        None => Err(format!("lacks the tensor `{name}`")),
    }
}

/// Refuses whatever nobody has taken.
pub(super) fn refuse_extra(stored: &Stored) -> Result<(), String> {
    stored.keys().next().map_or(Ok(()), |name| Err(format!("has the unknown tensor `{name}`")))
}
