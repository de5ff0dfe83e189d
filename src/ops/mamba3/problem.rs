//! Which kernel each path has for a call.

use burn::{backend::flex::FlexTensor, tensor::DType};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::{
    common::{Planned, wide_dtype},
    recurrence::Problem,
};

use crate::ops::{Path, Plannable};

/// Tensor cores have kernels for all of Mamba-3. The other paths run its linear recurrence on computed inputs, in
/// f32: to round those would add errors that the call's own inputs do not have.
pub(crate) struct Mamba3Problem {
    /// With a key head for each group.
    pub linear: Problem,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "only tensor cores plan with it"))]
    pub angles: usize,
}

impl Mamba3Problem {
    /// Whether this path has kernels for all of it. One token would fill a 64th of each of their products.
    pub(super) fn is_fused(&self, path: Path) -> bool {
        matches!(path, Path::TensorCore | Path::EmulatedTensorCore)
            && !kernels::common::is_single_step(&self.linear.sequences)
    }

    /// What this path's kernel is planned for.
    pub(super) fn on(&self, path: Path) -> Problem {
        let Problem { dtype, key_heads, value_heads, .. } = self.linear;
        let is_fused = self.is_fused(path);
        Problem {
            dtype: if is_fused && path == Path::TensorCore { dtype } else { wide_dtype(dtype) },
            key_heads: if is_fused { key_heads } else { value_heads },
            ..self.linear.clone()
        }
    }
}

impl Plannable for Mamba3Problem {
    fn dtype(&self) -> DType {
        self.linear.dtype
    }

    fn suits_tensor_cores(&self) -> bool {
        self.linear.suits_tensor_cores()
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
        let path = if emulate { Path::EmulatedTensorCore } else { Path::TensorCore };
        let dtype = if emulate { wide_dtype(self.linear.dtype) } else { self.linear.dtype };
        let problem = Problem { dtype, ..self.linear.clone() };
        // A single step is refused wherever a longer call would be.
        let fused = kernels::recurrence::tensor_core::mamba3::plan(&problem, self.angles, device, emulate)?;
        if self.is_fused(path) { Ok(fused) } else { self.portable(device) }
    }
}
