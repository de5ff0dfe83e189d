//! One thread reads and parses the sources, all cores tokenise, and the caller's thread writes.

use std::{
    mem, panic,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    thread,
};

use super::{Job, file::Writer, token_files};
use crate::data::{
    answers::{self, Example},
    error::{DataError, Result},
    formats::{self, Origin, TEXT, Values},
    layout::Shape,
    pieces::{self, Cutter, Piece},
    sources::{Format, Source},
    text::Text,
};

/// The text of the examples that are tokenised together, for each thread.
const EXAMPLE_BYTES: usize = 256 << 10;

enum Work<'a> {
    Examples(Vec<Example<'a>>),
    Pieces(Vec<Piece<'a>>),
    /// The number of a source that holds tokens already.
    TokenFile(usize),
    /// The fault of a record that is skipped.
    Skipped(DataError),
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
                    for (piece, packed) in batch.iter().zip(pieces::encode(job.tokenizer, &batch)?) {
                        writer.turn_to(job, piece.path);
                        writer.store(&packed)?;
                    }
                    advance(0);
                }
                Work::Examples(batch) => {
                    for (example, encoded) in
                        batch.iter().zip(answers::encode(job.layout, job.tokenizer, &batch)?)
                    {
                        match encoded {
                            Ok(encoded) => {
                                writer.turn_to(job, example.path);
                                writer.store(&encoded.packed)?;
                                writer.notes.add_record(example.path, example.origin, encoded.length);
                                writer.notes.add_variables(encoded.variables);
                            }
                            Err(fault) if job.layout.skips_bad_records => writer.notes.add_skipped(&fault),
                            Err(fault) => return Err(fault),
                        }
                    }
                    advance(0);
                }
                Work::Skipped(fault) => writer.notes.add_skipped(&fault),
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
    if job.layout.has_answers() {
        return read_examples(job, read, &send);
    }
    let mut cutter = Cutter::new(job.tokenizer, job.path, |batch| send(Work::Pieces(batch)));
    for (index, source) in job.sources.iter().enumerate() {
        cutter.begin_file(&source.path, source.format.has_records());
        match source.format {
            Format::Text => read_text(Text::open(&source.path, read)?, &mut cutter)?,
            Format::Binidx { .. } | Format::Llmc => {
                cutter.flush()?;
                send(Work::TokenFile(index))?;
            }
            Format::Json | Format::Table | Format::Parquet => {
                let shape = job.layout.shape(source)?;
                read_records(job, source, &shape, read, &send, |_, values| {
                    cutter.document(values.get(TEXT))
                })?;
            }
        }
    }
    cutter.flush()
}

fn read_examples<'a>(job: &Job<'a>, read: &AtomicU64, send: &dyn Fn(Work<'a>) -> Result<()>) -> Result<()> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    for source in job.sources {
        let shape = Arc::new(job.layout.shape(source)?);
        read_records(job, source, &shape, read, send, |origin, values| {
            bytes += size_of::<Example>() + values.bytes();
            batch.push(Example { values, shape: shape.clone(), path: &source.path, origin });
            if bytes < rayon::current_num_threads() * EXAMPLE_BYTES {
                return Ok(());
            }
            bytes = 0;
            send(Work::Examples(mem::take(&mut batch)))
        })?;
    }
    send(Work::Examples(batch))
}

/// Hands each good record to `add`.
fn read_records<'a>(
    job: &Job,
    source: &Source,
    shape: &Shape,
    read: &AtomicU64,
    send: &dyn Fn(Work<'a>) -> Result<()>,
    mut add: impl FnMut(Origin, Values) -> Result<()>,
) -> Result<()> {
    formats::read_records(source, &shape.fields(), read, &mut |origin, values| match values {
        Ok(values) => add(origin, values),
        Err(fault) if job.layout.skips_bad_records => send(Work::Skipped(fault)),
        Err(fault) => Err(fault),
    })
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
