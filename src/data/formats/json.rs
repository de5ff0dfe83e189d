//! JSON records: one to a line, spread over lines, or in an array. Only one is in memory at a time.

use std::{path::Path, sync::atomic::AtomicU64};

use serde::de::{DeserializeSeed, IgnoredAny};

use super::{Emit, Field, MAX_RECORD_BYTES, Origin, Values, record::Record, too_large};
use crate::data::{
    error::{DataError, Result},
    text::{self, Decoded, Place},
};

/// `cat` leaves the byte-order mark of each file among the records.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// To the parser, a skipped number that stops at one of these is broken, and not merely cut short.
const INSIDE_NUMBER: &[u8] = b"-+.eE";
const MIN_REFILL_BYTES: usize = 256 << 10;

pub fn read(path: &Path, fields: &[Field], read: &AtomicU64, emit: Emit) -> Result<()> {
    let text = Decoded::open(path, read)?;
    let mut reader =
        Reader { path, fields, text, buffer: Vec::new(), used: 0, place: Place::START, records: 0 };
    while let Some(first) = reader.peek()? {
        let is_whole_file = reader.records == 0;
        let broken = if first == b'[' { reader.array(emit)? } else { reader.record(emit)? };
        match broken {
            None => {}
            // Nothing shows where the array's next record begins.
            Some(error) if first == b'[' && is_whole_file => return Err(error),
            Some(error) => {
                emit(reader.next_origin(), Err(error))?;
                reader.skip_record()?;
            }
        }
    }
    Ok(())
}

struct Reader<'a> {
    path: &'a Path,
    fields: &'a [Field<'a>],
    text: Decoded<'a>,
    buffer: Vec<u8>,
    /// The bytes of the buffer that are done with, and the place after them.
    used: usize,
    place: Place,
    records: u64,
}

impl Reader<'_> {
    /// Returns the fault if the array is broken, and stays at the record that has it.
    fn array(&mut self, emit: Emit) -> Result<Option<DataError>> {
        self.advance(1);
        let mut needs_comma = false;
        loop {
            match self.peek()? {
                None => return Ok(Some(self.invalid(0, "the file is truncated: its array is not closed"))),
                Some(b']') => break,
                Some(b',') if needs_comma => self.advance(1),
                Some(_) if needs_comma => {
                    return Ok(Some(self.invalid(0, "expected `,` or `]` after a record")));
                }
                Some(_) => {
                    if let Some(error) = self.record(emit)? {
                        return Ok(Some(error));
                    }
                }
            }
            needs_comma = !needs_comma;
        }
        self.advance(1);
        Ok(None)
    }

    /// Returns the fault if the record's end cannot be found, and stays at its start.
    fn record(&mut self, emit: Emit) -> Result<Option<DataError>> {
        let (values, length) = loop {
            match self.parse() {
                Ok(parsed) => break parsed,
                Err(error) if !error.is_eof() => return Ok(Some(self.broken(&error))),
                Err(_) if self.rest().len() > MAX_RECORD_BYTES => {
                    return Ok(Some(self.invalid(0, too_large())));
                }
                Err(_) if self.refill()? => {}
                Err(_) => {
                    return Ok(Some(self.invalid(0, "the record is truncated: the file ends inside it")));
                }
            }
        };
        let values = values.map_err(|reason| self.invalid(0, format!("the record {reason}")));
        emit(self.next_origin(), values)?;
        self.advance(length);
        Ok(None)
    }

    /// The record's values, and its length.
    fn parse(&self) -> serde_json::Result<(Result<Values, String>, usize)> {
        let allowed = &self.rest()[..self.rest().len().min(MAX_RECORD_BYTES)];
        let end = allowed.iter().rposition(|byte| !INSIDE_NUMBER.contains(byte)).map_or(0, |last| last + 1);
        let mut parser = serde_json::Deserializer::from_slice(&allowed[..end]);
        let values = Record(self.fields).deserialize(&mut parser)?;
        Ok((values, parser.into_iter::<IgnoredAny>().byte_offset()))
    }

    /// Goes to the next line that is not indented and closes nothing.
    fn skip_record(&mut self) -> Result<()> {
        loop {
            let Some(end) = memchr::memchr(b'\n', self.rest()) else {
                self.advance(self.rest().len());
                if self.refill()? {
                    continue;
                }
                return Ok(());
            };
            self.advance(end + 1);
            if self.rest().is_empty() && !self.refill()? || !b" \t\n}]".contains(&self.rest()[0]) {
                return Ok(());
            }
        }
    }

    fn next_origin(&mut self) -> Origin {
        self.records += 1;
        Origin { number: self.records, line: Some(self.place.line) }
    }

    /// The next byte that is not blank.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            self.advance(self.rest().len() - self.rest().trim_ascii_start().len());
            if self.rest().starts_with(BYTE_ORDER_MARK) {
                self.advance(BYTE_ORDER_MARK.len());
            } else if self.rest().len() >= BYTE_ORDER_MARK.len() || !self.refill()? {
                return Ok(self.rest().first().copied());
            }
        }
    }

    fn advance(&mut self, bytes: usize) {
        self.place = self.place_ahead(bytes);
        self.used += bytes;
    }

    /// Doubles what is left, so that a long record is parsed only a few times. Returns false at the end.
    fn refill(&mut self) -> Result<bool> {
        self.buffer.drain(..self.used);
        self.used = 0;
        let before = self.buffer.len();
        let wanted = (2 * before).clamp(MIN_REFILL_BYTES, MAX_RECORD_BYTES + 1);
        while self.buffer.len() < wanted && self.text.read_block(&mut self.buffer, self.place)? {}
        Ok(self.buffer.len() > before)
    }

    fn rest(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    fn place_ahead(&self, bytes: usize) -> Place {
        self.place.after(&self.rest()[..bytes.min(self.rest().len())])
    }

    fn invalid(&self, ahead: usize, reason: impl AsRef<str>) -> DataError {
        DataError::invalid_at(self.path, self.place_ahead(ahead), reason.as_ref())
    }

    /// The parser's lines and columns count from the record's start, and it adds them to its message.
    fn broken(&self, error: &serde_json::Error) -> DataError {
        let lines = self.rest().split_inclusive(|&byte| byte == b'\n').take(error.line().saturating_sub(1));
        let ahead = (lines.map(<[u8]>::len).sum::<usize>() + error.column()).saturating_sub(1);
        let seen = &self.rest()[..self.rest().len().min(ahead + char::MAX_LEN_UTF8)];
        if let Some((at, reason)) = text::fault(seen).filter(|&(at, _)| at <= ahead) {
            return self.invalid(at, reason);
        }
        let message = error.to_string();
        let cause = match message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause) {
            _ if self.rest().get(ahead) == Some(&b'\n') => "the line ends inside a value",
            cause => cause,
        };
        match self.place.line {
            first if first == self.place_ahead(ahead).line => {
                self.invalid(ahead, format!("the record is broken: {cause:.200}"))
            }
            first => self.invalid(ahead, format!("the record from line {first} is broken: {cause:.200}")),
        }
    }
}
