//! Joins a [`Kernel`] to Burn's dispatch, autodiff and fusion, once for every op.

mod autodiff;
#[cfg(feature = "gpu")]
pub(crate) mod exclusive;
#[cfg(feature = "gpu")]
mod fusion;
#[cfg(feature = "gpu")]
pub(crate) mod graph;
#[cfg(feature = "gpu")]
mod recomputed;
pub(crate) mod untracked;

use std::sync::Arc;

use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchAutodiffContext, DispatchKindConversion, DispatchTensor, Flex,
    GradientCheckpointingStrategy,
    autodiff::checkpoint::strategy::{BalancedCheckpointing, CheckpointStrategy, NoCheckpointing},
    flex::FlexTensor,
    tensor::FloatTensor,
};
use kernels::common::{Kernel, Spec};

#[cfg(any(feature = "gpu", feature = "training"))]
pub(crate) use self::autodiff::MAX_INPUTS;
#[cfg(feature = "gpu")]
pub(crate) use self::recomputed::recomputed;

/// A kernel for one of the backends that have any.
#[derive(Clone)]
pub(crate) enum AnyKernel {
    Flex(Arc<dyn Kernel<FlexTensor>>),
    #[cfg(feature = "gpu")]
    Cube(Arc<dyn Kernel<burn_cubecl::tensor::CubeTensor>>),
}

/// Runs `kernel` as one differentiable operation whose results are described by `outputs`.
///
/// The inputs must be on the kernel's backend. There may be up to 13, and the first is present.
pub(crate) fn apply<const N: usize>(
    kernel: AnyKernel,
    inputs: Vec<Option<DispatchTensor>>,
    outputs: [Spec; N],
) -> [DispatchTensor; N] {
    let results = apply_all(kernel, inputs, outputs.into());
    results.try_into().unwrap_or_else(|_| panic!("the kernel does not return {N} tensors"))
}

/// As [`apply`], for any number of results.
#[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a queue needs shapes ahead"))]
pub(crate) fn apply_all(
    kernel: AnyKernel,
    inputs: Vec<Option<DispatchTensor>>,
    outputs: Vec<Spec>,
) -> Vec<DispatchTensor> {
    match kernel {
        AnyKernel::Flex(kernel) => apply_on::<Flex>(kernel, inputs),
        #[cfg(feature = "gpu")]
        AnyKernel::Cube(kernel) => {
            use burn::backend::TensorMetadata;

            let specs = inputs
                .iter()
                .map(|input| input.as_ref().map(|input| Spec::new(input.shape(), input.dtype())));
            let queued = fusion::Queued { kernel, inputs: specs.collect(), outputs };
            apply_on::<burn::backend::Cube>(Arc::new(queued), inputs)
        }
    }
}

fn apply_on<B: Backend>(
    kernel: Arc<dyn Kernel<FloatTensor<B>>>,
    inputs: Vec<Option<DispatchTensor>>,
) -> Vec<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B>
        + DispatchKindConversion<Autodiff<B, NoCheckpointing>>
        + DispatchKindConversion<Autodiff<B, BalancedCheckpointing>>,
{
    let contexts = inputs.iter().flatten().map(|tensor| tensor.autodiff);
    match contexts.fold(DispatchAutodiffContext::Disabled, DispatchAutodiffContext::merge) {
        DispatchAutodiffContext::Disabled => {
            let inputs = inputs.into_iter().map(|input| input.map(unwrap::<B>)).collect();
            kernel.forward(inputs, false).into_iter().map(wrap::<B>).collect()
        }
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Disabled) => {
            apply_tracked::<B, NoCheckpointing>(kernel, inputs)
        }
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced) => {
            apply_tracked::<B, BalancedCheckpointing>(kernel, inputs)
        }
    }
}

fn apply_tracked<B: Backend, C: CheckpointStrategy>(
    kernel: Arc<dyn Kernel<FloatTensor<B>>>,
    inputs: Vec<Option<DispatchTensor>>,
) -> Vec<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B, C>>,
{
    let lift = |tensor: DispatchTensor| match tensor.autodiff {
        DispatchAutodiffContext::Disabled => autodiff::constant::<B>(unwrap::<B>(tensor)),
        DispatchAutodiffContext::Enabled(_) => unwrap::<Autodiff<B, C>>(tensor),
    };
    let inputs = inputs.into_iter().map(|input| input.map(lift)).collect();
    autodiff::track::<B, C>(kernel, inputs).into_iter().map(wrap::<Autodiff<B, C>>).collect()
}

/// Where a tensor on a GPU stands in Burn's graph, if it has autodiff.
#[cfg(feature = "gpu")]
pub(super) fn node_on_gpu(tensor: DispatchTensor) -> Option<burn::backend::autodiff::NodeId> {
    use burn::backend::Cube;

    match tensor.autodiff {
        DispatchAutodiffContext::Disabled => None,
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Disabled) => {
            Some(unwrap::<Autodiff<Cube, NoCheckpointing>>(tensor).id())
        }
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced) => {
            Some(unwrap::<Autodiff<Cube, BalancedCheckpointing>>(tensor).id())
        }
    }
}

fn unwrap<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::try_into_backend(tensor)
        .expect("the kernel was planned for these tensors' backend")
        .float()
}

fn wrap<B: Backend>(tensor: FloatTensor<B>) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::from_backend(BackendTensor::Float(tensor))
}
