//! Autodiff for tensors of any rank.

use burn::{
    backend::{
        Autodiff, Backend, BackendTensor, DispatchAutodiffContext, DispatchKindConversion, DispatchTensor,
        Flex, GradientCheckpointingStrategy, TensorMetadata,
        autodiff::{
            checkpoint::{
                base::Checkpointer,
                strategy::{BalancedCheckpointing, CheckpointStrategy, NoCheckpointing},
            },
            grads,
            ops::{Backward, Ops, OpsKind},
        },
        tensor::FloatTensor,
    },
    tensor::{Device, Gradients, Tensor, TensorData},
};

/// Makes a leaf of a tensor on an autodiff device, keeping its strides.
pub fn track(tensor: DispatchTensor) -> DispatchTensor {
    Tensor::<1>::from_dispatch(tensor).detach().require_grad().into_dispatch()
}

pub fn gradient(leaf: &DispatchTensor, gradients: &Gradients) -> Option<DispatchTensor> {
    Tensor::<1>::from_dispatch(leaf.clone()).grad(gradients).map(Tensor::into_dispatch)
}

/// The gradients of `Σ sum(output * cotangent)` over these pairs, whose cotangents have no autodiff.
///
/// The loss is never formed: each cotangent is handed to its output as it is. So an op sees the
/// cotangent's strides, and the device compiles no products and reductions.
pub fn backward(pairs: Vec<(DispatchTensor, DispatchTensor)>) -> Gradients {
    let root = match Tensor::<1>::from_dispatch(pairs[0].1.clone()).device() == Device::flex() {
        true => root_on::<Flex>(pairs),
        #[cfg(feature = "gpu")]
        false => root_on::<burn::backend::Cube>(pairs),
        #[cfg(not(feature = "gpu"))]
        false => unreachable!("this build has only the Flex device"),
    };
    Tensor::<1>::from_dispatch(root).backward()
}

fn root_on<B: Backend>(pairs: Vec<(DispatchTensor, DispatchTensor)>) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B>
        + DispatchKindConversion<Autodiff<B, NoCheckpointing>>
        + DispatchKindConversion<Autodiff<B, BalancedCheckpointing>>,
{
    match pairs[0].0.autodiff {
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced) => {
            root::<B, BalancedCheckpointing>(pairs)
        }
        _ => root::<B, NoCheckpointing>(pairs),
    }
}

/// A chain of nodes, each with the one before it and an output as its parents.
fn root<B: Backend, C: CheckpointStrategy>(pairs: Vec<(DispatchTensor, DispatchTensor)>) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B, C>>,
{
    let device = unwrap::<B>(pairs[0].1.clone()).device();
    let unread = B::float_from_data(TensorData::from([0f32]), &device);
    let mut root = FloatTensor::<Autodiff<B, C>>::new(unread.clone());
    for (output, cotangent) in pairs {
        let output = unwrap::<Autodiff<B, C>>(output);
        root = match Backward::<B, 2>::prepare::<C>(Seed, [root.node(), output.node()])
            .compute_bound()
            .stateful()
        {
            OpsKind::Tracked(node) => node.finish(unwrap::<B>(cotangent), unread.clone()),
            OpsKind::UnTracked(node) => node.finish(unread.clone()),
        };
    }
    <DispatchTensor as DispatchKindConversion<Autodiff<B, C>>>::from_backend(BackendTensor::Float(root))
}

fn unwrap<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    DispatchTensor::try_into_backend(tensor).expect("outputs and cotangents share a backend").float()
}

#[derive(Debug)]
struct Seed;

impl<B: Backend> Backward<B, 2> for Seed {
    type State = FloatTensor<B>;

    fn backward(self, ops: Ops<Self::State, 2>, grads: &mut grads::Gradients, _: &mut Checkpointer) {
        if let [_, Some(output)] = ops.parents {
            grads.register::<B>(output.id, ops.state);
        }
    }
}
