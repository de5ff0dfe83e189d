//! Replays a round of new tokens on a GPU as one graph, which saves the host hundreds of launches.

use std::{fmt, iter::zip};

use burn::{
    backend::{DispatchDevice, fusion::custom::StreamId},
    tensor::Tensor,
};
use kernels::common::{Sequences, warn_once};

use super::{NAME, passes::Passes};
use crate::{
    Error,
    models::{LanguageModel, ModelState},
    ops::backend::graph::{
        Graph, check_streams, duplicate, home_stream, overwrite, overwrite_all, refill_tables,
    },
};

/// A recording costs a few rounds. It waits for this many with the same sequences, and needs as many to come.
const PATIENCE: usize = 8;
/// A recording serves until attention's caches are full. They get room for a quarter more, and for at least this many tokens.
const LEAST_ROOM: usize = 512;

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

    pub fn is_recorded(&self) -> bool {
        self.recording.is_some()
    }

    /// As [`Passes::launch_step`]. `state` must be that of the last round, less any finished sequences. The next
    /// round may overwrite both results, so whatever reads them must be queued before it.
    pub fn step(
        &mut self,
        passes: &Passes,
        ids: Tensor<2>,
        state: ModelState,
        rounds_left: usize,
    ) -> Result<(Tensor<3>, ModelState), Error> {
        assert!(StreamId::current() == self.stream, "a generator keeps to one stream");
        let [rows, _] = ids.dims();
        let repeats = self.last.filter(|&(last, _)| last == rows).map_or(0, |(_, repeats)| repeats);
        self.last = Some((rows, repeats + 1));
        let is_spent = self.recording.as_ref().is_some_and(Recording::is_spent);
        if repeats == 0 || is_spent {
            self.recording = None;
        }
        if (repeats == PATIENCE || repeats > PATIENCE && is_spent) && rounds_left >= PATIENCE {
            self.recording = (passes.model.check_blocks_replayable())
                .and_then(|()| Recording::new(passes, ids.clone(), &state, rounds_left))
                .inspect_err(|reason| warn_once(format!("new tokens are not replayed as a graph: {reason}")))
                .ok();
        }
        match &mut self.recording {
            Some(recording) => recording.replay(ids),
            None => passes.launch_step(ids, state),
        }
    }
}

struct Recording {
    graph: Graph,
    ids: Tensor<2>,
    /// The graph reads it, and then replaces it.
    state: ModelState,
    growth: Option<Growth>,
    logits: Tensor<3>,
}

/// Where the tokens lie in every one of attention's caches.
struct Growth {
    /// What the graph was recorded with, which holds the tables that it reads.
    recorded: Sequences,
    now: Sequences,
    room: usize,
}

impl Growth {
    /// Also returns the state with caches that have room for some rounds. `None` if it has no caches.
    fn new(state: &ModelState, rounds_left: usize) -> Result<Option<(Self, ModelState)>, String> {
        let (mut all, mut room) = (Vec::new(), 0);
        let state = state.clone().map_caches(|cache| {
            room = rounds_left.min(LEAST_ROOM.max(cache.sequences().longest() / 4));
            let cache = cache.with_room(room);
            all.push(cache.sequences().clone());
            cache
        });
        let Some(now) = all.pop() else { return Ok(None) };
        if all.iter().any(|other| *other != now) {
            return Err("its caches differ in length".into());
        }
        let recorded = one_longer(&now).growing(now.longest() + room);
        let state = state.map_caches(|cache| cache.holding(&recorded));
        Ok(Some((Self { recorded, now, room }, state)))
    }
}

fn one_longer(sequences: &Sequences) -> Sequences {
    let spans = sequences.spans().map(|span| span.start..span.end + 1).collect();
    Sequences::packed(sequences.batch, sequences.time, spans)
}

impl Recording {
    fn new(passes: &Passes, ids: Tensor<2>, start: &ModelState, rounds_left: usize) -> Result<Self, String> {
        check_streams(&passes.model)?;
        let fixed_parts = |state: &ModelState| state.clone().without_caches().parts();
        let ids = Tensor::<2>::from_dispatch(duplicate(ids.into_dispatch()));
        let (growth, roomy) = Growth::new(start, rounds_left)?.unzip();
        let state = roomy.unwrap_or_else(|| start.clone()).map_parts(duplicate);
        let replace_state =
            |new: &ModelState| overwrite_all(zip(fixed_parts(&state), fixed_parts(new)).map(Into::into));
        let (graph, logits) = Graph::record(&passes.model, &ids.device(), || {
            let (logits, end) = passes.launch_step(ids.clone(), state.clone())?;
            let mut is_in_place = true;
            replace_state(&end.map_caches(|cache| {
                is_in_place &= cache.sequences().is_growing();
                cache
            }));
            is_in_place
                .then_some(logits)
                .ok_or_else(|| Error::unsupported(NAME, "a block replaces its cache"))
        })?;
        // The run before the recording has moved it on.
        replace_state(start);
        Ok(Self { graph, ids, state, growth, logits })
    }

    /// Whether the caches have no room for another round.
    fn is_spent(&self) -> bool {
        self.growth.as_ref().is_some_and(|growth| growth.room == 0)
    }

    fn replay(&mut self, ids: Tensor<2>) -> Result<(Tensor<3>, ModelState), Error> {
        log::trace!("a round of new tokens is replayed");
        overwrite(self.ids.clone().into_dispatch(), Some(ids.into_dispatch()));
        let mut state = self.state.clone();
        if let Some(Growth { recorded, now, room }) = &mut self.growth {
            (*now, *room) = (one_longer(now), *room - 1);
            refill_tables(recorded, now, self.ids.clone().into_dispatch());
            state = state.map_caches(|cache| cache.holding(now));
        }
        // SAFETY: `self` holds what the graph reads and writes, and the generator holds the weights. Whatever uses the
        // results is queued on this stream between two replays. `step` has checked the stream.
        unsafe { self.graph.replay(NAME) }?;
        Ok((self.logits.clone(), state))
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").finish_non_exhaustive()
    }
}
