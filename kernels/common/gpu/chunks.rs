//! Cuts sequences into chunks, and tells kernels where both lie.

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::*;

use super::baseline::{Launch, element};
use crate::kernels::{
    Sequences, Spec,
    cube::{check_fits, upload},
};

/// A sequence's entry in the table: its first token, its end and its first chunk.
const ENTRY: usize = 3;
const CLEARING_UNITS: usize = 64;

/// Chunks of up to `length` tokens, numbered in order. An empty sequence has one empty chunk.
#[derive(Clone, Debug)]
pub struct Chunking {
    sequences: Sequences,
    length: usize,
    count: usize,
}

impl Chunking {
    pub fn new(sequences: &Sequences, length: usize, device: &CubeDevice) -> Result<Self, String> {
        let mut chunking = Self { sequences: sequences.clone(), length, count: 0 };
        if sequences.is_packed() {
            chunking.count = sequences.spans().map(|span| chunking.chunks_in(span.len())).sum();
            let entries = (ENTRY * sequences.count() + chunking.count).max(sequences.tokens());
            check_fits(device, "the table of documents", &Spec::new([entries], DType::U32), 1)?;
        } else {
            chunking.count = sequences.batch * chunking.chunks_in(sequences.time);
        }
        Ok(chunking)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Puts on the device what one forward or backward needs. Whole rows need nothing.
    pub fn upload(&self, beside: &CubeTensor) -> Uploaded<'_> {
        let table = self.sequences.is_packed().then(|| upload(beside, &self.table()));
        let padding = self.sequences.has_padding().then(|| upload(beside, &self.padding()));
        Uploaded { chunking: self, table, padding }
    }

    fn chunks_in(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.length).max(1)
    }

    /// The entry of each sequence, then the sequence of each chunk.
    fn table(&self) -> Vec<u32> {
        let (mut entries, mut owners) = (Vec::new(), Vec::new());
        for (index, span) in self.sequences.spans().enumerate() {
            entries.extend([span.start, span.end, owners.len()]);
            owners.resize(owners.len() + self.chunks_in(span.len()), index);
        }
        entries.into_iter().chain(owners).map(|value| value as u32).collect()
    }

    fn padding(&self) -> Vec<u32> {
        let starts = self.sequences.spans().map(|span| span.start).chain([self.sequences.tokens()]);
        let previous_ends = [0].into_iter().chain(self.sequences.spans().map(|span| span.end));
        previous_ends.zip(starts).flat_map(|(end, start)| end as u32..start as u32).collect()
    }
}

pub struct Uploaded<'a> {
    chunking: &'a Chunking,
    table: Option<CubeTensor>,
    padding: Option<CubeTensor>,
}

impl Uploaded<'_> {
    pub fn bind(&self, launch: &Launch) -> ChunksLaunch {
        let chunking @ Chunking { sequences, length, count } = self.chunking;
        ChunksLaunch::new(
            launch.bind_optional(self.table.as_ref()),
            self.table.is_some().into(),
            sequences.time,
            chunking.chunks_in(sequences.time),
            *length,
            sequences.count(),
            *count,
        )
    }

    /// Zeroes the tokens of a contiguous `[batch, time, ..]` result that no sequence wrote.
    pub fn clear_padding(&self, result: CubeTensor) -> CubeTensor {
        if let Some(padding) = &self.padding {
            let count = padding.meta.num_elements();
            let launch = Launch::new(&result, count, CLEARING_UNITS, 0);
            let width = result.meta.num_elements() / self.chunking.sequences.tokens();
            // SAFETY: `padding` lists `count` tokens, and `result` has `width` elements for each token.
            unsafe {
                clear_tokens::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    launch.bind(padding),
                    launch.bind(&result),
                    count,
                    width,
                    element(result.dtype),
                );
            }
        }
        result
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Chunks {
    table: Box<[u32]>,
    is_packed: u32,
    time: usize,
    per_row: usize,
    length: usize,
    pub sequences: usize,
    pub count: usize,
}

/// The tokens `start..end` of one sequence.
#[derive(CubeType)]
pub struct Span {
    pub start: usize,
    pub end: usize,
    pub first_chunk: usize,
}

/// The tokens `start..end` of one chunk, and the sequence that they belong to.
#[derive(CubeType)]
pub struct Chunk {
    pub start: usize,
    pub end: usize,
    pub sequence: usize,
    pub span: Span,
}

#[cube]
impl Chunks {
    pub fn span(&self, sequence: usize) -> Span {
        let mut start = sequence * self.time;
        let mut end = start + self.time;
        let mut first_chunk = sequence * self.per_row;
        if self.is_packed != 0 {
            start = self.table[sequence * ENTRY] as usize;
            end = self.table[sequence * ENTRY + 1] as usize;
            first_chunk = self.table[sequence * ENTRY + 2] as usize;
        }
        Span { start, end, first_chunk }
    }

    /// How many chunks of a sequence have tokens.
    pub fn chunks_in(&self, span: &Span) -> usize {
        (span.end - span.start).div_ceil(self.length)
    }

    pub fn chunk(&self, index: usize) -> Chunk {
        let mut sequence = index / self.per_row;
        if self.is_packed != 0 {
            sequence = self.table[self.sequences * ENTRY + index] as usize;
        }
        let span = self.span(sequence);
        let start = span.start + (index - span.first_chunk) * self.length;
        Chunk { start, end: span.end.min(start + self.length), sequence, span }
    }
}

#[cube(launch_unchecked)]
fn clear_tokens<E: Float>(
    tokens: &[u32],
    result: &mut [E],
    count: usize,
    width: usize,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS < count {
        let row = tokens[CUBE_POS] as usize * width;
        for column in range_stepped(UNIT_POS as usize, width, CLEARING_UNITS) {
            result[row + column] = E::cast_from(0.0f32);
        }
    }
}
