//! RWKV-LM's and Megatron's binidx: bare tokens in a `.bin` file, and an `.idx` file.
//!
//! After its header the index has an i32 length for each sequence, an i64 byte offset for each, and
//! then 0 and the number of the sequence after each document, as i64.

use std::{
    fs::File,
    io::{BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use super::{check_length, read_header, truncated};
use crate::data::{
    error::{DataError, Result},
    stream::{Run, Width},
};

const MAGIC: &[u8] = b"MMIDIDX\0\0";
const HEADER_BYTES: u64 = 34;

/// Reads an index from start to end, since it can be gigabytes long.
pub struct Index<'a> {
    path: &'a Path,
    pub run: Run,
    sequences: u64,
    lengths: Column<'a, 4>,
    offsets: Column<'a, 8>,
    documents: Column<'a, 8>,
    /// The sequences that have been read, and their tokens.
    sequence: u64,
    place: u64,
}

impl<'a> Index<'a> {
    pub fn open(path: &'a Path, tokens: &Path) -> Result<Self> {
        let (header, bytes) = read_header(path, HEADER_BYTES)?;
        let invalid =
            |at: u64, reason: String| Err(DataError::invalid_at(path, format!("byte {at}"), reason));
        if !header.iter().zip(MAGIC).all(|(found, magic)| found == magic) {
            return invalid(0, "is not a binidx index, which starts with MMIDIDX".into());
        }
        if bytes < HEADER_BYTES {
            return Err(truncated(path, bytes, format!("a binidx header has {HEADER_BYTES} bytes")));
        }
        let [version, sequences, documents] = [9, 18, 26].map(|at| little_endian(&header[at..at + 8]));
        if version != 1 {
            return invalid(9, format!("has binidx version {version}, but only 1 is known"));
        }
        let width = match header[17] {
            1 => Width::U8,
            8 => Width::U16,
            4 => Width::U32,
            code => {
                return invalid(17, format!("has token type {code}, but needs 1 (u8), 8 (u16) or 4 (i32)"));
            }
        };
        let needed = u128::from(HEADER_BYTES) + 12 * u128::from(sequences) + 8 * u128::from(documents);
        if needed > bytes.into() {
            return Err(truncated(path, bytes, format!("its {sequences} sequences need {needed} bytes")));
        }

        let (mut lengths, mut total) = (Column::<4>::new(path, HEADER_BYTES, sequences)?, 0u64);
        while let Some(length) = lengths.next()? {
            total = total.saturating_add(length);
        }
        let run = Run { offset: 0, width, tokens: total };
        check_length(tokens, read_header(tokens, 0)?.1, &run, "its index")?;
        Ok(Self {
            path,
            run,
            sequences,
            lengths: Column::new(path, HEADER_BYTES, sequences)?,
            offsets: Column::new(path, HEADER_BYTES + 4 * sequences, sequences)?,
            documents: Column::new(path, HEADER_BYTES + 12 * sequences, documents)?,
            sequence: 0,
            place: 0,
        })
    }

    /// The number of tokens in the next document that has any.
    pub fn next_document(&mut self) -> Result<Option<u64>> {
        let start = self.place;
        while self.place == start && self.sequence < self.sequences {
            let end = self.documents.next()?.unwrap_or(self.sequences);
            if !(self.sequence..=self.sequences).contains(&end) {
                let reason = format!(
                    "a document ends at sequence {end}, outside {}..={}",
                    self.sequence, self.sequences
                );
                return Err(DataError::invalid_at(self.path, self.documents.last_place(), reason));
            }
            while self.sequence < end {
                self.next_sequence()?;
            }
        }
        Ok((self.place > start).then_some(self.place - start))
    }

    fn next_sequence(&mut self) -> Result<()> {
        let (offset, expected) = (self.offsets.next()?.unwrap_or(0), self.place * self.run.width.bytes());
        if offset != expected {
            let reason = format!(
                "sequence {} starts at {offset}, but the one before ends at {expected}",
                self.sequence
            );
            return Err(DataError::invalid_at(self.path, self.offsets.last_place(), reason));
        }
        self.place += self.lengths.next()?.unwrap_or(0);
        self.sequence += 1;
        Ok(())
    }
}

/// One of the index's arrays, of numbers with `BYTES` each.
struct Column<'a, const BYTES: usize> {
    path: &'a Path,
    file: BufReader<File>,
    offset: u64,
    left: u64,
}

impl<'a, const BYTES: usize> Column<'a, BYTES> {
    fn new(path: &'a Path, offset: u64, left: u64) -> Result<Self> {
        let mut file = File::open(path).map_err(DataError::io(path))?;
        file.seek(SeekFrom::Start(offset)).map_err(DataError::io(path))?;
        Ok(Self { path, file: BufReader::new(file), offset, left })
    }

    fn next(&mut self) -> Result<Option<u64>> {
        if self.left == 0 {
            return Ok(None);
        }
        let mut bytes = [0; BYTES];
        self.file.read_exact(&mut bytes).map_err(DataError::io(self.path))?;
        (self.offset, self.left) = (self.offset + BYTES as u64, self.left - 1);
        Ok(Some(little_endian(&bytes)))
    }

    fn last_place(&self) -> String {
        format!("byte {}", self.offset - BYTES as u64)
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
