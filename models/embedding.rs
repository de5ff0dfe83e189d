use std::sync::Arc;

use burn::{
    backend::DispatchDevice,
    module::{Module, Param},
    tensor::{DType, FloatDType, Int, Tensor, module::embedding},
};
use kernels::common::Spec;

use crate::ops::backend::{AnyKernel, apply};

/// Tokens as the kernels take them: in f32, which holds every id of a vocabulary exactly.
pub(crate) fn ids(tokens: Tensor<2, Int>) -> Tensor<2> {
    tokens.without_autodiff().cast(FloatDType::F32)
}

#[derive(Module, Debug)]
pub(super) struct Embedding {
    /// `[vocabulary, width]`
    pub weight: Param<Tensor<2>>,
}

impl Embedding {
    /// A token outside the vocabulary gives NaN, since to refuse it would wait for the device.
    pub fn forward(&self, ids: Tensor<2>) -> Tensor<3> {
        let weight = self.weight.val();
        let ([batch, time], [_, width]) = (ids.dims(), weight.dims());
        let kernel = match (weight.device().without_autodiff().as_dispatch(), weight.dtype()) {
            (DispatchDevice::Flex(_), DType::F32) => {
                AnyKernel::Flex(Arc::new(kernels::embedding::cpu::Lookup))
            }
            #[cfg(feature = "gpu")]
            (DispatchDevice::Cube(_), DType::F32) => {
                AnyKernel::Cube(Arc::new(kernels::embedding::portable::Lookup))
            }
            _ => return reference(weight, ids),
        };
        let inputs = vec![Some(weight.into_dispatch()), Some(ids.into_dispatch())];
        let [rows] = apply(kernel, inputs, [Spec::new([batch, time, width], DType::F32)]);
        Tensor::from_dispatch(rows)
    }

    /// Refuses a table that the device's kernels cannot index.
    pub fn check(&self) -> Result<(), String> {
        #[cfg(feature = "gpu")]
        if let DispatchDevice::Cube(device) = self.weight.device().without_autodiff().as_dispatch() {
            kernels::common::gpu::cube::check_fits(
                device,
                "the embedding",
                &Spec::new(self.weight.shape(), self.weight.dtype()),
                1,
            )?;
        }
        Ok(())
    }
}

fn reference(weight: Tensor<2>, ids: Tensor<2>) -> Tensor<3> {
    let known = ids.clone().clamp(0.0, weight.dims()[0] as f64 - 1.0);
    let dtype = if weight.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let poison = Tensor::<2>::zeros(ids.dims(), (&ids.device(), dtype));
    let poison = poison.mask_fill(known.clone().not_equal(ids), f32::NAN).unsqueeze_dim(2);
    embedding(weight, known.int()).cast(dtype) + poison
}
