mod tensors;

use std::ops::Range;

use kernels::common::{Capacity, Sequences};

use crate::Error;

const CONTEXT: &str = "Documents";

/// Where the independent documents of a `[batch, time]` input lie. Nothing crosses a boundary.
///
/// Document `i` starts from row `i` of a start state and ends in row `i` of the final state. An
/// empty document passes its state through. Padding belongs to no document: the outputs of ops and
/// blocks are zero there, and no gradient passes.
///
/// ```
/// use burn_recurrent::Documents;
///
/// let documents = Documents::from_lengths(&[3, 5])?;
/// assert_eq!(documents, Documents::from_offsets(&[0, 3, 8])?);
/// assert_eq!(documents.dims(), [1, 8]);
/// # Ok::<(), burn_recurrent::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Documents {
    sequences: Sequences,
}

impl Documents {
    /// Documents of these lengths, end to end in a single row.
    pub fn from_lengths(lengths: &[usize]) -> Result<Self, Error> {
        let mut end = 0usize;
        let spans = lengths.iter().map(|&length| {
            let start = end;
            end = end.saturating_add(length);
            start..end
        });
        let spans = spans.collect();
        Self::new("lengths", [1, end], spans)
    }

    /// Documents in a single row, where document `i` is tokens `offsets[i]..offsets[i + 1]`.
    ///
    /// This is the `cu_seqlens` of the Python libraries.
    pub fn from_offsets(offsets: &[usize]) -> Result<Self, Error> {
        let invalid = |found, needed| Err(Error::invalid(CONTEXT, "offsets", found, needed));
        let [first, .., last] = *offsets else {
            return invalid(format!("has {} entries", offsets.len()), "at least 2");
        };
        if first != 0 {
            return invalid(format!("starts at {first}"), "to start at 0");
        }
        if let Some(at) = offsets.windows(2).position(|pair| pair[1] < pair[0]) {
            let found = format!("falls from {} to {} at index {}", offsets[at], offsets[at + 1], at + 1);
            return invalid(found, "never to decrease");
        }
        Self::new("offsets", [1, last], offsets.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }

    /// Documents that begin wherever `resets` is true, and at the start of every row.
    ///
    /// `resets` holds `[batch, time]` flags, row by row.
    pub fn from_reset_mask(resets: &[bool], [batch, time]: [usize; 2]) -> Result<Self, Error> {
        if batch.checked_mul(time) != Some(resets.len()) {
            let found = format!("has {} flags", resets.len());
            return Err(Error::invalid(CONTEXT, "resets", found, format!("{batch} x {time}")));
        }
        let starts = (0..resets.len()).filter(|&token| resets[token] || token % time == 0);
        let offsets: Vec<_> = starts.chain([resets.len()]).collect();
        Self::new("resets", [batch, time], offsets.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }

    /// One document in each row of `time` tokens: its first `lengths[row]` tokens, then padding.
    pub fn from_padded_lengths(lengths: &[usize], time: usize) -> Result<Self, Error> {
        if let Some(row) = lengths.iter().position(|&length| length > time) {
            let found = format!("has {} at index {row}", lengths[row]);
            return Err(Error::invalid(CONTEXT, "lengths", found, format!("at most the row's {time}")));
        }
        let spans = lengths.iter().enumerate().map(|(row, &length)| {
            let start = row.saturating_mul(time);
            start..start.saturating_add(length)
        });
        Self::new("lengths", [lengths.len(), time], spans.collect())
    }

    /// The number of documents, which is the number of rows of a state.
    pub fn count(&self) -> usize {
        self.sequences.count()
    }

    /// The `[batch, time]` of the inputs that these documents describe.
    pub fn dims(&self) -> [usize; 2] {
        [self.sequences.batch, self.sequences.time]
    }

    /// The tokens of each document, counted row by row through the whole batch.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.sequences.spans()
    }

    pub(crate) fn sequences(&self) -> &Sequences {
        &self.sequences
    }

    /// These documents and then an empty one.
    pub(crate) fn and_an_empty_one(&self) -> Self {
        let capacity = Capacity { sequences: self.count() + 1, has_padding: self.sequences.has_padding() };
        Self { sequences: self.sequences.filled_to(capacity) }
    }

    /// These documents and then empty ones, standing for any that the capacity holds.
    #[cfg(all(feature = "gpu", feature = "training"))]
    pub(crate) fn with_capacity(sequences: &Sequences, capacity: Capacity) -> Self {
        Self { sequences: sequences.with_capacity(capacity) }
    }

    fn new(
        argument: &'static str,
        [batch, time]: [usize; 2],
        spans: Vec<Range<usize>>,
    ) -> Result<Self, Error> {
        let tokens = batch.saturating_mul(time);
        if !(1..=Sequences::MAX_TOKENS).contains(&tokens) {
            let needed = format!("1 to {}", Sequences::MAX_TOKENS);
            return Err(Error::invalid(CONTEXT, argument, format!("covers {tokens} tokens"), needed));
        }
        Ok(Self { sequences: Sequences::packed(batch, time, spans) })
    }
}
