//! Decodes tokens as they come.

use std::{char::REPLACEMENT_CHARACTER, iter::zip};

use super::Tokenizer;

/// The tokens that stay for the next to be decoded beside. They hold a whole character, which is at
/// most four bytes, and keep the next from counting as a text's first, whose space may be dropped.
const CONTEXT: usize = 4;

/// Turns tokens into text one at a time, in constant time for each.
///
/// The pieces add up to what [`Tokenizer::decode`] makes of all the tokens, so none holds part of a
/// character.
///
/// ```
/// use burn_recurrent::data::Tokenizer;
///
/// let mut decoder = Tokenizer::bytes().decoder();
/// assert_eq!([110, 195, 169].map(|token| decoder.push(token)), ["n", "", "é"]);
/// assert_eq!(decoder.finish(), "");
/// ```
#[derive(Clone, Debug)]
pub struct Decoder {
    tokenizer: Tokenizer,
    recent: Vec<u32>,
    /// The start of those tokens' text, as far as it has been given out.
    given: String,
}

impl Tokenizer {
    /// A [`Decoder`] at the start of a text.
    pub fn decoder(&self) -> Decoder {
        Decoder { tokenizer: self.clone(), recent: Vec::new(), given: String::new() }
    }

    fn has_text(&self, token: u32) -> bool {
        token != self.end_token() && (token as usize) < self.vocabulary() && self.0.model.length(token) > 0
    }
}

impl Decoder {
    /// Goes on after these tokens, such as a prompt's, without giving their text.
    pub fn after(mut self, tokens: &[u32]) -> Self {
        self.recent.extend(tokens);
        self.forget_old_tokens();
        self.given = self.tokenizer.decode(&self.recent);
        self
    }

    /// Takes the next token, and returns the text that no later one can change.
    pub fn push(&mut self, token: u32) -> String {
        self.recent.push(token);
        // One bad byte turns a whole run of fallback bytes into U+FFFD, so a run waits for its end.
        if !self.tokenizer.has_text(token) || self.tokenizer.0.model.is_fallback_byte(token) {
            return String::new();
        }
        let new = self.beyond_given(self.settled());
        self.forget_old_tokens();
        self.given = self.settled();
        new
    }

    /// The text that was held back for tokens that never came.
    pub fn finish(self) -> String {
        self.beyond_given(self.tokenizer.decode(&self.recent))
    }

    /// A last U+FFFD may be a character's first bytes.
    fn settled(&self) -> String {
        let text = self.tokenizer.decode(&self.recent);
        text.strip_suffix(REPLACEMENT_CHARACTER).unwrap_or(&text).into()
    }

    fn beyond_given(&self, mut text: String) -> String {
        let shared = zip(text.chars(), self.given.chars()).take_while(|(new, old)| new == old);
        text.split_off(shared.map(|(character, _)| character.len_utf8()).sum())
    }

    fn forget_old_tokens(&mut self) {
        let Self { tokenizer, recent, .. } = self;
        let with_text = (0..recent.len()).rev().filter(|&at| tokenizer.has_text(recent[at]));
        // A cut inside a run of fallback bytes could split a character, and so spoil the rest of the run.
        let mut cuts = with_text.skip(CONTEXT - 1);
        let first = cuts.find(|&at| !tokenizer.0.model.is_fallback_byte(recent[at])).unwrap_or(0);
        self.recent.drain(..first);
    }
}
