//! The one place where a file becomes text: unpacked, in UTF-8, and with every line end a `\n`.

use std::{
    fmt,
    io::{self, BufRead, Read},
    path::Path,
    sync::atomic::AtomicU64,
};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use super::{
    error::{DataError, Result},
    unpack::{Unpacked, unpack},
};

const BLOCK_BYTES: u64 = 64 << 10;
const MAX_TEXT_BYTES: usize = 256 << 20;
pub const NOT_UTF8: &str = "is not valid UTF-8: save it as UTF-8";
const ZERO_BYTE: &str =
    "holds a zero byte, so it is binary, or UTF-16 without a byte-order mark: save it as UTF-8";

/// Reads a file's text as a corpus does: gzip and zstd are unpacked, a byte-order mark is dropped and may
/// announce UTF-16, and CRLF and CR become LF. The text may take up to 256 MiB.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    read_whole(path.as_ref(), MAX_TEXT_BYTES)
}

/// All of a file that may have up to `limit` bytes of text.
pub fn read_whole(path: &Path, limit: usize) -> Result<String> {
    let (read, mut whole) = (AtomicU64::new(0), String::new());
    let mut text = Text::open(path, &read)?;
    while text.read_into(&mut whole)? {
        if whole.len() > limit {
            return Err(DataError::invalid(path, format!("is past the limit of {} MiB", limit >> 20)));
        }
    }
    Ok(whole)
}

/// The first block of a file's text, which may end inside a character.
pub fn read_start(path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    Decoded::open(path, &AtomicU64::new(0))?.read_block(&mut start, Place::START)?;
    Ok(start)
}

/// The first place at which these bytes are not text, and why. They may end inside a character.
pub fn fault(bytes: &[u8]) -> Option<(usize, &'static str)> {
    let malformed = str::from_utf8(bytes).err().filter(|error| error.error_len().is_some());
    let malformed = malformed.map(|error| (error.valid_up_to(), NOT_UTF8));
    memchr::memchr(0, bytes).map(|at| (at, ZERO_BYTE)).into_iter().chain(malformed).min()
}

/// A place in a text. Both numbers count from 1, and columns count characters.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub line: u64,
    column: u64,
}

impl Place {
    pub const START: Self = Self { line: 1, column: 1 };

    pub fn after(self, text: &[u8]) -> Self {
        let lines = memchr::memchr_iter(b'\n', text).count() as u64;
        let (column, last_line) = match memchr::memrchr(b'\n', text) {
            Some(end) => (1, &text[end + 1..]),
            None => (self.column, text),
        };
        // A buffer may end, and the next one begin, inside a character.
        let first_bytes = || last_line.iter().filter(|&&byte| !matches!(byte, 0x80..0xc0)).count();
        let characters =
            str::from_utf8(last_line).map_or_else(|_| first_bytes(), |line| line.chars().count());
        Self { line: self.line + lines, column: column + characters as u64 }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

/// A file's text as bytes. They are not yet checked, so that a reader of records can skip a bad one.
pub struct Decoded<'a> {
    path: &'a Path,
    bytes: DecodeReaderBytes<Box<dyn BufRead + 'a>, Vec<u8>>,
    compression: Option<&'static str>,
    follows_carriage_return: bool,
}

impl<'a> Decoded<'a> {
    /// Adds the bytes that it takes from the file to `read`.
    pub fn open(path: &'a Path, read: &'a AtomicU64) -> Result<Self> {
        let Unpacked { bytes, compression } = unpack(path, read)?;
        let bytes = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { path, bytes, compression, follows_carriage_return: false })
    }

    /// Adds a block to `bytes`, and returns false at the end. An error names `place`.
    pub fn read_block(&mut self, bytes: &mut Vec<u8>, place: Place) -> Result<bool> {
        let count = self.by_ref().take(BLOCK_BYTES).read_to_end(bytes);
        Ok(count.map_err(|error| self.explain(&error, place))? > 0)
    }

    /// For an error of [`read`](Read::read).
    pub fn explain(&self, error: &io::Error, place: Place) -> DataError {
        match (error.raw_os_error(), self.compression) {
            (Some(code), _) => DataError::io(self.path)(io::Error::from_raw_os_error(code)),
            (None, name) => {
                let stream = name.map_or("the file".into(), |name| format!("the {name} stream"));
                DataError::invalid_at(self.path, place, format!("{stream} is truncated or damaged ({error})"))
            }
        }
    }

    /// Returns how many of the bytes are left.
    fn unify_line_ends(&mut self, bytes: &mut [u8]) -> usize {
        if !self.follows_carriage_return && memchr::memchr(b'\r', bytes).is_none() {
            return bytes.len();
        }
        let mut kept = 0;
        for at in 0..bytes.len() {
            let byte = bytes[at];
            bytes[kept] = if byte == b'\r' { b'\n' } else { byte };
            kept += usize::from(!(byte == b'\n' && self.follows_carriage_return));
            self.follows_carriage_return = byte == b'\r';
        }
        kept
    }
}

impl Read for Decoded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.bytes.read(buffer)?;
            let kept = self.unify_line_ends(&mut buffer[..count]);
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}

/// A file's text, checked, a block at a time.
pub struct Text<'a> {
    decoded: Decoded<'a>,
    /// Between blocks, the start of a character.
    bytes: Vec<u8>,
    place: Place,
}

impl<'a> Text<'a> {
    /// Adds the bytes that it takes from the file to `read`.
    pub fn open(path: &'a Path, read: &'a AtomicU64) -> Result<Self> {
        Ok(Self { decoded: Decoded::open(path, read)?, bytes: Vec::new(), place: Place::START })
    }

    /// Adds a block to `text`, and returns false at the end.
    pub fn read_into(&mut self, text: &mut String) -> Result<bool> {
        let goes_on = self.decoded.read_block(&mut self.bytes, self.place)?;
        let cut_short = (!goes_on && !self.bytes.is_empty()).then_some((0, NOT_UTF8));
        if let Some((at, reason)) = fault(&self.bytes).or(cut_short) {
            return Err(DataError::invalid_at(
                self.decoded.path,
                self.place.after(&self.bytes[..at]),
                reason,
            ));
        }
        let block = self.bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        text.push_str(block);
        self.place = self.place.after(block.as_bytes());
        self.bytes.drain(..block.len());
        Ok(goes_on)
    }
}
