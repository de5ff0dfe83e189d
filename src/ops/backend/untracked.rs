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
pub(crate) use gpu::{Download, is_f32_on_gpu, launched, like_first_on_gpu, on_gpu};

#[cfg(feature = "gpu")]
mod gpu {
    use std::{
        fmt,
        future::poll_fn,
        iter::zip,
        mem,
        pin::Pin,
        sync::{Mutex, PoisonError},
        task::{Context, Poll, Waker},
    };

    use burn::{
        backend::{Cube, DispatchDevice, DispatchTensor, TensorMetadata},
        tensor::{DType, Tensor, read_sync},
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

    type Pending = Pin<Box<dyn Future<Output = Result<Vec<f32>, String>> + Send>>;

    /// A copy to the host that has its place in the device's queue. An ordinary read takes its place only
    /// when it is waited for, behind all later work, and the device then idles until the host has queued more.
    ///
    /// The lock only makes it `Sync`.
    pub(crate) struct Download(Mutex<Option<Pending>>);

    impl Download {
        /// Of contiguous f32 tensors.
        pub fn start(tensors: Vec<DispatchTensor>) -> Self {
            let tensors: Vec<CubeTensor> = tensors.into_iter().map(launched).collect();
            let client = tensors[0].client.clone();
            let (handles, counts): (Vec<_>, Vec<_>) =
                tensors.iter().map(|tensor| (tensor.handle.clone(), tensor.meta.num_elements())).unzip();
            let mut pending: Pending = Box::pin(async move {
                let copy = client.read_async(handles);
                // The copy borrows the client, so it starts in here. Its own first poll would block.
                let mut has_paused = false;
                poll_fn(
                    move |_| {
                        if mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
                    },
                )
                .await;
                let buffers = copy.await.map_err(|error| error.to_string())?;
                let words = zip(&buffers, counts).flat_map(|(bytes, count)| &bytes.as_chunks().0[..count]);
                Ok(words.map(|&word| f32::from_ne_bytes(word)).collect())
            });
            assert!(pending.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            Self(Mutex::new(Some(pending)))
        }

        /// The tensors' values, end to end.
        pub fn wait(mut self) -> Result<Vec<f32>, String> {
            self.finish().expect("only this and the drop take the copy")
        }

        fn finish(&mut self) -> Option<Result<Vec<f32>, String>> {
            self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take().map(read_sync)
        }
    }

    impl Drop for Download {
        /// The copy's buffer must not go back to its pool while the device may still write to it.
        fn drop(&mut self) {
            self.finish();
        }
    }

    impl fmt::Debug for Download {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_struct("Download").finish_non_exhaustive()
        }
    }
}
