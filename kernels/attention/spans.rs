use std::ops::Range;

use crate::common::Sequences;

/// Where each sequence's new tokens lie, and where all of its tokens so far do. The new ones are the last.
#[derive(Clone, Debug)]
pub struct Spans {
    pub queries: Sequences,
    pub keys: Sequences,
}

impl Spans {
    /// Sequences that have no tokens but the new ones.
    pub fn fresh(tokens: &Sequences) -> Self {
        Self { queries: tokens.clone(), keys: tokens.clone() }
    }

    /// The tokens that came before a sequence's new ones, which is the position of the first of those.
    pub fn past(&self, sequence: usize) -> usize {
        self.keys.span(sequence).len() - self.queries.span(sequence).len()
    }

    /// Where a sequence's new tokens lie among the keys.
    pub fn newest(&self, sequence: usize) -> Range<usize> {
        let keys = self.keys.span(sequence);
        keys.start + self.past(sequence)..keys.end
    }
}
