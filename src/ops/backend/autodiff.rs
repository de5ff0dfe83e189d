//! One backward launch for an operation with several differentiable outputs.
//!
//! A node in Burn's graph has one output, so the operation is a hidden hub with a child for each
//! output. Steps run deepest first: each child that the loss reaches leaves its gradient in a
//! shared slot, and then the hub runs the kernel's backward on whatever is there.

use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::{
    Autodiff, Backend,
    autodiff::{
        NodeId,
        checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
        grads::Gradients,
        ops::{Backward, Ops, OpsKind},
    },
    tensor::FloatTensor,
};
use kernels::common::Kernel;

/// An input, four weights and two matrices for each one's adapter.
pub(crate) const MAX_INPUTS: usize = 13;

type Tracked<B> = FloatTensor<Autodiff<B>>;
type Slots<B> = Arc<Mutex<Vec<Option<FloatTensor<B>>>>>;

/// Wraps a tensor that takes no gradient.
pub(super) fn constant<B: Backend>(tensor: FloatTensor<B>) -> Tracked<B> {
    Tracked::<B>::new(tensor)
}

/// Runs the kernel's forward and records its backward.
pub(super) fn track<B: Backend, C: CheckpointStrategy>(
    kernel: Arc<dyn Kernel<FloatTensor<B>>>,
    inputs: Vec<Option<Tracked<B>>>,
) -> Vec<Tracked<B>> {
    assert!(inputs.len() <= MAX_INPUTS, "a kernel takes at most {MAX_INPUTS} inputs");
    let primitives: Vec<_> =
        inputs.iter().map(|input| input.as_ref().map(|input| input.primitive().clone())).collect();
    // Absent parents and the hub need some tensor, which nothing reads.
    let placeholder = primitives[0].clone().expect("a kernel's first input is present");
    let absent = constant::<B>(placeholder.clone());
    let parents =
        std::array::from_fn(|index| inputs.get(index).and_then(Option::as_ref).unwrap_or(&absent).node());

    let OpsKind::Tracked(mut hub) =
        Backward::<B, MAX_INPUTS>::prepare::<C>(Hub, parents).compute_bound().stateful()
    else {
        return kernel.forward(primitives, false).into_iter().map(constant::<B>).collect();
    };
    let mut outputs = kernel.forward(primitives, true);
    let saved = outputs.split_off(outputs.len() - kernel.saved().len());
    let slots: Slots<B> = Arc::new(Mutex::new(vec![None; outputs.len()]));
    let kept = inputs.iter().enumerate().map(|(index, input)| input.as_ref().filter(|_| kernel.keeps(index)));
    let inputs = kept.map(|input| input.map(|input| hub.checkpoint(input))).collect();
    let hub = hub.finish(HubState { kernel, inputs, saved, slots: slots.clone() }, placeholder);

    let child = |(index, output)| match Backward::<B, 1>::prepare::<C>(Output, [hub.node()])
        .compute_bound()
        .stateful()
    {
        OpsKind::Tracked(node) => node.finish((slots.clone(), index), output),
        OpsKind::UnTracked(node) => node.finish(output),
    };
    outputs.into_iter().enumerate().map(child).collect()
}

#[derive(Debug)]
struct Output;

impl<B: Backend> Backward<B, 1> for Output {
    type State = (Slots<B>, usize);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (slots, index) = ops.state;
        slots.lock().unwrap_or_else(PoisonError::into_inner)[index] = Some(grads.consume::<B>(&ops.node));
    }
}

#[derive(Debug)]
struct Hub;

#[derive(Clone, Debug)]
struct HubState<B: Backend> {
    kernel: Arc<dyn Kernel<FloatTensor<B>>>,
    inputs: Vec<Option<NodeId>>,
    saved: Vec<FloatTensor<B>>,
    slots: Slots<B>,
}

impl<B: Backend> Backward<B, MAX_INPUTS> for Hub {
    type State = HubState<B>;

    fn backward(
        self,
        ops: Ops<Self::State, MAX_INPUTS>,
        grads: &mut Gradients,
        checkpointer: &mut Checkpointer,
    ) {
        let HubState { kernel, inputs, saved, slots } = ops.state;
        let output_grads = std::mem::take(&mut *slots.lock().unwrap_or_else(PoisonError::into_inner));
        let wanted: Vec<_> = ops.parents[..inputs.len()].iter().map(Option::is_some).collect();
        let inputs =
            inputs.into_iter().map(|id| id.map(|id| checkpointer.retrieve_node_output(id))).collect();
        for (parent, grad) in
            ops.parents.into_iter().zip(kernel.backward(inputs, saved, output_grads, &wanted))
        {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad.expect("a kernel returns every wanted gradient"));
            }
        }
    }
}
