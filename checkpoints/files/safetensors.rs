//! safetensors files. Their crate checks the header, and the values stream past it.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
    rc::Rc,
};

use ::safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use crc32fast::Hasher;

use super::{Contents, Float, Place, Stored, fault};

/// The metadata's only key in our own files. Several would be written in a random order.
const CHECKSUM_KEY: &str = "crc32";
/// The header follows its length, and is padded to a multiple of this too.
const LENGTH_BYTES: usize = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DTYPES: [(Float, Dtype); 3] =
    [(Float::F32, Dtype::F32), (Float::Bf16, Dtype::BF16), (Float::F16, Dtype::F16)];

/// Reads a part of a file that others read too.
#[derive(Clone)]
pub(super) struct Span {
    file: Rc<File>,
    left: Range<u64>,
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = &*self.file;
        file.seek(SeekFrom::Start(self.left.start))?;
        let count = file.take(self.left.end - self.left.start).read(buffer)?;
        self.left.start += count as u64;
        Ok(count)
    }
}

pub(super) fn open(path: &Path, mut file: File) -> io::Result<BTreeMap<String, Stored>> {
    let (header, data_start) = read_header(&mut file)?;
    let (path, file) = (Rc::<Path>::from(path), Rc::new(file));
    let span = |&TensorInfo { data_offsets: (start, end), .. }: &TensorInfo| Span {
        file: file.clone(),
        left: data_start + start as u64..data_start + end as u64,
    };
    let tensors = BTreeMap::from_iter(header.tensors());

    // Another tool that rewrites the file drops the checksum.
    if let Some(recorded) = header.metadata().as_ref().and_then(|metadata| metadata.get(CHECKSUM_KEY)) {
        let mut summed = Summed { out: io::sink(), hasher: Hasher::new() };
        for info in tensors.values() {
            io::copy(&mut io::BufReader::with_capacity(1 << 18, span(info)), &mut summed)?;
        }
        if summed.checksum() != *recorded {
            return Err(fault(format!("is damaged: its weights no longer have the checksum {recorded}")));
        }
    }

    let stored = |(name, info): (String, &TensorInfo)| {
        let dtype = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype).map(|&(ours, _)| ours);
        let (shape, dtype) = (info.shape.clone(), dtype.ok_or_else(|| info.dtype.to_string()));
        (name.clone(), Stored { path: path.clone(), name, shape, dtype, place: Place::Span(span(info)) })
    };
    Ok(tensors.into_iter().map(stored).collect())
}

/// The checksum that one of our own files records. Opening the file checks it.
pub(in crate::checkpoints) fn recorded_checksum(path: &Path) -> io::Result<Option<String>> {
    let (header, _) = read_header(&mut File::open(path)?)?;
    Ok(header.metadata().as_ref().and_then(|metadata| metadata.get(CHECKSUM_KEY).cloned()))
}

/// Returns the header and where it ends. No size is believed that the file could not hold.
fn read_header(file: &mut File) -> io::Result<(Metadata, u64)> {
    let Some(rest) = file.metadata()?.len().checked_sub(LENGTH_BYTES as u64) else {
        return Err(fault(damaged("it has no header")));
    };
    let mut length = [0; LENGTH_BYTES];
    file.rewind()?;
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > rest.min(MAX_HEADER_BYTES) {
        return Err(fault(damaged(format!("it claims a header of {length} bytes"))));
    }
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(|error| fault(damaged(error)))?;
    let (claimed, held) = (header.data_len() as u64, rest - length);
    if claimed != held {
        return Err(fault(damaged(format!("it claims {claimed} bytes of tensors, but has {held}"))));
    }
    Ok((header, LENGTH_BYTES as u64 + length))
}

pub(in crate::checkpoints) fn damaged(cause: impl Display) -> String {
    format!("is damaged, cut short or not a safetensors file: {cause}")
}

/// Writes the file as transformers expects it.
pub(in crate::checkpoints) fn write(contents: &Contents, file: &mut File) -> io::Result<()> {
    file.write_all(&header(contents, "format", "pt")?)?;
    contents.shapes.keys().try_for_each(|name| contents.write(name, file))
}

/// Writes the file with a checksum of the tensors' bytes, in the order of their names.
pub(in crate::checkpoints) fn write_summed(contents: &Contents, file: &mut File) -> io::Result<()> {
    let mut summed = Summed { out: file, hasher: Hasher::new() };
    // Every checksum has the same length, so the true one can take this one's place.
    let blank = header(contents, CHECKSUM_KEY, &summed.checksum())?;
    summed.out.write_all(&blank)?;
    contents.shapes.keys().try_for_each(|name| contents.write(name, &mut summed))?;
    let header = header(contents, CHECKSUM_KEY, &summed.checksum())?;
    summed.out.rewind()?;
    summed.out.write_all(&header)
}

fn header(contents: &Contents, key: &str, value: &str) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let info = |(name, shape): (&String, &Vec<usize>)| {
        let (start, float) = (end, (contents.dtype)(name));
        let (_, dtype) = *DTYPES.iter().find(|(ours, _)| *ours == float).expect("every dtype is listed");
        end += contents.byte_count(name);
        (name.clone(), TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, end) })
    };
    let header =
        Metadata::new(Some([(key.into(), value.into())].into()), contents.shapes.iter().map(info).collect());
    let mut text = serde_json::to_vec(&header.map_err(io::Error::other)?)?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
}

struct Summed<W> {
    out: W,
    hasher: Hasher,
}

impl<W> Summed<W> {
    fn checksum(&self) -> String {
        format!("{:08x}", self.hasher.clone().finalize())
    }
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.out.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
