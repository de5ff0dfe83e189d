//! One thread reads and parses the sources, all cores tokenise, and the caller's thread writes.

use std::{
    mem, panic,
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread,
};

use super::{Job, file::Writer, token_files};
use crate::data::{
    answers::{self, Example},
    error::{DataError, Result},
    formats,
    layout::Layout,
    pieces::{self, Cutter, Piece},
    sources::Format,
    text::Text,
};

/// The text of the examples that are tokenised together, for each thread.
const EXAMPLE_BYTES: usize = 256 << 10;

enum Work<'a> {
    Examples(Vec<Example<'a>>),
    Pieces(Vec<Piece<'a>>),
    /// The number of a source that holds tokens already.
    TokenFile(usize),
}

pub fn build(job: &Job, progress: &mut dyn FnMut(u64, u64)) -> Result<Writer> {
    let (read, total) = (&AtomicU64::new(0), job.sources.iter().map(|source| source.bytes).sum());
    let mut writer = Writer::new(job)?;
    progress(0, total);
    let mut advance = |bytes| progress((read.fetch_add(bytes, Ordering::Relaxed) + bytes).min(total), total);
    thread::scope(|scope| {
        // The reader keeps one batch ahead, which bounds the memory.
        let (sender, receiver) = mpsc::sync_channel(0);
        let reader = scope.spawn(move || read_sources(job, read, &sender));
        for work in receiver {
            match work {
                Work::Pieces(batch) => {
                    pieces::encode(job.tokenizer, &batch)?
                        .iter()
                        .try_for_each(|packed| writer.store(packed))?;
                    advance(0);
                }
                Work::Examples(batch) => {
                    let packed = answers::encode(job.layout, job.tokenizer, &batch)?;
                    packed.iter().try_for_each(|packed| writer.store(packed))?;
                    advance(0);
                }
                Work::TokenFile(source) => token_files::add(job, source, &mut writer, &mut advance)?,
            }
        }
        reader.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })?;
    progress(total, total);
    Ok(writer)
}

fn read_sources<'a>(job: &Job<'a>, read: &AtomicU64, sender: &SyncSender<Work<'a>>) -> Result<()> {
    // The writer hangs up only after an error, and returns that one.
    let send =
        |work| sender.send(work).map_err(|_| DataError::invalid(job.path, "is no longer being written"));
    let (Layout::Text(_), fields) = (job.layout, job.layout.fields()) else {
        return read_examples(job, read, |batch| send(Work::Examples(batch)));
    };
    let mut cutter = Cutter::new(job.tokenizer, job.path, |batch| send(Work::Pieces(batch)));
    for (index, source) in job.sources.iter().enumerate() {
        let path = &*source.path;
        cutter.begin_file(path);
        match source.format {
            Format::Text => read_text(Text::open(path, read)?, &mut cutter)?,
            Format::Json => formats::json::read(path, &fields, read, |texts| cutter.document(&texts[0]))?,
            #[cfg(feature = "parquet")]
            Format::Parquet => formats::parquet::read(path, &fields[0], read, |text| cutter.document(text))?,
            #[cfg(not(feature = "parquet"))]
            Format::Parquet => return Err(DataError::needs_feature(path, "a Parquet file", "parquet")),
            Format::Binidx { .. } | Format::Llmc => {
                cutter.flush()?;
                send(Work::TokenFile(index))?;
            }
        }
    }
    cutter.flush()
}

fn read_examples<'a>(
    job: &Job<'a>,
    read: &AtomicU64,
    send: impl Fn(Vec<Example<'a>>) -> Result<()>,
) -> Result<()> {
    let (fields, mut batch, mut bytes) = (job.layout.fields(), Vec::new(), 0);
    for source in job.sources {
        let (path, mut number) = (&*source.path, 0);
        let add = |values: Vec<String>| {
            number += 1;
            bytes += size_of::<Example>() + values.iter().map(String::len).sum::<usize>();
            batch.push(Example { values, path, number });
            if bytes < rayon::current_num_threads() * EXAMPLE_BYTES {
                return Ok(());
            }
            bytes = 0;
            send(mem::take(&mut batch))
        };
        match source.format {
            Format::Json => formats::json::read(path, &fields, read, add)?,
            #[cfg(feature = "parquet")]
            Format::Parquet => formats::parquet_rows::read(path, &fields, read, add)?,
            #[cfg(not(feature = "parquet"))]
            Format::Parquet => return Err(DataError::needs_feature(path, "a Parquet file", "parquet")),
            _ => {
                let reason =
                    format!("has no records, so it cannot be read with those of `{}`", fields[0].name);
                return Err(DataError::invalid(path, reason));
            }
        }
    }
    send(batch)
}

/// A text file is one document, whose last line ends like the others.
fn read_text<'a>(
    mut text: Text,
    cutter: &mut Cutter<'a, impl FnMut(Vec<Piece<'a>>) -> Result<()>>,
) -> Result<()> {
    let (mut block, mut last) = (String::new(), '\n');
    while text.read_into(&mut block)? {
        last = block.chars().next_back().unwrap_or(last);
        cutter.push(&block)?;
        block.clear();
    }
    cutter.document(if last == '\n' { "" } else { "\n" })
}
