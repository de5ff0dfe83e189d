//! Cuts documents into pieces that threads can tokenise apart, in little memory.

use std::{mem, path::Path};

use rayon::prelude::*;

use super::{
    Tokenizer,
    error::{DataError, Result},
    stream::Packed,
    tokenizer::{CONTEXT_BYTES, PIECE_BYTES},
};

const PIECES_PER_THREAD: usize = 8;

pub struct Piece<'a> {
    text: String,
    /// The bytes at the start of `text` that belong to the piece before.
    lead: usize,
    begins_document: bool,
    ends_document: bool,
    /// A record is one document, whatever it spells out.
    is_record: bool,
    pub path: &'a Path,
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
        Self { tokenizer, open: Piece::first(path, 1, false), batch: Vec::new(), batch_bytes: 0, send }
    }

    pub fn begin_file(&mut self, path: &'a Path, has_records: bool) {
        self.open = Piece::first(path, 1, has_records);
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
        let next = Piece::first(self.open.path, self.open.document + 1, self.open.is_record);
        let last = mem::replace(&mut self.open, next);
        self.add(Piece { ends_document: true, ..last })
    }

    pub fn flush(&mut self) -> Result<()> {
        self.batch_bytes = 0;
        (self.send)(mem::take(&mut self.batch))
    }

    fn cut(&mut self) -> Result<()> {
        let text = &self.open.text;
        let (start, at) = self.tokenizer.find_cut(text);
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
    fn first(path: &'a Path, document: u64, is_record: bool) -> Self {
        Self {
            text: String::new(),
            lead: 0,
            begins_document: true,
            ends_document: false,
            is_record,
            path,
            document,
        }
    }

    fn encode(&self, tokenizer: &Tokenizer) -> Result<Packed> {
        let tokens = tokenizer.encode_piece(&self.text, self.lead);
        let mut tokens = tokens.map_err(|reason| {
            DataError::invalid_at(self.path, format!("document {}", self.document), reason)
        })?;
        let end = tokenizer.end_token();
        let is_empty_document = self.begins_document && tokens.is_empty();
        if self.ends_document && !is_empty_document && tokens.last() != Some(&end) {
            tokens.push(end);
        }
        if self.is_record {
            let inner = tokens.len().saturating_sub(self.ends_document.into());
            tokens[..inner]
                .iter_mut()
                .filter(|token| **token == end)
                .for_each(|token| *token = tokenizer.inner_end());
        }
        Ok(tokenizer.pack(&tokens))
    }
}

/// Tokenises the pieces on all cores. Of several errors it returns the earliest.
pub fn encode(tokenizer: &Tokenizer, pieces: &[Piece]) -> Result<Vec<Packed>> {
    let results: Vec<_> = pieces.par_iter().with_max_len(64).map(|piece| piece.encode(tokenizer)).collect();
    results.into_iter().collect()
}
