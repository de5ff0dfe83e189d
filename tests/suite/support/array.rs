use std::{collections::BTreeMap, ops::Range};

use burn::{
    backend::{Dispatch, DispatchTensor, ops::FloatTensorOps},
    tensor::{DType, Device, Tensor, TensorData},
};

/// Arrays by name. Results are named as in the fixtures: `out.y`, `grad.k`.
pub type Arrays = BTreeMap<String, Array>;

/// Values of any rank on the host, where tests prepare and compare them so that a device compiles
/// nothing but the code under test.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn new(shape: &[usize], values: Vec<f64>) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>(), "values for the shape {shape:?}");
        Self { shape: shape.to_vec(), values }
    }

    pub fn full(shape: &[usize], value: f64) -> Self {
        Self::new(shape, vec![value; shape.iter().product()])
    }

    pub fn from_fn(shape: &[usize], mut value: impl FnMut(&[usize]) -> f64) -> Self {
        let mut array = Self::full(shape, 0.0);
        let mut index = vec![0; shape.len()];
        for slot in &mut array.values {
            *slot = value(&index);
            for axis in (0..shape.len()).rev() {
                index[axis] = (index[axis] + 1) % shape[axis];
                if index[axis] > 0 {
                    break;
                }
            }
        }
        array
    }

    pub fn from_data(data: &TensorData) -> Self {
        Self::new(data.shape(), data.iter::<f64>().collect())
    }

    pub fn from_tensor<const D: usize>(tensor: Tensor<D>) -> Self {
        Self::from_data(&tensor.into_data())
    }

    pub fn download(tensor: DispatchTensor) -> Self {
        // Reading does not look at the static rank.
        Self::from_tensor(Tensor::<1>::from_dispatch(tensor))
    }

    pub fn to_tensor<const D: usize>(&self, device: &Device, dtype: DType) -> Tensor<D> {
        assert_eq!(self.shape.len(), D, "the rank of {:?}", self.shape);
        Tensor::from_dispatch(self.upload(device, dtype))
    }

    pub fn upload(&self, device: &Device, dtype: DType) -> DispatchTensor {
        Dispatch::float_from_data(self.to_data(dtype), device.as_dispatch())
    }

    /// The nearest values that `dtype` holds.
    pub fn rounded(&self, dtype: DType) -> Self {
        Self::from_data(&self.to_data(dtype))
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        self.values[index.iter().zip(&self.shape).fold(0, |flat, (at, size)| flat * size + at)]
    }

    /// The index of the element at this position in `values`.
    pub fn index_of(&self, flat: usize) -> Vec<usize> {
        let stride = |axis: usize| self.shape[axis + 1..].iter().product::<usize>();
        (0..self.shape.len()).map(|axis| flat / stride(axis) % self.shape[axis]).collect()
    }

    pub fn map(&self, f: impl FnMut(f64) -> f64) -> Self {
        Self::new(&self.shape, self.values.iter().copied().map(f).collect())
    }

    pub fn zip(&self, other: &Self, f: impl Fn(f64, f64) -> f64) -> Self {
        assert_eq!(self.shape, other.shape);
        Self::new(&self.shape, self.values.iter().zip(&other.values).map(|(&a, &b)| f(a, b)).collect())
    }

    pub fn dot(&self, other: &Self) -> f64 {
        self.zip(other, |a, b| a * b).values.iter().sum()
    }

    /// Crops each axis, or extends it with zeros.
    pub fn resized(&self, shape: &[usize]) -> Self {
        if shape == self.shape {
            return self.clone();
        }
        let inside = |index: &[usize]| index.iter().zip(&self.shape).all(|(at, size)| at < size);
        Self::from_fn(shape, |index| if inside(index) { self.at(index) } else { 0.0 })
    }

    pub fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        let inner: usize = self.shape[axis + 1..].iter().product();
        let rows = self.values.chunks(self.shape[axis] * inner);
        let values = rows.flat_map(|row| &row[range.start * inner..range.end * inner]).copied().collect();
        let mut shape = self.shape.clone();
        shape[axis] = range.len();
        Self::new(&shape, values)
    }

    pub fn concat(parts: &[&Self], axis: usize) -> Self {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let mut values = Vec::new();
        for outer in 0..shape[..axis].iter().product() {
            for part in parts {
                let length: usize = part.shape[axis..].iter().product();
                values.extend(&part.values[outer * length..][..length]);
            }
        }
        Self::new(&shape, values)
    }

    fn to_data(&self, dtype: DType) -> TensorData {
        TensorData::new(self.values.clone(), self.shape.clone()).convert_dtype(dtype)
    }
}
