//! JSON records: one to a line, spread over lines, or in an array. Only one is in memory at a time.

use std::{path::Path, sync::atomic::AtomicU64};

use serde::de::{DeserializeSeed, IgnoredAny};

use super::{Field, MAX_RECORD_BYTES, record::Record, too_large};
use crate::data::{
    error::{DataError, Result},
    text::{Place, Text},
};

/// `cat` leaves the byte-order mark of each file among the records.
const BLANK: [char; 4] = [' ', '\t', '\n', '\u{feff}'];
/// To the parser, a skipped number that stops at one of these is broken, and not merely cut short.
const INSIDE_NUMBER: [char; 5] = ['-', '+', '.', 'e', 'E'];
const MIN_REFILL_BYTES: usize = 256 << 10;

pub fn read(
    path: &Path,
    fields: &[Field],
    read: &AtomicU64,
    mut emit: impl FnMut(Vec<String>) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader::open(path, fields, read)?;
    while reader.peek()?.is_some() {
        if !reader.take(b'[')? {
            emit(reader.record()?)?;
            continue;
        }
        while !reader.take(b']')? {
            reader.check_array_goes_on()?;
            emit(reader.record()?)?;
            reader.check_array_goes_on()?;
            if !reader.take(b',')? && reader.peek()? != Some(b']') {
                return Err(reader.invalid(0, "expected `,` or `]` after a record"));
            }
        }
    }
    Ok(())
}

/// The first record, if there is one that can be read.
pub fn first(path: &Path, fields: &[Field]) -> Option<Vec<String>> {
    let read = AtomicU64::new(0);
    let mut reader = Reader::open(path, fields, &read).ok()?;
    reader.take(b'[').and_then(|_| reader.peek()).and_then(|_| reader.record()).ok()
}

struct Reader<'a> {
    path: &'a Path,
    fields: &'a [Field<'a>],
    text: Text<'a>,
    buffer: String,
    /// The bytes of the buffer that are done with.
    used: usize,
    /// The place of the buffer's start.
    start: Place,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path, fields: &'a [Field<'a>], read: &'a AtomicU64) -> Result<Self> {
        let text = Text::open(path, read)?;
        Ok(Self { path, fields, text, buffer: String::new(), used: 0, start: Place::START })
    }

    /// The next byte that is not blank.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            self.used = self.buffer.len() - self.rest().trim_start_matches(BLANK).len();
            if !self.rest().is_empty() || !self.refill()? {
                return Ok(self.rest().bytes().next());
            }
        }
    }

    fn take(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.peek()? == Some(byte);
        self.used += usize::from(is_next);
        Ok(is_next)
    }

    fn check_array_goes_on(&mut self) -> Result<()> {
        self.peek()?
            .map(drop)
            .ok_or_else(|| self.invalid(0, "the file is truncated: its array is not closed"))
    }

    fn record(&mut self) -> Result<Vec<String>> {
        loop {
            let allowed = &self.rest()[..self.rest().floor_char_boundary(MAX_RECORD_BYTES)];
            let mut parser = serde_json::Deserializer::from_str(allowed.trim_end_matches(INSIDE_NUMBER));
            match Record(self.fields).deserialize(&mut parser) {
                Ok(values) => {
                    let length = parser.into_iter::<IgnoredAny>().byte_offset();
                    let values = values.map_err(|reason| self.invalid(0, format!("the record {reason}")))?;
                    self.used += length;
                    return Ok(values);
                }
                Err(error) if !error.is_eof() => return Err(self.broken(&error)),
                Err(_) if self.rest().len() > MAX_RECORD_BYTES => return Err(self.invalid(0, too_large())),
                Err(_) if self.refill()? => {}
                Err(_) => return Err(self.invalid(0, "the record is truncated: the file ends inside it")),
            }
        }
    }

    /// Doubles what is left, so that a long record is parsed only a few times. Returns false at the end.
    fn refill(&mut self) -> Result<bool> {
        self.start = self.place(0);
        self.buffer.drain(..self.used);
        self.used = 0;
        let before = self.buffer.len();
        let wanted = (2 * before).clamp(MIN_REFILL_BYTES, MAX_RECORD_BYTES + 1);
        while self.buffer.len() < wanted && self.text.read_into(&mut self.buffer)? {}
        Ok(self.buffer.len() > before)
    }

    fn rest(&self) -> &str {
        &self.buffer[self.used..]
    }

    fn place(&self, ahead: usize) -> Place {
        self.start.after(&self.buffer[..self.buffer.floor_char_boundary(self.used + ahead)])
    }

    fn invalid(&self, ahead: usize, reason: impl AsRef<str>) -> DataError {
        DataError::invalid_at(self.path, self.place(ahead), reason.as_ref())
    }

    /// The parser's lines and columns count from the record's start, and it adds them to its message.
    fn broken(&self, error: &serde_json::Error) -> DataError {
        let line_start: usize =
            self.rest().split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
        let ahead = (line_start + error.column()).saturating_sub(1);
        let message = error.to_string();
        let cause = match message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause) {
            _ if self.rest().as_bytes().get(ahead) == Some(&b'\n') => "the line ends inside a value",
            cause => cause,
        };
        let first_line = self.place(0).line;
        match self.place(ahead).line == first_line {
            true => self.invalid(ahead, format!("the record is broken: {cause:.200}")),
            false => {
                self.invalid(ahead, format!("the record from line {first_line} is broken: {cause:.200}"))
            }
        }
    }
}
