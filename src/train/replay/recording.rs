//! One recorded forward and backward, with the buffers that it reads.

use std::iter::zip;

use burn::{
    backend::{
        Dispatch, DispatchTensor, TensorMetadata,
        ops::{FloatTensorOps, IntTensorOps},
    },
    tensor::{FloatDType, Int, IntDType, Tensor},
};
use kernels::common::{Capacity, Sequences};

use crate::{
    Documents, Error,
    models::ModelState,
    ops::backend::graph::{self, Graph, overwrite},
    train::{
        Inputs, Task,
        all_reduce::AllReduce,
        gradients::{Objective, Outcome},
        inputs::{Input, Values},
        weights::{AnyRank, duplicate, reshaped},
    },
};

pub(super) struct Recording {
    graph: Graph,
    /// The buffers that the graph reads, besides the weights.
    buffers: Vec<Vec<AnyRank>>,
    /// They hold the tables that the graph reads.
    documents: Option<Documents>,
    start: Option<ModelState>,
    outcome: Outcome,
    pub replays: usize,
}

pub(super) enum Failure {
    /// The work on the host depends on where the documents lie, so no graph serves others.
    ReadsDocuments,
    /// The work uploads a tensor, on a device that cannot record that.
    Uploads,
    Other(String),
}

impl From<String> for Failure {
    fn from(reason: String) -> Self {
        if graph::is_unrecordable(&reason) { Self::Uploads } else { Self::Other(reason) }
    }
}

impl Recording {
    /// With a capacity, it serves all documents that fit. `start` gives the shapes of the start state's rows.
    pub fn new(
        objective: &Objective<impl Task>,
        inputs: &Inputs,
        capacity: Option<Capacity>,
        start: Option<&ModelState>,
        mut all_reduce: Option<&mut AllReduce>,
    ) -> Result<Self, Failure> {
        graph::check_streams(objective.model).map_err(Failure::Other)?;
        let documents = match capacity.zip(inputs.sequences()) {
            Some((capacity, sequences)) => Some(Documents::with_capacity(&sequences, capacity)),
            None => inputs.documents.clone(),
        };
        let buffer = |part| graph::duplicate(capacity.into_iter().fold(part, zeros_for));
        let start = start.map(|state| state.clone().map_parts(buffer));
        let buffers =
            inputs.tensors.iter().map(|(_, input)| to_f32(input).into_iter().map(duplicate).collect());
        let buffers: Vec<Vec<_>> = buffers.collect();
        let mut work = || {
            let tensors =
                zip(&inputs.tensors, &buffers).map(|((name, like), parts)| (*name, from_f32(parts, like)));
            let inputs =
                Inputs { tensors: tensors.collect(), documents: documents.clone(), ..inputs.clone() };
            objective.differentiate(&inputs, start.as_ref(), all_reduce.as_deref_mut())
        };
        let was_read = || documents.as_ref().is_some_and(|documents| documents.sequences().was_read());
        if capacity.is_some() {
            // This run uploads the tables and lets the pools adapt to the larger buffers, so that the two
            // runs of the recording allocate alike.
            drop(work());
            inputs.device().sync().map_err(|error| Failure::Other(error.to_string()))?;
        }
        let recorded = (!was_read())
            .then(|| Graph::record(objective.model, &inputs.device(), work))
            .filter(|_| !was_read());
        let (graph, outcome) = recorded.ok_or(Failure::ReadsDocuments)??;
        Ok(Self { graph, buffers, documents, start, outcome, replays: 0 })
    }

    /// Whether it serves the documents of these inputs.
    pub fn fits(&self, inputs: &Inputs) -> bool {
        let Some((capacity, recorded)) = self.capacity().zip(self.documents.as_ref()) else {
            return self.documents == inputs.documents;
        };
        let fits = |own: Sequences| [own.batch, own.time] == recorded.dims() && capacity.holds(&own);
        inputs.sequences().is_some_and(fits)
    }

    pub fn replay(&self, inputs: &Inputs, start: Option<ModelState>) -> Result<Outcome, Error> {
        let sources = inputs.tensors.iter().flat_map(|(_, input)| to_f32(input));
        for (target, source) in zip(self.buffers.iter().flatten(), sources) {
            overwrite(target.clone().into_dispatch(), Some(source.into_dispatch()));
        }
        // Sequences that start afresh start from zeros.
        let mut sources = start.iter().flat_map(ModelState::parts);
        self.start.iter().flat_map(ModelState::parts).for_each(|target| overwrite(target, sources.next()));
        let sequences = self.capacity().and_then(|_| inputs.sequences());
        if let Some((recorded, sequences)) = self.documents.as_ref().zip(sequences.as_ref()) {
            graph::refill_tables(recorded.sequences(), sequences, self.buffers[0][0].clone().into_dispatch());
        }
        // SAFETY: `self` holds what the graph reads and returns, and the trainer holds the weights and any buckets at
        // their addresses. All of them are private to the trainer, and the key shows that this is the stream that recorded.
        unsafe { self.graph.replay("Trainer") }?;
        let Outcome { loss, gradients, end } = self.outcome.clone();
        let end = sequences.iter().fold(end, |end, sequences| end.map(|block| block.replayed_on(sequences)));
        Ok(Outcome { loss: duplicate(loss), gradients, end })
    }

    fn capacity(&self) -> Option<Capacity> {
        self.documents.as_ref()?.sequences().capacity()
    }
}

/// Zeros like a part of a state, with a row for each sequence of the capacity.
fn zeros_for(part: DispatchTensor, capacity: Capacity) -> DispatchTensor {
    let mut shape = part.shape();
    shape[0] = capacity.sequences;
    Dispatch::float_zeros(shape, &part.device(), FloatDType::F32)
}

/// An integer's two parts in f32 are its quotient and remainder by this, which are both exact.
const RADIX: i32 = 1 << 12;

/// A graph's buffers are f32.
fn to_f32(input: &Input) -> Vec<AnyRank> {
    match &input.0 {
        Values::Float(tensor) => vec![tensor.clone()],
        Values::Int(tensor) => {
            let flat: Tensor<1, Int> = tensor.clone().reshape([-1]);
            let high = flat.clone().div_scalar(RADIX);
            vec![high.clone().cast(FloatDType::F32), (flat - high * RADIX).cast(FloatDType::F32)]
        }
    }
}

/// The inverse of [`to_f32`].
fn from_f32(parts: &[AnyRank], like: &Input) -> Input {
    let part = |index: usize| reshaped(parts[index].clone(), like.describe().0).cast(IntDType::I32);
    Input(match like.0 {
        Values::Float(_) => Values::Float(parts[0].clone()),
        Values::Int(_) => Values::Int(Tensor::from_dispatch(Dispatch::int_add(
            (part(0) * RADIX).into_dispatch(),
            part(1).into_dispatch(),
        ))),
    })
}
