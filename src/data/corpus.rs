mod origin;
mod part;
mod places;
mod split;

use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use origin::Origin;
pub(super) use places::Places;

use super::{
    Share, Summary, Tokenizer,
    error::{DataError, Result},
    marks::{self, Record},
    notes::Notes,
    pieces::{self, Cutter},
    stream::{Run, Stream, Tally, Totals},
};

/// Documents as one sequence of tokens, each followed by the tokenizer's end token.
///
/// A corpus of prompts and answers holds records instead. Each is read whole, and only its answers are
/// predicted.
///
/// [`CorpusConfig`](super::CorpusConfig) opens one from files. Clones share the tokens.
#[derive(Clone)]
pub struct Corpus {
    stream: Arc<Stream>,
    /// In a part, the sorted places whose tokens did not follow the one before them in the whole corpus.
    cuts: Arc<[u64]>,
    /// In a sample, the sorted places at which its ranges begin, each with the token before it in the whole corpus.
    leads: Arc<[(u64, u32)]>,
    origins: Arc<[Origin]>,
    /// In a corpus of answers, whose tokens are [marked](marks).
    records: Option<Arc<[Record]>>,
    notes: Arc<Notes>,
    tokenizer: Tokenizer,
    summary: Arc<Summary>,
}

impl Corpus {
    /// Tokenises each text as a document, just as it is, and keeps the tokens in memory. As in a text file,
    /// a document also ends where the text spells out the end token.
    pub fn from_texts(name: &str, texts: &[&str], tokenizer: &Tokenizer) -> Result<Self> {
        let (mut bytes, mut tally) = (Vec::new(), Tally::default());
        let mut cutter = Cutter::new(tokenizer, Path::new(name), |batch| {
            for packed in pieces::encode(tokenizer, &batch)? {
                tally.add(&packed);
                bytes.extend(packed.bytes);
            }
            Ok(())
        });
        texts.iter().try_for_each(|text| cutter.document(text))?;
        cutter.flush()?;
        let (totals, mut stream) = (tally.totals(), Stream::default());
        stream.push(Run { offset: 0, width: tokenizer.width(), tokens: totals.tokens }, Arc::new(bytes));
        Self::new(name.into(), stream, totals, tokenizer)
    }

    pub(super) fn new(name: String, stream: Stream, totals: Totals, tokenizer: &Tokenizer) -> Result<Self> {
        let Totals { tokens, documents, fingerprint } = totals;
        if tokens == 0 {
            return Err(DataError::unusable(name, "holds no text"));
        }
        let origins = [Origin { name: name.clone(), places: (0..tokens).into(), documents }].into();
        let summary = Summary {
            name,
            tokenizer: tokenizer.to_string(),
            tokenizer_fingerprint: tokenizer.fingerprint().into(),
            tokens,
            documents,
            answer_tokens: None,
            fingerprint,
            places: None,
        };
        Ok(Self {
            stream: Arc::new(stream),
            cuts: Arc::default(),
            leads: Arc::default(),
            origins,
            records: None,
            notes: Arc::default(),
            tokenizer: tokenizer.clone(),
            summary: Arc::new(summary),
        })
    }

    /// Takes the tokens as marked ones.
    pub(super) fn with_answers(self) -> Self {
        let records = marks::records(&self.stream, self.tokens());
        self.with_records(records)
    }

    /// Says which of the `files` that `paths` name gave how many tokens and documents, in order.
    pub(super) fn with_files<'a>(
        self,
        paths: &[PathBuf],
        files: impl Iterator<Item = (&'a Path, [u64; 2])>,
    ) -> Self {
        Self { origins: origin::group(paths, files).into(), ..self }
    }

    pub(super) fn with_notes(self, notes: Notes) -> Self {
        Self { notes: Arc::new(notes), ..self }
    }

    /// In a part, those of the whole corpus.
    pub(super) fn notes(&self) -> &Notes {
        &self.notes
    }

    /// How many bad records were [skipped](super::CorpusConfig::with_skip_bad_records) in reading the files.
    pub fn skipped_records(&self) -> u64 {
        self.notes.skipped_records()
    }

    /// The number of tokens, end tokens included.
    pub fn tokens(&self) -> u64 {
        self.summary.tokens
    }

    /// In a corpus of prompts and answers, the tokens of a row that the longest record needs.
    pub fn longest_record(&self) -> Option<u64> {
        self.records()?.iter().map(Record::length).max()
    }

    /// In a corpus of prompts and answers, the tokens of a row that nine records in ten fit. The longest of
    /// several never counts.
    pub fn usual_record(&self) -> Option<u64> {
        let mut lengths = Vec::from_iter(self.records()?.iter().map(Record::length));
        let rank = (lengths.len() * 9 / 10).min(lengths.len().saturating_sub(2));
        (!lengths.is_empty()).then(|| *lengths.select_nth_unstable(rank).1)
    }

    /// The tokens at these places.
    ///
    /// # Panics
    ///
    /// If the range reaches past the last token.
    pub fn read(&self, places: Range<u64>) -> Vec<u32> {
        let stored = self.read_stored(places).into_iter();
        stored.map(|stored| self.tokenizer.restored(marks::token(stored))).collect()
    }

    /// As they are stored. In a text, an end token among these always ends a document.
    fn read_stored(&self, places: Range<u64>) -> Vec<u32> {
        let mut tokens = Vec::new();
        self.read_into(places, &mut tokens);
        tokens
    }

    /// The tokenizer that the tokens belong to.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// If its files have conversations, the `chat_template_kwargs` on which all of those agree. Give them to
    /// [`ChatTemplate::with_variable`](super::ChatTemplate::with_variable), to prompt a model as it was trained.
    pub fn chat_variables(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.notes.variables.as_ref()
    }

    /// The corpus's name, size and fingerprint.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// How much each source has given. A source is a file, or the smaller files among more than 20.
    /// A part of a corpus lists the same sources as the whole.
    pub fn sources(&self) -> Vec<Share> {
        let share = |Origin { name, places, documents }: &Origin| Share {
            name: name.clone(),
            tokens: places.tokens(),
            documents: *documents,
        };
        self.origins.iter().map(share).collect()
    }

    pub(super) fn records(&self) -> Option<&[Record]> {
        self.records.as_deref()
    }

    /// With their marks, if they have any.
    pub(super) fn read_into(&self, places: Range<u64>, tokens: &mut Vec<u32>) {
        assert!(places.end <= self.tokens(), "Corpus: tokens {places:?} reach past {}", self.summary);
        if !places.is_empty() {
            self.stream.read(places, tokens);
        }
    }

    /// The token that precedes each of these places in a text. The first token follows the end token, and so
    /// does the first after a cut.
    pub(super) fn read_inputs(&self, places: Range<u64>, inputs: &mut Vec<u32>) {
        let (first, end) = (inputs.len(), self.tokenizer.end_token());
        inputs.extend((places.start == 0).then_some(end));
        self.read_into(places.start.saturating_sub(1)..places.end - 1, inputs);
        let cuts = &self.cuts[self.cuts.partition_point(|&cut| cut < places.start)..];
        for cut in cuts.iter().take_while(|&&cut| cut < places.end) {
            inputs[first + (cut - places.start) as usize] = end;
        }
    }

    /// The token that preceded this place, if a sample has left it out.
    pub(super) fn lead(&self, place: u64) -> Option<u32> {
        self.leads.binary_search_by_key(&place, |lead| lead.0).ok().map(|index| self.leads[index].1)
    }

    fn with_records(mut self, records: Vec<Record>) -> Self {
        let answer_tokens = records.iter().map(|record| record.answer_tokens).sum();
        Arc::make_mut(&mut self.summary).answer_tokens = Some(answer_tokens);
        Self { records: Some(records.into()), ..self }
    }
}

impl fmt::Debug for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Corpus").field(&self.summary).finish()
    }
}
