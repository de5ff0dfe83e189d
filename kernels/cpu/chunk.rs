//! A thread's working copies of a chunk of tokens and of a state, laid out for vector loads.

use std::iter::zip;

use super::{
    float::Float,
    recurrence::Step,
    tensor::{CACHE_LINE, Line, zeros},
};

/// The tokens between saved states. A panel's states over one chunk should fit the L2 cache.
pub const CHUNK: usize = 32;

/// Rows that are padded to whole panels of `lanes` elements, the first on a cache line's edge.
pub struct Matrix<F> {
    buffer: Vec<F>,
    start: usize,
    stride: usize,
    size: usize,
}

impl<F: Float> Matrix<F> {
    pub fn new(rows: usize, size: usize, lanes: usize) -> Self {
        let stride = size.next_multiple_of(lanes);
        let buffer = zeros::<F>(rows * stride + CACHE_LINE / size_of::<F>());
        let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<F>();
        Self { buffer, start, stride, size }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[F] {
        &self.padded(row)[..self.size]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [F] {
        &mut self.buffer[self.start + row * self.stride..][..self.size]
    }

    #[inline(always)]
    pub fn padded_rows_mut(&mut self) -> impl Iterator<Item = &mut [F]> {
        self.buffer[self.start..].chunks_exact_mut(self.stride)
    }

    #[inline(always)]
    pub fn padded(&self, row: usize) -> &[F] {
        &self.buffer[self.start + row * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub fn padded_mut(&mut self, row: usize) -> &mut [F] {
        &mut self.buffer[self.start + row * self.stride..][..self.stride]
    }
}

/// Tokens in rows `1..=length`, between two steps that leave the state as it is. Each sweep
/// finishes one token and starts its neighbour, and those two spare it any case for the ends.
pub type Chunk<F> = Step<Matrix<F>>;

macro_rules! each_vector {
    ($chunk:ident.$row:ident($token:ident)) => {
        Step {
            decay: $chunk.decay.$row($token),
            query: $chunk.query.$row($token),
            probe: $chunk.probe.$row($token),
            key: $chunk.key.$row($token),
            second_key: $chunk.second_key.$row($token),
            value: $chunk.value.$row($token),
            second_value: $chunk.second_value.$row($token),
            output: $chunk.output.$row($token),
        }
    };
}

impl<F: Float> Chunk<F> {
    pub fn new([key_size, value_size]: [usize; 2], lanes: usize) -> Self {
        let vectors = |size| Matrix::new(CHUNK + 2, size, lanes);
        let [decay, query, probe, key, second_key] = [key_size; 5].map(vectors);
        let [value, second_value, output] = [value_size; 3].map(vectors);
        let mut chunk = Self { decay, query, probe, key, second_key, value, second_value, output };
        chunk.decay.row_mut(0).fill(F::one());
        chunk
    }

    pub fn token(&self, token: usize) -> Step<&[F]> {
        each_vector!(self.row(token))
    }

    pub fn token_mut(&mut self, token: usize) -> Step<&mut [F]> {
        each_vector!(self.row_mut(token))
    }

    /// Makes `length` the last token.
    pub fn close(&mut self, length: usize) {
        let after = self.token_mut(length + 1);
        after.decay.fill(F::one());
        after.probe.fill(F::zero());
        after.value.fill(F::zero());
    }
}

/// A `[rows, columns]` state, cut into panels of `lanes` columns that each fit the L1 cache.
pub struct Panels<F> {
    panels: Matrix<F>,
    rows: usize,
    columns: usize,
    lanes: usize,
}

impl<F: Float> Panels<F> {
    pub fn new([rows, columns]: [usize; 2], lanes: usize) -> Self {
        Self { panels: Matrix::new(columns.div_ceil(lanes), rows * lanes, lanes), rows, columns, lanes }
    }

    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.lanes)
    }

    #[inline(always)]
    pub fn panel(&mut self, panel: usize) -> &mut [F] {
        self.panels.row_mut(panel)
    }

    /// Reads the state's rows from `source`, or its columns if that is `transposed`.
    pub fn load(&mut self, source: Line<F>, transposed: bool) {
        for panel in 0..self.count() {
            let (first, lanes) = (panel * self.lanes, self.lanes);
            let (width, panel) = (lanes.min(self.columns - first), self.panels.row_mut(panel));
            if transposed {
                for lane in 0..width {
                    let rows = zip(panel.chunks_exact_mut(lanes), source.row(first + lane));
                    rows.for_each(|(row, &x)| row[lane] = x);
                }
            } else {
                for (index, row) in panel.chunks_exact_mut(lanes).enumerate() {
                    row[..width].copy_from_slice(&source.row(index)[first..][..width]);
                }
            }
        }
    }

    /// Writes the state row by row, or column by column if `out` is `transposed`.
    pub fn store(&self, out: &mut [F], transposed: bool) {
        for panel in 0..self.count() {
            let first = panel * self.lanes;
            let width = self.lanes.min(self.columns - first);
            let rows = self.panels.row(panel).chunks_exact(self.lanes);
            if transposed {
                for (lane, column) in out.chunks_exact_mut(self.rows).skip(first).take(width).enumerate() {
                    zip(column, rows.clone()).for_each(|(x, row)| *x = row[lane]);
                }
            } else {
                for (out, row) in zip(out.chunks_exact_mut(self.columns), rows) {
                    out[first..][..width].copy_from_slice(&row[..width]);
                }
            }
        }
    }
}
