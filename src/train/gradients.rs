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
    weights::{AnyRank, HEAD_STAGE, Trainable, add, first_stage, leaf},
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
    /// Of the last block.
    exit: Flow,
    end: ModelState,
}

struct Stage {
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
            let (flow, end) = model.stack(&pass, inputs.clone(), documents, starts, drop)?;
            let (loss, end) = (loss_of(flow)?, without_autodiff(end));
            self.collect(&mut loss.backward(), &mut gradients);
            return Ok(Outcome { loss: loss.inner(), gradients, end });
        }

        // The backward goes stage by stage: the head, each block from the last, and the embedding.
        let (device, frozen_blocks) = (self.device(), self.frozen_blocks());
        let Forward { stages, exit, end } = match self.recompute {
            true => self.keeping_entries(lesson, starts.clone())?,
            false => self.keeping_graphs(lesson, &pass, starts.clone())?,
        };
        let entry = leaves(exit, &device);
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
        let blocks = starts.into_iter().enumerate().skip(frozen_blocks);
        for ((index, start), Stage { entry, exit }) in zip(blocks, stages).rev() {
            let (entry, exit) = match exit {
                Some(exit) => (entry, exit),
                None => {
                    let entry = leaves(entry, &device);
                    (entry.clone(), model.block(index, &pass, entry, documents, start)?.0)
                }
            };
            exit_grads = backward(index + 1, Some(seed(&loss, exit, exit_grads)), Some(entry))?;
        }
        let exit = model.embed(&pass, inputs.clone());
        backward(0, exit.stream.is_tracked().then(|| seed(&loss, exit, exit_grads)), None)?;
        Ok(Outcome { loss, gradients, end: without_autodiff(end) })
    }

    /// A forward that keeps only what enters each block.
    fn keeping_entries(&self, lesson: &Lesson, starts: Vec<State>) -> Result<Forward, Error> {
        let (Lesson { inputs, documents, .. }, plain) = (lesson, self.model.valid());
        let pass = plain.begin(inputs.dims(), &inputs.device(), documents.as_ref())?;
        let (mut stages, mut frozen) = (Vec::new(), 0..self.frozen_blocks());
        let keep = |entry| stages.extend(frozen.next().is_none().then_some(Stage { entry, exit: None }));
        let (exit, end) = plain.stack(&pass, inputs.clone(), documents.as_ref(), starts, keep)?;
        Ok(Forward { stages, exit, end })
    }

    /// A forward in which each block has a graph of its own.
    fn keeping_graphs(&self, lesson: &Lesson, pass: &Pass, starts: Vec<State>) -> Result<Forward, Error> {
        let (model, device, frozen_blocks) = (self.model, self.device(), self.frozen_blocks());
        let (mut flow, mut stages, mut ends) =
            (model.embed(pass, lesson.inputs.clone()), Vec::new(), Vec::new());
        for (index, start) in starts.into_iter().enumerate() {
            let learns = index >= frozen_blocks;
            let entry = if learns { leaves(flow, &device) } else { flow };
            let end;
            (flow, end) = model.block(index, pass, entry.clone(), lesson.documents.as_ref(), start)?;
            stages.extend(learns.then(|| Stage { entry, exit: Some(flow.clone()) }));
            ends.push(end);
        }
        Ok(Forward { stages, exit: flow, end: ModelState::new(ends) })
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

fn leaves(Flow { stream, addend, v_first }: Flow, device: &Device) -> Flow {
    let leaf = |part: Tensor<3>| leaf(part.without_autodiff(), device);
    Flow { stream: leaf(stream), addend: addend.map(leaf), v_first: v_first.map(leaf) }
}

fn parts(flow: Option<Flow>) -> [Option<Tensor<3>>; 3] {
    flow.map(|flow| [Some(flow.stream), flow.addend, flow.v_first]).unwrap_or_default()
}

/// A root whose backward gives the flow's parts these gradients.
fn seed(loss: &Tensor<1>, flow: Flow, gradients: [Option<Tensor<3>>; 3]) -> Tensor<1> {
    let pairs =
        parts(Some(flow)).into_iter().zip(gradients).filter_map(|(part, gradient)| Some([part?, gradient?]));
    let kernel = match loss.device().as_dispatch() {
        DispatchDevice::Flex(_) => AnyKernel::Flex(Arc::new(Seed)),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => AnyKernel::Cube(Arc::new(Seed)),
        _ => {
            return pairs
                .map(|[part, gradient]| (part * gradient).sum().cast(loss.dtype()))
                .fold(loss.clone(), Tensor::add);
        }
    };
    let inputs = [loss.clone().into_dispatch()].into_iter().chain(pairs.flatten().map(Tensor::into_dispatch));
    let [root] = apply(kernel, inputs.map(Some).collect(), [Spec::new([1], loss.dtype())]);
    Tensor::from_dispatch(root)
}
