//! Cuts documents into pieces that threads can tokenise apart, in little memory.
//!
//! A cut goes where the text after it leaves the tokens before it unchanged. The next piece is then
//! tokenised behind a lead of that earlier text, so that it is not taken for a document's start.

use std::{mem, path::Path};

use rayon::prelude::*;

use super::{
    Tokenizer,
    error::{DataError, Result},
    stream::Packed,
};

const PIECE_BYTES: usize = 64 << 10;
/// The text that is looked at on each side of a cut. It is longer than any usual token.
const CONTEXT_BYTES: usize = 256;
/// How far back from a full piece a cut is sought, and how many places of each kind are tried.
const SEARCH_BYTES: usize = 4 << 10;
const TRIES: usize = 32;
const PIECES_PER_THREAD: usize = 8;

pub struct Piece<'a> {
    text: String,
    /// The bytes at the start of `text` that belong to the piece before.
    lead: usize,
    begins_document: bool,
    ends_document: bool,
    path: &'a Path,
    /// Counted from 1 in its file.
    document: u64,
}

/// Hands batches of pieces to `send`. The cuts depend on the text alone, not on how it arrives.
pub struct Cutter<'a, F> {
    tokenizer: &'a Tokenizer,
    open: Piece<'a>,
    batch: Vec<Piece<'a>>,
    batch_bytes: usize,
    send: F,
}

impl<'a, F: FnMut(Vec<Piece<'a>>) -> Result<()>> Cutter<'a, F> {
    pub fn new(tokenizer: &'a Tokenizer, path: &'a Path, send: F) -> Self {
        Self { tokenizer, open: Piece::first(path, 1), batch: Vec::new(), batch_bytes: 0, send }
    }

    pub fn begin_file(&mut self, path: &'a Path) {
        self.open = Piece::first(path, 1);
    }

    pub fn document(&mut self, text: &str) -> Result<()> {
        self.push(text)?;
        self.end_document()
    }

    /// Adds text to the open document.
    pub fn push(&mut self, mut text: &str) -> Result<()> {
        while !text.is_empty() {
            let part;
            (part, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            self.open.text.push_str(part);
            while self.open.text.len() >= PIECE_BYTES + CONTEXT_BYTES {
                self.cut()?;
            }
        }
        Ok(())
    }

    pub fn end_document(&mut self) -> Result<()> {
        let next = Piece::first(self.open.path, self.open.document + 1);
        let last = mem::replace(&mut self.open, next);
        self.add(Piece { ends_document: true, ..last })
    }

    pub fn flush(&mut self) -> Result<()> {
        self.batch_bytes = 0;
        (self.send)(mem::take(&mut self.batch))
    }

    fn cut(&mut self) -> Result<()> {
        let text = &self.open.text;
        let limit = text.floor_char_boundary(PIECE_BYTES);
        let places = (limit - SEARCH_BYTES..=limit).rev().filter(|&at| text.is_char_boundary(at));
        let ends_word =
            |&at: &usize| text[at..].starts_with([' ', '\n']) && !text[..at].ends_with(char::is_whitespace);
        let mut candidates = places.clone().filter(ends_word).take(TRIES).chain(places.take(TRIES));
        let clean = candidates.find_map(|at| {
            let [start, end] =
                [at - CONTEXT_BYTES, at + CONTEXT_BYTES].map(|at| text.floor_char_boundary(at));
            let [before, across] = [at, end].map(|end| self.tokenizer.try_encode(&text[start..end]).ok());
            across?.starts_with(&before?).then_some((start, at))
        });
        let (start, at) = clean.unwrap_or((limit, limit));
        let rest =
            Piece { text: text[start..].into(), lead: at - start, begins_document: false, ..self.open };
        let mut piece = mem::replace(&mut self.open, rest);
        piece.text.truncate(at);
        self.add(piece)
    }

    fn add(&mut self, piece: Piece<'a>) -> Result<()> {
        self.batch_bytes += size_of::<Piece>() + piece.text.len();
        self.batch.push(piece);
        if self.batch_bytes >= rayon::current_num_threads() * PIECES_PER_THREAD * PIECE_BYTES {
            self.flush()?;
        }
        Ok(())
    }
}

impl<'a> Piece<'a> {
    fn first(path: &'a Path, document: u64) -> Self {
        Self { text: String::new(), lead: 0, begins_document: true, ends_document: false, path, document }
    }

    fn encode(&self, tokenizer: &Tokenizer) -> Result<Packed> {
        let encode = |text| {
            let place = format_args!("document {}", self.document);
            tokenizer.try_encode(text).map_err(|reason| DataError::invalid_at(self.path, place, reason))
        };
        let (mut tokens, end) = (encode(&self.text)?, tokenizer.end_token());
        if self.lead > 0 {
            let (lead, own) = self.text.split_at(self.lead);
            tokens = match tokens.strip_prefix(&*encode(lead)?) {
                Some(tokens) => tokens.into(),
                None => encode(own)?,
            };
        }
        let is_empty_document = self.begins_document && tokens.is_empty();
        if self.ends_document && !is_empty_document && tokens.last() != Some(&end) {
            tokens.push(end);
        }
        Ok(tokenizer.pack(&tokens))
    }
}

/// Tokenises the pieces on all cores. Of several errors it returns the earliest.
pub fn encode(tokenizer: &Tokenizer, pieces: &[Piece]) -> Result<Vec<Packed>> {
    let results: Vec<_> = pieces.par_iter().with_max_len(64).map(|piece| piece.encode(tokenizer)).collect();
    results.into_iter().collect()
}
