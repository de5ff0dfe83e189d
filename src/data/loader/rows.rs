use std::ops::Range;

use super::packing::Placed;
use crate::{
    Documents,
    data::{Corpus, marks},
};

const NO_TARGET: i32 = -1;

/// The targets of one row. Past the corpus's end, they go on from its start.
pub(super) struct Window {
    pub start: u64,
    /// The rest of the row has no targets.
    pub tokens: u64,
    /// Whether the row ended just before `start` in the step before.
    pub follows: bool,
}

/// Some rows of one step's batch, on the host.
///
/// A document's first input is the start token, and its last target is the end token. So every place
/// has something to predict. An end token that a record spells out begins no document.
///
/// In a corpus of answers, each record is a document, and only its answers are targets. The padding
/// after a row's last record counts as part of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rows {
    dims: [usize; 2],
    inputs: Vec<i32>,
    targets: Vec<i32>,
    documents: Option<Documents>,
    continues: Vec<bool>,
    counted_targets: usize,
    bytes: u64,
    holds_records: bool,
    most_records: Option<usize>,
}

impl Rows {
    pub(super) fn new(corpus: &Corpus, time: usize, windows: impl ExactSizeIterator<Item = Window>) -> Self {
        let tokenizer = corpus.tokenizer();
        let (end, lengths) = (tokenizer.end_token(), tokenizer.lengths());
        let mut rows = Self::blank([windows.len(), time]);
        let (mut resets, mut inputs, mut targets) = (vec![false; rows.inputs.len()], Vec::new(), Vec::new());
        for (row, window) in windows.enumerate() {
            read(corpus, &window, &mut inputs, &mut targets);
            for (place, (&input, &target)) in (row * time..).zip(inputs.iter().zip(&targets)) {
                let shown = if input == end { tokenizer.start_token() } else { tokenizer.restored(input) };
                rows.inputs[place] = shown.cast_signed();
                rows.set_target(place, tokenizer.restored(target), lengths);
                resets[place] = input == end;
            }
            rows.continues.push(window.follows && !resets[row * time]);
        }
        rows.with_documents(&resets)
    }

    /// Each row is these `places` of a passage, with the records that reach into them.
    pub(super) fn of_records<'a>(
        corpus: &Corpus,
        places: Range<u64>,
        passages: impl ExactSizeIterator<Item = &'a [Placed]>,
    ) -> Self {
        let (time, lengths) = ((places.end - places.start) as usize, corpus.tokenizer().lengths());
        let mut rows = Self { holds_records: true, ..Self::blank([passages.len(), time]) };
        let (mut resets, mut marked) = (vec![false; rows.inputs.len()], Vec::new());
        for (row, records) in passages.enumerate() {
            for record in records {
                let (start, end) = (record.places.start.max(places.start), record.places.end.min(places.end));
                let first_token = record.first_token + start - record.places.start;
                let first_place = row * time + (start - places.start) as usize;
                marked.clear();
                corpus.read_into(first_token..first_token + end - start + 1, &mut marked);
                resets[first_place] = start == record.places.start;
                for (place, pair) in (first_place..).zip(marked.windows(2)) {
                    rows.inputs[place] = marks::token(pair[0]).cast_signed();
                    if let Some(target) = marks::target(pair[1]) {
                        rows.set_target(place, target, lengths);
                    }
                }
            }
            rows.continues.push(records.first().is_some_and(|record| record.places.start < places.start));
        }
        rows.with_documents(&resets)
    }

    /// Single rows, one below the other. The padding behind a shorter one counts as part of its last document.
    pub(super) fn stacked(singles: &[Self]) -> Self {
        let time = singles.iter().map(|single| single.dims[1]).max().expect("there is a row");
        let mut rows = Self::blank([singles.len(), time]);
        let mut resets = vec![false; rows.inputs.len()];
        for (first, single) in (0..).step_by(time).zip(singles) {
            rows.inputs[first..][..single.inputs.len()].copy_from_slice(&single.inputs);
            rows.targets[first..][..single.targets.len()].copy_from_slice(&single.targets);
            single
                .documents
                .iter()
                .flat_map(Documents::spans)
                .for_each(|span| resets[first + span.start] = true);
            rows.continues.extend(&single.continues);
            rows.counted_targets += single.counted_targets;
            rows.bytes += single.bytes;
            rows.holds_records |= single.holds_records;
        }
        rows.with_documents(&resets)
    }

    fn blank(dims @ [rows, time]: [usize; 2]) -> Self {
        Self {
            dims,
            inputs: vec![0; rows * time],
            targets: vec![NO_TARGET; rows * time],
            documents: None,
            continues: Vec::new(),
            counted_targets: 0,
            bytes: 0,
            holds_records: false,
            most_records: None,
        }
    }

    /// `lengths` has the bytes of each token.
    fn set_target(&mut self, place: usize, target: u32, lengths: &[u32]) {
        self.targets[place] = target.cast_signed();
        self.counted_targets += 1;
        self.bytes += u64::from(lengths.get(target as usize).copied().unwrap_or(0));
    }

    fn with_documents(self, resets: &[bool]) -> Self {
        let is_packed = resets.chunks(self.dims[1]).any(|row| row[1..].contains(&true));
        let documents = is_packed
            .then(|| Documents::from_reset_mask(resets, self.dims).expect("the batch's size was checked"));
        Self { documents, ..self }
    }

    pub(super) fn with_most_records(self, most_records: Option<usize>) -> Self {
        Self { most_records, ..self }
    }

    /// The records in the fullest row that the same loader ever gives, if it trains on answers.
    pub(crate) fn most_records(&self) -> Option<usize> {
        self.most_records
    }

    /// Whether these are rows of a corpus of answers.
    pub(crate) fn holds_records(&self) -> bool {
        self.holds_records
    }

    /// The `[batch, time]` of the inputs and the targets.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The tokens that the model reads, row by row.
    pub fn inputs(&self) -> &[i32] {
        &self.inputs
    }

    /// The token that follows each input. A negative one is to be ignored.
    pub fn targets(&self) -> &[i32] {
        &self.targets
    }

    /// Where the documents lie, unless each row has only one.
    pub fn documents(&self) -> Option<&Documents> {
        self.documents.as_ref()
    }

    /// For each row, whether its first document goes on from the state in which that row's last
    /// document ended in the step before. Every other document starts afresh.
    pub fn continues(&self) -> &[bool] {
        &self.continues
    }

    /// The number of targets that are not negative.
    pub fn counted_targets(&self) -> usize {
        self.counted_targets
    }

    /// The bytes of text that those targets stand for. The end token stands for none.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

fn read(corpus: &Corpus, window: &Window, inputs: &mut Vec<u32>, targets: &mut Vec<u32>) {
    inputs.clear();
    targets.clear();
    let (end, all) = (window.start + window.tokens, corpus.tokens());
    for places in [window.start..end.min(all), 0..end.saturating_sub(all)] {
        if places.is_empty() {
            continue;
        }
        corpus.read_inputs(places.clone(), inputs);
        corpus.read_into(places, targets);
    }
    // A row that starts afresh has no state to reset at a cut, so it can be given the true input.
    if let Some((input, lead)) = inputs.first_mut().zip(corpus.lead(window.start).filter(|_| !window.follows))
    {
        *input = lead;
    }
}
