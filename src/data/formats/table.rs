//! CSV and TSV, a row at a time.

use std::{
    io::{self, Read},
    path::Path,
    sync::atomic::AtomicU64,
};

use csv::ByteRecord;

use super::{
    Emit, Field, Kind, MAX_RECORD_BYTES, Origin, Values, find_columns,
    table_header::{Header, is_blank, parser},
    too_large,
};
use crate::data::{
    error::{DataError, Result},
    sources::inner_extension,
    summary::count,
    text::{self, Decoded, Place},
};

pub fn read(path: &Path, fields: &[Field], read: &AtomicU64, emit: Emit) -> Result<()> {
    let start = text::read_start(path)?;
    let Some(header) = Header::find(&start, &inner_extension(path), fields) else { return Ok(()) };
    // A table without rows lacks nothing.
    let mut columns = find_columns(&header.names, fields).map_err(|reason| match text::fault(&start) {
        Some((at, reason)) => DataError::invalid_at(path, Place::START.after(&start[..at]), reason),
        None => DataError::invalid(path, reason),
    });
    let spaces =
        header.is_spaced.then_some(Spaces { separator: header.separator, last: 0, is_quoted: false });
    let source = Recorded { text: Decoded::open(path, read)?, spaces, bytes: Vec::new(), used: 0 };
    let mut reader = parser(header.separator).from_reader(source);
    let (mut cells, mut end, mut place, mut number) = (ByteRecord::new(), 0, Place::START, 0);
    for row in 0.. {
        match reader.read_byte_record(&mut cells).map_err(csv::Error::into_kind) {
            Ok(true) => {}
            Ok(false) => break,
            Err(csv::ErrorKind::Io(error)) if error.kind() != io::ErrorKind::FileTooLarge => {
                return Err(reader.get_ref().text.explain(&error, place));
            }
            Err(_) => return Err(DataError::invalid_at(path, place, too_large())),
        }
        let length = reader.position().byte() - end;
        end += length;
        let written = reader.get_mut().consume(length as usize);
        let blank_lines = written.iter().take_while(|&&byte| byte == b'\n').count();
        let line = place.line + blank_lines as u64;
        place = place.after(written);
        if row <= header.row || is_blank(&cells) || header.is_repeated_by(&cells) {
            continue;
        }
        number += 1;
        let found = columns?;
        let (origin, written) = (Origin { number, line: Some(line) }, &written[blank_lines..]);
        let written = written.strip_suffix(b"\n").unwrap_or(written);
        let checked = check_quotes(&mut cells, written, &header);
        let checked = checked.map_err(|reason| DataError::invalid_at(path, origin, reason));
        let values = match checked {
            // The quote may have swallowed any number of rows, so they cannot be skipped as one.
            Err(error) if written.contains(&b'\n') => return Err(error),
            checked => checked.and_then(|()| {
                values(&cells, &header, &found).map_err(|reason| DataError::invalid_at(path, origin, reason))
            }),
        };
        emit(origin, values)?;
        columns = Ok(found);
    }
    Ok(())
}

/// The parser makes something of any quotes. This holds its cells against the row as it was `written`.
fn check_quotes(cells: &mut ByteRecord, written: &[u8], header: &Header) -> Result<(), String> {
    let mut rest = written;
    let is_sound = cells.iter().all(|cell| {
        let is_quoted = rest.starts_with(b"\"");
        let length = cell.len() + if is_quoted { 2 + memchr::memchr_iter(b'"', cell).count() } else { 0 };
        let Some((own, after)) = rest.split_at_checked(length) else { return false };
        rest = after.get(1..).unwrap_or_default();
        (!is_quoted || own.ends_with(b"\"")) && after.first().is_none_or(|&next| next == header.separator)
    });
    match is_sound {
        true => Ok(()),
        // Many writers of TSV quote nothing.
        false if header.separator == b'\t' && !written.contains(&b'\n') => {
            *cells = written.split(|&byte| byte == b'\t').collect();
            Ok(())
        }
        false => {
            Err("a cell begins with a quote, but does not end at the quote that closes it: put the whole \
                      cell in quotes, and double those inside it"
                .into())
        }
    }
}

fn values(cells: &ByteRecord, header: &Header, columns: &[(Field, usize)]) -> Result<Values, String> {
    let named = header.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if cells.len() < named || cells.iter().skip(header.names.len()).any(|cell| !cell.trim_ascii().is_empty())
    {
        return Err(format!(
            "has {}, but the header has {}: a cell that holds `{}` or a line end needs quotes",
            count(cells.len() as u64, "cell"),
            header.names.len(),
            header.separator.escape_ascii(),
        ));
    }
    let value = |&(Field { role, name, kind }, column): &(Field, usize)| {
        let cell = &cells[column];
        let text = match (text::fault(cell), str::from_utf8(cell)) {
            (None, Ok(text)) => text,
            (fault, _) => return Err(format!("`{name}` {}", fault.map_or(text::NOT_UTF8, |(_, why)| why))),
        };
        match kind {
            Kind::Text => Ok((role, text.into())),
            // A table cannot tell an empty string from a value that is missing.
            Kind::Json if text.is_empty() => Err(format!("has nothing in `{name}`")),
            _ => Ok((role, serde_json::Value::from(text).to_string())),
        }
    };
    columns.iter().map(value).collect::<Result<_, _>>().map(Values)
}

/// A text that keeps what the parser has read of it, until that is consumed.
struct Recorded<'a> {
    text: Decoded<'a>,
    spaces: Option<Spaces>,
    bytes: Vec<u8>,
    used: usize,
}

impl Recorded<'_> {
    fn consume(&mut self, length: usize) -> &[u8] {
        self.used += length;
        &self.bytes[self.used - length..self.used]
    }
}

impl Read for Recorded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.drain(..self.used);
        self.used = 0;
        let before = self.bytes.len();
        if before > MAX_RECORD_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        while self.bytes.len() == before
            && let count @ 1.. = self.text.read(buffer)?
        {
            match &mut self.spaces {
                Some(spaces) => self.bytes.extend(buffer[..count].iter().filter(|&&byte| spaces.keeps(byte))),
                None => self.bytes.extend_from_slice(&buffer[..count]),
            }
        }
        (&self.bytes[before..]).read(buffer)
    }
}

/// Drops the space after each separator, behind which the parser would not see a quote.
struct Spaces {
    separator: u8,
    last: u8,
    is_quoted: bool,
}

impl Spaces {
    fn keeps(&mut self, byte: u8) -> bool {
        let is_padding = byte == b' ' && self.last == self.separator && !self.is_quoted;
        self.is_quoted ^= byte == b'"';
        self.last = byte;
        !is_padding
    }
}
