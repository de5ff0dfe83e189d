//! Replays a round of new tokens on a GPU as one graph, which saves the host hundreds of launches.

use std::{fmt, iter::zip};

use burn::{
    backend::{DispatchDevice, TensorMetadata, fusion::custom::StreamId},
    tensor::{DType, Tensor},
};
use kernels::common::warn_once;

use super::{
    NAME,
    passes::{Front, Passes, download},
};
use crate::{
    Error,
    models::{LanguageModel, ModelState},
    ops::backend::graph::{Graph, check_streams, duplicate, home_stream, overwrite},
};

/// A recording costs a few rounds. It waits for this many with the same sequences, and needs as many to come.
const PATIENCE: usize = 8;

#[derive(Debug)]
pub(super) struct Replay {
    /// That of the model's weights. All of the generator's work goes there, whichever thread asks for it.
    pub stream: StreamId,
    /// The last round's number of sequences, and how many rounds in a row had it.
    last: Option<(usize, usize)>,
    recording: Option<Recording>,
}

impl Replay {
    /// Only a GPU replays.
    pub fn new(model: &LanguageModel) -> Option<Self> {
        let weight = model.stored_embedding().without_autodiff();
        matches!(weight.device().as_dispatch(), DispatchDevice::Cube(_)).then(|| Self {
            stream: home_stream(weight.into_dispatch()),
            last: None,
            recording: None,
        })
    }

    /// As [`Passes::step`]. `state` must be that of the last round, less any finished sequences.
    pub fn step(
        &mut self,
        passes: &Passes,
        tokens: &[u32],
        state: ModelState,
        rounds_left: usize,
    ) -> Result<Front, Error> {
        assert!(StreamId::current() == self.stream, "a generator keeps to one stream");
        let repeats = self.last.filter(|&(last, _)| last == tokens.len()).map_or(0, |(_, repeats)| repeats);
        self.last = Some((tokens.len(), repeats + 1));
        if repeats == 0 {
            self.recording = None;
        }
        // A cache is longer at each round.
        if repeats == PATIENCE && rounds_left >= PATIENCE && !state.has_cache() {
            self.recording = (passes.model.check_blocks_replayable())
                .and_then(|()| Recording::new(passes, tokens, &state))
                .inspect_err(|reason| warn_once(format!("new tokens are not replayed as a graph: {reason}")))
                .ok();
        }
        match &self.recording {
            Some(recording) => recording.replay(passes, tokens),
            None => passes.step(tokens, state),
        }
    }
}

struct Recording {
    graph: Graph,
    ids: Tensor<2>,
    /// The graph reads it, and then replaces it.
    state: ModelState,
    logits: Tensor<3>,
}

impl Recording {
    fn new(passes: &Passes, tokens: &[u32], start: &ModelState) -> Result<Self, String> {
        check_streams(&passes.model)?;
        if start.parts().iter().any(|part| part.dtype() != DType::F32) {
            return Err("the state is not f32".into());
        }
        let ids =
            Tensor::<2>::from_dispatch(duplicate(passes.upload(tokens, [tokens.len(), 1]).into_dispatch()));
        let state = start.clone().map_parts(duplicate);
        let replace_state = |new: ModelState| {
            zip(state.parts(), new.parts()).for_each(|(old, new)| overwrite(old, Some(new)))
        };
        let (graph, logits) = Graph::record(&ids.device(), || {
            let (logits, end) = passes.launch_step(ids.clone(), state.clone())?;
            replace_state(end);
            Ok(logits)
        })?;
        // The run before the recording has moved it on.
        replace_state(start.clone());
        Ok(Self { graph, ids, state, logits })
    }

    fn replay(&self, passes: &Passes, tokens: &[u32]) -> Result<Front, Error> {
        log::trace!("a round of new tokens is replayed");
        overwrite(
            self.ids.clone().into_dispatch(),
            Some(passes.upload(tokens, self.ids.dims()).into_dispatch()),
        );
        // SAFETY: `self` holds what the graph reads and writes, and `passes` holds the weights. The generator
        // uses its clone of the state only once the logits have arrived. `step` has checked the stream.
        unsafe { self.graph.replay(NAME) }?;
        Ok(Front { logits: download(self.logits.clone())?, state: self.state.clone() })
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").finish_non_exhaustive()
    }
}
