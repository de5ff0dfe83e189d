use std::fmt;

use burn::{
    config::Config,
    tensor::{Device, Tensor},
};

#[cfg(feature = "gpu")]
use super::replay::{Replay, duplicate_weights};
use super::{
    Batch, ClippedAdamW, ClippedAdamWConfig, CrossEntropy, MuonConfig, Ranks,
    average::{Average, count_targets},
    batch::Lesson,
    carried::{Carried, kept},
    exchange::{Exchange, Route},
    gradients::{Objective, Outcome},
    muon::Muon,
    update::Updater,
    weights::{self, Trainable},
};
use crate::{
    Error,
    models::{Architecture, LanguageModel, names},
};

mod resume;

pub(crate) use resume::restore_adapters;

const NAME: &str = "Trainer";

/// Configures a [`Trainer`]. Neither `recompute` nor `replay` changes a bit of any result, unless rows of
/// one token are recomputed: their first forward takes the single-step kernels, which round differently.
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
    /// Whether to keep only what enters each block, and run the block again for its backward. That
    /// takes a second forward, and far less memory.
    #[config(default = false)]
    pub recompute: bool,
    /// Whether a GPU replays the forward and the backward as one graph, from the third batch in a
    /// row with one shape and the same documents. Turn it off if other threads use the same GPU
    /// meanwhile: the driver can refuse their work during the recording.
    #[config(default = true)]
    pub replay: bool,
}

impl TrainerConfig {
    /// The optimizer's settings that the architecture's authors train with.
    pub fn recipe(architecture: Architecture) -> Self {
        Self::new(ClippedAdamWConfig::recipe(architecture))
    }

    /// Checks every setting, and starts training the model, which must be on an autodiff device.
    /// Its clones are left alone.
    pub fn init(&self, model: LanguageModel) -> Result<Trainer, Error> {
        let loss = CrossEntropy::new().with_logit_penalty(self.logit_penalty);
        loss.validate()?;
        let trainable = weights::trainable(&model);
        if trainable.is_empty() {
            let needed = "some that is not frozen, on an autodiff device";
            return Err(Error::invalid(NAME, "model", "has no trainable parameter", needed));
        }
        let optimizer = self.optimizer.init()?;
        let muon = self.muon.as_ref().map(|muon| muon.init(&model, &trainable)).transpose()?;
        #[cfg_attr(not(feature = "gpu"), expect(unused_variables, reason = "only a GPU replays"))]
        let updater = Updater::for_weights(NAME, &trainable)?;
        #[cfg(feature = "gpu")]
        let (model, replay) = match self.replay && updater.is_gpu() {
            true => (
                trainable[0].leaf.device().memory_persistent_allocations(model, duplicate_weights),
                Some(Replay::new()),
            ),
            false => (model, None),
        };
        let threads = (trainable[0].leaf.device().without_autodiff() == Device::flex())
            .then(|| rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build().ok());
        Ok(Trainer {
            threads: threads.flatten(),
            #[cfg(feature = "gpu")]
            replay,
            model,
            optimizer,
            muon,
            loss,
            recompute: self.recompute,
            ranks: Ranks::default(),
            route: Route::from_environment()?,
            exchange: None,
            carried: Carried::default(),
            #[cfg(feature = "gpu")]
            end: None,
            batches: 0,
        })
    }
}

/// What a step measured. The tensors are on the device, so only reading one waits for the step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The mean cross-entropy before the update, in nats: `[1]`.
    pub loss: Tensor<1>,
    /// The length of all gradients together, before clipping: `[1]`. Unless it is finite, the update
    /// was skipped.
    pub gradient_norm: Tensor<1>,
    /// Whether the forward and the backward were replayed as a graph.
    pub replayed: bool,
}

/// A language model in training: each step is the forward, the loss, the backward and the update.
pub struct Trainer {
    /// A graph reads the weights at fixed addresses, so with one they are the trainer's alone.
    #[cfg(feature = "gpu")]
    replay: Option<Replay>,
    /// On the CPU, the threads that the forward and the backward run on. From outside a pool, each kernel would
    /// put this thread to sleep and wake another. In a shared one, a thread that holds Burn's graph could take
    /// up another's step meanwhile.
    threads: Option<rayon::ThreadPool>,
    model: LanguageModel,
    optimizer: ClippedAdamW,
    muon: Option<Muon>,
    loss: CrossEntropy,
    recompute: bool,
    ranks: Ranks,
    /// With one, even a process alone takes the way of several.
    route: Option<Route>,
    /// From the first step on, if there is a route or another rank.
    exchange: Option<Exchange>,
    carried: Carried,
    /// The state in which the last batch ended, whose shapes a recording takes.
    #[cfg(feature = "gpu")]
    end: Option<crate::models::ModelState>,
    /// How many it has learnt from.
    batches: usize,
}

impl Trainer {
    /// Learns from one batch. After an error, the weights, the optimizer and the state are as they were.
    ///
    /// A gradient that is not finite changes neither the weights nor the optimizer.
    pub fn step(&mut self, learning_rate: f64, batch: Batch) -> Result<Step, Error> {
        self.step_over(learning_rate, [batch])
    }

    /// Learns from several batches as from one that holds all their rows, in the memory of one and a
    /// second copy of the gradients. A batch that continues does so from the one in its place in the
    /// step before.
    pub fn step_over(
        &mut self,
        learning_rate: f64,
        batches: impl IntoIterator<Item = Batch>,
    ) -> Result<Step, Error> {
        ClippedAdamW::check_rate(learning_rate)?;
        let (batches, trainable) = (Vec::from_iter(batches), weights::trainable(&self.model));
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

        if self.exchange.is_none() && (self.ranks.count() > 1 || self.route.is_some()) {
            self.exchange = Some(Exchange::join(self.ranks, self.route, &trainable)?);
        }

        let is_alone = batches.len() == 1 && self.exchange.is_none();
        let (mut alone, mut average, mut ends, mut replayed) = (None, Average::default(), Vec::new(), false);
        for (index, (batch, start)) in batches.iter().zip(starts).enumerate() {
            let lesson = batch.lesson(start);
            if self.batches == 1 {
                // The first batch outgrew CubeCL's first pages, which it would hold beside the new ones.
                lesson.inputs.device().memory_cleanup();
            }
            let targets = (!is_alone).then(|| count_targets(&lesson));
            if let Some((exchange, targets)) = self.exchange.as_mut().zip(targets.clone()) {
                exchange.begin_batch(targets, index == 0, index + 1 == batches.len())?;
            }
            let (loss, gradients, end);
            (Outcome { loss, gradients, end }, replayed) = self.differentiate(lesson, &trainable)?;
            self.batches += 1;
            ends.extend(kept(batch, &end, batches.len() > 1));
            match targets {
                _ if self.exchange.is_some() => {}
                Some(targets) => average.add(targets, loss, gradients),
                None => alone = Some((loss, gradients)),
            }
        }
        let (loss, gradients) = match &mut self.exchange {
            Some(exchange) => exchange.finish(&trainable)?,
            None => alone.unwrap_or_else(|| average.finish()),
        };

        let Self { model, optimizer, .. } = self;
        let gradient_norm = match &mut self.muon {
            Some(muon) => muon.apply(optimizer, learning_rate, model, (trainable, gradients), replayed)?,
            None => optimizer.apply(learning_rate, model, trainable, gradients, replayed)?,
        };
        self.carried = Carried { ends, gradient_norm: Some(gradient_norm.clone()) };
        Ok(Step { loss, gradient_norm, replayed })
    }

    /// Makes each step the mean over the batches of all these ranks, which must start from the same
    /// weights and take the same steps. The first step connects them: by NCCL on CUDA if all can load it,
    /// and otherwise by MPI. After an error in a step, a rank should exit, since the others wait for it.
    pub fn with_ranks(self, ranks: Ranks) -> Self {
        Self {
            ranks,
            exchange: None,
            // A graph fills the buckets that it was recorded with, if any.
            #[cfg(feature = "gpu")]
            replay: self.replay.map(|_| Replay::new()),
            ..self
        }
    }

    /// Why the ranks sum their gradients more slowly than they could.
    pub(crate) fn exchange_warning(&self) -> Option<&str> {
        self.exchange.as_ref()?.warning.as_deref()
    }

    /// The model as it is now, which later steps leave alone.
    pub fn model(&self) -> LanguageModel {
        #[cfg(feature = "gpu")]
        if self.replay.is_some() {
            return duplicate_weights(self.model.clone());
        }
        self.model.clone()
    }

    /// Ends the training, without the copy that [`model`](Self::model) may make.
    pub fn into_model(self) -> LanguageModel {
        self.model
    }

    /// The number of parameters that learn.
    pub fn trainable_parameters(&self) -> usize {
        weights::trainable(&self.model).iter().map(|weight| weight.leaf.shape().num_elements()).sum()
    }

    /// The share of a step's products that frozen weights leave. A matrix has one for its forward, one for
    /// its input's gradient and one for its own.
    pub(crate) fn share_of_products(&self) -> f64 {
        let (trainable, is_tied) = (weights::trainable(&self.model), self.model.config().tied_head);
        let (first_stage, mut done, mut all) = (weights::first_stage(&trainable), 0, 0);
        for names::Weight { name, id, shape } in names::list(&self.model) {
            let is_table = name == "embedding.weight";
            let size: usize = if is_table && !is_tied { 0 } else { shape.iter().product() };
            let passes_gradient = is_table || names::stage(&name) >= first_stage;
            let learns = trainable.iter().any(|weight| weight.id == id);
            (done, all) =
                (done + size * (1 + usize::from(passes_gradient) + usize::from(learns)), all + 3 * size);
        }
        done as f64 / all as f64
    }

    /// Says too whether a graph was replayed.
    fn differentiate(&mut self, lesson: Lesson, trainable: &[Trainable]) -> Result<(Outcome, bool), Error> {
        let objective =
            Objective { model: &self.model, trainable, loss: self.loss, recompute: self.recompute };
        #[cfg(feature = "gpu")]
        if let Some(replay) = &mut self.replay {
            let outcome =
                replay.differentiate(&objective, lesson, self.end.as_ref(), self.exchange.as_mut())?;
            self.end = Some(outcome.end.clone());
            return Ok((outcome, replay.is_active()));
        }
        let mut differentiate = || objective.differentiate(&lesson, self.exchange.as_mut());
        let outcome = match &self.threads {
            Some(threads) => threads.install(differentiate),
            None => differentiate(),
        };
        Ok((outcome?, false))
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields.field("model", self.model.config()).field("optimizer", &self.optimizer).finish_non_exhaustive()
    }
}
