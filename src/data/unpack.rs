//! Unpacks gzip and zstd, and names the formats that are not read.
//!
//! It goes by a file's first bytes, since browsers unpack downloads and leave their names.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

use flate2::bufread::MultiGzDecoder;

use super::error::{DataError, Result};
use crate::hub::refuse_lfs_pointer;

const BUFFER_BYTES: usize = 64 << 10;
/// What `zstd --long=31` needs, as some large dumps do.
const ZSTD_WINDOW_LOG: u32 = if usize::BITS > 32 { 31 } else { 30 };
const REPACK: &str = "unpack it, or compress it with gzip or zstd";
const UNPACK: &str = "unpack it, and name the files in it";
const FROM_ARROW: &str = "save it with `to_parquet` or `to_json`";
const FROM_OFFICE: &str = "save it as CSV or as text";

/// A format's first bytes, their offset, its name, and what to do.
const FOREIGN: [(&[u8], usize, &str, &str); 13] = [
    (b"\xfd7zXZ\0", 0, "compressed with xz", REPACK),
    (b"1AY&SY", 4, "compressed with bzip2", REPACK),
    (b"\x04\x22\x4d\x18", 0, "compressed with LZ4", REPACK),
    (b"ARROW1\0", 0, "an Arrow file", FROM_ARROW),
    (b"\xff\xff\xff\xff", 0, "an Arrow stream", FROM_ARROW),
    (b"PAR1\x15", 0, "a Parquet file", "leave it uncompressed, and end its name in .parquet"),
    (b"PK\x03\x04", 0, "a zip archive or an Office file", "unpack it, or save it as CSV or as text"),
    (b"\xd0\xcf\x11\xe0", 0, "an Office file", FROM_OFFICE),
    (b"SQLite format 3\0", 0, "an SQLite database", "export its table as CSV"),
    (b"%PDF-", 0, "a PDF file", "save it as text"),
    (b"7z\xbc\xaf", 0, "a 7z archive", UNPACK),
    (b"ustar\0", 257, "a tar archive", UNPACK),
    (b"ustar  \0", 257, "a tar archive", UNPACK),
];

pub struct Unpacked<'a> {
    pub bytes: Box<dyn BufRead + 'a>,
    pub compression: Option<&'static str>,
}

/// Adds the bytes that it takes from the file to `read`.
pub fn unpack<'a>(path: &Path, read: &'a AtomicU64) -> Result<Unpacked<'a>> {
    let mut unpacked = open(path, read).map_err(DataError::io(path))?;
    let start = unpacked.bytes.fill_buf().map_err(|error| match unpacked.compression {
        Some(name) if error.raw_os_error().is_none() => DataError::invalid_at(
            path,
            "line 1",
            format!("the {name} stream is truncated or damaged ({error})"),
        ),
        _ => DataError::io(path)(error),
    })?;
    refuse_foreign(start).map_err(|reason| DataError::invalid(path, reason))?;
    Ok(unpacked)
}

fn refuse_foreign(start: &[u8]) -> Result<(), String> {
    refuse_lfs_pointer(start)?;
    let found =
        FOREIGN.iter().find(|(magic, at, ..)| start.get(*at..).is_some_and(|rest| rest.starts_with(magic)));
    found.map_or(Ok(()), |(_, _, name, advice)| Err(format!("is {name}: {advice}")))
}

fn open<'a>(path: &Path, read: &'a AtomicU64) -> io::Result<Unpacked<'a>> {
    fn buffered<R: Read>(reader: R) -> Box<BufReader<R>> {
        Box::new(BufReader::with_capacity(BUFFER_BYTES, reader))
    }
    let mut file = buffered(Counted { file: File::open(path)?, read });
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => {
            Unpacked { bytes: buffered(MultiGzDecoder::new(file)), compression: Some("gzip") }
        }
        // pzstd starts with the second, a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            Unpacked { bytes: buffered(decoder), compression: Some("zstd") }
        }
        _ => Unpacked { bytes: file, compression: None },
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
