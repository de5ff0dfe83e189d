//! Completes one file, and checks it against what the hub says of it.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{
    retry::{Failure, retry},
    server::{Metadata, SHA1_DIGITS, Server},
};

/// The pauses between them add up to 8 seconds.
pub(super) const TRIES: u32 = 6;
/// A file that arrives damaged this often would do so again, and may be large.
const MAX_DAMAGED: u32 = 3;
const BUFFER_BYTES: usize = 1 << 16;

/// Goes on from what `file` holds. After an error that is a start of the file, or nothing if it was damaged.
pub(super) fn download(
    server: &Server,
    url: &str,
    metadata: &Metadata,
    file: &mut File,
) -> Result<(), String> {
    if metadata.hash.is_none() {
        log::warn!("{url} comes without a hash, so only its size is checked");
    }
    let (mut furthest, mut damaged) = (0, 0);
    retry(url, TRIES, || {
        let received = receive(server, url, metadata, file);
        let held = file.metadata().map_err(unwritable)?.len();
        let has_advanced = held > furthest;
        furthest = furthest.max(held);
        match received {
            Err(Failure::Passing(reason, None)) if has_advanced => return Err(Failure::Advanced(reason)),
            received => received?,
        }
        let Some(fault) = fault(file, metadata).map_err(unwritable)? else { return Ok(()) };
        file.set_len(0).map_err(unwritable)?;
        (furthest, damaged) = (0, damaged + 1);
        Err(if damaged < MAX_DAMAGED { Failure::passing(fault) } else { Failure::lasting(fault) })
    })
}

/// How the file differs from the hub's, if it does.
pub(super) fn fault(file: &mut File, metadata: &Metadata) -> io::Result<Option<String>> {
    let size = file.metadata()?.len();
    if let Some(stated) = metadata.size.filter(|&stated| stated != size) {
        return Ok(Some(format!("it does not have the stated {stated} bytes")));
    }
    let Some(stated) = &metadata.hash else { return Ok(None) };
    file.rewind()?;
    let found = if stated.len() == SHA1_DIGITS {
        let mut hasher = Sha1::new_with_prefix(format!("blob {size}\0"));
        io::copy(file, &mut hasher)?;
        format!("{:x}", hasher.finalize())
    } else {
        let mut hasher = Sha256::new();
        io::copy(file, &mut hasher)?;
        format!("{:x}", hasher.finalize())
    };
    Ok((found != *stated).then(|| format!("it is damaged: its hash is {found}, but should be {stated}")))
}

/// Adds the bytes that `file` lacks, with one request.
fn receive(server: &Server, url: &str, metadata: &Metadata, file: &mut File) -> Result<(), Failure> {
    let held = file.metadata().map_err(unwritable)?.len();
    if metadata.size.is_some_and(|size| held >= size) {
        return Ok(());
    }
    let (mut place, body) = server.fetch(url, held)?;
    let size = metadata.size.or(body.content_length().map(|rest| place.saturating_add(rest)));
    if size.is_none() && metadata.hash.is_none() {
        return Err(Failure::lasting("it comes with no hash and no size, so it cannot be checked"));
    }
    file.set_len(place).and_then(|()| file.seek(SeekFrom::Start(place))).map_err(unwritable)?;

    let bar = progress_bar(url, size);
    // One byte too many shows that the body is not the file.
    let limit = size.map_or(u64::MAX, |size| size.saturating_sub(place).saturating_add(1));
    let (mut body, mut buffer) = (body.into_reader().take(limit), vec![0; BUFFER_BYTES]);
    loop {
        bar.set_position(place);
        let broke_off = |cause: &dyn std::fmt::Display| {
            Failure::Passing(format!("it broke off after {place} bytes: {cause}"), None)
        };
        match body.read(&mut buffer).map_err(|error| broke_off(&error))? {
            0 if size.is_some_and(|size| place < size) => return Err(broke_off(&"the answer is too short")),
            0 => return Ok(()),
            count => {
                file.write_all(&buffer[..count]).map_err(unwritable)?;
                place += count as u64;
            }
        }
    }
}

/// It shows on a terminal, and is cleared when it is dropped.
fn progress_bar(url: &str, size: Option<u64>) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} ({eta})");
    size.map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style.expect("the template is valid"))
        .with_message(url.rsplit('/').next().unwrap_or(url).to_owned())
        .with_finish(ProgressFinish::AndClear)
}

fn unwritable(error: io::Error) -> Failure {
    Failure::Lasting(format!("the cache cannot take it: {error}"))
}
