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

    /// A random direction in this shape. No element is near zero, so an error in any one of them shows along it.
    pub fn direction(&self, deviation: f64, rng: &mut StdRng) -> Self {
        let draw = |_| deviation * rng.random_range(0.5..1.5) * if rng.random() { 1.0 } else { -1.0 };
        Self { values: self.values.iter().map(draw).collect(), ..self.clone() }
    }

    /// Sets the flagged tokens of a `[batch, time, channels]` tensor.
    pub fn fill_tokens(&mut self, flags: &[bool], value: f64) {
        let tokens = zip(self.values.chunks_mut(self.shape[2]), flags);
        tokens.filter(|&(_, &flag)| flag).for_each(|(token, _)| token.fill(value));
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = f64> {
        self.values.iter().copied()
    }

    pub fn has_shape_of(&self, other: &Self) -> bool {
        self.shape == other.shape
    }

    pub fn times(mut self, factor: f64) -> Self {
        self.values.iter_mut().for_each(|value| *value *= factor);
        self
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

    pub fn norm(&self) -> f64 {
        self.dot(self).sqrt()
    }

    /// The worst element's error, relative to the largest that is wanted or to `floor`.
    pub fn error_from(self, want: &Self, floor: f64) -> f64 {
        self.plus(-1.0, want).largest() / want.largest().max(floor)
    }

    /// The largest magnitude, or NaN if there is one.
    fn largest(&self) -> f64 {
        self.values.iter().map(|value| value.abs()).max_by(f64::total_cmp).unwrap_or(0.0)
    }

    fn data(&self, dtype: DType) -> TensorData {
        TensorData::new(self.values.clone(), self.shape.clone()).convert_dtype(dtype)
    }
}

/// The least that a tensor counts as among these. A far smaller one may be nothing but their rounding errors.
pub(super) fn least_scale(tensors: &[Values]) -> f64 {
    1e-3 * tensors.iter().map(Values::largest).fold(f64::MIN_POSITIVE, f64::max)
}
