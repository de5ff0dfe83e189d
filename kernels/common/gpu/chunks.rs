//! Cuts sequences into chunks, and tells kernels where both lie.

use std::ops::Range;

use burn::tensor::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    baseline::{Launch, element},
    cube::check_fits,
    sums::column_sums_in_order,
    tables::words,
};
use crate::common::{Sequences, Spec};

/// A sequence's entry in the table: its first token, its end and its first chunk.
const ENTRY: usize = 3;
const CLEARING_UNITS: usize = 128;
/// By one cube.
const CLEARED_TOKENS: usize = 8;

/// Chunks of up to `length` tokens, numbered in order. An empty sequence has one empty chunk. Under a
/// capacity the last sequence is empty, and has as many as are left over.
#[derive(Clone, Debug)]
pub struct Chunking {
    sequences: Sequences,
    length: usize,
    count: usize,
}

impl Chunking {
    pub fn new(sequences: &Sequences, length: usize, device: &CubeDevice) -> Result<Self, String> {
        let count = match sequences.capacity() {
            None if sequences.is_packed() => {
                sequences.spans().map(|span| chunks_in(span.len(), length)).sum()
            }
            _ => sequences.chunks(length),
        };
        if sequences.is_packed() {
            let entries = (ENTRY * sequences.count() + count).max(sequences.tokens());
            check_fits(device, "the table of documents", &Spec::new([entries], DType::U32), 1)?;
        }
        Ok(Self { sequences: sequences.clone(), length, count })
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Puts on the device what a forward or a backward needs. Whole rows need nothing.
    pub fn upload(&self, beside: &CubeTensor) -> Uploaded<'_> {
        let &Self { ref sequences, length, count } = self;
        let table = sequences.table(beside, ("chunks", vec![length]), move |own| table(own, length, count));
        let padding = sequences.has_padding().then(|| sequences.padding_table(beside)).flatten();
        Uploaded { chunking: self, table, padding }
    }

    /// [`column_sums`](super::column_sums) of partials with a row for every `row_chunks` chunks. Empty chunks
    /// at the end change no bit of them.
    pub fn column_sums(
        &self,
        partials: &CubeTensor,
        row_chunks: usize,
        [all_planes, columns]: [usize; 2],
        planes: Range<usize>,
        shape: &[usize],
    ) -> CubeTensor {
        let of_whole_rows = self.sequences.batch * chunks_in(self.sequences.time, self.length);
        let [rows, usual_rows] = [self.count, of_whole_rows].map(|chunks| chunks.div_ceil(row_chunks));
        column_sums_in_order(partials, [rows, all_planes, columns], usual_rows, planes, shape)
    }
}

fn chunks_in(tokens: usize, length: usize) -> usize {
    tokens.div_ceil(length).max(1)
}

/// The entry of each sequence, then the sequence of each of `count` chunks.
fn table(sequences: &Sequences, length: usize, count: usize) -> Vec<u32> {
    let (mut entries, mut owners) = (Vec::new(), Vec::new());
    for (index, span) in sequences.spans().enumerate() {
        entries.extend([span.start, span.end, owners.len()].map(|word| word as u32));
        owners.resize(owners.len() + chunks_in(span.len(), length), [index]);
    }
    entries.into_iter().chain(words(owners, count, [sequences.count() - 1])).collect()
}

pub struct Uploaded<'a> {
    chunking: &'a Chunking,
    table: Option<CubeTensor>,
    padding: Option<CubeTensor>,
}

impl Uploaded<'_> {
    pub fn bind(&self, launch: &Launch) -> ChunksLaunch {
        let Chunking { sequences, length, count } = self.chunking;
        ChunksLaunch::new(
            launch.bind_optional(self.table.as_ref()),
            self.table.is_some().into(),
            sequences.time,
            chunks_in(sequences.time, *length),
            *length,
            sequences.count(),
            *count,
        )
    }

    /// Zeroes the tokens of a contiguous `[batch, time, ..]` result that no sequence wrote.
    pub fn clear_padding(&self, result: CubeTensor) -> CubeTensor {
        if let Some(padding) = &self.padding {
            let tokens = self.chunking.sequences.tokens();
            let launch = Launch::new(&result, tokens.div_ceil(CLEARED_TOKENS), CLEARING_UNITS, 0);
            let width = result.meta.num_elements() / tokens;
            // SAFETY: `padding` has a flag for each token, and `result` has `width` elements for each.
            unsafe {
                clear_tokens::launch_unchecked(
                    &launch.client,
                    launch.grid(),
                    launch.dim(),
                    launch.bind(padding),
                    launch.bind(&result),
                    tokens,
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
        let start = span.end.min(span.start + (index - span.first_chunk) * self.length);
        Chunk { start, end: span.end.min(start + self.length), sequence, span }
    }
}

#[cube(launch_unchecked)]
fn clear_tokens<E: Float>(
    is_padding: &[u32],
    result: &mut [E],
    tokens: usize,
    width: usize,
    #[define(E)] _dtype: ElemType,
) {
    for token in CUBE_POS * CLEARED_TOKENS..tokens.min((CUBE_POS + 1) * CLEARED_TOKENS) {
        if is_padding[token] != 0 {
            for column in range_stepped(UNIT_POS as usize, width, CLEARING_UNITS) {
                result[token * width + column] = E::cast_from(0.0f32);
            }
        }
    }
}
