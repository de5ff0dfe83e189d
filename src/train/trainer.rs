use std::{fmt, iter::zip};

use burn::{
    config::Config,
    tensor::{DType, Device, Tensor},
};

#[cfg(feature = "gpu")]
use super::replay::{Replay, duplicate_weights};
use super::{
    ClippedAdamW, ClippedAdamWConfig, CrossEntropy, Inputs, MuonConfig, Ranks, Task,
    all_reduce::{AllReduce, Backend},
    average::Average,
    carried::{Carried, kept},
    gradients::{Objective, Outcome, first_stages},
    optimizers::Optimizers,
    update::Updater,
    weights::{self, Trainable},
};
#[cfg(feature = "gpu")]
use crate::ops::accumulation::Accumulator;
use crate::{
    Error,
    models::{Architecture, LanguageModel, ModelState},
};

#[cfg(feature = "gpu")]
mod product_sums;
mod resume;

pub(crate) use resume::restore_adapters;

const NAME: &str = "Trainer";

/// Configures a [`Trainer`]. Neither `recompute` nor `replay` changes a bit of a language model's results, unless rows of
/// one token are recomputed: their first forward takes the single-step kernels, which round differently. In another task,
/// recomputation may add a tensor's gradients in another order.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct TrainerConfig {
    /// The optimizer's settings.
    pub optimizer: ClippedAdamWConfig,
    /// If set, Muon takes the blocks' projections from that optimizer.
    pub muon: Option<MuonConfig>,
    /// See [`CrossEntropy::with_logit_penalty`].
    #[config(default = 0.0)]
    pub logit_penalty: f64,
    /// Whether to keep only what enters each [layer](Task::layer), and run the layer again for its backward. That
    /// takes a second forward, and far less memory.
    #[config(default = false)]
    pub recompute: bool,
    /// Whether a GPU replays the forward and the backward as one graph, from the third batch in a
    /// row with one shape and the same key, if the task [allows it](Task::check_replayable).
    /// Other threads' work on that GPU waits during a recording.
    #[config(default = true)]
    pub replay: bool,
    /// Whether each of several [ranks](Trainer::with_ranks) on GPUs keeps only its own weights' gradients, as ranks on
    /// CPUs always do. They are then summed in every batch, and nothing is replayed. The results change by rounding.
    /// If one rank sets it, all do so.
    #[config(default = false)]
    pub shard_gradients: bool,
}

impl TrainerConfig {
    /// The optimizer's settings that the architecture's authors train with.
    pub fn recipe(architecture: Architecture) -> Self {
        Self::new(ClippedAdamWConfig::recipe(architecture))
    }

    /// Checks every setting, and starts training the model, which must be on an autodiff device.
    /// Its clones are left alone.
    pub fn init<M: Task>(&self, model: M) -> Result<Trainer<M>, Error> {
        let loss = CrossEntropy::new().with_logit_penalty(self.logit_penalty);
        loss.validate()?;
        let trainable = weights::trainable(&model);
        if trainable.is_empty() {
            let needed = "some that is not frozen, on an autodiff device";
            return Err(Error::invalid(NAME, "model", "has no trainable parameter", needed));
        }
        super::ties::check(NAME, &model, &trainable)?;
        let replayable = model.check_replayable();
        if let (Err(reason), true) = (&replayable, self.recompute) {
            let found = format!("is set for a task that is not replayable ({reason})");
            return Err(Error::invalid(NAME, "recompute", found, "one that repeats its forward exactly"));
        }
        if self.recompute && model.layers() == 0 {
            let needed = "a task that implements `layers` and `layer`";
            return Err(Error::invalid(NAME, "recompute", "is set, and the model has no layers", needed));
        }
        let optimizer = self.optimizer.init()?;
        let muon = self.muon.as_ref().map(|muon| muon.init(model.precision(), &trainable)).transpose()?;
        #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU replays"))]
        let updater = Updater::for_weights(NAME, &trainable)?;
        #[cfg(feature = "gpu")]
        let replay = match (self.replay && updater.is_gpu(), replayable) {
            (true, Ok(())) => Some(Replay::new()),
            (true, Err(reason)) => {
                kernels::common::warn_once(format!("training steps are not replayed as a graph: {reason}"));
                None
            }
            (false, _) => None,
        };
        #[cfg(feature = "gpu")]
        let owns_weights = replay.is_some() || self.shard_gradients && updater.is_gpu();
        #[cfg(feature = "gpu")]
        let model = match owns_weights {
            true => trainable[0].leaf.device().memory_persistent_allocations(model, duplicate_weights),
            false => model,
        };
        let threads = (trainable[0].leaf.device().without_autodiff() == Device::flex())
            .then(|| rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build().ok());
        Ok(Trainer {
            threads: threads.flatten(),
            #[cfg(feature = "gpu")]
            replay,
            #[cfg(feature = "gpu")]
            owns_weights,
            first_stages: first_stages(&model, &trainable),
            model,
            optimizers: Optimizers::new(optimizer, muon, &trainable),
            loss,
            recompute: self.recompute,
            shard_gradients: self.shard_gradients,
            ranks: Ranks::default(),
            backend: Backend::from_environment()?,
            all_reduce: None,
            #[cfg(feature = "gpu")]
            accumulator: None,
            carried: Carried::default(),
            #[cfg(feature = "gpu")]
            end: None,
            batches: 0,
            steps: 0,
        })
    }
}

/// What a step measured. The tensors are on the device, so only reading one waits for the step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The mean loss before the update: `[1]`. A language model's is the cross-entropy, in nats.
    pub loss: Tensor<1>,
    /// The length of all gradients together, before clipping: `[1]`. Unless it is finite, the update
    /// was skipped.
    pub gradient_norm: Tensor<1>,
    /// Whether the forward and the backward were replayed as a graph.
    pub replayed: bool,
}

/// A [`Task`] in training: each step is the forward, the loss, the backward and the update.
pub struct Trainer<M = LanguageModel> {
    /// Whether the weights are the trainer's alone, and so can stay at their addresses. A graph reads them there, and
    /// ranks that shard the gradients have no memory to spare for new ones.
    #[cfg(feature = "gpu")]
    owns_weights: bool,
    #[cfg(feature = "gpu")]
    replay: Option<Replay>,
    /// On the CPU, the threads that the forward and the backward run on. From outside a pool, each kernel would
    /// put this thread to sleep and wake another. In a shared one, a thread that holds Burn's graph could take
    /// up another's step meanwhile.
    threads: Option<rayon::ThreadPool>,
    model: M,
    /// For each trainable weight.
    first_stages: Vec<usize>,
    optimizers: Optimizers,
    loss: CrossEntropy,
    recompute: bool,
    shard_gradients: bool,
    ranks: Ranks,
    /// Forces the all-reduce path in a single process, to test it.
    backend: Option<Backend>,
    /// From the first step on, if a backend is forced or there is another rank.
    all_reduce: Option<AllReduce>,
    /// From the first step of several batches on, in a process alone on a GPU.
    #[cfg(feature = "gpu")]
    accumulator: Option<Accumulator>,
    carried: Carried,
    /// The state in which the last batch ended, whose shapes a recording takes.
    #[cfg(feature = "gpu")]
    end: Option<ModelState>,
    /// How many batches it has learnt from.
    batches: usize,
    steps: usize,
}

impl<M: Task> Trainer<M> {
    /// Learns from one batch. After an error, the weights, the optimizer and the state are as they were.
    ///
    /// A gradient that is not finite changes neither the weights nor the optimizer.
    pub fn step(&mut self, learning_rate: f64, batch: M::Batch) -> Result<Step, Error> {
        self.step_over(learning_rate, [batch])
    }

    /// Learns from several batches as from one that holds all their rows, in the memory of one and at most a
    /// second copy of the gradients. A batch that continues does so from the one in its place in the
    /// step before.
    pub fn step_over(
        &mut self,
        learning_rate: f64,
        batches: impl IntoIterator<Item = M::Batch>,
    ) -> Result<Step, Error> {
        ClippedAdamW::check_rate(learning_rate)?;
        let batches = batches.into_iter().map(|batch| self.model.inputs(batch));
        let (batches, trainable) = (batches.collect::<Result<Vec<_>, _>>()?, weights::trainable(&self.model));
        if batches.is_empty() {
            return Err(Error::invalid(NAME, "batches", "is empty", "at least one"));
        }
        batches.iter().try_for_each(|batch| batch.check(NAME))?;
        // A replay overwrites the state that the last one left, so every start is taken from it first.
        let starts = (0..batches.len()).map(|index| self.carried.start(NAME, &batches, index));
        let starts = starts.collect::<Result<Vec<_>, _>>()?;
        if batches.len() > 1 {
            // A later batch may yet be refused.
            self.carried.secure();
        }

        self.optimizers.shard(self.ranks, &trainable, &self.first_stages)?;
        if self.all_reduce.is_none() && (self.ranks.count() > 1 || self.backend.is_some()) {
            let shards = self.ranks.any(self.shard_gradients);
            self.all_reduce =
                Some(AllReduce::join(self.ranks, self.backend, shards, &trainable, &self.first_stages)?);
            // A graph cannot wait for the host to free a slot.
            #[cfg(feature = "gpu")]
            self.replay.take_if(|_| shards);
        }

        #[cfg(feature = "gpu")]
        self.begin_product_sums(batches.len(), &trainable);
        let is_alone = batches.len() == 1 && self.all_reduce.is_none();
        let (mut alone, mut average, mut ends, mut replayed) = (None, Average::default(), Vec::new(), false);
        for (index, (batch, start)) in batches.iter().zip(starts).enumerate() {
            self.release_outgrown_pages(&batch.device());
            let count = (!is_alone).then(|| self.count(batch)).transpose()?;
            if let Some((all_reduce, count)) = self.all_reduce.as_mut().zip(count.clone()) {
                all_reduce.begin_batch(count, index, batches.len())?;
            }
            #[cfg(feature = "gpu")]
            self.weigh_product_sums(count.clone(), &trainable);
            let (loss, gradients, end);
            (Outcome { loss, gradients, end }, replayed) = self.differentiate(batch, start, &trainable)?;
            if self.model.check_replayable().is_err() {
                // Burn keeps a batch norm's new statistics for each thread, until `valid` merges them.
                drop(self.model.valid());
            }
            self.batches += 1;
            ends.extend(kept(batch, &end, batches.len() > 1));
            match count {
                _ if self.all_reduce.is_some() => {}
                Some(count) => average.add(count, loss, gradients),
                None => alone = Some((loss, gradients)),
            }
        }
        let (loss, gradients) = match &mut self.all_reduce {
            Some(all_reduce) => all_reduce.finish(&trainable)?,
            None => alone.unwrap_or_else(|| average.finish()),
        };
        #[cfg(feature = "gpu")]
        let gradients = self.with_product_sums(gradients, average.share());

        if let Some((idle, _)) = zip(&trainable, &gradients)
            .find(|(_, gradient)| self.steps == 0 && self.all_reduce.is_none() && gradient.is_none())
        {
            log::warn!("`{}` is trainable, but the first step's loss does not depend on it", idle.name);
        }

        // The optimizer's state takes its memory in the first step.
        self.release_outgrown_pages(&loss.device());
        let gradient_norm =
            self.optimizers.apply(learning_rate, &mut self.model, (trainable, gradients), replayed)?;
        if let Some(all_reduce) = self.all_reduce.as_mut().filter(|_| self.ranks.count() > 1) {
            #[cfg(feature = "gpu")]
            let in_place = replayed || self.owns_weights && self.replay.is_none();
            #[cfg(not(feature = "gpu"))]
            let in_place = false;
            all_reduce.gather(&mut self.model, in_place)?;
        }
        self.carried = Carried { ends, gradient_norm: Some(gradient_norm.clone()) };
        self.steps += 1;
        Ok(Step { loss, gradient_norm, replayed })
    }

    /// Validation or the first batch outgrows CubeCL's first pages, which it would hold beside the new ones.
    fn release_outgrown_pages(&self, device: &Device) {
        if self.batches <= 1 {
            device.memory_cleanup();
        }
    }

    /// Makes each step the mean over the batches of all these ranks, which must start from the same
    /// weights and take the same steps. The first step connects them: by NCCL on CUDA if all can load it,
    /// and otherwise by MPI. After an error in a step, a rank should exit, since the others wait for it.
    ///
    /// The ranks share the optimizer's work and its state: each updates its own weights, and sends them to the others.
    pub fn with_ranks(self, ranks: Ranks) -> Self {
        Self {
            ranks,
            all_reduce: None,
            #[cfg(feature = "gpu")]
            accumulator: None,
            // A graph fills the buckets that it was recorded with, if any.
            #[cfg(feature = "gpu")]
            replay: self.replay.map(|_| Replay::new()),
            ..self
        }
    }

    /// Frees the memory that a [replayed](TrainerConfig::replay) step holds between steps, for other work such as a
    /// validation. Recording the graph again takes the time of a few steps, and changes no result.
    pub fn release_graph(&mut self) {
        #[cfg(feature = "gpu")]
        self.replay.iter_mut().for_each(Replay::release);
    }

    /// The model as it is now, which later steps leave alone.
    pub fn model(&self) -> M {
        #[cfg(feature = "gpu")]
        if self.owns_weights {
            return duplicate_weights(self.model.clone());
        }
        self.model.clone()
    }

    /// The model without the copy that [`model`](Self::model) may make, to read before the next step. That may change
    /// a clone of it too.
    pub fn borrow_model(&self) -> &M {
        &self.model
    }

    /// Ends the training, without the copy that [`model`](Self::model) may make.
    pub fn into_model(self) -> M {
        self.model
    }

    /// The number of parameters that learn.
    pub fn trainable_parameters(&self) -> usize {
        weights::trainable(&self.model).iter().map(|weight| weight.leaf.shape().num_elements()).sum()
    }

    /// Those since it was made, which leaves out any before a resume.
    pub(crate) fn steps(&self) -> usize {
        self.steps
    }

    fn count(&self, inputs: &Inputs) -> Result<Tensor<1>, Error> {
        let count = self.model.count(inputs)?.without_autodiff();
        match count.dims() {
            [1] => Ok(count.cast(DType::F32)),
            dims => Err(Error::invalid("Task", "count", format!("has shape {dims:?}"), "[1]")),
        }
    }

    /// Runs the forward and the backward. The flag is true if a recorded graph ran them.
    fn differentiate(
        &mut self,
        inputs: &Inputs,
        start: Option<ModelState>,
        trainable: &[Trainable],
    ) -> Result<(Outcome, bool), Error> {
        let objective = Objective {
            model: &self.model,
            trainable,
            first_stages: &self.first_stages,
            cross_entropy: self.loss,
            recompute: self.recompute,
            #[cfg(feature = "gpu")]
            accumulator: self.accumulator.as_ref(),
        };
        #[cfg(feature = "gpu")]
        if let Some(replay) = &mut self.replay {
            let outcome = replay.differentiate(
                &objective,
                inputs,
                start,
                self.end.as_ref(),
                self.all_reduce.as_mut(),
            )?;
            self.end = Some(outcome.end.clone());
            return Ok((outcome, replay.is_active()));
        }
        let mut differentiate = || objective.differentiate(inputs, start.as_ref(), self.all_reduce.as_mut());
        let outcome = match &self.threads {
            Some(threads) => threads.install(differentiate),
            None => differentiate(),
        };
        Ok((outcome?, false))
    }
}

impl<M: Task> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields
            .field("model", &std::any::type_name::<M>())
            .field("optimizer", &self.optimizers.adam)
            .finish_non_exhaustive()
    }
}
