//! The forward and the backward of a step. They change no weight, so they can be recorded and replayed.

use std::{iter::zip, sync::Arc};

use burn::{
    backend::DispatchDevice,
    module::Module,
    tensor::{Device, Gradients, Tensor},
};

use super::{
    CrossEntropy,
    batch::Lesson,
    exchange::Exchange,
    weights::{AnyRank, HEAD_STAGE, Trainable, add, first_stage, with_autodiff},
};
use crate::{
    Error,
    blocks::{State, pass::Pass},
    kernels::{Spec, train::Seed},
    models::{Flow, LanguageModel, ModelState},
    ops::backend::{AnyKernel, apply},
};

/// Nothing here has autodiff.
#[derive(Clone, Debug)]
pub(super) struct Outcome {
    pub loss: Tensor<1>,
    /// For each trainable weight that the loss depends on.
    pub gradients: Vec<Option<AnyRank>>,
    pub end: ModelState,
}

pub(super) struct Objective<'a> {
    pub model: &'a LanguageModel,
    pub trainable: &'a [Trainable],
    pub loss: CrossEntropy,
    pub recompute: bool,
}

/// What a forward leaves for a backward in stages.
struct Forward {
    /// One for each block after the frozen ones.
    stages: Vec<Stage>,
    /// What enters the head.
    exit: Flow,
    end: ModelState,
}

struct Stage {
    /// With autodiff, and no graph before it.
    entry: Flow,
    /// With the graph from the entry. Without one, the block must run again.
    exit: Option<Flow>,
}

impl Objective<'_> {
    /// An `exchange` takes each stage's gradients as soon as they are final, which leaves the outcome none.
    pub fn differentiate(
        &self,
        lesson: &Lesson,
        mut exchange: Option<&mut Exchange>,
    ) -> Result<Outcome, Error> {
        let (Lesson { inputs, targets, .. }, documents, model) =
            (lesson, lesson.documents.as_ref(), self.model);
        let pass = model.begin(inputs.dims(), &inputs.device(), documents)?;
        let starts = model.start_states(lesson.start.clone())?;
        model.plan_stack(&pass, documents)?;
        let loss_of = |flow| {
            let (x, head) = model.head_operands(&pass, flow);
            let targets =
                pass.padding().into_iter().fold(targets.clone(), |ids, padding| ids.mask_fill(padding, -1.0));
            self.loss.mean_of_checked_head(x, head, targets)
        };
        let mut gradients = vec![None; self.trainable.len()];

        if !self.recompute && exchange.is_none() {
            let (flow, end) = model.stack(&pass, inputs.clone(), documents, starts)?;
            let (loss, end) = (loss_of(flow)?, without_autodiff(end));
            self.collect(&mut loss.backward(), &mut gradients);
            return Ok(Outcome { loss: loss.inner(), gradients, end });
        }

        // The backward goes stage by stage: the head, each block from the last, and the embedding.
        let Forward { stages, exit: entry, end } = self.forward_in_stages(lesson, &pass, starts.clone())?;
        let root = loss_of(entry.clone())?;
        let loss = root.clone().inner();
        let mut backward = |stage: usize, root: Option<Tensor<1>>, entry: Option<Flow>| {
            let mut found = root.map(|root| root.backward());
            found.iter_mut().for_each(|found| self.collect(found, &mut gradients));
            if let Some(exchange) = &mut exchange {
                exchange.take(stage, &loss, &mut gradients, self.trainable)?;
            }
            Ok::<_, Error>(parts(entry).map(|part| part?.grad_remove(found.as_mut()?)))
        };
        let mut exit_grads = backward(HEAD_STAGE, Some(root), Some(entry))?;
        let blocks = starts.into_iter().enumerate().skip(self.frozen_blocks());
        for ((index, start), Stage { entry, exit }) in zip(blocks, stages).rev() {
            let exit = match exit {
                Some(exit) => exit,
                None => model.block(index, &pass, entry.clone(), documents, start)?.0,
            };
            exit_grads = backward(index + 1, seed(&loss, exit, exit_grads), Some(entry))?;
        }
        backward(0, seed(&loss, model.embed(&pass, inputs.clone()), exit_grads), None)?;
        Ok(Outcome { loss, gradients, end: without_autodiff(end) })
    }

    /// A forward in which each block has a graph of its own, or under `recompute` none.
    ///
    /// It tracks just what one whole graph would. A kernel that finds more gradients is compiled to other roundings.
    fn forward_in_stages(&self, lesson: &Lesson, pass: &Pass, starts: Vec<State>) -> Result<Forward, Error> {
        let (Lesson { inputs, .. }, documents, device) = (lesson, lesson.documents.as_ref(), self.device());
        let plain = self.recompute.then(|| self.model.valid());
        let first_model = plain.as_ref().unwrap_or(self.model);
        let first_pass = first_model.begin(inputs.dims(), &inputs.device(), documents)?;
        let (mut flow, mut tracked) = (
            first_model.embed(&first_pass, inputs.clone()),
            [first_stage(self.trainable) == 0, false, false],
        );
        let (mut stages, mut ends, frozen_blocks) = (Vec::new(), Vec::new(), self.frozen_blocks());
        for (index, start) in starts.into_iter().enumerate() {
            let (learns, entry) = (index >= frozen_blocks, leaves(flow.clone(), tracked, &device));
            // Only its graph tells which results of the first block that learns depend on its weights.
            let keeps_graph = !self.recompute || learns && !tracked.contains(&true);
            let end;
            if keeps_graph {
                (flow, end) = self.model.block(index, pass, entry.clone(), documents, start)?;
                tracked = parts(Some(flow.clone())).map(|part| part.is_some_and(|part| part.is_tracked()));
            } else {
                tracked = [learns, learns, learns && entry.v_first.as_ref().is_none_or(Tensor::is_tracked)];
                let plain_entry = map_parts(flow, |_, part| part.without_autodiff());
                (flow, end) = first_model.block(index, &first_pass, plain_entry, documents, start)?;
            }
            stages.extend(learns.then(|| Stage { entry, exit: keeps_graph.then(|| flow.clone()) }));
            ends.push(end);
        }
        Ok(Forward { stages, exit: leaves(flow, tracked, &device), end: ModelState::new(ends) })
    }

    /// How many blocks come before the first weight that learns.
    fn frozen_blocks(&self) -> usize {
        first_stage(self.trainable).saturating_sub(1)
    }

    fn device(&self) -> Device {
        self.trainable[0].leaf.device()
    }

    /// Adds the weights' gradients from one backward to those so far.
    fn collect(&self, found: &mut Gradients, sums: &mut [Option<AnyRank>]) {
        for (weight, sum) in self.trainable.iter().zip(sums) {
            *sum = sum.take().into_iter().chain(weight.leaf.grad_remove(found)).reduce(add);
        }
    }
}

fn without_autodiff(state: ModelState) -> ModelState {
    state.map_parts(|part| AnyRank::from_dispatch(part).without_autodiff().into_dispatch())
}

/// Cuts the flow from its graph. Those of its [`parts`] that are `tracked` take a gradient.
fn leaves(flow: Flow, tracked: [bool; 3], device: &Device) -> Flow {
    map_parts(flow, |place, part| {
        with_autodiff(part.without_autodiff(), device).set_require_grad(tracked[place])
    })
}

fn map_parts(Flow { stream, addend, v_first }: Flow, change: impl Fn(usize, Tensor<3>) -> Tensor<3>) -> Flow {
    Flow {
        stream: change(0, stream),
        addend: addend.map(|addend| change(1, addend)),
        v_first: v_first.map(|v_first| change(2, v_first)),
    }
}

fn parts(flow: Option<Flow>) -> [Option<Tensor<3>>; 3] {
    flow.map(|flow| [Some(flow.stream), flow.addend, flow.v_first]).unwrap_or_default()
}

/// A root whose backward gives the flow's parts these gradients, if there are any.
fn seed(loss: &Tensor<1>, flow: Flow, gradients: [Option<Tensor<3>>; 3]) -> Option<Tensor<1>> {
    let pairs = zip(parts(Some(flow)), gradients).filter_map(|(part, gradient)| Some([part?, gradient?]));
    let mut pairs = pairs.peekable();
    pairs.peek()?;
    let kernel = match loss.device().as_dispatch() {
        DispatchDevice::Flex(_) => AnyKernel::Flex(Arc::new(Seed)),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => AnyKernel::Cube(Arc::new(Seed)),
        _ => {
            let terms = pairs.map(|[part, gradient]| (part * gradient).sum().cast(loss.dtype()));
            return Some(terms.fold(loss.clone(), Tensor::add));
        }
    };
    let inputs = [loss.clone().into_dispatch()].into_iter().chain(pairs.flatten().map(Tensor::into_dispatch));
    let [root] = apply(kernel, inputs.map(Some).collect(), [Spec::new([1], loss.dtype())]);
    Some(Tensor::from_dispatch(root))
}
