//! The shapes of a program's tensors, and the row of each that a token meets.

use burn::tensor::DType;

use super::Place;
use crate::common::{Sequences, Spec};

#[derive(Clone, Debug)]
pub struct Layout {
    pub sequences: Sequences,
    pub channels: usize,
    /// How many neighbouring channels a sum covers. It divides `channels`.
    pub group: usize,
    /// The length of every weight, after which it repeats: `channels` or `group`.
    pub period: usize,
}

/// Where a token stands: its sequence's index, above three flags. Padding has none of them.
#[derive(Clone, Copy)]
pub struct Mark(pub u32);

impl Mark {
    pub const FIRST: u32 = 1;
    pub const LAST: u32 = 2;
    pub const IN_SEQUENCE: u32 = 4;
    pub const FLAG_BITS: u32 = 3;
    pub const MAX_SEQUENCES: usize = 1 << (u32::BITS - Self::FLAG_BITS);

    /// There must be at most [`Self::MAX_SEQUENCES`] sequences.
    pub fn of_each_token(sequences: &Sequences) -> Vec<Self> {
        let mut marks = vec![Self(0); sequences.tokens()];
        for (sequence, span) in sequences.spans().enumerate().filter(|(_, span)| !span.is_empty()) {
            marks[span.clone()].fill(Self((sequence as u32) << Self::FLAG_BITS | Self::IN_SEQUENCE));
            marks[span.start].0 |= Self::FIRST;
            marks[span.end - 1].0 |= Self::LAST;
        }
        marks
    }

    /// The row that `token`, which has this mark, meets at `place`.
    pub fn row(self, token: usize, place: Place) -> Option<usize> {
        let (has, sequence) = (|flag| self.0 & flag != 0, (self.0 >> Self::FLAG_BITS) as usize);
        match place {
            Place::Channel => Some(0),
            _ if !has(Self::IN_SEQUENCE) => None,
            Place::Token | Place::Group => Some(token),
            Place::Previous => (!has(Self::FIRST)).then(|| token - 1),
            Place::Next => (!has(Self::LAST)).then_some(token + 1),
            Place::First => has(Self::FIRST).then_some(sequence),
            Place::Last => has(Self::LAST).then_some(sequence),
        }
    }
}

impl Layout {
    pub fn spec(&self, place: Place, dtype: DType) -> Spec {
        let Sequences { batch, time, .. } = self.sequences;
        match place {
            Place::Token | Place::Previous | Place::Next => Spec::new([batch, time, self.channels], dtype),
            Place::Group => Spec::new([batch, time, self.channels / self.group], dtype),
            Place::First | Place::Last => Spec::new([self.sequences.count(), 1, self.channels], dtype),
            Place::Channel => Spec::new([self.period], dtype),
        }
    }
}
