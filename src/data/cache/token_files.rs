//! Checks the tokens of binidx and llm.c files. They stay where they are, unless end tokens are missing.

use std::{
    fs::File,
    io::{BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use super::{Job, file::Writer};
use crate::data::{
    Tokenizer,
    error::{DataError, Result},
    formats::{binidx::Index, llmc},
    sources::Format,
    stream::Run,
};

const BLOCK_TOKENS: u64 = 1 << 18;
/// With Llama 3's tokenizer, llm.c separates documents by this in place of the end token.
const LLAMA_SEPARATOR: &str = "<|begin_of_text|>";

/// Tells `advance` of the bytes that it reads.
pub fn add(job: &Job, source: usize, writer: &mut Writer, advance: &mut dyn FnMut(u64)) -> Result<()> {
    let path = &*job.sources[source].path;
    writer.turn_to(job, path);
    if let Format::Binidx { index } = &job.sources[source].format {
        let mut index = Index::open(index, path)?;
        let mut scan = Scan::new(job, source, index.run, writer, advance)?;
        while let Some(tokens) = index.next_document()? {
            scan.add(tokens)?;
            scan.end_document()?;
        }
        return Ok(());
    }
    let run = llmc::open(path)?;
    let mut scan = Scan::new(job, source, run, writer, advance)?;
    scan.separator =
        job.tokenizer.encode(LLAMA_SEPARATOR).ok().filter(|tokens| tokens.len() == 1).map(|one| one[0]);
    // llm.c puts the end token before each document, and lets the last one run on into the next shard.
    if run.tokens > 0 {
        let first = scan.read(1)?;
        if scan.writer.is_inside_document() || scan.tokens != [job.tokenizer.end_token()] {
            scan.keep(first)?;
        }
        scan.add(run.tokens - 1)?;
    }
    match job.sources.get(source + 1) {
        Some(next) if next.format == Format::Llmc => Ok(()),
        _ => scan.end_document(),
    }
}

struct Scan<'a> {
    path: &'a Path,
    source: usize,
    tokenizer: &'a Tokenizer,
    writer: &'a mut Writer,
    advance: &'a mut dyn FnMut(u64),
    file: BufReader<File>,
    run: Run,
    /// The tokens that have been read, and how many of them `advance` knows of.
    place: u64,
    reported: u64,
    bytes: Vec<u8>,
    tokens: Vec<u32>,
    /// After the first missing end token, the rest is copied: a run for each document would fill the memory.
    copies: bool,
    /// A token that is read as the end token.
    separator: Option<u32>,
}

impl<'a> Scan<'a> {
    fn new(
        job: &Job<'a>,
        source: usize,
        run: Run,
        writer: &'a mut Writer,
        advance: &'a mut dyn FnMut(u64),
    ) -> Result<Self> {
        let path = &*job.sources[source].path;
        let mut file = File::open(path).map_err(DataError::io(path))?;
        file.seek(SeekFrom::Start(run.offset)).map_err(DataError::io(path))?;
        Ok(Self {
            path,
            source,
            tokenizer: job.tokenizer,
            writer,
            advance,
            file: BufReader::with_capacity(BLOCK_TOKENS as usize, file),
            run,
            place: 0,
            reported: 0,
            bytes: Vec::new(),
            tokens: Vec::new(),
            copies: false,
            separator: None,
        })
    }

    fn add(&mut self, mut tokens: u64) -> Result<()> {
        while tokens > 0 {
            let block = self.read(tokens.min(BLOCK_TOKENS))?;
            self.keep(block)?;
            tokens -= block.tokens;
        }
        Ok(())
    }

    fn end_document(&mut self) -> Result<()> {
        if !self.writer.is_inside_document() {
            return Ok(());
        }
        self.copies = true;
        self.writer.store(&self.tokenizer.pack(&[self.tokenizer.end_token()]))
    }

    /// Reads and checks the next tokens, and returns where they lie.
    fn read(&mut self, count: u64) -> Result<Run> {
        let (width, vocabulary) = (self.run.width, self.tokenizer.vocabulary());
        let block = Run { offset: self.run.offset + self.place * width.bytes(), width, tokens: count };
        self.bytes.resize((count * width.bytes()) as usize, 0);
        self.file.read_exact(&mut self.bytes).map_err(DataError::io(self.path))?;
        self.tokens.clear();
        width.unpack(&self.bytes, &mut self.tokens);
        if let Some(at) = self.tokens.iter().position(|&token| token as usize >= vocabulary) {
            let place = format!("byte {}", block.offset + at as u64 * width.bytes());
            let reason = format!(
                "token {} is outside the vocabulary of {vocabulary} of the tokenizer {}: name the one that made the file",
                self.tokens[at].cast_signed(),
                self.tokenizer
            );
            return Err(DataError::invalid_at(self.path, place, reason));
        }
        if let Some(separator) = self.separator {
            for token in self.tokens.iter_mut().filter(|token| **token == separator) {
                (*token, self.copies) = (self.tokenizer.end_token(), true);
            }
        }
        self.place += count;
        if self.place - self.reported >= BLOCK_TOKENS || self.place == self.run.tokens {
            (self.advance)((self.place - self.reported) * width.bytes());
            self.reported = self.place;
        }
        Ok(block)
    }

    /// Adds the tokens that were last read to the corpus.
    fn keep(&mut self, block: Run) -> Result<()> {
        let packed = self.tokenizer.pack(&self.tokens);
        if self.copies {
            return self.writer.store(&packed);
        }
        self.writer.refer(self.source, block, &packed);
        Ok(())
    }
}
