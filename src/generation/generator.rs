use std::{collections::VecDeque, iter::FusedIterator};

use rand::{SeedableRng, rngs::StdRng};
use rayon::prelude::*;

use super::{
    GenerationConfig, NAME, Prompt,
    passes::{Front, Passes},
    sampling::{Draw, Sampler},
    sequence::{Sequence, compact},
};
#[cfg(feature = "gpu")]
use super::{gpu_rounds::GpuRounds, replay::Replay};
use crate::{
    Error,
    models::{LanguageModel, ModelState},
};

/// A new token of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The place of the sequence's prompt among the prompts.
    pub sequence: usize,
    /// The token's number in the vocabulary.
    pub id: u32,
    /// Why this is the sequence's last token, if it is.
    pub finish: Option<Finish>,
}

/// Why a sequence went no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The token is an end token, and so no part of the text.
    EndToken,
    /// The sequence has the most tokens allowed.
    MaxTokens,
}

/// Gives a [`Token`] for each unfinished sequence in turn, and runs the model when it needs more.
///
/// [`GenerationConfig::start`] makes one. Nothing follows an error.
#[derive(Debug)]
pub struct Generator {
    #[cfg(feature = "gpu")]
    gpu: Option<GpuRounds>,
    passes: Passes,
    sampler: Sampler,
    end_tokens: Vec<u32>,
    tokens_left: usize,
    prompts: usize,
    /// The sequences that go on, in order.
    live: Vec<Sequence>,
    /// Before the last round of tokens, with a row for each. Absent once all have finished.
    state: Option<ModelState>,
    /// What is yet to be given of that round.
    drawn: VecDeque<Token>,
}

impl Generator {
    pub(super) fn new(
        config: &GenerationConfig,
        model: &LanguageModel,
        prompts: &[Prompt],
    ) -> Result<Self, Error> {
        let start = || Self::after_prompts(config, model, prompts);
        #[cfg(feature = "gpu")]
        {
            let replay = config.replay.then(|| Replay::new(model)).flatten();
            let generator = replay.as_ref().map_or_else(start, |replay| replay.stream.executes(start))?;
            Ok(Self { gpu: GpuRounds::new(&generator.passes, &generator.sampler, replay), ..generator })
        }
        #[cfg(not(feature = "gpu"))]
        start()
    }

    /// Reads the prompts, and draws the first round on the host.
    fn after_prompts(
        config: &GenerationConfig,
        model: &LanguageModel,
        prompts: &[Prompt],
    ) -> Result<Self, Error> {
        let vocabulary = model.config().vocabulary;
        check(prompts, vocabulary)?;
        let sampler = Sampler::new(config, vocabulary)
            .ok_or_else(|| Error::invalid(NAME, "banned_tokens", "has every token", "to leave one"))?;
        let sequence = |(index, prompt): (usize, &Prompt)| Sequence {
            index,
            random: StdRng::seed_from_u64(prompt.seed),
            seen: (config.repetition_penalty != 1.0)
                .then(|| prompt.earlier_tokens.iter().chain(&prompt.tokens).copied().collect()),
            row: index,
            last_token: 0,
        };
        let mut generator = Self {
            #[cfg(feature = "gpu")]
            gpu: None,
            passes: Passes::new(model),
            sampler,
            end_tokens: config.end_tokens.clone(),
            tokens_left: config.max_tokens,
            prompts: prompts.len(),
            live: prompts.iter().enumerate().map(sequence).collect(),
            state: None,
            drawn: VecDeque::new(),
        };
        generator.draw(generator.passes.read(prompts)?)?;
        Ok(generator)
    }

    /// Runs to the end. Returns the tokens that each sequence has yet to give, without its end token.
    pub fn into_sequences(self) -> Result<Vec<Vec<u32>>, Error> {
        let mut sequences = vec![Vec::new(); self.prompts];
        for token in self {
            let Token { sequence, id, finish } = token?;
            sequences[sequence].extend((finish != Some(Finish::EndToken)).then_some(id));
        }
        Ok(sequences)
    }

    /// Ends a sequence, which gives no more tokens. The others go on as they would have.
    pub fn stop(&mut self, sequence: usize) {
        self.live.retain(|live| live.index != sequence);
        self.drawn.retain(|token| token.sequence != sequence);
        self.state.take_if(|_| self.live.is_empty());
    }

    fn advance(&mut self, state: ModelState) -> Result<(), Error> {
        #[cfg(feature = "gpu")]
        if let Some(gpu) = &mut self.gpu {
            let (draws, state) = gpu.draw(&self.passes, &mut self.live, state, self.tokens_left)?;
            return self.accept(&draws, state);
        }
        let (tokens, state) = compact(&mut self.live, state)?;
        self.draw(self.passes.step(&tokens, state)?)
    }

    fn draw(&mut self, Front { mut logits, state }: Front) -> Result<(), Error> {
        let vocabulary = logits.len() / self.live.len();
        let draw = |(logits, live): (&mut [f32], &mut Sequence)| {
            if let Some(seen) = &live.seen {
                self.sampler.penalise(logits, seen);
            }
            self.sampler.draw(logits, &mut live.random)
        };
        let draws: Vec<_> = logits.par_chunks_exact_mut(vocabulary).zip(&mut self.live).map(draw).collect();
        self.accept(&draws, state)
    }

    /// Takes a round, which has a draw for each row of its state.
    fn accept(&mut self, draws: &[Draw], state: ModelState) -> Result<(), Error> {
        self.tokens_left -= 1;
        let mut round = VecDeque::new();
        for live in &mut self.live {
            let id = draws[live.row].map_err(|logit| {
                let found = format!("gave sequence {} a logit of {logit}", live.index);
                Error::invalid(NAME, "model", found, "weights and a state that are finite")
            })?;
            let finish = match self.end_tokens.contains(&id) {
                true => Some(Finish::EndToken),
                false => (self.tokens_left == 0).then_some(Finish::MaxTokens),
            };
            live.last_token = id;
            if let Some(seen) = &mut live.seen {
                seen.insert(id);
            }
            round.push_back(Token { sequence: live.index, id, finish });
        }
        let mut tokens = round.iter();
        self.live.retain(|_| tokens.next().is_some_and(|token| token.finish.is_none()));
        (self.drawn, self.state) = (round, (!self.live.is_empty()).then_some(state));
        Ok(())
    }
}

impl Iterator for Generator {
    type Item = Result<Token, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.drawn.is_empty() {
            let state = self.state.take()?;
            if let Err(error) = self.advance(state) {
                return Some(Err(error));
            }
        }
        self.drawn.pop_front().map(Ok)
    }
}

impl FusedIterator for Generator {}

pub(super) fn check(prompts: &[Prompt], vocabulary: usize) -> Result<(), Error> {
    let invalid = |found: String, needed: &str| Err(Error::invalid(NAME, "prompts", found, needed));
    if prompts.is_empty() {
        return invalid("is empty".into(), "at least one");
    }
    for (index, Prompt { tokens, state, .. }) in prompts.iter().enumerate() {
        if tokens.is_empty() {
            return invalid(format!("has no token in prompt {index}"), "at least one, such as a start token");
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            let needed = format!("tokens below the model's {vocabulary}: is this the model's own tokenizer?");
            return invalid(format!("has token {token} in prompt {index}"), &needed);
        }
        if let Some(rows) = state.as_ref().and_then(ModelState::sequences).filter(|&rows| rows != 1) {
            return invalid(format!("has a state of {rows} sequences in prompt {index}"), "a state of one");
        }
    }
    Ok(())
}
