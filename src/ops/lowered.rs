//! A recurrence that runs in the kernels of another.

use burn::{backend::flex::FlexTensor, tensor::DType};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::{
    common::{Planned, wide_dtype},
    recurrence::Problem,
};

use super::{Path, Plannable};

/// The other recurrence, in the call's dtype. Its inputs are computed, and to round them would add errors that the
/// call's own inputs do not have. So only tensor cores, which round their operands anyway, take them in half precision.
pub(super) struct Lowered(pub Problem);

impl Lowered {
    /// What this path's kernel is planned for.
    pub fn on(&self, path: Path) -> Problem {
        let dtype = if path == Path::TensorCore { self.0.dtype } else { wide_dtype(self.0.dtype) };
        Problem { dtype, ..self.0.clone() }
    }
}

impl Plannable for Lowered {
    fn dtype(&self) -> DType {
        self.0.dtype
    }

    fn suits_tensor_cores(&self) -> bool {
        self.0.suits_tensor_cores()
    }

    fn cpu(&self) -> Planned<FlexTensor> {
        self.on(Path::Cpu).cpu()
    }

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor> {
        self.on(Path::Portable).portable(device)
    }

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor> {
        self.on(if emulate { Path::EmulatedTensorCore } else { Path::TensorCore }).chunked(device, emulate)
    }
}
