//! The cache file. Its numbers are little-endian.
//!
//! | Bytes | Contents |
//! |---|---|
//! | 8 | `BRTOKENS` |
//! | 8 | the version |
//! | 16 | the stamp of the sources |
//! | any | tokens, with their [marks](crate::data::marks) in a corpus of answers |
//! | any | the [`Manifest`], as JSON |
//! | 8 | the manifest's length |
//! | 4 | the CRC-32 of the tokens and the manifest |

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use memmap2::Mmap;
use serde::{Deserialize, Serialize};

use super::Job;
use crate::{
    data::{
        error::{DataError, Result},
        notes::Notes,
        stream::{Bytes, Packed, Run, Stream, Tally, Totals},
    },
    durable::Staged,
};

const MAGIC: &[u8] = b"BRTOKENS";
/// Also goes up when the same files would give other tokens.
const VERSION: u64 = 2;
const HEADER_BYTES: u64 = 32;
const BLOCK_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest {
    totals: Totals,
    /// Each run, after the number of the source that holds it, or nothing if this file does.
    runs: Vec<(Option<usize>, Run)>,
    files: Vec<[u64; 2]>,
    #[serde(flatten)]
    notes: Notes,
}

pub struct Cached {
    pub stream: Stream,
    pub totals: Totals,
    /// The tokens and the documents of each source.
    pub files: Vec<[u64; 2]>,
    pub notes: Notes,
}

pub struct Writer {
    file: Staged,
    buffer: Vec<u8>,
    pub notes: Notes,
    token_bytes: u64,
    checksum: crc32fast::Hasher,
    runs: Vec<(Option<usize>, Run)>,
    tally: Tally,
    /// For each source up to the one that is being read.
    files: Vec<[u64; 2]>,
}

impl Writer {
    pub fn new(job: &Job) -> Result<Self> {
        Ok(Self {
            file: Staged::new(job.path)?,
            buffer: header(job),
            notes: Notes::default(),
            token_bytes: 0,
            checksum: crc32fast::Hasher::new(),
            runs: Vec::new(),
            tally: Tally::default(),
            files: vec![[0, 0]],
        })
    }

    pub fn is_inside_document(&self) -> bool {
        self.tally.is_inside_document
    }

    /// Says that the tokens from here on are of the source with this path. Sources come in order.
    pub fn turn_to(&mut self, job: &Job, path: &Path) {
        while job.sources[self.files.len() - 1].path.as_os_str() != path.as_os_str() {
            self.files.push([0, 0]);
        }
    }

    /// Adds tokens, and keeps them in this file.
    pub fn store(&mut self, packed: &Packed) -> Result<()> {
        let run = Run { offset: HEADER_BYTES + self.token_bytes, width: packed.width, tokens: packed.tokens };
        self.add(None, run, packed);
        self.checksum.update(&packed.bytes);
        self.token_bytes += packed.bytes.len() as u64;
        self.buffer.extend_from_slice(&packed.bytes);
        if self.buffer.len() >= BLOCK_BYTES {
            self.file.write(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }

    /// Adds tokens that stay where they are, in a run of a source.
    pub fn refer(&mut self, source: usize, run: Run, packed: &Packed) {
        self.add(Some(source), run, packed);
    }

    pub fn commit(mut self) -> Result<()> {
        let manifest =
            Manifest { totals: self.tally.totals(), runs: self.runs, files: self.files, notes: self.notes };
        let manifest = serde_json::to_vec(&manifest).expect("a manifest has only plain fields");
        self.checksum.update(&manifest);
        let (length, checksum) =
            ((manifest.len() as u64).to_le_bytes(), self.checksum.finalize().to_le_bytes());
        self.file.write(&[&self.buffer[..], &manifest, &length, &checksum].concat())?;
        Ok(self.file.commit()?)
    }

    fn add(&mut self, source: Option<usize>, run: Run, packed: &Packed) {
        self.tally.add(packed);
        let [tokens, documents] = self.files.last_mut().expect("the first source is there from the start");
        (*tokens, *documents) = (*tokens + packed.tokens, *documents + packed.ends);
        match self.runs.last_mut() {
            Some((holder, last))
                if *holder == source && last.end() == run.offset && last.width == run.width =>
            {
                last.tokens += run.tokens
            }
            _ => self.runs.push((source, run)),
        }
    }
}

/// Returns nothing if the file is absent, out of date or damaged.
pub fn load(job: &Job) -> Result<Option<Cached>> {
    let file = match File::open(job.path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file.map_err(DataError::io(job.path))?,
    };
    let own = map(&file, job.path)?;
    if !(*own).as_ref().starts_with(&header(job)) {
        return Ok(None);
    }
    let Some(manifest) = read_manifest(&file, (*own).as_ref()) else {
        log::warn!("{} is damaged", job.path.display());
        return Ok(None);
    };
    let mut stream = Stream::default();
    for (holder, run) in manifest.runs {
        let bytes = match holder.map(|source| job.sources.get(source)) {
            None => own.clone(),
            Some(None) => return Ok(None),
            Some(Some(source)) => {
                map(&File::open(&source.path).map_err(DataError::io(&source.path))?, &source.path)?
            }
        };
        if run.end() > (*bytes).as_ref().len() as u64 {
            return Ok(None);
        }
        stream.push(run, bytes);
    }
    Ok(Some(Cached { stream, totals: manifest.totals, files: manifest.files, notes: manifest.notes }))
}

fn header(job: &Job) -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes(), &job.stamp().to_le_bytes()].concat()
}

fn read_manifest(file: &File, bytes: &[u8]) -> Option<Manifest> {
    let (bytes, stored_checksum) = bytes.split_last_chunk()?;
    let (bytes, length) = bytes.split_last_chunk()?;
    let start = (bytes.len() as u64).checked_sub(u64::from_le_bytes(*length))?;
    let token_bytes = start.checked_sub(HEADER_BYTES)?;

    // Not through the map, whose pages would count as this process's memory.
    let (mut tokens, mut block) = (file.take(HEADER_BYTES + token_bytes), vec![0; BLOCK_BYTES]);
    tokens.read_exact(&mut block[..HEADER_BYTES as usize]).ok()?;
    let mut checksum = crc32fast::Hasher::new();
    while let count @ 1.. = tokens.read(&mut block).ok()? {
        checksum.update(&block[..count]);
    }
    let manifest = &bytes[start as usize..];
    checksum.update(manifest);
    serde_json::from_slice(manifest).ok().filter(|_| checksum.finalize().to_le_bytes() == *stored_checksum)
}

fn map(file: &File, path: &Path) -> Result<Bytes> {
    // SAFETY: a cache file is only ever replaced by renaming, which leaves this machine's maps as they are.
    // That nothing else changes a mapped file is a documented duty of the caller, and any bytes are valid to read.
    Ok(Arc::new(unsafe { Mmap::map(file) }.map_err(DataError::io(path))?))
}
