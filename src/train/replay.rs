//! Records a step's forward and backward on a GPU, and replays them as one graph for as long as the
//! batches keep their shape. The update stays outside, so a recording that fails spoils nothing.

use burn::{backend::fusion::custom::StreamId, tensor::Device};

use super::{
    batch::Lesson,
    exchange::Exchange,
    gradients::{Objective, Outcome},
    weights::{duplicate, leaf, map_trainable},
};
use crate::{
    Documents, Error,
    kernels::warn_once,
    models::{LanguageModel, ModelState},
    ops::backend::graph::{self, Graph, overwrite},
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
        self.documents.is_none() || graph::is_on_cuda(&self.device)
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
        let grows = self.carries_state && last_end.is_some_and(ModelState::has_cache);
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
    graph: Graph,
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
        graph::check_streams(objective.model)?;
        let (device, start) = (inputs.device(), start.map(|state| state.map_parts(graph::duplicate)));
        let lesson = Lesson { inputs: duplicate(inputs), targets: duplicate(targets), documents, start };
        let (graph, outcome) =
            Graph::record(&device, || objective.differentiate(&lesson, exchange.as_deref_mut()))?;
        Ok(Self { graph, lesson, outcome, replays: 0 })
    }

    fn replay(&self, lesson: Lesson) -> Result<Outcome, Error> {
        overwrite(self.lesson.inputs.clone().into_dispatch(), Some(lesson.inputs.into_dispatch()));
        overwrite(self.lesson.targets.clone().into_dispatch(), Some(lesson.targets.into_dispatch()));
        // Sequences that start afresh start from zeros.
        let mut sources = lesson.start.iter().flat_map(ModelState::parts);
        self.lesson
            .start
            .iter()
            .flat_map(ModelState::parts)
            .for_each(|target| overwrite(target, sources.next()));
        // SAFETY: `self` holds what the graph reads and returns, and the trainer holds the weights and any buckets at
        // their addresses. All of them are private to the trainer, and the key shows that this is the stream that recorded.
        unsafe { self.graph.replay("Trainer") }?;
        Ok(Outcome { loss: duplicate(self.outcome.loss.clone()), ..self.outcome.clone() })
    }
}

/// The same model, with trainable weights that no clone shares.
pub(super) fn duplicate_weights(model: LanguageModel) -> LanguageModel {
    map_trainable(model, |_, _, weight| {
        let device = weight.device();
        leaf(duplicate(weight.inner()), &device)
    })
}
