//! The forward and the backward of a step. They change no weight, so they can be recorded and replayed.

use std::{iter::zip, sync::Arc};

use burn::{
    backend::DispatchDevice,
    tensor::{Gradients, Tensor},
};
use kernels::{common::Spec, gradients::Seed};

use super::{
    Activations, CrossEntropy, Inputs, Task,
    all_reduce::AllReduce,
    weights::{AnyRank, LOSS_STAGE, Trainable, add},
};
#[cfg(feature = "gpu")]
use crate::ops::accumulation::Accumulator;
use crate::{
    Error,
    blocks::State,
    models::ModelState,
    ops::backend::{AnyKernel, MAX_INPUTS, apply},
};

/// Nothing here has autodiff.
#[derive(Clone, Debug)]
pub(super) struct Outcome {
    pub loss: Tensor<1>,
    /// For each trainable weight that the loss depends on.
    pub gradients: Vec<Option<AnyRank>>,
    pub end: ModelState,
}

pub(super) struct Objective<'a, M> {
    pub model: &'a M,
    pub trainable: &'a [Trainable],
    /// The [`first_stages`] of those weights.
    pub first_stages: &'a [usize],
    pub cross_entropy: CrossEntropy,
    pub recompute: bool,
    /// Takes the gradients that products find, which the outcome then lacks.
    #[cfg(feature = "gpu")]
    pub accumulator: Option<&'a Accumulator>,
}

/// The first stage that reads each weight, at any of its places.
pub(super) fn first_stages(model: &impl Task, trainable: &[Trainable]) -> Vec<usize> {
    let first = |weight: &Trainable| weight.places().map(|place| model.first_stage(&place.name)).min();
    let or_loss = |stage: Option<usize>| stage.filter(|&stage| stage <= model.layers()).unwrap_or(LOSS_STAGE);
    trainable.iter().map(first).map(or_loss).collect()
}

/// How many layers are recomputed together from the entry of this stage. A layer's graph takes about the memory of eight
/// entries, so the usual number minimises `layers / interval + 8 interval`. The first layers take more: by their
/// backward most entries are gone, and that leaves fewer beside the logits.
fn checkpoint_interval(stage: usize, layers: usize) -> usize {
    let best = |layers: usize| ((layers as f64 / 8.0).sqrt().round() as usize).max(1);
    if stage == 0 { 1 } else { best(layers.max(2 * (layers + 1 - stage))) }
}

/// What a forward leaves for a backward in stages.
struct Forward {
    /// One for each stage after the frozen ones.
    stages: Vec<Stage>,
    /// What enters the loss.
    exit: Activations,
    ends: Vec<State>,
}

struct Stage {
    index: usize,
    /// With autodiff, and no graph before it. Without one, it comes from running the stage before again.
    entry: Option<Activations>,
    /// With the graph from the entry. Without one, the stage must run again.
    exit: Option<Activations>,
}

impl<M: Task> Objective<'_, M> {
    /// An `all_reduce` takes each stage's gradients as soon as they are final, which leaves the outcome none.
    pub fn differentiate(
        &self,
        inputs: &Inputs,
        start: Option<&ModelState>,
        mut all_reduce: Option<&mut AllReduce>,
    ) -> Result<Outcome, Error> {
        #[cfg(feature = "gpu")]
        let _entered = self.accumulator.map(Accumulator::enter);
        if !self.recompute && all_reduce.is_none() {
            let (exit, end) = forward(self.model, inputs, start, |end| end)?;
            let root = self.loss(inputs, exit)?;
            let end = without_autodiff(end);
            let mut found = root.backward();
            let gradients = self.trainable.iter().map(|weight| weight.take_gradient(&mut found)).collect();
            return Ok(Outcome { loss: root.inner(), gradients, end });
        }

        // The backward goes stage by stage: the loss, each layer from the last, and the embedding.
        let Forward { mut stages, exit: entry, ends } = self.forward_in_stages(inputs, start)?;
        let root = self.loss(inputs, entry.clone())?;
        let loss = root.clone().inner();
        let mut gradients = vec![None; self.trainable.len()];
        let mut backward = |stage: usize, root: Option<Tensor<1>>, entry: Activations| {
            let mut entry_gradients = Activations::default();
            if let Some(mut found) = root.map(|root| root.backward()) {
                self.collect(stage, &mut found, &mut gradients)?;
                for (name, leaf) in entry.tensors() {
                    leaf.grad_remove(&mut found).into_iter().for_each(|grad| entry_gradients.set(name, grad));
                }
            }
            if let Some(all_reduce) = &mut all_reduce {
                all_reduce.take(stage, &loss, &mut gradients, self.trainable)?;
            }
            Ok::<_, Error>(entry_gradients)
        };
        let mut exit_gradients = backward(LOSS_STAGE, Some(root), entry)?;
        while let Some(first) = stages.iter().rposition(|stage| stage.entry.is_some()) {
            for (index, [entry, exit]) in
                self.graphs(stages.split_off(first), inputs, start)?.into_iter().rev()
            {
                exit_gradients = backward(index, seed(&loss, exit, exit_gradients), entry)?;
            }
        }
        Ok(Outcome { loss, gradients, end: without_autodiff(ModelState::new(ends)) })
    }

    /// The entry and the exit of each of these stages, of which the first has an entry.
    fn graphs(
        &self,
        stages: Vec<Stage>,
        inputs: &Inputs,
        start: Option<&ModelState>,
    ) -> Result<Vec<(usize, [Activations; 2])>, Error> {
        let (device, mut graphs) = (self.trainable[0].leaf.device(), Vec::<(_, [Activations; 2])>::new());
        for Stage { index, entry, exit } in stages {
            let entry = entry.unwrap_or_else(|| {
                let (_, [_, before]) = graphs.last().expect("the first stage has an entry");
                before.clone().leaves(&device)
            });
            let exit = match exit {
                Some(exit) => exit,
                None => run_stage(self.model, index, inputs, entry.clone(), start)?.0,
            };
            graphs.push((index, [entry, exit]));
        }
        Ok(graphs)
    }

    /// A forward in which each stage has a graph of its own, or under `recompute` none.
    ///
    /// It tracks just what one whole graph would. A kernel that finds more gradients is compiled to other roundings.
    fn forward_in_stages(&self, inputs: &Inputs, start: Option<&ModelState>) -> Result<Forward, Error> {
        let (plain, device) = (self.recompute.then(|| self.model.valid()), self.trainable[0].leaf.device());
        let first_learning = self.first_stages.iter().copied().fold(LOSS_STAGE, usize::min);
        let mut next_entry = 0;
        let (mut activations, mut stages, mut ends) = (Activations::default(), Vec::new(), Vec::new());
        for index in 0..=self.model.layers() {
            // Only recomputation reads the values of an entry or an exit again.
            let [entry, values] = match self.recompute {
                true => {
                    let entry = activations.clone().leaves(&device);
                    [entry.clone(), entry]
                }
                false => activations.clone().hollow_leaves(&device),
            };
            // Only its graph tells which results of the first layer that learns depend on its weights.
            let plain =
                plain.as_ref().filter(|_| index >= first_learning && (index == 0 || entry.needs_gradient()));
            let end;
            (activations, end) = match plain {
                Some(plain) => run_stage(plain, index, inputs, activations.without_autodiff(), start)?,
                None => run_stage(self.model, index, inputs, values, start)
                    .map(|(exit, end)| (exit.tracked_by_graph(), end))?,
            };
            if index >= first_learning {
                let follows_plain = stages.last().is_some_and(|before: &Stage| before.exit.is_none());
                let keeps_entry = plain.is_none() || !follows_plain || index == next_entry;
                if keeps_entry {
                    next_entry = index + checkpoint_interval(index, self.model.layers());
                }
                let exit = plain.is_none().then(|| activations.clone());
                let exit = if self.recompute { exit } else { exit.map(Activations::hollow) };
                stages.push(Stage { index, entry: keeps_entry.then_some(entry), exit });
            } else if activations.needs_gradient() {
                return Err(read_too_early("a weight that learns", index));
            }
            ends.extend(end);
        }
        Ok(Forward { stages, exit: activations.leaves(&device), ends })
    }

    fn loss(&self, inputs: &Inputs, activations: Activations) -> Result<Tensor<1>, Error> {
        let loss = self.model.loss(inputs, activations, self.cross_entropy)?;
        let refuse = |found: String, needed| Err(Error::invalid("Task", "loss", found, needed));
        match loss.dims() {
            [1] if loss.is_tracked() => Ok(loss),
            [1] => refuse("has no gradient".into(), "to depend on a weight that learns"),
            dims => refuse(format!("has shape {dims:?}"), "[1], the mean of its terms"),
        }
    }

    /// Adds the weights' gradients from the backward of `stage` to those so far.
    fn collect(
        &self,
        stage: usize,
        found: &mut Gradients,
        sums: &mut [Option<AnyRank>],
    ) -> Result<(), Error> {
        for ((weight, &first_stage), sum) in zip(zip(self.trainable, self.first_stages), sums) {
            let gradient = weight.take_gradient(found);
            if gradient.is_some() && stage < first_stage {
                return Err(read_too_early(&format!("`{}`", weight.name), stage));
            }
            *sum = sum.take().into_iter().chain(gradient).reduce(add);
        }
        Ok(())
    }
}

/// All stages but the loss. `keep` chooses from each layer's state before the next layer runs.
pub(super) fn forward(
    model: &impl Task,
    inputs: &Inputs,
    start: Option<&ModelState>,
    keep: impl Fn(State) -> State,
) -> Result<(Activations, ModelState), Error> {
    let (mut activations, mut ends) = (Activations::default(), Vec::new());
    for index in 0..=model.layers() {
        let end;
        (activations, end) = run_stage(model, index, inputs, activations, start)?;
        ends.extend(end.map(&keep));
    }
    Ok((activations, ModelState::new(ends)))
}

/// Only a layer returns a state, and only if the inputs keep one. Packed documents' states are large.
fn run_stage(
    model: &impl Task,
    stage: usize,
    inputs: &Inputs,
    mut activations: Activations,
    start: Option<&ModelState>,
) -> Result<(Activations, Option<State>), Error> {
    let Some(layer) = stage.checked_sub(1) else { return Ok((model.embed(inputs)?, None)) };
    let start = start.and_then(|start| start.blocks().get(layer)).cloned().unwrap_or_default();
    let end = model.layer(layer, inputs, &mut activations, start)?;
    Ok((activations, inputs.keeps_state().then_some(end)))
}

fn read_too_early(weight: &str, stage: usize) -> Error {
    let found = format!("is too late for {weight}, which stage {stage} reads");
    Error::invalid("Task", "first_stage", found, format!("at most {stage}"))
}

fn without_autodiff(state: ModelState) -> ModelState {
    state.map_parts(|part| AnyRank::from_dispatch(part).without_autodiff().into_dispatch())
}

/// A root whose backward gives the activations these gradients, if there are any.
fn seed(loss: &Tensor<1>, activations: Activations, gradients: Activations) -> Option<Tensor<1>> {
    let tracked = activations.tensors().filter(|(_, tensor)| tensor.is_tracked());
    let pairs = tracked.filter_map(|(name, tensor)| Some([tensor.clone(), gradients.find(name)?.clone()]));
    let mut pairs = pairs.peekable();
    pairs.peek()?;
    let kernel = match loss.device().as_dispatch() {
        DispatchDevice::Flex(_) => AnyKernel::Flex(Arc::new(Seed)),
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => AnyKernel::Cube(Arc::new(Seed)),
        _ => {
            let flat = |tensor: AnyRank| -> Tensor<1> { tensor.reshape([-1]) };
            let terms = pairs.map(|[part, gradient]| (flat(part) * flat(gradient)).sum().cast(loss.dtype()));
            return Some(terms.fold(loss.clone(), Tensor::add));
        }
    };
    let root = |pairs: &[[AnyRank; 2]]| {
        let inputs =
            [loss].into_iter().chain(pairs.as_flattened()).map(|tensor| Some(tensor.clone().into_dispatch()));
        let [root] = apply(kernel.clone(), inputs.collect(), [Spec::new([1], loss.dtype())]);
        Tensor::from_dispatch(root)
    };
    Vec::from_iter(pairs).chunks((MAX_INPUTS - 1) / 2).map(root).reduce(Tensor::add)
}
