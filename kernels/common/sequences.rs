use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// The independent sequences of a `[batch, time]` input, as spans of its flattened tokens.
///
/// Spans are in order, do not overlap and do not cross rows. They may be empty, and may leave gaps.
///
/// Sequences [with a capacity](Self::with_capacity) stand for any that fit it, so that one graph can serve
/// them all. Launches must then follow from the capacity alone, and kernels must find the spans in tables.
#[derive(Clone, Debug)]
pub struct Sequences {
    pub batch: usize,
    pub time: usize,
    /// `None` when each row is one sequence.
    packing: Option<Arc<Packing>>,
}

#[derive(Debug)]
struct Packing {
    spans: Box<[Range<usize>]>,
    capacity: Option<Capacity>,
    /// See [`Sequences::growing`].
    most_tokens: Option<usize>,
    /// Whether the host has read a span, other than to fill a table.
    was_read: AtomicBool,
    #[cfg(feature = "gpu")]
    tables: super::gpu::tables::Tables,
}

/// The packings that one graph serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// With the empty ones that fill it up, of which there is at least one.
    pub sequences: usize,
    pub has_padding: bool,
}

impl Capacity {
    /// The least that holds these sequences too.
    pub fn including(self, sequences: &Sequences) -> Self {
        Self {
            sequences: self.sequences.max(sequences.count() + 1),
            has_padding: self.has_padding || sequences.has_padding(),
        }
    }

    pub fn holds(self, sequences: &Sequences) -> bool {
        self.including(sequences) == self
    }
}

impl Sequences {
    /// Kernels count tokens in 32 bits, with room to round up to a chunk.
    pub const MAX_TOKENS: usize = i32::MAX as usize;

    pub fn rows(batch: usize, time: usize) -> Self {
        Self { batch, time, packing: None }
    }

    pub fn packed(batch: usize, time: usize, spans: Vec<Range<usize>>) -> Self {
        let rows = Self::rows(batch, time);
        if rows.spans().eq(spans.iter().cloned()) { rows } else { rows.with_packing(spans.into(), None) }
    }

    /// These sequences and then empty ones, standing for any that the capacity holds.
    pub fn with_capacity(&self, capacity: Capacity) -> Self {
        self.with_packing(self.filled_spans(capacity), Some(capacity))
    }

    /// These sequences and then empty ones, standing for themselves alone.
    pub fn filled_to(&self, capacity: Capacity) -> Self {
        self.with_packing(self.filled_spans(capacity), None)
    }

    /// These sequences, standing for themselves as they grow to `most_tokens` each where they lie. They are what
    /// attention's cache holds after a step that a graph replays, so kernels must find their lengths in tables.
    pub fn growing(&self, most_tokens: usize) -> Self {
        let packing =
            Packing { most_tokens: Some(most_tokens), ..Packing::new(self.spans().collect(), None) };
        Self { batch: self.batch, time: self.time, packing: Some(Arc::new(packing)) }
    }

    pub fn is_growing(&self) -> bool {
        self.most_tokens().is_some()
    }

    fn most_tokens(&self) -> Option<usize> {
        self.packing.as_ref()?.most_tokens
    }

    pub fn capacity(&self) -> Option<Capacity> {
        self.packing.as_ref()?.capacity
    }

    /// Whether something on the host has depended on the spans themselves. A graph then serves no others.
    pub fn was_read(&self) -> bool {
        self.packing.as_ref().is_some_and(|packing| packing.was_read.load(Relaxed))
    }

    /// Notes that the work would differ for other spans.
    pub fn mark_read(&self) {
        if let Some(packing) = self.packing.as_ref().filter(|packing| packing.capacity.is_some()) {
            packing.was_read.store(true, Relaxed);
        }
    }

    /// Whether one is a clone of the other, which needs no reading of spans.
    pub fn is_same(&self, other: &Self) -> bool {
        self.packing.as_ref().zip(other.packing.as_ref()).is_some_and(|(own, other)| Arc::ptr_eq(own, other))
    }

    pub fn is_packed(&self) -> bool {
        self.packing.is_some()
    }

    pub fn count(&self) -> usize {
        self.packing.as_ref().map_or(self.batch, |packing| packing.spans.len())
    }

    pub fn tokens(&self) -> usize {
        self.batch * self.time
    }

    pub fn span(&self, index: usize) -> Range<usize> {
        self.mark_read();
        match &self.packing {
            Some(packing) => packing.spans[index].clone(),
            None => index * self.time..(index + 1) * self.time,
        }
    }

    pub fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        (0..self.count()).map(|index| self.span(index))
    }

    /// The chunks of up to `length` tokens that cover the sequences. With a capacity, the most that any need,
    /// even if each empty sequence takes one.
    pub fn chunks(&self, length: usize) -> usize {
        match self.capacity() {
            Some(capacity) => self.tokens() / length + capacity.sequences,
            None if self.is_packed() => self.spans().map(|span| span.len().div_ceil(length)).sum(),
            None => self.batch * self.time.div_ceil(length),
        }
    }

    /// The tokens of the longest sequence. With a capacity, or growing, of the longest that there may be.
    pub fn longest(&self) -> usize {
        if !self.is_packed() || self.capacity().is_some() {
            return self.time;
        }
        self.most_tokens().or_else(|| self.spans().map(|span| span.len()).max()).unwrap_or(0)
    }

    pub fn has_empty(&self) -> bool {
        self.capacity().is_some() || self.is_packed() && self.spans().any(|span| span.is_empty())
    }

    /// Whether some tokens belong to no sequence, or with a capacity may. Their outputs and gradients must be zero.
    pub fn has_padding(&self) -> bool {
        match self.capacity() {
            Some(capacity) => capacity.has_padding,
            None => self.is_packed() && self.spans().map(|span| span.len()).sum::<usize>() < self.tokens(),
        }
    }

    /// Whether each token belongs to no sequence.
    pub fn padding(&self) -> Vec<bool> {
        let mut flags = vec![true; self.tokens()];
        self.spans().for_each(|span| flags[span].fill(false));
        flags
    }

    /// The tables of packed sequences, and the same spans as any may read them.
    #[cfg(feature = "gpu")]
    pub(super) fn tables(&self) -> Option<(&super::gpu::tables::Tables, impl FnOnce() -> Self)> {
        let packing = self.packing.as_ref()?;
        Some((&packing.tables, || self.with_packing(packing.spans.clone(), None)))
    }

    fn filled_spans(&self, capacity: Capacity) -> Box<[Range<usize>]> {
        assert!(capacity.holds(self), "{capacity:?} does not hold {} sequences", self.count());
        let empty = std::iter::repeat(self.tokens()..self.tokens());
        self.spans().chain(empty).take(capacity.sequences).collect()
    }

    fn with_packing(&self, spans: Box<[Range<usize>]>, capacity: Option<Capacity>) -> Self {
        Self { batch: self.batch, time: self.time, packing: Some(Arc::new(Packing::new(spans, capacity))) }
    }
}

impl Packing {
    fn new(spans: Box<[Range<usize>]>, capacity: Option<Capacity>) -> Self {
        Self {
            spans,
            capacity,
            most_tokens: None,
            was_read: AtomicBool::new(false),
            #[cfg(feature = "gpu")]
            tables: Default::default(),
        }
    }
}

impl PartialEq for Sequences {
    fn eq(&self, other: &Self) -> bool {
        [self.batch, self.time, self.count()] == [other.batch, other.time, other.count()]
            && (!self.is_packed() && !other.is_packed() || self.spans().eq(other.spans()))
    }
}

impl Eq for Sequences {}
