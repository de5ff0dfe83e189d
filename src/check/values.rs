use std::iter::zip;

use burn::{
    backend::{Dispatch, DispatchTensor, ops::FloatTensorOps},
    tensor::{DType, Device, Tensor, TensorData},
};
use rand::{RngExt, rngs::StdRng};
use rand_distr::StandardNormal;

/// A named tensor of any rank, on the host in f64.
#[derive(Clone)]
pub(super) struct Values {
    pub name: String,
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Values {
    pub fn download(name: String, tensor: DispatchTensor) -> Self {
        // Reading does not look at the rank in the type.
        let data = Tensor::<1>::from_dispatch(tensor).into_data();
        Self { name, shape: data.shape().to_vec(), values: data.iter::<f64>().collect() }
    }

    pub fn upload(&self, device: &Device, dtype: DType) -> DispatchTensor {
        Dispatch::float_from_data(self.data(dtype), device.as_dispatch())
    }

    /// The nearest values that `dtype` holds.
    pub fn rounded(self, dtype: DType) -> Self {
        Self { values: self.data(dtype).iter::<f64>().collect(), ..self }
    }

    /// Normal values in this shape.
    pub fn noise(&self, deviation: f64, rng: &mut StdRng) -> Self {
        let values = self.values.iter().map(|_| deviation * rng.sample::<f64, _>(StandardNormal));
        Self { values: values.collect(), ..self.clone() }
    }

    /// Zeros in this shape, under another name.
    pub fn zeros(&self, name: String) -> Self {
        Self { name, shape: self.shape.clone(), values: vec![0.0; self.values.len()] }
    }

    /// Zeroes the flagged tokens of a `[batch, time, channels]` tensor.
    pub fn clear_tokens(&mut self, flags: &[bool]) {
        let tokens = zip(self.values.chunks_mut(self.shape[2]), flags);
        tokens.filter(|&(_, &flag)| flag).for_each(|(token, _)| token.fill(0.0));
    }

    pub fn plus(mut self, scale: f64, other: &Self) -> Self {
        assert_eq!(self.shape, other.shape, "`{}` changes its shape between calls", self.name);
        zip(&mut self.values, &other.values).for_each(|(value, other)| *value += scale * other);
        self
    }

    pub fn dot(&self, other: &Self) -> f64 {
        zip(&self.values, &other.values).map(|(a, b)| a * b).sum()
    }

    pub fn root_mean_square(&self) -> f64 {
        (self.dot(self) / self.values.len() as f64).sqrt()
    }

    /// The largest magnitude, or NaN if there is one.
    pub fn largest(&self) -> f64 {
        self.values.iter().map(|value| value.abs()).max_by(f64::total_cmp).unwrap_or(0.0)
    }

    fn data(&self, dtype: DType) -> TensorData {
        TensorData::new(self.values.clone(), self.shape.clone()).convert_dtype(dtype)
    }
}
