//! Checks of an op's arguments against its first activation.

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Device, Tensor},
};
use kernels::{common::Sequences, recurrence};

use super::stateful::Stateful;
use crate::{Documents, Error};

pub(crate) const MAX_KEY_SIZE: usize = 256;
pub(crate) const MAX_VALUE_SIZE: usize = 512;

/// Collects an op's tensors in the order that its kernels take them, checking each on the way.
pub(super) struct Arguments {
    op: &'static str,
    first: &'static str,
    device: Device,
    dtype: DType,
    sequences: Sequences,
    tensors: Vec<Option<DispatchTensor>>,
    are_wide: Vec<bool>,
}

/// An op's arguments, all checked.
pub(super) struct Checked {
    pub op: &'static str,
    pub problem: Box<dyn Stateful>,
    pub device: Device,
    pub tensors: Vec<Option<DispatchTensor>>,
    /// For each tensor, whether kernels take it in the state's dtype.
    pub are_wide: Vec<bool>,
}

impl Arguments {
    /// `tensor` sets the batch, the length, the dtype and the device.
    pub fn new<const D: usize>(
        op: &'static str,
        first: &'static str,
        tensor: &Tensor<D>,
        documents: Option<&Documents>,
    ) -> Result<Self, Error> {
        let (dims, dtype) = (tensor.dims(), tensor.dtype());
        let (batch, time) = (dims[0], dims[1]);
        if dims.contains(&0) {
            return Err(Error::invalid(op, first, format!("has shape {dims:?}"), "no empty dimension"));
        }
        if batch.saturating_mul(time) > Sequences::MAX_TOKENS {
            let needed = format!("at most {} tokens in all", Sequences::MAX_TOKENS);
            return Err(Error::invalid(op, first, format!("has shape {dims:?}"), needed));
        }
        if !matches!(dtype, DType::F64 | DType::F32 | DType::BF16 | DType::F16) {
            return Err(Error::invalid(op, first, format!("is {}", dtype.name()), "f64, f32, bf16 or f16"));
        }
        let sequences = match documents {
            None => Sequences::rows(batch, time),
            Some(documents) if documents.dims() == [batch, time] => documents.sequences().clone(),
            Some(documents) => {
                let found = format!("covers [batch, time] = {:?}", documents.dims());
                return Err(Error::invalid(
                    op,
                    "documents",
                    found,
                    format!("{:?}, as `{first}` has", [batch, time]),
                ));
            }
        };
        let device = tensor.device().without_autodiff();
        Ok(Self { op, first, device, dtype, sequences, tensors: Vec::new(), are_wide: Vec::new() })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn sequences(&self) -> Sequences {
        self.sequences.clone()
    }

    /// Checks the heads and head sizes that the tensors named `key` and `value` imply.
    pub fn heads(
        &self,
        (key, [key_heads, key_size]): (&'static str, [usize; 2]),
        (value, [value_heads, value_size]): (&'static str, [usize; 2]),
    ) -> Result<(), Error> {
        for (name, size, most) in [(key, key_size, MAX_KEY_SIZE), (value, value_size, MAX_VALUE_SIZE)] {
            if !(1..=most).contains(&size) {
                return Err(Error::invalid(
                    self.op,
                    name,
                    format!("has head size {size}"),
                    format!("1 to {most}"),
                ));
            }
        }
        if value_heads == 0 || !value_heads.is_multiple_of(key_heads) {
            let needed = format!("a positive multiple of the {key_heads} that `{key}` has");
            return Err(Error::invalid(self.op, value, format!("has {value_heads} heads"), needed));
        }
        Ok(())
    }

    /// Adds a tensor that must have the activations' dtype.
    pub fn activation<const D: usize>(
        &mut self,
        name: &'static str,
        tensor: &Tensor<D>,
        dims: impl AsRef<[usize]>,
    ) -> Result<(), Error> {
        self.check(name, tensor, dims.as_ref(), self.dtype)?;
        self.are_wide.push(false);
        self.tensors.push(Some(tensor.clone().into_dispatch()));
        Ok(())
    }

    /// Adds a tensor that may have the activations' dtype or f32.
    pub fn wide<const D: usize>(
        &mut self,
        name: &'static str,
        tensor: Option<&Tensor<D>>,
        dims: &[usize],
    ) -> Result<(), Error> {
        if let Some(tensor) = tensor {
            self.check(name, tensor, dims, DType::F32)?;
        }
        self.are_wide.push(true);
        self.tensors.push(tensor.map(|tensor| tensor.clone().into_dispatch()));
        Ok(())
    }

    /// Adds a recurrence's next input, as its description has it. Only a wide one may be absent.
    pub fn described<const D: usize>(
        &mut self,
        problem: &recurrence::Problem,
        tensor: Option<&Tensor<D>>,
    ) -> Result<(), Error> {
        let (description, index) = (problem.description(), self.tensors.len());
        let (input, dims) = (description.inputs[index], problem.dims(description.shape(index)));
        match tensor {
            Some(tensor) if !input.role.is_wide() => self.activation(input.name, tensor, dims),
            _ => self.wide(input.name, tensor, &dims),
        }
    }

    /// Adds the start state, which every op takes last.
    pub fn finish<const D: usize>(
        mut self,
        problem: impl Stateful + 'static,
        state: Option<&Tensor<D>>,
    ) -> Result<Checked, Error> {
        let [_, final_state] = problem.results();
        self.wide("state", state, &final_state.shape)?;
        let Self { op, device, tensors, are_wide, .. } = self;
        Ok(Checked { op, problem: Box::new(problem), device, tensors, are_wide })
    }

    fn check<const D: usize>(
        &self,
        name: &'static str,
        tensor: &Tensor<D>,
        dims: &[usize],
        other_dtype: DType,
    ) -> Result<(), Error> {
        let invalid = |found: String, needed: String| Err(Error::invalid(self.op, name, found, needed));
        if tensor.dims() != dims {
            return invalid(format!("has shape {:?}", tensor.dims()), format!("{dims:?}"));
        }
        if ![self.dtype, other_dtype].contains(&tensor.dtype()) {
            let mut needed = format!("{}, as `{}` is", self.dtype.name(), self.first);
            if other_dtype != self.dtype {
                needed += &format!(", or {}", other_dtype.name());
            }
            return invalid(format!("is {}", tensor.dtype().name()), needed);
        }
        let device = tensor.device().without_autodiff();
        if device != self.device {
            return invalid(
                format!("is on {device:?}"),
                format!("{:?}, where `{}` is", self.device, self.first),
            );
        }
        Ok(())
    }
}
