use std::{ops::Range, sync::Arc};

/// The independent sequences of a `[batch, time]` input, as spans of its flattened tokens.
///
/// Spans are in order, do not overlap and do not cross rows. They may be empty, and may leave gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequences {
    pub batch: usize,
    pub time: usize,
    /// `None` when each row is one sequence.
    spans: Option<Arc<[Range<usize>]>>,
}

impl Sequences {
    /// Kernels count tokens in 32 bits, with room to round up to a chunk.
    pub const MAX_TOKENS: usize = i32::MAX as usize;

    pub fn rows(batch: usize, time: usize) -> Self {
        Self { batch, time, spans: None }
    }

    pub fn packed(batch: usize, time: usize, spans: Vec<Range<usize>>) -> Self {
        let rows = Self::rows(batch, time);
        if rows.spans().eq(spans.iter().cloned()) { rows } else { Self { spans: Some(spans.into()), ..rows } }
    }

    pub fn is_packed(&self) -> bool {
        self.spans.is_some()
    }

    pub fn count(&self) -> usize {
        self.spans.as_ref().map_or(self.batch, |spans| spans.len())
    }

    pub fn tokens(&self) -> usize {
        self.batch * self.time
    }

    pub fn span(&self, index: usize) -> Range<usize> {
        match &self.spans {
            Some(spans) => spans[index].clone(),
            None => index * self.time..(index + 1) * self.time,
        }
    }

    pub fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        (0..self.count()).map(|index| self.span(index))
    }

    pub fn has_empty(&self) -> bool {
        self.is_packed() && self.spans().any(|span| span.is_empty())
    }

    /// Whether some tokens belong to no sequence. Their outputs and gradients must be zero.
    pub fn has_padding(&self) -> bool {
        self.is_packed() && self.spans().map(|span| span.len()).sum::<usize>() < self.tokens()
    }
}
