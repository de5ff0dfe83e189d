//! Tensors that the backward computes again, so that they need not be kept for it.
//!
//! Burn does that for a memory-bound node, but keeps the node's parent. So each tensor passes through
//! two nodes: an anchor that holds nothing, and its memory-bound child.

use std::{
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use burn::{
    backend::{
        Autodiff, Cube, DispatchAutodiffContext, DispatchKindConversion, DispatchTensor,
        GradientCheckpointingStrategy, TensorMetadata,
        autodiff::{
            NodeId,
            checkpoint::{
                base::Checkpointer,
                retro_forward::RetroForward,
                state::BackwardStates,
                strategy::{BalancedCheckpointing, CheckpointStrategy, NoCheckpointing},
            },
            grads::Gradients,
            ops::{Backward, Ops},
        },
        ops::FloatTensorOps,
        tensor::FloatTensor,
    },
    tensor::FloatDType,
};

use super::{unwrap, wrap};

/// The same values, which must be on one GPU. When the backward first reads one, it calls `again` for
/// all of them. That must use no autodiff, and should hold only tensors that the backward keeps anyway.
pub(crate) fn recomputed(
    values: Vec<DispatchTensor>,
    again: impl FnOnce() -> Vec<DispatchTensor> + Send + 'static,
) -> Vec<DispatchTensor> {
    let results = Arc::new(Mutex::new(Results { again: Some(Box::new(again)), values: Vec::new() }));
    let forget = |(index, value): (_, DispatchTensor)| match value.autodiff {
        DispatchAutodiffContext::Disabled => value,
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Disabled) => {
            forget::<NoCheckpointing>(value, results.clone(), index)
        }
        DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced) => {
            forget::<BalancedCheckpointing>(value, results.clone(), index)
        }
    };
    values.into_iter().enumerate().map(forget).collect()
}

fn forget<C: CheckpointStrategy>(
    value: DispatchTensor,
    results: Arc<Mutex<Results>>,
    index: usize,
) -> DispatchTensor
where
    DispatchTensor: DispatchKindConversion<Autodiff<Cube, C>>,
{
    let value = unwrap::<Autodiff<Cube, C>>(value);
    let primitive = value.primitive().clone();
    let nothing = Cube::float_empty([1].into(), &primitive.device(), FloatDType::F32);
    let anchor = Identity.prepare::<C>([value.node()]).compute_bound().stateless(nothing);
    // This strategy is the one that recomputes, whichever the device has.
    let child = Identity.prepare::<BalancedCheckpointing>([anchor.node()]).memory_bound();
    let child = child.retro_forward(Retrieval { results, index, anchor: anchor.node().id() });
    wrap::<Autodiff<Cube, C>>(child.parents([&anchor]).stateless(primitive))
}

struct Results {
    again: Option<Box<dyn FnOnce() -> Vec<DispatchTensor> + Send>>,
    /// Those that have been computed, and not yet taken.
    values: Vec<Option<DispatchTensor>>,
}

struct Retrieval {
    results: Arc<Mutex<Results>>,
    index: usize,
    anchor: NodeId,
}

impl RetroForward for Retrieval {
    fn forward(&self, states: &mut BackwardStates, node: NodeId) {
        // Burn counts this as a reader of the anchor.
        states.get_state::<FloatTensor<Cube>>(&self.anchor);
        let mut results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(again) = results.again.take() {
            results.values = again().into_iter().map(Some).collect();
        }
        let value = results.values[self.index].take().expect("a graph has one backward");
        states.save(node, unwrap::<Cube>(value));
    }
}

impl fmt::Debug for Retrieval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retrieval").field("index", &self.index).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct Identity;

impl Backward<Cube, 1> for Identity {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad = grads.consume::<Cube>(&ops.node);
        if let [Some(parent)] = ops.parents {
            grads.register::<Cube>(parent.id, grad);
        }
    }
}
