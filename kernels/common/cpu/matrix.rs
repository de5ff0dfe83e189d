//! A thread's working matrices, laid out for vector loads.

use std::iter::zip;

use super::{
    float::{Float, add_product, lanes},
    tensor::{CACHE_LINE, Line},
};

/// A matrix's memory, as panels of [`lanes`] columns. Steps count rows of a panel.
#[derive(Clone, Copy)]
pub struct Grid<T> {
    pub data: T,
    pub row_step: usize,
    pub panel_step: usize,
    pub panels: usize,
}

impl<T> Grid<T> {
    fn of_rows(data: T, panels: usize) -> Self {
        Self { data, row_step: panels, panel_step: 1, panels }
    }

    /// The panels that hold this many columns.
    pub fn first_columns<F: Float>(self, columns: usize) -> Self {
        Self { panels: columns.div_ceil(lanes::<F>()), ..self }
    }
}

/// Rows that are padded to whole panels, the first on a cache line's edge.
pub struct Matrix<F> {
    buffer: Vec<F>,
    start: usize,
    stride: usize,
    size: usize,
    panels: usize,
}

impl<F: Float> Matrix<F> {
    pub fn new(rows: usize, size: usize) -> Self {
        let panels = size.div_ceil(lanes::<F>());
        let stride = panels * lanes::<F>();
        let buffer = vec![F::zero(); rows * stride + CACHE_LINE / size_of::<F>()];
        let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<F>();
        Self { buffer, start, stride, size, panels }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[F] {
        &self.padded(row)[..self.size]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [F] {
        &mut self.buffer[self.start + row * self.stride..][..self.size]
    }

    /// One row to change, and another to read.
    #[inline(always)]
    pub fn row_pair(&mut self, changed: usize, read: usize) -> (&mut [F], &[F]) {
        let ranges = [changed, read].map(|row| self.start + row * self.stride).map(|at| at..at + self.size);
        let [changed, read] = self.buffer.get_disjoint_mut(ranges).expect("the rows differ");
        (changed, read)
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

    /// The rows from `first` on.
    pub fn line(&self, first: usize) -> Line<'_, F> {
        Line::strided(&self.buffer[self.start + first * self.stride..], self.stride, self.size)
    }

    /// The rows from `first` on.
    pub fn grid(&self, first: usize) -> Grid<&[F]> {
        Grid::of_rows(&self.buffer[self.start + first * self.stride..], self.panels)
    }

    pub fn grid_mut(&mut self, first: usize) -> Grid<&mut [F]> {
        Grid::of_rows(&mut self.buffer[self.start + first * self.stride..], self.panels)
    }

    /// The rows from `changed` on and those from `read` on, each up to where the other begins.
    pub fn grid_pair(&mut self, changed: usize, read: usize) -> (Grid<&mut [F]>, Grid<&[F]>) {
        let rows = &mut self.buffer[self.start + changed.min(read) * self.stride..];
        let (low, high) = rows.split_at_mut(changed.abs_diff(read) * self.stride);
        let (changed, read) = if changed < read { (low, high) } else { (high, low) };
        (Grid::of_rows(changed, self.panels), Grid::of_rows(read, self.panels))
    }

    /// Makes the first `count` rows of `source` the starts of its own.
    pub fn load_rows(&mut self, source: Line<F>, count: usize) {
        for (index, out) in self.padded_rows_mut().take(count).enumerate() {
            let row = source.row(index);
            out[..row.len()].copy_from_slice(row);
        }
    }

    /// Makes the first `count` rows of `source` its first columns.
    pub fn load_columns(&mut self, source: Line<F>, count: usize) {
        transpose(&mut self.buffer[self.start..], self.stride, source, count);
    }
}

/// A `[rows, columns]` state, cut into panels that each fit the L1 cache.
pub struct Panels<F> {
    panels: Matrix<F>,
    rows: usize,
    columns: usize,
    lanes: usize,
}

impl<F: Float> Panels<F> {
    pub fn new([rows, columns]: [usize; 2]) -> Self {
        let lanes = lanes::<F>();
        Self { panels: Matrix::new(columns.div_ceil(lanes), rows * lanes), rows, columns, lanes }
    }

    pub fn count(&self) -> usize {
        self.columns.div_ceil(self.lanes)
    }

    #[inline(always)]
    pub fn panel(&mut self, panel: usize) -> &mut [F] {
        self.panels.row_mut(panel)
    }

    pub fn grid(&self) -> Grid<&[F]> {
        Grid { data: self.panels.grid(0).data, row_step: 1, panel_step: self.rows, panels: self.count() }
    }

    pub fn grid_mut(&mut self) -> Grid<&mut [F]> {
        let panels = self.count();
        Grid { data: self.panels.grid_mut(0).data, row_step: 1, panel_step: self.rows, panels }
    }

    /// A decay above one half rounds the least subnormal to itself, so a state that nothing writes to
    /// would otherwise stay slow for ever.
    #[inline(always)]
    pub fn flush(&mut self) {
        for panel in 0..self.count() {
            for x in self.panel(panel) {
                *x = x.flushed();
            }
        }
    }

    /// Reads the state's rows from `source`, or its columns if that is `transposed`.
    pub fn load(&mut self, source: Line<F>, transposed: bool) {
        for panel in 0..self.count() {
            let (first, width, lanes) = (panel * self.lanes, self.width(panel), self.lanes);
            if transposed {
                transpose(self.panel(panel), lanes, source.skip(first), width);
            } else {
                for (index, row) in self.panel(panel).chunks_exact_mut(lanes).enumerate() {
                    row[..width].copy_from_slice(&source.row(index)[first..][..width]);
                }
            }
        }
    }

    /// Writes the state row by row, or column by column if `out` is `transposed`.
    pub fn store(&self, out: &mut [F], transposed: bool) {
        for panel in 0..self.count() {
            let (first, rows) = (panel * self.lanes, self.line(panel));
            if transposed {
                transpose(&mut out[first * self.rows..], self.rows, rows, self.rows);
            } else {
                for (index, out) in out.chunks_exact_mut(self.columns).enumerate() {
                    out[first..][..self.width(panel)].copy_from_slice(rows.row(index));
                }
            }
        }
    }

    /// Writes the panels one after another, without their padding.
    pub fn save(&self, out: &mut [F]) {
        for (panel, out) in out.chunks_mut(self.rows * self.lanes).enumerate() {
            if self.width(panel) == self.lanes {
                out.copy_from_slice(self.panels.row(panel));
            } else {
                let (rows, outs) = (self.line(panel), out.chunks_exact_mut(self.width(panel)));
                outs.enumerate().for_each(|(index, out)| out.copy_from_slice(rows.row(index)));
            }
        }
    }

    /// Becomes the transpose of a state that was [saved](Self::save).
    pub fn load_saved_transpose(&mut self, saved: &[F]) {
        for (index, panel) in saved.chunks(self.columns * self.lanes).enumerate() {
            let width = panel.len() / self.columns;
            self.load_panel_as_rows(index, Line::strided(panel, width, width));
        }
    }

    /// Becomes the transpose of `other`.
    pub fn load_transpose(&mut self, other: &Self) {
        for index in 0..other.count() {
            self.load_panel_as_rows(index, other.line(index));
        }
    }

    /// Takes some rows from the transpose's panel of that `index`.
    fn load_panel_as_rows(&mut self, index: usize, source: Line<F>) {
        for panel in 0..self.count() {
            let (width, lanes) = (self.width(panel), self.lanes);
            transpose(
                &mut self.panel(panel)[index * lanes * lanes..],
                lanes,
                source.skip(panel * lanes),
                width,
            );
        }
    }

    /// Sets `sums` to each column times that of `other`.
    #[inline(always)]
    pub fn column_dots(&self, other: &Self, sums: &mut [F]) {
        sums.fill(F::zero());
        for (panel, sums) in sums.chunks_mut(self.lanes).enumerate() {
            let (own, other) = (self.line(panel), other.line(panel));
            for row in 0..self.rows {
                add_product(sums, own.row(row), other.row(row));
            }
        }
    }

    /// The rows of one panel, without its padding.
    fn line(&self, panel: usize) -> Line<'_, F> {
        Line::strided(self.panels.row(panel), self.lanes, self.width(panel))
    }

    fn width(&self, panel: usize) -> usize {
        self.lanes.min(self.columns - panel * self.lanes)
    }
}

/// Makes the first `count` rows of `source` the first columns of `out`, whose rows are `stride` apart.
fn transpose<F: Float>(out: &mut [F], stride: usize, source: Line<F>, count: usize) {
    const BLOCK: usize = 4;
    let whole = count - count % BLOCK;
    for first in (0..whole).step_by(BLOCK) {
        let [a, b, c, d] =
            [source.row(first), source.row(first + 1), source.row(first + 2), source.row(first + 3)];
        let blocks = zip(zip(a.as_chunks().0, b.as_chunks().0), zip(c.as_chunks().0, d.as_chunks().0));
        for (index, ((a, b), (c, d))) in blocks.enumerate() {
            for (column, values) in F::transposed([*a, *b, *c, *d]).iter().enumerate() {
                out[(index * BLOCK + column) * stride + first..][..BLOCK].copy_from_slice(values);
            }
        }
        for column in a.len() - a.len() % BLOCK..a.len() {
            out[column * stride + first..][..BLOCK]
                .copy_from_slice(&[a[column], b[column], c[column], d[column]]);
        }
    }
    for row in whole..count {
        zip(out.chunks_mut(stride), source.row(row)).for_each(|(out, &x)| out[row] = x);
    }
}
