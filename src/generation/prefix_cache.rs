//! Keeps a model's state between the turns of a conversation.

use std::slice;

use super::{Prompt, generator::check, passes::Passes};
use crate::{
    Error,
    models::{LanguageModel, ModelState},
};

/// The state of one model after the tokens with which its next prompts will begin, so that those are read once.
///
/// A state cannot go back. A chat template may rewrite an answer once another turn follows it, so keep the
/// conversation up to the generation prompt, and let the next turn read the answer again.
///
/// ```
/// use burn::tensor::Device;
/// use burn_recurrent::{
///     generation::{GenerationConfig, PrefixCache},
///     models::{Architecture, LanguageModelConfig},
/// };
///
/// let model = LanguageModelConfig::preset(Architecture::Mamba2, 256, 64, 1).init(&Device::flex());
/// let mut cache = PrefixCache::new(&model);
/// for tokens in [&b"user: Hi\nbot:"[..], b"user: Hi\nbot: Hello\nuser: Bye\nbot:"] {
///     let tokens = Vec::from_iter(tokens.iter().map(|&byte| u32::from(byte)));
///     let prompt = cache.prompt(&tokens, tokens.len() - "bot:".len())?;
///     GenerationConfig::new(5).start(&model, [prompt])?.into_sequences()?;
/// }
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Debug)]
pub struct PrefixCache {
    passes: Passes,
    tokens: Vec<u32>,
    /// After those tokens, if there are any.
    state: Option<ModelState>,
}

impl PrefixCache {
    /// One that has read nothing.
    pub fn new(model: &LanguageModel) -> Self {
        Self { passes: Passes::new(model), tokens: Vec::new(), state: None }
    }

    /// How many of these tokens it has read already. That is none unless they go on from all that it holds.
    pub fn known(&self, tokens: &[u32]) -> usize {
        if tokens.len() > self.tokens.len() && tokens.starts_with(&self.tokens) {
            self.tokens.len()
        } else {
            0
        }
    }

    /// A prompt that stands for all of `tokens`. The cache then holds at least the first `kept` of them, but never the last.
    pub fn prompt(&mut self, tokens: &[u32], kept: usize) -> Result<Prompt, Error> {
        check(slice::from_ref(&Prompt::new(tokens)), self.passes.model.config().vocabulary)?;
        let (known, mut state) = (self.known(tokens), self.state.take());
        self.tokens.clear();
        state.take_if(|_| known == 0);
        let (prefix, rest) = tokens.split_at(kept.clamp(known, tokens.len() - 1));
        if prefix.len() > known {
            state = Some(self.passes.read(&[Prompt::new(&prefix[known..]).with_state(state)])?.state);
        }
        (self.tokens, self.state) = (prefix.into(), state.clone());
        Ok(Prompt { earlier_tokens: prefix.into(), ..Prompt::new(rest).with_state(state) })
    }
}
