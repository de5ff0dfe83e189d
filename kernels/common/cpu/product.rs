//! Small matrix products, with a few rows of one panel of the result in registers.
//!
//! Each element is one sum in the order of its terms, so the vector width changes no result.

use std::{array, ops::Range};

use pulp::{Arch, Simd, WithSimd};

use super::{
    float::{self, Float, Lanes, fma, zero},
    matrix::Grid,
    tensor::Line,
};

/// As many rows as a processor follows at once.
pub const STREAMED_TERMS: usize = 8;
/// With fewer rows in registers, each multiplication waits for the one before it.
const FEWEST_BUSY_ROWS: usize = 4;

/// Which terms can be other than zero, or which results are needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Full,
    /// The left operand's matrix, before any transposing, is zero above its diagonal.
    LowerOperand,
    /// Results above the diagonal may be left as they were.
    LowerResult,
}

/// The left operand of a product, and the product's sizes.
#[derive(Clone, Copy)]
pub struct Product<'a, F> {
    left: Line<'a, F>,
    is_transposed: bool,
    shape: Shape,
    rows: usize,
    terms: usize,
}

impl<'a, F: Float> Product<'a, F> {
    /// The first `rows` rows of `left`, over their first `terms` columns.
    pub fn of(left: Line<'a, F>, [rows, terms]: [usize; 2], shape: Shape) -> Self {
        Self { left, is_transposed: false, shape, rows, terms }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, rows: self.terms, terms: self.rows, ..self }
    }

    /// `out = self right`
    pub fn set(self, out: Grid<&mut [F]>, right: Grid<&[F]>) {
        Arch::new().dispatch(Job { product: self, kept: None, out, right });
    }

    /// `out += self right`
    pub fn add(self, out: Grid<&mut [F]>, right: Grid<&[F]>) {
        self.add_to_scaled(F::one(), out, right);
    }

    /// `out = kept out + self right`
    pub fn add_to_scaled(self, kept: F, out: Grid<&mut [F]>, right: Grid<&[F]>) {
        Arch::new().dispatch(Job { product: self, kept: Some(kept), out, right });
    }

    #[inline(always)]
    fn terms_of(&self, rows: Range<usize>) -> Range<usize> {
        match (self.shape, self.is_transposed) {
            (Shape::LowerOperand, false) => 0..rows.end,
            (Shape::LowerOperand, true) => rows.start..self.terms,
            _ => 0..self.terms,
        }
    }
}

struct Job<'a, F> {
    product: Product<'a, F>,
    kept: Option<F>,
    out: Grid<&'a mut [F]>,
    right: Grid<&'a [F]>,
}

impl<F: Float> WithSimd for Job<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if S::REGISTER_COUNT >= 32 { self.run::<S, 8>(simd) } else { self.run::<S, 6>(simd) }
    }
}

impl<F: Float> Job<'_, F> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize>(mut self, simd: S) {
        let Product { rows, shape, .. } = self.product;
        let lanes = size_of::<Lanes<F, S>>() / size_of::<F>();
        for panel in 0..self.out.panels {
            let mut row = if shape == Shape::LowerResult { panel * lanes } else { 0 };
            while row < rows {
                row += match rows - row {
                    ..FEWEST_BUSY_ROWS => self.block::<S, 1>(simd, row, panel),
                    // Two smaller blocks are faster than a whole one and two single rows.
                    left if left < ROWS || left == ROWS + 2 => {
                        self.block::<S, FEWEST_BUSY_ROWS>(simd, row, panel)
                    }
                    _ => self.block::<S, ROWS>(simd, row, panel),
                };
            }
        }
    }

    /// Returns `ROWS`.
    #[inline(always)]
    fn block<S: Simd, const ROWS: usize>(&mut self, simd: S, first: usize, panel: usize) -> usize {
        let Self { product, kept, out, right } = self;
        let (out_step, out) = (out.row_step, &mut whole_mut::<F, S>(out.data)[panel * out.panel_step..]);
        let mut sums: [Lanes<F, S>; ROWS] = zero();
        if let Some(kept) = kept {
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = float::product::<F, S>(simd, [kept.splat(simd); 2], out[(first + row) * out_step]);
            }
        }

        let terms = product.terms_of(first..first + ROWS);
        let right = Line::strided(&whole::<F, S>(right.data)[panel * right.panel_step..], right.row_step, 1);
        // Checks inside the loop would take longer than its arithmetic.
        assert!(right.holds(terms.clone(), 1));
        if product.is_transposed {
            let left = product.left.skip_columns(first);
            assert!(left.holds(terms.clone(), ROWS));
            for term in terms {
                for (row, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: both were checked above.
                    let (factor, lanes) = unsafe { (left.at(term, row), right.at(term, 0)) };
                    *sum = fma::<F, S>(simd, [factor.splat(simd); 2], lanes, *sum);
                }
            }
        } else {
            let left = product.left.skip(first);
            assert!(left.holds(0..ROWS, terms.end));
            for term in terms {
                for (row, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: both were checked above.
                    let (factor, lanes) = unsafe { (left.at(row, term), right.at(term, 0)) };
                    *sum = fma::<F, S>(simd, [factor.splat(simd); 2], lanes, *sum);
                }
            }
        }
        for (row, sum) in sums.into_iter().enumerate() {
            out[(first + row) * out_step] = sum;
        }
        ROWS
    }
}

/// `out += left right`, over [`STREAMED_TERMS`] terms. It reads `right` where it lies and along its rows, which
/// suits an operand that is read once. Those rows must be whole panels.
pub struct Streamed<'a, F> {
    pub out: Grid<&'a mut [F]>,
    pub left: Line<'a, F>,
    pub right: Line<'a, F>,
    pub rows: usize,
}

impl<F: Float> Streamed<'_, F> {
    pub fn add(self) {
        Arch::new().dispatch(self);
    }
}

impl<F: Float> WithSimd for Streamed<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { out: Grid { data, row_step, panels, .. }, left, right, rows } = self;
        let right: [_; STREAMED_TERMS] = array::from_fn(|term| &whole::<F, S>(right.row(term))[..panels]);
        for (row, sums) in whole_mut::<F, S>(data).chunks_mut(row_step).take(rows).enumerate() {
            let factors = &left.row(row)[..STREAMED_TERMS];
            for (panel, out) in sums[..panels].iter_mut().enumerate() {
                let mut sum = *out;
                for (factor, right) in factors.iter().zip(right) {
                    sum = fma::<F, S>(simd, [factor.splat(simd); 2], right[panel], sum);
                }
                *out = sum;
            }
        }
    }
}

/// The rows of panels that fit in `data`.
#[inline(always)]
fn whole<F: Float, S: Simd>(data: &[F]) -> &[Lanes<F, S>] {
    bytemuck::cast_slice(&data[..data.len() - size_of_val(data) % size_of::<Lanes<F, S>>() / size_of::<F>()])
}

#[inline(always)]
fn whole_mut<F: Float, S: Simd>(data: &mut [F]) -> &mut [Lanes<F, S>] {
    let length = data.len() - size_of_val(data) % size_of::<Lanes<F, S>>() / size_of::<F>();
    bytemuck::cast_slice_mut(&mut data[..length])
}
