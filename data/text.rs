//! The one place where a file becomes text: unpacked, decoded, and with every line end a `\n`.

use std::{
    fmt,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use flate2::bufread::MultiGzDecoder;

use super::error::{DataError, Result};

const BLOCK_BYTES: usize = 64 << 10;
/// What `zstd --long=31` needs, as some large dumps do.
const ZSTD_WINDOW_LOG: u32 = if usize::BITS > 32 { 31 } else { 30 };

/// A place in a text. Both numbers count from 1, and columns count characters.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub line: u64,
    column: u64,
}

impl Place {
    pub const START: Self = Self { line: 1, column: 1 };

    pub fn after(self, text: &str) -> Self {
        let lines = memchr::memchr_iter(b'\n', text.as_bytes()).count() as u64;
        let (column, last_line) = match memchr::memrchr(b'\n', text.as_bytes()) {
            Some(end) => (1, &text[end + 1..]),
            None => (self.column, text),
        };
        Self { line: self.line + lines, column: column + last_line.chars().count() as u64 }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

/// A file's text, a block at a time.
pub struct Text<'a> {
    path: &'a Path,
    bytes: Box<dyn BufRead + 'a>,
    compression: Option<&'static str>,
    decoder: Decoder,
    decoded: String,
    follows_carriage_return: bool,
    place: Place,
    has_ended: bool,
}

impl<'a> Text<'a> {
    /// Adds the bytes that it takes from the file to `read`.
    pub fn open(path: &'a Path, read: &'a AtomicU64) -> Result<Self> {
        let (bytes, compression) = unpack(path, read).map_err(DataError::io(path))?;
        Ok(Self {
            path,
            bytes,
            compression,
            // This one turns to UTF-16 after that byte-order mark.
            decoder: UTF_8.new_decoder(),
            decoded: String::with_capacity(2 * BLOCK_BYTES),
            follows_carriage_return: false,
            place: Place::START,
            has_ended: false,
        })
    }

    /// Adds a block, which may be empty, to `text`. Returns false if the file had ended already.
    pub fn read_into(&mut self, text: &mut String) -> Result<bool> {
        if self.has_ended {
            return Ok(false);
        }
        let bytes = self.bytes.fill_buf().map_err(|error| match self.compression {
            Some(name) if error.raw_os_error().is_none() => {
                let reason = format!("the {name} stream is truncated or damaged ({error})");
                DataError::invalid_at(self.path, self.place, reason)
            }
            _ => DataError::io(self.path)(error),
        })?;
        self.has_ended = bytes.is_empty();
        self.decoded.clear();
        let (result, used) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut self.decoded, self.has_ended);
        self.bytes.consume(used);

        let start = text.len();
        self.append_with_plain_line_ends(text);
        let block = &text[start..];
        if let Some(at) = memchr::memchr(0, block.as_bytes()) {
            let reason =
                "holds a zero byte, so it is binary, or UTF-16 without a byte-order mark: save it as UTF-8";
            return Err(DataError::invalid_at(self.path, self.place.after(&block[..at]), reason));
        }
        self.place = self.place.after(block);
        if let DecoderResult::Malformed(..) = result {
            let reason = format!("is not valid {}: save it as UTF-8", self.decoder.encoding().name());
            return Err(DataError::invalid_at(self.path, self.place, reason));
        }
        Ok(true)
    }

    fn append_with_plain_line_ends(&mut self, text: &mut String) {
        for (index, part) in self.decoded.split('\r').enumerate() {
            if index > 0 {
                text.push('\n');
                self.follows_carriage_return = true;
            }
            text.push_str(part.strip_prefix('\n').filter(|_| self.follows_carriage_return).unwrap_or(part));
            self.follows_carriage_return &= part.is_empty();
        }
    }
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

/// Goes by the first bytes, since browsers unpack downloads and leave their names.
fn unpack<'a>(path: &Path, read: &'a AtomicU64) -> io::Result<(Box<dyn BufRead + 'a>, Option<&'static str>)> {
    fn buffered<R: Read>(reader: R) -> Box<BufReader<R>> {
        Box::new(BufReader::with_capacity(BLOCK_BYTES, reader))
    }
    let mut file = buffered(Counted { file: File::open(path)?, read });
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => (buffered(MultiGzDecoder::new(file)), Some("gzip")),
        // pzstd starts with the second, a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            (buffered(decoder), Some("zstd"))
        }
        _ => (file, None),
    })
}

struct Counted<'a> {
    file: File,
    read: &'a AtomicU64,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.read.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}
