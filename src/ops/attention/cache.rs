use std::{
    iter::{repeat_n, zip},
    ops::Range,
};

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use kernels::{attention::Spans, common::Sequences};

use crate::Error;

const NAME: &str = "KeyValueCache";
/// A sequence that outgrows its place gets room for a quarter more, and for at least this many tokens.
const LEAST_ROOM: usize = 16;

/// The keys and values that [`attention`](super::attention) has seen, for each sequence. They have the
/// activations' dtype, and are differentiable.
///
/// Sequences may differ in length, and a long one costs the others nothing. New tokens are written in
/// place unless autodiff or a clone holds the cache, which then keeps its values and is copied.
#[derive(Clone, Debug)]
pub struct KeyValueCache {
    /// `[batch, time, heads, size]`. What lies outside the sequences may be anything.
    pub(super) keys: Tensor<4>,
    /// As `keys`.
    pub(super) values: Tensor<4>,
    pub(super) sequences: Sequences,
}

impl KeyValueCache {
    /// Sequences of these lengths, end to end in `[tokens, key_heads, size]` keys and values.
    pub fn new(keys: Tensor<3>, values: Tensor<3>, lengths: &[usize]) -> Result<Self, Error> {
        let invalid = |name, found: String, needed: String| Err(Error::invalid(NAME, name, found, needed));
        let dims @ [tokens, ..] = keys.dims();
        if dims.contains(&0) || tokens > Sequences::MAX_TOKENS {
            let needed = format!("no empty dimension, and at most {} tokens", Sequences::MAX_TOKENS);
            return invalid("keys", format!("has shape {dims:?}"), needed);
        }
        let [found, needed] = [&values, &keys].map(|x| (x.dims(), x.dtype(), x.device().without_autodiff()));
        if found != needed {
            return invalid("values", format!("is {found:?}"), format!("{needed:?}, as `keys` is"));
        }
        let total = lengths.iter().fold(0usize, |total, &length| total.saturating_add(length));
        if total != tokens {
            return invalid("lengths", format!("covers {total} tokens"), format!("{tokens}, as `keys` has"));
        }
        let sequences = in_one_row(lengths.iter().copied(), |length| length);
        Ok(Self { keys: keys.unsqueeze(), values: values.unsqueeze(), sequences })
    }

    /// The tokens of each sequence.
    pub fn lengths(&self) -> Vec<usize> {
        self.sequences.spans().map(|span| span.len()).collect()
    }

    /// The keys and the values as [`new`](Self::new) takes them, unless every sequence is empty.
    pub fn to_tensors(&self) -> Option<(Tensor<3>, Tensor<3>)> {
        self.sequences.spans().find(|span| !span.is_empty())?;
        let Self { keys, values, .. } = self.clone().gather(self.sequences.spans().collect());
        Some((keys.flatten(0, 1), values.flatten(0, 1)))
    }

    /// The same values, cut from the graph that made them.
    pub fn detach(self) -> Self {
        self.map(Tensor::detach)
    }

    /// Sequences of these lengths, each at the start of its row of `[sequences, time, key_heads, size]`.
    pub(crate) fn from_rows(
        keys: Tensor<4>,
        values: Tensor<4>,
        lengths: impl Iterator<Item = usize>,
    ) -> Self {
        let [batch, time, ..] = keys.dims();
        let spans = lengths.enumerate().map(|(row, length)| row * time..row * time + length).collect();
        Self { keys, values, sequences: Sequences::packed(batch, time, spans) }
    }

    /// The cache of a replayed graph, which has run on these `sequences` in place of those that it recorded.
    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn replayed_on(self, sequences: &Sequences) -> Self {
        if self.sequences.capacity().is_some() { self.holding(sequences) } else { self }
    }

    /// A copy in which each sequence has room for this many more tokens.
    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn with_room(self, room: usize) -> Self {
        let spans = self.sequences.spans().collect();
        self.gather_with_room(spans, room)
    }

    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn sequences(&self) -> &Sequences {
        &self.sequences
    }

    /// The same tensors, which hold these sequences. If those are [growing](Sequences::growing), they include the
    /// next call's tokens, which it writes in place.
    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn holding(self, sequences: &Sequences) -> Self {
        Self { sequences: sequences.clone(), ..self }
    }

    /// `[key_heads, size]`
    pub(crate) fn heads(&self) -> [usize; 2] {
        let [_, _, heads, size] = self.keys.dims();
        [heads, size]
    }

    pub(crate) fn count(&self) -> usize {
        self.sequences.count()
    }

    pub(crate) fn map(self, mut change: impl FnMut(Tensor<4>) -> Tensor<4>) -> Self {
        Self { keys: change(self.keys), values: change(self.values), ..self }
    }

    /// The sequences of each cache, in order. There is at least one, and all have the same heads and dtype.
    pub(crate) fn join(caches: Vec<Self>) -> Self {
        let (mut spans, mut end) = (Vec::new(), 0);
        for Self { sequences, .. } in &caches {
            spans.extend(sequences.spans().map(|span| end + span.start..end + span.end));
            end += sequences.tokens();
        }
        let flat = |cache: Self| cache.map(|part| part.flatten::<3>(0, 1).unsqueeze());
        let (keys, values) = caches.into_iter().map(flat).map(|cache| (cache.keys, cache.values)).unzip();
        Self {
            keys: Tensor::cat(keys, 1),
            values: Tensor::cat(values, 1),
            sequences: Sequences::packed(1, end, spans),
        }
    }

    /// The sequences in these rows, which must exist. `None` is an empty one. Rows in rising order move no memory.
    pub(crate) fn select(self, rows: impl IntoIterator<Item = Option<usize>>) -> Self {
        let (mut spans, mut end) = (Vec::new(), 0);
        for row in rows {
            let span = row.map_or(end..end, |row| self.sequences.span(row));
            end = span.end;
            spans.push(span);
        }
        if !spans.is_sorted_by(|earlier, later| earlier.end <= later.start) {
            return self.gather(spans);
        }
        Self { sequences: Sequences::packed(self.sequences.batch, self.sequences.time, spans), ..self }
    }

    /// Empties each sequence whose flag is set.
    pub(crate) fn reset(self, flags: &[bool]) -> Self {
        let spans = zip(self.sequences.spans(), flags);
        let spans =
            spans.map(|(span, &is_reset)| if is_reset { span.start..span.start } else { span }).collect();
        Self { sequences: Sequences::packed(self.sequences.batch, self.sequences.time, spans), ..self }
    }

    /// Checks that these tokens, with `[key_heads, size]` keys of this dtype, can follow. Returns where
    /// they and the longer sequences will lie.
    pub(crate) fn admit(
        &self,
        context: &'static str,
        tokens: &Sequences,
        (heads, dtype): ([usize; 2], DType),
        device: &Device,
    ) -> Result<Spans, Error> {
        let invalid = |found: String, needed: String| Err(Error::invalid(context, "state", found, needed));
        if self.count() != tokens.count() {
            return invalid(format!("caches {} sequences", self.count()), tokens.count().to_string());
        }
        if self.heads() != heads {
            return invalid(format!("caches [heads, size] = {:?}", self.heads()), format!("{heads:?}"));
        }
        if ![dtype, DType::F32].contains(&self.keys.dtype()) {
            let needed = format!("f32 or the dtype of the new keys, which is {}", dtype.name());
            return invalid(format!("caches {}", self.keys.dtype().name()), needed);
        }
        let [found, needed] = [self.keys.device(), device.clone()].map(Device::without_autodiff);
        if found != needed {
            return invalid(format!("is on {found:?}"), format!("{needed:?}"));
        }
        let keys = self.grown(tokens);
        if keys.tokens() > Sequences::MAX_TOKENS {
            let needed = format!("at most {}", Sequences::MAX_TOKENS);
            return invalid(format!("would grow to {} tokens", keys.tokens()), needed);
        }
        Ok(Spans { queries: tokens.clone(), keys })
    }

    /// The sequences stay where they are if each has room before the next, and in its row.
    fn grown(&self, tokens: &Sequences) -> Sequences {
        let old @ &Sequences { batch, time, .. } = &self.sequences;
        if old.is_growing() {
            return old.clone();
        }
        let spans =
            Vec::from_iter(zip(old.spans(), tokens.spans()).map(|(old, new)| old.start..old.end + new.len()));
        let nexts = old.spans().skip(1).map(|span| span.start).chain([old.tokens()]);
        if zip(&spans, nexts).all(|(span, next)| span.end <= next.min((span.start / time + 1) * time)) {
            return Sequences::packed(batch, time, spans);
        }
        in_one_row(spans.iter().map(|span| span.len()), |length| length + (length / 4).max(LEAST_ROOM))
    }

    fn gather(self, spans: Vec<Range<usize>>) -> Self {
        self.gather_with_room(spans, 0)
    }

    fn gather_with_room(self, spans: Vec<Range<usize>>, room: usize) -> Self {
        let sequences = in_one_row(spans.iter().map(|span| span.len()), |length| length + room);
        let places = spans.into_iter().flat_map(|span| span.chain(repeat_n(0, room)));
        let mut tokens = Vec::from_iter(places.map(|token| token as i32));
        tokens.resize(sequences.time, 0);
        let tokens =
            Tensor::<1, Int>::from_data(TensorData::new(tokens, [sequences.time]), &self.keys.device());
        Self { sequences, ..self.map(|part| part.flatten::<3>(0, 1).select(0, tokens.clone()).unsqueeze()) }
    }
}

/// Sequences of these lengths, each at the start of a place of its own. A tensor has at least one token.
fn in_one_row(lengths: impl Iterator<Item = usize>, place: impl Fn(usize) -> usize) -> Sequences {
    let (mut spans, mut end) = (Vec::new(), 0);
    for length in lengths {
        spans.push(end..end + length);
        end += place(length);
    }
    Sequences::packed(1, end.max(1), spans)
}
