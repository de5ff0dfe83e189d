//! The ops that take a state and return one, as a [`Call`](super::Call) sees them.

use burn::{
    backend::{DispatchTensor, flex::FlexTensor},
    tensor::DType,
};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
#[cfg(feature = "gpu")]
use kernels::rnn::gpu::Multiplier;
use kernels::{
    common::{Planned, Spec},
    conv, recurrence, rnn,
};

use super::{Path, Plannable, reference};
use crate::Error;

pub(super) trait Stateful: Plannable {
    /// The output and the final state.
    fn results(&self) -> [Spec; 2];

    /// Computes the results with Burn's tensor operations. All of `inputs` are wide.
    fn reference(&self, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2];

    /// Whether this path's kernel takes half-precision inputs in f32, and returns its output so.
    fn is_widened_on(&self, _: Path) -> bool {
        false
    }

    /// The inputs of this path's kernel, if they are not the op's own.
    fn lowered(
        &self,
        _: Path,
        inputs: Vec<Option<DispatchTensor>>,
    ) -> Result<Vec<Option<DispatchTensor>>, Error> {
        Ok(inputs)
    }
}

impl Plannable for recurrence::Problem {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn suits_tensor_cores(&self) -> bool {
        true
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        recurrence::cpu::plan(self)
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        recurrence::portable::plan(self, device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
        recurrence::tensor_core::plan(self, device, emulate)
    }
}

impl Stateful for recurrence::Problem {
    fn results(&self) -> [Spec; 2] {
        [self.output(), self.state()]
    }

    fn reference(&self, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2] {
        reference::recurrence(self, inputs)
    }
}

impl Plannable for conv::Problem {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn suits_tensor_cores(&self) -> bool {
        false
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        conv::cpu::plan(self)
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        conv::portable::plan(self, device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, _: &CubeDevice, _: bool) -> Planned<CubeTensor> {
        Err("a convolution has no use for tensor cores".into())
    }
}

impl Stateful for conv::Problem {
    fn results(&self) -> [Spec; 2] {
        [self.output(), self.state()]
    }

    fn reference(&self, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2] {
        reference::conv(self, inputs)
    }
}

impl Plannable for rnn::Problem {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn suits_tensor_cores(&self) -> bool {
        true
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        rnn::cpu::plan(self)
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        rnn::gpu::plan(self, Multiplier::Scalar, device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
        rnn::gpu::plan(self, if emulate { Multiplier::Emulated } else { Multiplier::TensorCores }, device)
    }
}

impl Stateful for rnn::Problem {
    fn results(&self) -> [Spec; 2] {
        [self.output(), self.state()]
    }

    fn reference(&self, inputs: Vec<Option<DispatchTensor>>) -> [DispatchTensor; 2] {
        reference::rnn(self, inputs)
    }
}
