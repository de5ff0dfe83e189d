//! Records a step's forward and backward on a GPU, and replays them as one graph for as long as the
//! batches keep their shape. The update stays outside, so a recording that fails spoils nothing.

use burn::{
    backend::{Backend, BackendGraph, Dispatch, DispatchDevice, ExecutionError, fusion::custom::StreamId},
    tensor::{Device, Tensor},
};

use super::{
    batch::Lesson,
    carried::has_cache,
    exchange::Exchange,
    gradients::{Objective, Outcome, map_state},
    weights::{AnyRank, duplicate, leaf, map_trainable, with_rank},
};
use crate::{
    Documents, Error,
    kernels::{cube::is_cuda, portable::train::copy, warn_once},
    models::{LanguageModel, ModelState},
    ops::backend::untracked::on_gpu,
};

/// The steps of one shape that run eagerly before the first recording.
const FIRST_PATIENCE: usize = 2;
/// A recording costs a few steps, and has paid for itself once it has been replayed this often.
const WORTHWHILE_REPLAYS: usize = 16;

/// What a graph fixes.
#[derive(PartialEq)]
struct Key {
    dims: [usize; 2],
    device: Device,
    documents: Option<Documents>,
    /// A replay is ordered only with the work of the stream that recorded it.
    stream: StreamId,
}

impl Key {
    /// Documents upload tables, which only CUDA can do while it records.
    fn can_be_recorded(&self) -> bool {
        let device = self.device.clone().without_autodiff();
        self.documents.is_none()
            || matches!(device.as_dispatch(), DispatchDevice::Cube(device) if is_cuda(device))
    }
}

pub(super) struct Replay {
    /// Of the last step, and how many steps in a row had it.
    last: Option<(Key, usize)>,
    /// Doubles with each recording that is not worthwhile, so that changing shapes waste little time on them.
    patience: usize,
    /// Whether some step has gone on from a state.
    carries_state: bool,
    recording: Option<Recording>,
}

impl Replay {
    pub fn new() -> Self {
        Self { last: None, patience: FIRST_PATIENCE, carries_state: false, recording: None }
    }

    pub fn is_active(&self) -> bool {
        self.recording.is_some()
    }

    /// The objective's weights must stay at their addresses from call to call. The outcome's gradients
    /// and state hold until the next call. `last_end` is the state from the last call that succeeded.
    pub fn differentiate(
        &mut self,
        objective: &Objective,
        lesson: Lesson,
        last_end: Option<&ModelState>,
        mut exchange: Option<&mut Exchange>,
    ) -> Result<Outcome, Error> {
        let (inputs, documents) = (&lesson.inputs, lesson.documents.clone());
        let key =
            Key { dims: inputs.dims(), device: inputs.device(), documents, stream: StreamId::current() };
        let repeats = self.last.iter().find(|(last, _)| *last == key).map_or(0, |&(_, repeats)| repeats);
        if repeats == 0 || lesson.start.is_some() && !self.carries_state {
            self.recording = None;
        }
        self.carries_state |= lesson.start.is_some();
        // A cache that is carried on is longer at each step.
        let grows = self.carries_state && last_end.is_some_and(has_cache);
        if self.recording.is_none() && repeats >= self.patience && key.can_be_recorded() && !grows {
            self.patience *= 2;
            let start = last_end.filter(|_| self.carries_state).cloned();
            let lesson = Lesson { start, ..lesson.clone() };
            let recording = match exchange.as_deref_mut() {
                Some(exchange) => {
                    exchange.rehearse(|exchange| Recording::new(objective, lesson, Some(exchange)))?
                }
                None => Recording::new(objective, lesson, None),
            };
            self.recording = recording
                .inspect_err(|reason| {
                    warn_once(format!("training steps are not replayed as a graph: {reason}"))
                })
                .ok();
        }
        let outcome = match &mut self.recording {
            Some(recording) => {
                recording.replays += 1;
                if recording.replays == WORTHWHILE_REPLAYS {
                    self.patience = FIRST_PATIENCE;
                }
                recording.replay(lesson)?
            }
            None => objective.differentiate(&lesson, exchange)?,
        };
        self.last = Some((key, repeats + 1));
        Ok(outcome)
    }
}

struct Recording {
    graph: BackendGraph<Dispatch>,
    /// The buffers that the graph reads, besides the weights.
    lesson: Lesson,
    outcome: Outcome,
    replays: usize,
}

impl Recording {
    fn new(
        objective: &Objective,
        Lesson { inputs, targets, documents, start }: Lesson,
        mut exchange: Option<&mut Exchange>,
    ) -> Result<Self, String> {
        let (device, start) = (inputs.device(), start.map(|state| map_state(state, duplicate)));
        let lesson = Lesson { inputs: duplicate(inputs), targets: duplicate(targets), documents, start };
        let (dispatch, reason) = (device.as_dispatch(), |error: ExecutionError| error.to_string());

        // Nothing can be allocated while recording, so a run that is thrown away fills the pools.
        Dispatch::graph_prepare(dispatch).map_err(reason)?;
        let warm_up = objective.differentiate(&lesson, exchange.as_deref_mut());
        let synced = device.sync();
        drop(warm_up);
        let started = synced.and_then(|()| Dispatch::graph_start_capture(dispatch));
        let outcome = started
            .map_err(reason)
            .and_then(|()| objective.differentiate(&lesson, exchange).map_err(|error| error.to_string()));
        // This also ends a capture that never started.
        let graph = Dispatch::graph_stop_capture(dispatch);
        Ok(Self { outcome: outcome?, graph: graph.map_err(reason)?, lesson, replays: 0 })
    }

    fn replay(&self, lesson: Lesson) -> Result<Outcome, Error> {
        let device = lesson.inputs.device();
        overwrite(with_rank(self.lesson.inputs.clone()), Some(with_rank(lesson.inputs)));
        overwrite(with_rank(self.lesson.targets.clone()), Some(with_rank(lesson.targets)));
        // Sequences that start afresh start from zeros.
        let mut sources = tensors(lesson.start).into_iter();
        tensors(self.lesson.start.clone()).into_iter().for_each(|target| overwrite(target, sources.next()));
        // SAFETY: `self` holds what the graph reads and returns, the graph holds its scratch, and the
        // trainer holds the weights and any buckets at their addresses. All of them are private to the trainer, and
        // the key shows that this is the stream that recorded.
        unsafe { Dispatch::graph_replay(device.as_dispatch(), &self.graph) }.map_err(|error| {
            Error::unsupported("Trainer", format!("the step's graph did not start: {error}"))
        })?;
        Ok(Outcome { loss: duplicate(self.outcome.loss.clone()), ..self.outcome.clone() })
    }
}

fn tensors(state: Option<ModelState>) -> Vec<AnyRank> {
    let mut list = Vec::new();
    if let Some(state) = state {
        map_state(state, |tensor| {
            list.push(tensor.clone());
            tensor
        });
    }
    list
}

/// The same model, with trainable weights that no clone shares.
pub(super) fn duplicate_weights(model: LanguageModel) -> LanguageModel {
    map_trainable(model, |_, _, weight| {
        let device = weight.device();
        leaf(duplicate(weight.inner()), &device)
    })
}

/// Burn does not know of this write, so only a replay, which first empties its queue, may read `target`.
fn overwrite(target: AnyRank, source: Option<AnyRank>) {
    let tensors = [target].into_iter().chain(source).map(Tensor::into_dispatch).collect();
    on_gpu("overwrite", tensors, Vec::new(), |tensors| {
        copy::overwrite(&tensors[0], tensors.get(1).cloned());
        Vec::new()
    });
}
