//! Records a step's forward and backward on a GPU, and replays them as one graph for as long as the
//! batches keep their shape. The update stays outside, so a recording that fails spoils nothing.
//!
//! Where documents differ from batch to batch, the graph is recorded for a capacity of them. Its kernels
//! find the documents in tables, which are filled anew before each replay.

mod recording;

use burn::{
    backend::fusion::custom::StreamId,
    module::Module,
    tensor::{DType, Device, Shape},
};
use kernels::common::{Capacity, warn_once};

use self::recording::{Failure, Recording};
use super::{
    Inputs, Task,
    all_reduce::AllReduce,
    gradients::{Objective, Outcome},
    weights::{duplicate, leaf, map_trainable},
};
use crate::{Documents, Error, models::ModelState, ops::backend::graph};

/// The steps of one shape that run eagerly before the first recording.
const FIRST_PATIENCE: usize = 2;
/// A recording costs a few steps, and has paid for itself once it has been replayed this often.
const WORTHWHILE_REPLAYS: usize = 16;
/// A recording cannot add to the memory pools, and now and then needs more of them than its warm-up did.
const RETRIES: usize = 2;
/// A batch's number of documents varies by about its square root. A capacity has this many of those to spare.
const SPARE_DEVIATIONS: usize = 3;

/// What a graph fixes, whatever the documents.
#[derive(PartialEq)]
struct Key {
    tensors: Vec<(&'static str, (Shape, DType, Device))>,
    own: Vec<u64>,
    keeps_state: bool,
    /// A replay is ordered only with the work of the stream that recorded it.
    stream: StreamId,
}

impl Key {
    fn of(inputs @ Inputs { tensors, key, .. }: &Inputs) -> Self {
        let tensors = tensors.iter().map(|(name, input)| (*name, input.describe())).collect();
        Self { tensors, own: key.clone(), keeps_state: inputs.keeps_state(), stream: StreamId::current() }
    }

    fn can_be_recorded(&self, device: &Device) -> bool {
        self.tensors.iter().all(|(_, (shape, dtype, home))| {
            matches!(dtype, DType::F32 | DType::I32) && home == device && shape.num_elements() > 0
        })
    }
}

/// The last batches in a row with one key.
struct Streak {
    key: Key,
    /// Of the last one.
    documents: Option<Documents>,
    /// How many of them one graph could have served.
    batches: usize,
    /// The least that holds the documents of all, if any had some.
    capacity: Option<Capacity>,
    /// Whether their documents differed.
    varies: bool,
}

pub(super) struct Replay {
    streak: Option<Streak>,
    /// Doubles with each recording that is not worthwhile, so that changing shapes waste little time on them.
    patience: usize,
    /// Whether some step has gone on from a state.
    carries_state: bool,
    /// Whether the task has been seen to read its documents on the host.
    reads_documents: bool,
    /// The last key that this device could not record, since the task uploads a tensor for it.
    uploading_key: Option<Key>,
    recording: Option<Recording>,
}

impl Replay {
    pub fn new() -> Self {
        Self {
            streak: None,
            patience: FIRST_PATIENCE,
            carries_state: false,
            reads_documents: false,
            uploading_key: None,
            recording: None,
        }
    }

    pub fn is_active(&self) -> bool {
        self.recording.is_some()
    }

    /// The next batch records again, unless recordings have not been worthwhile.
    pub fn release(&mut self) {
        self.recording = None;
    }

    /// The objective's weights must stay at their addresses from call to call. The outcome's gradients
    /// and state hold until the next call. `last_end` is the state from the last call that succeeded.
    pub fn differentiate(
        &mut self,
        objective: &Objective<impl Task>,
        inputs: &Inputs,
        start: Option<ModelState>,
        last_end: Option<&ModelState>,
        mut all_reduce: Option<&mut AllReduce>,
    ) -> Result<Outcome, Error> {
        let takes_any_documents = objective.model.allows_empty_documents() && !self.reads_documents;
        let mut streak = self.extended_streak(inputs, takes_any_documents);
        if streak.batches == 0 || start.is_some() && !self.carries_state {
            self.recording = None;
        }
        self.carries_state |= start.is_some();
        let start_like = last_end.filter(|_| self.carries_state && inputs.keeps_state());
        // A cache that is carried on is longer at each step.
        let grows = start_like.is_some_and(ModelState::has_cache);
        let device = objective.trainable[0].leaf.device().without_autodiff();
        // Fixed documents may be uploaded in the middle of the work, which only CUDA can record.
        let can_be_fixed = inputs.documents.is_none() || graph::is_on_cuda(&device);
        let varies = streak.varies || inputs.fullest_row > 1;
        let capacity = streak.capacity.filter(|_| takes_any_documents && (varies || !can_be_fixed));
        let can_be_recorded = streak.key.can_be_recorded(&device)
            && self.uploading_key.as_ref() != Some(&streak.key)
            && (can_be_fixed || capacity.is_some());
        if self.recording.is_none() && streak.batches >= self.patience && can_be_recorded && !grows {
            self.patience *= 2;
            let capacity = capacity.map(|capacity| with_spares(capacity, inputs));
            let record = |all_reduce: Option<&mut AllReduce>| {
                Recording::new(objective, inputs, capacity, start_like, all_reduce)
            };
            let mut attempt = || match (all_reduce.as_deref_mut(), objective.accumulator) {
                (Some(all_reduce), _) => all_reduce.dry_run(|all_reduce| record(Some(all_reduce))),
                (None, Some(accumulator)) => Ok(accumulator.dry_run(|| record(None))),
                (None, None) => Ok(record(None)),
            };
            let mut recording = attempt()?;
            for _ in 0..RETRIES {
                if matches!(recording, Err(Failure::Other(_))) {
                    recording = attempt()?;
                }
            }
            self.recording = recording.map_err(|failure| self.note(failure, inputs)).ok();
        }
        let outcome = match &mut self.recording {
            Some(recording) => {
                recording.replays += 1;
                if recording.replays == WORTHWHILE_REPLAYS {
                    self.patience = FIRST_PATIENCE;
                }
                recording.replay(inputs, start)?
            }
            None => objective.differentiate(inputs, start.as_ref(), all_reduce)?,
        };
        streak.batches += 1;
        self.streak = Some(streak);
        Ok(outcome)
    }

    /// The streak with the documents of these inputs. Its count starts again if they need another graph.
    fn extended_streak(&mut self, inputs: &Inputs, takes_any_documents: bool) -> Streak {
        let (key, documents) = (Key::of(inputs), inputs.documents.clone());
        let last = self.streak.take().filter(|streak| streak.key == key);
        let (batches, capacity, varies, differs) = last.map_or((0, None, false, false), |last| {
            (last.batches, last.capacity, last.varies, last.documents != documents)
        });
        let may_be_packed = documents.is_some() || inputs.fullest_row > 1;
        let sequences = inputs.sequences().filter(|_| capacity.is_some() || may_be_packed);
        let capacity = sequences.map(|sequences| capacity.unwrap_or_default().including(&sequences));
        let is_served = match &self.recording {
            Some(recording) => recording.fits(inputs),
            None => !differs || takes_any_documents && capacity.is_some(),
        };
        Streak {
            key,
            documents,
            batches: if is_served { batches } else { 0 },
            capacity,
            varies: varies || differs,
        }
    }

    fn note(&mut self, failure: Failure, inputs: &Inputs) {
        let (steps, reason) = match failure {
            Failure::ReadsDocuments => {
                self.reads_documents = true;
                (
                    "training steps with changing documents",
                    "the model reads their positions on the host".into(),
                )
            }
            Failure::Uploads => {
                self.uploading_key = Some(Key::of(inputs));
                (
                    "training steps",
                    "only CUDA can record an upload, such as the one that splits long rows".into(),
                )
            }
            Failure::Other(reason) => ("training steps", reason),
        };
        warn_once(format!("{steps} are not replayed as a graph: {reason}. That changes only their speed"));
    }
}

/// Room for a batch that is somewhat fuller than any so far, and for one with the fullest row. Packing leaves the
/// shortest records for the last few rows, which then have many times the usual number.
fn with_spares(seen: Capacity, inputs: &Inputs) -> Capacity {
    let spared = |sequences: usize| sequences + SPARE_DEVIATIONS * sequences.isqrt();
    let [rows, time] = inputs.sequences().map_or([1, 0], |sequences| [sequences.batch, sequences.time]);
    let usual_rows = spared(seen.sequences * (rows - 1) / rows);
    let with_fullest_row = usual_rows + inputs.fullest_row.min(time) + 1;
    Capacity { sequences: spared(seen.sequences).max(with_fullest_row), ..seen }
}

/// The same model, with trainable weights that no clone shares.
pub(super) fn duplicate_weights<M: Module>(model: M) -> M {
    map_trainable(model, |_, _, weight| {
        let device = weight.device();
        leaf(duplicate(weight.inner()), &device)
    })
}
