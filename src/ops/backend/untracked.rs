//! Native work on any number of float tensors that have no autodiff.

use burn::backend::{DispatchTensor, Flex, flex::FlexTensor};

use super::{unwrap, wrap};

/// The tensors must be on the Flex device.
pub(crate) fn on_cpu(
    tensors: Vec<DispatchTensor>,
    work: impl FnOnce(Vec<FlexTensor>) -> Vec<FlexTensor>,
) -> Vec<DispatchTensor> {
    work(tensors.into_iter().map(unwrap::<Flex>).collect()).into_iter().map(wrap::<Flex>).collect()
}

#[cfg(feature = "gpu")]
pub(crate) use gpu::{is_f32_on_gpu, launched, like_first_on_gpu, on_gpu, start_reading};

#[cfg(feature = "gpu")]
mod gpu {
    use std::{
        future::poll_fn,
        mem,
        task::{Context, Poll, Waker},
    };

    use burn::{
        backend::{Cube, DispatchDevice, DispatchTensor, TensorMetadata},
        tensor::{DType, Tensor},
    };
    use burn_cubecl::{CubeBackend, tensor::CubeTensor};
    use kernels::common::Spec;

    use super::{super::fusion::queue, unwrap, wrap};

    /// Queues `launch`, whose results are described by `results`. The tensors must be on one GPU.
    pub(crate) fn on_gpu(
        name: &'static str,
        tensors: Vec<DispatchTensor>,
        results: Vec<Spec>,
        launch: impl Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static,
    ) -> Vec<DispatchTensor> {
        let tensors = tensors.into_iter().map(|tensor| Some(unwrap::<Cube>(tensor))).collect();
        let results =
            queue(name, tensors, results, move |tensors| launch(tensors.into_iter().flatten().collect()));
        results.into_iter().map(wrap::<Cube>).collect()
    }

    /// As [`on_gpu`], for one result with the shape and the dtype of the first tensor.
    pub(crate) fn like_first_on_gpu(
        name: &'static str,
        tensors: Vec<DispatchTensor>,
        launch: impl Fn(Vec<CubeTensor>) -> CubeTensor + Send + Sync + 'static,
    ) -> DispatchTensor {
        let spec = Spec::new(tensors[0].shape(), tensors[0].dtype());
        on_gpu(name, tensors, vec![spec], move |tensors| vec![launch(tensors)]).remove(0)
    }

    /// Whether the training kernels can take this tensor, which has no autodiff.
    pub(crate) fn is_f32_on_gpu<const D: usize>(tensor: &Tensor<D>) -> bool {
        tensor.dtype() == DType::F32 && matches!(tensor.device().as_dispatch(), DispatchDevice::Cube(_))
    }

    /// The tensor's buffer, once everything in its queue has been launched. The device may still be busy.
    pub(crate) fn launched(tensor: DispatchTensor) -> CubeTensor {
        let lazy = unwrap::<Cube>(tensor);
        lazy.client.clone().resolve_tensor_float::<CubeBackend>(lazy)
    }

    /// Queues a copy of each f32 tensor's first value to the host now, for the future to wait for.
    pub(crate) fn start_reading(
        tensors: Vec<DispatchTensor>,
    ) -> impl Future<Output = Result<Vec<f32>, String>> + Send {
        let tensors: Vec<CubeTensor> = tensors.into_iter().map(launched).collect();
        let client = tensors[0].client.clone();
        let handles: Vec<_> = tensors.iter().map(|tensor| tensor.handle.clone()).collect();
        let mut reading = Box::pin(async move {
            let copy = client.read_async(handles);
            // The copy borrows the client, so it starts in here. Its own first poll would block.
            let mut has_paused = false;
            poll_fn(
                move |_| if mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending },
            )
            .await;
            let buffers = copy.await.map_err(|error| error.to_string())?;
            let values = buffers.iter().map(|bytes| bytemuck::pod_read_unaligned::<f32>(&bytes[..4]));
            Ok::<Vec<f32>, String>(values.collect())
        });
        assert!(reading.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        reading
    }
}
