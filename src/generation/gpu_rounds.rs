//! Rounds of new tokens on a GPU, which draws them itself. While a graph is replayed, the next round is queued before
//! the host waits for this one, so the device never waits for the host.

use burn::{
    backend::{DispatchDevice, fusion::custom::StreamId},
    tensor::{DType, Tensor},
};
use kernels::{
    common::Spec,
    matmul::gpu::MAX_STEP_ROWS,
    sampling::{Row, Sampling, TokenSet, token_or_fault},
};
use rand::RngExt;

use super::{
    passes::{Passes, device_failure},
    replay::Replay,
    sampling::{Draw, Sampler},
    sequence::{Sequence, compact},
};
use crate::{
    Error,
    models::ModelState,
    ops::backend::untracked::{Download, on_gpu},
};

#[derive(Debug)]
pub(super) struct GpuRounds {
    /// The round after the last one that was asked for, with the same rows.
    ahead: Option<Round>,
    replay: Option<Replay>,
    sampling: Sampling,
}

/// One that the device may still be working on.
#[derive(Debug)]
struct Round {
    /// `[rows, 1]`
    tokens: Tensor<2>,
    download: Download,
    /// Before those tokens.
    state: ModelState,
}

impl GpuRounds {
    /// `None` unless the model is on a GPU.
    pub fn new(passes: &Passes, sampler: &Sampler, replay: Option<Replay>) -> Option<Self> {
        let is_on_gpu = matches!(passes.device.as_dispatch(), DispatchDevice::Cube(_));
        let vocabulary = passes.model.config().vocabulary;
        is_on_gpu.then(|| Self { ahead: None, replay, sampling: sampler.for_gpu(vocabulary) })
    }

    /// Draws a token for each of the `live` sequences, from the `state` of the last round. Returns a draw for each row
    /// of the new state, and leaves each sequence's row in it.
    pub fn draw(
        &mut self,
        passes: &Passes,
        live: &mut [Sequence],
        state: ModelState,
        rounds_left: usize,
    ) -> Result<(Vec<Draw>, ModelState), Error> {
        let stream = self.replay.as_ref().map_or_else(StreamId::current, |replay| replay.stream);
        let round = stream.executes(|| self.next_round(passes, live, state, rounds_left))?;
        let tokens = round.download.wait().map_err(device_failure)?;
        Ok((tokens.into_iter().map(token_or_fault).collect(), round.state))
    }

    fn next_round(
        &mut self,
        passes: &Passes,
        live: &mut [Sequence],
        state: ModelState,
        rounds_left: usize,
    ) -> Result<Round, Error> {
        let round = match self.ahead.take() {
            Some(round) => round,
            None => {
                let (tokens, state) = compact(live, state)?;
                self.launch(passes, live, passes.upload(&tokens, [tokens.len(), 1]), state, rounds_left)?
            }
        };
        // A sequence that ends in this round keeps its row in the next. In a larger batch, that could choose the
        // others' kernels.
        let keeps_rows = round.tokens.dims()[0] == live.len() && live.len() <= MAX_STEP_ROWS;
        if keeps_rows && rounds_left > 1 && self.replay.as_ref().is_some_and(Replay::is_recorded) {
            let (tokens, state) = (round.tokens.clone(), round.state.clone());
            self.ahead = Some(self.launch(passes, live, tokens, state, rounds_left - 1)?);
        }
        Ok(round)
    }

    /// Queues a round. The sequences need not know their `last_tokens` yet.
    fn launch(
        &mut self,
        passes: &Passes,
        live: &mut [Sequence],
        last_tokens: Tensor<2>,
        state: ModelState,
        rounds_left: usize,
    ) -> Result<Round, Error> {
        let (logits, state) = match &mut self.replay {
            Some(replay) => replay.step(passes, last_tokens.clone(), state, rounds_left)?,
            None => passes.launch_step(last_tokens.clone(), state)?,
        };
        let logits = if logits.dtype() == DType::F64 { logits.cast(DType::F32) } else { logits };
        let (sampling, [_, _, vocabulary]) = (self.sampling.clone(), logits.dims());
        let row = |live: &mut Sequence| Row {
            mark: live.random.random(),
            seen: live.seen.as_ref().map(|seen| TokenSet::new(vocabulary, seen.iter().copied())),
        };
        let rows = Vec::from_iter(live.iter_mut().map(row));
        let (inputs, result) = (
            vec![logits.into_dispatch(), last_tokens.into_dispatch()],
            Spec::new([rows.len(), 1], DType::F32),
        );
        let mut tokens = on_gpu("draw_tokens", inputs, vec![result], move |inputs| {
            vec![sampling.draw(inputs[0].clone(), inputs[1].clone(), &rows)]
        });
        let download = Download::start(tokens.clone());
        Ok(Round { tokens: Tensor::from_dispatch(tokens.remove(0)), download, state })
    }
}
