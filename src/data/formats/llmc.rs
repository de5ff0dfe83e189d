//! llm.c's shards: 256 i32 values, of which the first are a magic number, a version and a count.

use std::path::Path;

use super::{check_length, read_header, truncated};
use crate::data::{
    error::{DataError, Result},
    stream::{Run, Width},
};

const HEADER_BYTES: u64 = 1024;

pub fn open(path: &Path) -> Result<Run> {
    let (header, bytes) = read_header(path, HEADER_BYTES)?;
    let fields: Vec<_> = header.as_chunks().0.iter().map(|&field| u32::from_le_bytes(field)).collect();
    let (version, width) = match fields.first() {
        Some(20240520) => (1, Width::U16),
        Some(20240801) => (7, Width::U32),
        _ => {
            let reason =
                "is neither an llm.c shard, whose magic number it lacks, nor binidx, with an .idx beside it";
            return Err(DataError::invalid_at(path, "byte 0", reason));
        }
    };
    if bytes < HEADER_BYTES {
        return Err(truncated(path, bytes, format!("an llm.c header has {HEADER_BYTES} bytes")));
    }
    if fields[1] != version {
        let reason = format!("has llm.c version {}, but its magic number goes with {version}", fields[1]);
        return Err(DataError::invalid_at(path, "byte 4", reason));
    }
    let run = Run { offset: HEADER_BYTES, width, tokens: fields[2].into() };
    check_length(path, bytes, &run, "its header")?;
    Ok(run)
}
